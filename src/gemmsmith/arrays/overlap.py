"""Whether views share memory. Only addresses are compared, so this serves any device."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmsmith.arrays.view import View

# The exact question is NP-complete. Slices and transposes are settled in a few steps.
_MAX_WORK = 10_000


def overlaps(first: View, second: View) -> bool:
    """Whether two views share a byte. In doubt, they do."""
    if first.encoding or second.encoding:
        (start, end), (other_start, other_end) = first.extent, second.extent
        return other_start - end < first.address - second.address < other_end - start
    return _shares_memory(first.as_numpy(), second.as_numpy())


def overlaps_itself(view: View) -> bool:
    """Whether two elements of a view share a byte."""
    if 0 in view.shape or is_nested(view):
        return False
    array = view.as_numpy()
    slabs = (array[(0,) * axis] for axis in range(array.ndim))
    return any(_shares_memory(slab[:1], slab[1:]) for slab in slabs)


def is_nested(view: View) -> bool:
    """Whether each axis steps over the whole of those with shorter strides."""
    reach = view.dtype.itemsize
    for stride, length in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if length > 1 and stride < reach:
            return False
        reach += stride * (length - 1)
    return True


def _shares_memory(first: np.ndarray[Any, Any], second: np.ndarray[Any, Any]) -> bool:
    return bool(np.may_share_memory(first, second, max_work=_MAX_WORK))  # type: ignore[arg-type]
