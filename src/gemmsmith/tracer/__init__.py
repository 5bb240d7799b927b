"""The core of the kernel language: run a Python function, and record what it computes.

Plain Python is the compile-time language, so a `for` loop unrolls and an `if` specialises.
Values, pointers and `with` blocks are what remains for run time::

    with tracing("total", dialect) as function:
        x, n = pointer_parameter("x", float32), parameter("n", int64)
        total = Variable(constant(0, float32, lanes=8))
        with loop(0, n, 8) as i:
            total.value += (x + i).load(8, mask=i + iota(8, i) < n)
        x[0] = fold_lanes(total.value)
"""

from gemmsmith.tracer.arithmetic import (
    ceil,
    ceil_div,
    floor,
    fma,
    fold_lanes,
    iota,
    maximum,
    minimum,
    rint,
    round_up,
    select,
    sqrt,
    trunc,
)
from gemmsmith.tracer.builder import Dialect, TraceError
from gemmsmith.tracer.control import loop, loop_while, otherwise, when
from gemmsmith.tracer.functions import (
    native,
    parameter,
    pointer_parameter,
    subroutine,
    target,
    tracing,
)
from gemmsmith.tracer.ir import Function, Type
from gemmsmith.tracer.memory import Cursor, Pointer, Variable, stack
from gemmsmith.tracer.values import Complex, Index, Operand, Value, constant, shuffle, vector

__all__ = [
    "Complex", "Cursor", "Dialect", "Function", "Index", "Operand", "Pointer", "TraceError", "Type",
    "Value", "Variable", "ceil", "ceil_div", "constant", "floor", "fma", "fold_lanes", "iota",
    "loop", "loop_while", "maximum", "minimum", "native", "otherwise", "parameter",
    "pointer_parameter", "rint", "round_up", "select", "shuffle", "sqrt", "stack", "subroutine",
    "target", "tracing", "trunc", "vector", "when",
]  # fmt: skip
