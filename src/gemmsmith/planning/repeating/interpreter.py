"""The native function that follows recorded instructions, and then allocates and multiplies."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays.view import SUMMARY_WORDS
from gemmsmith.cpu.codegen import jit
from gemmsmith.cpu.kernels.product import NUMBERS, words
from gemmsmith.cpu.runtime import cpython, express
from gemmsmith.cpu.runtime.cpython import call, consumed, numpy_function
from gemmsmith.cpu.runtime.pool import STACK_SCRATCH_BYTES
from gemmsmith.cpu.runtime.program import PRODUCTS_WITH_GIL
from gemmsmith.cpu.target import host
from gemmsmith.dtypes import float64, int32, int64, uint8, uint64
from gemmsmith.planning.options import EXTRAS
from gemmsmith.planning.repeating.symbols import LARGEST, MOST_INSTRUCTIONS, Op, Record
from gemmsmith.tracer import (
    Cursor,
    Index,
    Pointer,
    Value,
    Variable,
    constant,
    loop,
    loop_while,
    maximum,
    otherwise,
    parameter,
    pointer_parameter,
    select,
    stack,
    when,
)
from gemmsmith.tracer.functions import returning

NODE_WORDS, ALTERNATIVE = 6, 5
"""A node is an `Instruction`, and the address of the node to try if its check fails."""
MOST_ORDER_WORDS = 1024
BYTES_DATA = bytes.__basicsize__ - 1


class Order(NamedTuple):
    """The first words that `FINISH` works out. After them come a frame, the kernel's numbers, and
    the result's shape and strides. It points to their count, and an `operand` for each."""

    answer: Any
    """An object to return at once, or 0 to multiply."""
    out: Any
    """The caller's, or 0 to allocate one."""
    dtype: Any
    """NumPy's, or 0 if the result is another library's."""
    maker: Any
    address: Any
    """That library's functions of these names."""
    itemsize: Any
    rank: Any
    kernel: Any
    """The address of a kernel that needs nothing of the pool, or 0."""
    ticket: Any
    """That of a short job of the pool, or 0."""
    run: Any
    """The Python function that runs any other, given the frame from `NUMBERS` to its last word."""
    products: Any
    frame_words: Any
    out_word: Any
    """Where in the frame the result's address goes."""
    shape_word: Any


def bound(root: int) -> Callable[..., Any]:
    """A builtin function of a call's arguments, that starts from the node whose address is at
    `root`. It gives None for a call that it has not been taught."""
    return _method()(root)


class Outside(NamedTuple):
    """Addresses that differ between processes. They follow the first node's at the root."""

    none: Any
    ndarray: Any
    new_array: Any
    as_scalar: Any
    """Makes a scalar of an array with no axes."""
    entrance: Any
    own_limit: Any

    @staticmethod
    def here() -> Outside:
        functions = map(numpy_function, ("PyArray_NewFromDescr", "PyArray_Return"))
        pool = express.entrance.buffer_info()[0], id(cpython.immortal(express.own_limit))
        return Outside._make((id(None), id(np.ndarray), *functions, *pool))


@cache
def _method() -> Callable[[int], Callable[..., Any]]:
    code = cpython.immortal(jit.load("interpreter", _interpret, host()))
    return cpython.method("repeat", code.address, cpython.FASTCALL)


def _interpret() -> None:
    bound_to, arguments = parameter("self", int64), pointer_parameter("arguments", int64)
    root = words(Pointer.at(call("PyLong_AsVoidPtr", bound_to), int64))
    first = next(root)
    outside = Outside(*(next(root) for _ in Outside._fields))
    registers = stack(int64, Record.FIRST_REGISTER + MOST_INSTRUCTIONS + 1)
    registers[0], registers[1] = 0, arguments.address.to(int64)

    finish = _follow(first, registers)
    result = Variable(outside.none)
    with when(finish == 0):
        result.value = select(call("PyErr_Occurred") == 0, outside.none, 0)
        call("Py_IncRef", result.value)
    with otherwise():
        operands, filled = Pointer.at(finish, int64), stack(int64, MOST_ORDER_WORDS)
        with loop(operands[0]) as i:
            filled[i] = registers[operands[2 * i + 1]] + operands[2 * i + 2]
        order = Order(*(filled[i] for i in range(len(Order._fields))))
        result.value = order.answer
        call("Py_IncRef", order.answer)
        with when(order.answer == 0):
            result.value = _multiply(order, filled + len(order), outside)
    returning(result.value)


def _follow(first: Value, registers: Pointer) -> Value:
    """The constant of the `FINISH` that a call reaches, or 0 if every alternative fails."""
    node, finish = Variable(first), Variable(0)
    result = Cursor(registers + Record.FIRST_REGISTER)
    summaries = Cursor(stack(int64, EXTRAS * SUMMARY_WORDS))
    with loop_while(lambda: node.value != 0):
        here = Pointer.at(node.value, int64)
        op, x, y = here[0], registers[here[1]], registers[here[2]] + here[3]
        node.value += 8 * NODE_WORDS
        with when(op == Op.CHECK):
            with when((x - y).view(uint64) >= here[4].view(uint64)):
                node.value = here[ALTERNATIVE]
                result.pointer += -1
        with otherwise():
            with when(op == Op.LOAD):
                result.pointer.store(Pointer.at(x + y, int64).load())
            with otherwise():
                result.pointer.store(_computed(op, x, y, node, finish, summaries))
        result.pointer += 1
    return finish.value


