"""Which operand of a product is the quantised weight."""

from __future__ import annotations

from typing import Any

from gemmsmith.dtypes import float32, float64
from gemmsmith.problem import Layout, Problem, Unsupported
from gemmsmith.quant.formats import Encoding, Format


def format_of(layout: Layout) -> Format | None:
    return layout.encoding.format if isinstance(layout.encoding, Encoding) else None


def weights_on_the_right(problem: Problem, machine: Any) -> tuple[bool]:
    """The way round, for `Transpose`, in which a quantised weight is `b`."""
    return (format_of(problem.a) is not None,)


def check_weights(problem: Problem) -> None:
    """Refuse what no kernel does with a quantised weight."""
    for layout, transposed in ((problem.a, False), (problem.b, True)):
        if not isinstance(layout.encoding, Encoding):
            continue
        if layout.encoding.transposed != transposed:
            raise Unsupported(
                "a quantised weight of (N, K) is summed along K, as in matmul(x, q.T) or "
                "matmul(q, x); for the other way, quantise the transposed weight"
            )
        if (total := problem.precision.acc.register) not in (float32, float64):
            raise Unsupported(
                "quantised weights multiply real floats, summed in float32 or float64, not in "
                f"{total}: change `dtype` or `precision`"
            )
