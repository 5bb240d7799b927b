"""A contraction with a packed or quantised operand, which only `matmul` can read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmsmith.api import matmul
from gemmsmith.contractions.subscripts import Equation, Labels
from gemmsmith.contractions.views import transpose
from gemmsmith.planning.options import Options
from gemmsmith.problem import Encoded


def contract(equation: Equation, options: Options, operands: Sequence[Any], out: Any) -> Any:
    position = next(i for i, x in enumerate(operands) if isinstance(x, Encoded))
    if len(operands) != 2 or isinstance(operands[1 - position], Encoded):
        raise _not_plain()
    weight, x = operands[position], operands[1 - position]
    x = x if hasattr(x, "shape") else np.asarray(x)
    theirs, own, output = equation.inputs[position], equation.inputs[1 - position], equation.output
    sizes = equation.sizes([tuple(np.shape(y)) for y in operands], None if out is None else out.shape)

    *batch, summed, column = theirs
    if summed in output:
        weight, summed, column = weight.T, column, summed
    free = [label for label in own if label != summed and label not in batch]
    is_plain = summed in own and column not in own and set(output) == {*batch, *free, column}
    if not is_plain or summed in output or any(len(set(y)) < len(y) for y in (own, theirs)):
        raise _not_plain()
    if x.shape[own.index(summed)] != sizes[summed] or weight.shape[-2] != sizes[summed]:
        raise _not_plain()

    row = free.pop() if free else None
    lead = (*free, *batch, row)
    order = "K" if options.order == "A" else options.order
    keywords = options._replace(order="C")._asdict()
    target = None if out is None else _arranged(out, output, (*lead, column))
    result = matmul(_arranged(x, own, (*lead, summed)), weight, target, **keywords)
    if out is not None:
        return out
    made = tuple(label for label in (*lead, column) if label is not None)
    result = _arranged(result[..., 0, :] if row is None else result, made, output)
    return result if order == "K" else _in_order(result, str(order))


def _arranged(x: Any, labels: Labels, wanted: Sequence[int | None]) -> Any:
    """With these axes, and one of length 1 for each that it lacks."""
    x = transpose(x, [labels.index(label) for label in wanted if label in labels])
    return x[tuple(slice(None) if label in labels else None for label in wanted)]


def _in_order(x: Any, order: str) -> Any:
    if order == "F":
        backwards = range(x.ndim)[::-1]
        return transpose(_in_order(transpose(x, backwards), "C"), backwards)
    if hasattr(x, "contiguous"):
        return x.contiguous()
    return x.astype(x.dtype, order="C", copy=False) if hasattr(x, "flags") else x


def _not_plain() -> ValueError:
    return ValueError(
        "a packed or quantised operand must meet one plain array, and be summed along exactly one "
        "of its last two axes: otherwise pass the plain weights"
    )