def _computed(
    op: Value, x: Value, y: Value, node: Variable, finish: Variable, summaries: Cursor
) -> Value:
    value = Variable(x * y)
    for other, computed in (
        (Op.ADD, x + y),
        (Op.SUBTRACT, x - y),
        (Op.AND, x & y),
        (Op.MAXIMUM, maximum(x, y)),
    ):
        value.value = select(op == other, computed, value.value)
    with when((op == Op.MULTIPLY) & (abs(x.to(float64) * y.to(float64)) >= LARGEST)):
        node.value = 0
    with when(op == Op.DIVIDE):
        value.value = x // y
    with when(op == Op.SUMMARY):
        value.value, summary = (
            summaries.pointer.address.to(int64),
            call("PyObject_CallOneArg", y, x),
        )
        with when(summary == 0):
            node.value = 0
        with otherwise():
            with loop(call("PyBytes_Size", summary) // 8) as i:
                summaries.pointer[i] = Pointer.at(summary + BYTES_DATA, int64)[i]
            summaries.pointer += SUMMARY_WORDS
            call("Py_DecRef", summary)
    with when(op == Op.FINISH):
        finish.value, node.value = y, 0
    return value.value


def _multiply(order: Order, frame: Pointer, outside: Outside) -> Value:
    """A new reference to the result, or 0 with an exception set."""
    out, address = _result(order, frame + order.shape_word, outside)
    with when(out.value != 0):
        frame[order.out_word] = address
        frame[NUMBERS] = (frame + order.frame_words).address.to(int64)
        is_done = Variable(order.kernel != 0)
        with when(order.kernel != 0):
            _run_alone(order, frame)
        with when(order.ticket != 0):
            door, ticket = (Pointer.at(x, int64) for x in (outside.entrance, order.ticket))
            last = order.frame_words - 1
            is_done.value = express.run(door, ticket, outside.own_limit, frame, last)
        with when(~is_done.value):
            with when(call("PyErr_Occurred") == 0):
                is_done.value = _run_through_python(order, frame)
        with when(~is_done.value):
            call("Py_DecRef", out.value)
            out.value = 0
        with otherwise():
            with when((order.out == 0) & (order.rank == 0) & (order.dtype != 0)):
                out.value = call(outside.as_scalar, out.value)
    return out.value


def _result(order: Order, shape: Pointer, outside: Outside) -> tuple[Variable, Value]:
    """A new reference to the array that is to be written, or 0, and its address."""
    out, address, strides = Variable(order.out), Variable(0), shape + order.rank
    with when(order.dtype != 0):
        call("Py_IncRef", select(order.out == 0, order.dtype, order.out))
        with when(order.out == 0):
            described = outside.ndarray, order.dtype, order.rank.to(int32), shape, strides
            out.value = call(outside.new_array, *described, 0, constant(0, int32), 0)
        with when(out.value != 0):
            address.value = cpython.word(out.value, cpython.DATA)
    with otherwise():

        def sizes(numbers: Pointer, unit: Index) -> Value:
            return _tuple(order.rank, lambda i: call("PyLong_FromLongLong", numbers[i] // unit))

        both = _tuple(2, lambda i: sizes(shape + i * order.rank, select(i == 0, 1, order.itemsize)))
        out.value = consumed(both, lambda x: call("PyObject_CallObject", order.maker, x))
        with when(out.value != 0):
            number = call("PyObject_CallOneArg", order.address, out.value)
            address.value = consumed(number, lambda x: call("PyLong_AsVoidPtr", x))
            with when(address.value == 0):
                call("Py_DecRef", out.value)
                out.value = 0
    return out, address.value


def _tuple(length: Index, item: Callable[[Value], Value]) -> Value:
    """A new tuple of new references, or 0 if it or any of them cannot be made."""
    made = Variable(call("PyTuple_New", length))
    with loop(length) as i, when(made.value != 0):
        with when((new := item(i)) != 0):
            call("PyTuple_SetItem", made.value, i, new)
        with otherwise():
            call("Py_DecRef", made.value)
            made.value = 0
    return made.value


def _run_alone(order: Order, frame: Pointer) -> None:
    thread, is_long = Variable(0), order.products > PRODUCTS_WITH_GIL
    with when(is_long):
        thread.value = call("PyEval_SaveThread")
    call(order.kernel, frame, 0, stack(uint8, STACK_SCRATCH_BYTES))
    with when(is_long):
        call("PyEval_RestoreThread", thread.value)


def _run_through_python(order: Order, frame: Pointer) -> Value:
    passed = call(
        "PyBytes_FromStringAndSize", frame + NUMBERS, 8 * (order.frame_words - 1 - NUMBERS)
    )
    returned = consumed(passed, lambda x: call("PyObject_CallOneArg", order.run, x))
    call("Py_DecRef", returned)
    return returned != 0
