"""Tracing whole functions, their parameters, and calls out of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec

from gemmsmith.dtypes import DType, int64
from gemmsmith.tracer.builder import Builder, Dialect, TraceError, active, builder
from gemmsmith.tracer.conversions import convert
from gemmsmith.tracer.ir import GLOBAL, VOID, Function, Op, Type, remove_dead
from gemmsmith.tracer.memory import Pointer, Variable
from gemmsmith.tracer.values import Complex, Value

P = ParamSpec("P")


@contextmanager
def tracing(name: str, dialect: Dialect) -> Iterator[Function]:
    """Record the block as a function, which is complete once the block ends."""
    function = Function(name)
    token = active.set(Builder(function, dialect, convert))
    try:
        with builder().inside(function.body):
            yield function
    finally:
        active.reset(token)
    for op in function.parameters:
        op.in_scope = False
    remove_dead(function.body, set())


def declare(name: str, type: Type, **attrs: Any) -> Op:
    """The traced function's parameter of this name, added if it is new."""
    parameters = builder().function.parameters
    for op in parameters:
        if op.attrs["name"] == name:
            if op.type != type:
                raise TraceError(f"parameter {name!r} is both {op.type} and {type}")
            return op
    parameters.append(Op("parameter", type, attrs={"name": name, **attrs}))
    return parameters[-1]


def parameter(name: str, dtype: DType) -> Value:
    """A number that the caller passes. A complex one is `name_real` and `name_imag`."""
    if dtype.is_complex:
        return Complex(parameter(f"{name}_real", dtype.real), parameter(f"{name}_imag", dtype.real))
    return Value(declare(name, Type(dtype)))


def pointer_parameter(name: str, dtype: DType) -> Pointer:
    """An address that the caller passes."""
    return Pointer(declare(name, GLOBAL), dtype)


def returning(value: Value) -> None:
    """End a CPU function that gives its caller an int64."""
    builder().emit("return", VOID, value.op)


def subroutine(body: Callable[P, None]) -> Callable[P, None]:
    """Compile a function once and call it, rather than tracing it anew at each use (CPU only).

    Real values and pointers are passed at run time. Other arguments must be hashable, and each
    distinct set of them makes another copy.
    """

    def kind(arg: Any) -> Any:
        if isinstance(arg, Pointer):
            return Pointer, arg.dtype
        return (Value, arg.op.type) if isinstance(arg, Value) else arg

    def formal(name: str, arg: Any) -> Any:
        if isinstance(arg, Pointer):
            return pointer_parameter(name, arg.dtype)
        return Value(declare(name, arg.op.type)) if isinstance(arg, Value) else arg

    @wraps(body)
    def call(*args: Any, **keywords: Any) -> None:
        caller, actuals = builder(), (*args, *keywords.values())
        key = (body, tuple(keywords), *map(kind, actuals))
        if key not in caller.subroutines:
            with tracing(body.__name__, caller.dialect) as function:
                builder().subroutines = caller.subroutines
                positional = [formal(f"arg{i}", arg) for i, arg in enumerate(args)]
                body(*positional, **{name: formal(name, arg) for name, arg in keywords.items()})
            function.name += f"_{len(caller.subroutines)}"
            caller.subroutines[key] = function
        passed = (arg.op for arg in actuals if isinstance(arg, Value | Pointer))
        caller.emit("call", VOID, *passed, function=caller.subroutines[key])

    return call


def callback(body: Callable[[], None]) -> Value:
    """The address of a further function, which declares its own parameters (CPU only)."""
    caller = builder()
    with tracing("callback", caller.dialect) as function:
        builder().subroutines = caller.subroutines
        body()
    function.name += f"_{len(caller.subroutines)}"
    caller.subroutines[body] = function
    return Value(caller.emit("address", Type(int64), function=function))


def native(
    name: str, *args: Value | Pointer | Variable, result: Type = VOID, pure: bool = False
) -> Value:
    """An operation of one back end: an LLVM intrinsic's name, or a PTX instruction's template.

    A variable is passed as itself, for the operation to change in place. A `pure` operation
    depends on its operands alone, so it may be shared or dropped.
    """
    ops = (arg.ops[0] if isinstance(arg, Variable) else arg.op for arg in args)
    add = builder().pure if pure else builder().emit
    return Value(add("native", result, *ops, name=name, pure=pure))


def target() -> Any:
    """The machine that the function is being traced for, as its back end describes it."""
    return builder().dialect.target
