"""`einsum` and `tensordot`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmsmith import forks
from gemmsmith.contractions import calls
from gemmsmith.contractions.calls import Request, repeat
from gemmsmith.contractions.order import frozen
from gemmsmith.contractions.subscripts import Pairing, from_sublists
from gemmsmith.planning import dynamo, handoff
from gemmsmith.precision import Precision


def einsum(
    *operands: Any,
    out: Any = None,
    dtype: Any = None,
    order: str | None = "K",
    casting: str = "safe",
    optimize: Any = True,
    out_dtype: Any = None,
    precision: str | Precision = "strict",
    reproducible: bool = False,
    device: Any = None,
) -> Any:
    """`numpy.einsum`, by our kernels: `einsum("bqhd,bkhd->bhqk", q, k)`.

    It takes the arrays that `matmul` takes, and gives one of their library, on their device.
    Intermediate results have the accumulator's type.

    Args:
        operands: Subscripts and then arrays, or each array followed by its sublist.
        out, dtype, casting: As in `numpy.einsum`.
        order: "C", "F", "A", or "K" for whichever dense layout is fastest to make.
        optimize: How the order of more than two operands is found: "greedy", "optimal", or a path
            from `numpy.einsum_path`. True and False both leave it to us.
        out_dtype, precision, reproducible, device: As in `matmul`.
    """
    if operands and isinstance(operands[0], str):
        subscripts, values = operands[0], (*operands[1:], out)
    elif operands and isinstance(operands[0], bytes):
        subscripts, values = operands[0].decode("latin-1"), (*operands[1:], out)
    else:
        subscripts, arrays = from_sublists(operands)
        values = (*arrays, out)
    if len(values) < 2:
        raise ValueError("einsum: give at least one operand after the subscripts")
    search = "auto" if optimize is True else frozen(optimize)
    # The fields of Request.
    request = (subscripts, search, dtype, casting, order, out_dtype, precision, reproducible, device)
    if dynamo.is_tracing():
        return dynamo.outside_graph(_contract, request, values)
    result = repeat(request, values)
    return _contract(request, values) if result is None else result


def tensordot(
    a: Any,
    b: Any,
    axes: Any = 2,
    *,
    out_dtype: Any = None,
    precision: str | Precision = "strict",
    reproducible: bool = False,
    device: Any = None,
) -> Any:
    """`numpy.tensordot`, by our kernels. The result is in C order.

    Args:
        axes: How many of the last axes of `a` and the first of `b` to sum over, or those of each.
        out_dtype, precision, reproducible, device: As in `matmul`.
    """
    pairing, values = Pairing.of(axes), (a, b, None)
    request = (pairing, "auto", None, "same_kind", "C", out_dtype, precision, reproducible, device)
    if dynamo.is_tracing():
        return dynamo.outside_graph(_contract, request, values)
    result = repeat(request, values)
    return _contract(request, values) if result is None else result


def _contract(fields: tuple[Any, ...], values: Sequence[Any]) -> Any:
    request = Request(*fields)
    if any(map(handoff.is_lazy, values)):
        with forks.postponed():
            from gemmsmith.contractions import lazy

        return lazy.contract(request, values)
    if any(isinstance(value, np.memmap) for value in values):
        with forks.postponed():
            from gemmsmith.contractions import mapped

        if mapped.is_needed(request, values):
            return mapped.contract(request, values)
    return calls.contract(request, values)
