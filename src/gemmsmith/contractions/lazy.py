"""The contraction of Dask arrays, as a graph whose tasks run our kernels.

Operands are contracted in pairs, block by block, and the parts of each sum are added in a tree.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.core import flatten

from gemmsmith.contractions import order, views
from gemmsmith.contractions.blocks import Blocks
from gemmsmith.contractions.calls import Request
from gemmsmith.contractions.subscripts import Equation
from gemmsmith.large.blocks import Block
from gemmsmith.large.lazy import as_lazy, single_threaded

PARTS_AT_ONCE = 4


def contract(request: Request, values: Sequence[Any]) -> Any:
    *given, out = values
    if not (out is None or isinstance(out, da.Array)):
        raise TypeError("a lazy contraction cannot fill an out that is not a Dask array: use .store")
    arrays = (np.asarray(x) if np.isscalar(x) else x for x in given)
    operands = [as_lazy(x, f"operand {position}") for position, x in enumerate(arrays)]
    equation = request.equation(operands)
    blocks, sizes = Blocks.of(request, equation, (*operands, out))
    if out is None and views.is_view(equation, request.options):
        return views.rearranged(equation, operands[0])

    dtype = blocks.arithmetic.result.numpy
    if blocks.arithmetic.is_one_step or (len(operands) <= 2 and not blocks.may_cut_sums):
        whole = partial(_whole, blocks, dtype)
        result = _blockwise(whole, equation, operands, dtype, cuts_sums=False)
    else:
        operands = list(map(blocks.narrowed, operands))
        pairs = order.pairs(*equation, sizes, request.optimize, request.reproducible)
        for pair, step in zip(pairs or [(0,)], order.equations(equation, pairs), strict=True):
            operands.append(_summed(blocks, step, [operands[i] for i in pair]))
        result = operands[-1]
        if not blocks.arithmetic.epilogue.is_identity:
            meta = np.empty((0,) * result.ndim, dtype)
            result = result.map_blocks(partial(_finish, blocks), dtype=dtype, meta=meta)
    if out is None:
        return result
    out[...] = result
    return out


def _summed(blocks: Blocks, equation: Equation, operands: list[Any]) -> Any:
    dtype, rank = blocks.arithmetic.accumulator.numpy, len(equation.output)
    parts = _blockwise(blocks.part, equation, operands, dtype, blocks.may_cut_sums)
    if parts.ndim == rank:
        return parts
    add, meta = partial(_add, blocks), np.empty((0,) * rank, dtype)
    axes = tuple(range(rank, parts.ndim))
    return da.reduction(
        parts, _same, add, axes, dtype=dtype, split_every=PARTS_AT_ONCE, concatenate=False, meta=meta
    )


def _blockwise(
    compute: Any, equation: Equation, operands: list[Any], dtype: Any, cuts_sums: bool
) -> Any:
    """If sums are cut, their parts lie along axes that follow those of the result."""
    sizes = equation.sizes([x.shape for x in operands])
    summed = tuple(sorted(set(sizes) - set(equation.output)))
    inputs, arguments = [], []
    for labels, x in zip(equation.inputs, operands, strict=True):
        distinct = tuple(dict.fromkeys(labels))
        x = views.rearranged(Equation((labels,), distinct), x)
        is_own = [size == sizes[label] for label, size in zip(distinct, x.shape, strict=True)]
        x = x[tuple(slice(None) if own else 0 for own in is_own)]
        inputs.append(tuple(label for label, own in zip(distinct, is_own, strict=True) if own))
        if not cuts_sums:
            x = x.rechunk({axis: -1 for axis, label in enumerate(inputs[-1]) if label in summed})
        arguments += x, inputs[-1]
    labels = (*equation.output, *summed)
    parts = da.blockwise(
        partial(_padded, compute, Equation(tuple(inputs), equation.output), len(summed)),
        labels,
        *arguments,
        adjust_chunks=dict.fromkeys(summed, 1),
        dtype=dtype,
        meta=np.empty((0,) * len(labels), dtype),
        token="gemmsmith-einsum",
    )
    is_whole = all(count == 1 for count in parts.shape[len(equation.output) :])
    return parts[(..., *(0,) * len(summed))] if is_whole else parts


def _padded(compute: Any, equation: Equation, count: int, *operands: Block) -> Block:
    with single_threaded():
        return compute(equation, [np.asarray(x) for x in operands])[(..., *(None,) * count)]


def _whole(blocks: Blocks, dtype: Any, equation: Equation, operands: Sequence[Block]) -> Block:
    sizes = equation.sizes([x.shape for x in operands])
    out = np.empty([sizes[label] for label in equation.output], dtype)
    blocks.whole(equation, operands, out)
    return out


def _same(part: Block, axis: Any, keepdims: bool) -> Block:
    return part


def _add(blocks: Blocks, parts: Any, axis: tuple[int, ...], keepdims: bool) -> Block:
    flat = list(flatten(parts)) if isinstance(parts, list) else [parts]
    with single_threaded():
        total = blocks.add(flat)
    return total if keepdims else total.squeeze(axis)


def _finish(blocks: Blocks, total: Block) -> Block:
    out = np.empty_like(total, blocks.arithmetic.result.numpy)
    with single_threaded():
        blocks.finish(np.asarray(total), out)
    return out
