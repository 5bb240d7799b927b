"""Grouped products: consecutive rows of `x`, each group times its own matrix of `weights`."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gemmsmith import arrays, backends, dtypes
from gemmsmith.planning import calls, handoff, preparation
from gemmsmith.planning.options import A, B, Options
from gemmsmith.planning.preparation import Prepared
from gemmsmith.problem import HOST, MAX_ALIGNMENT, Layout, Place, Problem
from gemmsmith.schedule import Executable

_SIZE_TYPES = (dtypes.int32, dtypes.int64)


class GroupedCalls(calls.Calls):
    """Calls whose values end with the groups' sizes."""

    def prepare(self, options: Options, values: calls.Values, epilogue: Any) -> Prepared:
        libraries, views = preparation.views_of(values)
        weights, sizes = views[B], views[-1]
        assert weights is not None and sizes is not None
        count = weights.shape[0]
        stride = weights.strides[0] if count > 1 else 0
        # Any one matrix: as aligned as the least aligned of them.
        address = math.gcd(weights.address, stride, MAX_ALIGNMENT)
        matrix = weights._replace(
            address=address, shape=weights.shape[1:], strides=weights.strides[1:]
        )

        def serve(problem: Problem, device: str, kernel: str | None, on_host: bool) -> Executable:
            layouts = [replace(layout, batch_strides=(0,)) for layout in problem.layouts]
            layouts[B] = replace(problem.b, batch_strides=(stride,))
            groups = Layout(
                Place(len(layouts)), sizes.dtype, sizes.strides, 0, 0, sizes.dtype.itemsize
            )
            grouped = replace(problem.with_layouts(layouts), batch=(max(count, 1),), groups=groups)
            return backends.prepare(grouped, device, kernel, on_host)

        one_group = (views[A], matrix, *views[B + 1 : -1])
        prepared = preparation.describe(options, values, libraries, one_group, epilogue, serve)
        return replace(prepared, views=views, positions=(*prepared.positions, len(values) - 1))

    def check_handoff(self, *_: Any, **__: Any) -> None:
        raise TypeError(f"grouped_matmul cannot multiply {handoff.KINDS}: convert them")

    def record(self, *_: Any, **__: Any) -> Any:
        raise ValueError(
            "a tensor requires a gradient, which grouped_matmul cannot record: pass "
            "tensor.detach(), or call under torch.no_grad()"
        )


def checked_sizes(x: Any, weights: Any, group_sizes: Any) -> Any:
    """The sizes as an array beside `x`. Those on a GPU are not read, since that would wait."""
    if type(x) is type(weights) is type(group_sizes) is np.ndarray:  # No view is needed.
        _check_shapes(x, weights, group_sizes)
        return _checked(group_sizes.copy(), len(x))
    libraries, views = preparation.views_of((x, weights, group_sizes))
    rows, matrices, sizes = views
    if rows is None or matrices is None or sizes is None:
        raise TypeError("grouped_matmul's x, weights and group_sizes must be plain numeric arrays")
    _check_shapes(rows, matrices, sizes)
    if sizes.device != HOST:
        if sizes.device != rows.device:
            raise ValueError(
                f"x is on {rows.device} and group_sizes on {sizes.device}: move them to one device"
            )
        if rows.shape[0] and not sizes.shape[0]:
            raise ValueError("x has rows, but there are no groups to put them in")
        if sizes.dtype not in _SIZE_TYPES or sizes.negated:
            raise TypeError(f"group_sizes on a GPU must be int32 or int64, not {sizes.dtype}")
        return group_sizes
    given = sizes.as_numpy() if sizes.shape[0] else np.empty(0)
    given = given.byteswap() if sizes.swapped else given
    array = _checked(-given if sizes.negated else given.copy(), rows.shape[0])
    assert libraries[0] is not None
    return array if rows.device == HOST else arrays.adopt(libraries[0].upload(array, x))


def _check_shapes(x: Any, weights: Any, sizes: Any) -> None:
    if (len(x.shape), len(weights.shape), sizes.shape) != (2, 3, weights.shape[:1]):
        raise ValueError(
            "grouped_matmul takes x of (T, K), weights of (E, K, N) and E group sizes, not shapes "
            f"{x.shape}, {weights.shape} and {sizes.shape}"
        )


def _checked(sizes: np.ndarray[Any, Any], rows: int) -> np.ndarray[Any, Any]:
    """They are a copy, which no other thread can change afterwards."""
    if sizes.dtype.kind not in "iu" and sizes.size:
        raise TypeError(f"group_sizes must be integers, not {sizes.dtype}")
    numbers = sizes[sizes.nonzero()].tolist()
    if numbers and min(numbers) < 0:
        raise ValueError(f"group sizes cannot be negative, and one is {min(numbers)}")
    if sum(numbers) != rows:
        raise ValueError(f"group sizes add up to {sum(numbers)}, but x has {rows} rows")
    return sizes.astype(np.int64, copy=False)
