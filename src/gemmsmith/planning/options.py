"""The keywords of `matmul` that are neither arrays nor numbers."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from gemmsmith import backends
from gemmsmith.modes import MODES, require_choice, require_flag
from gemmsmith.precision import Precision

# A call's arrays and numbers travel as one tuple, in this order. The extras come last.
A, B, OUT, ALPHA, BETA, BIAS, EXTRAS = range(7)

Axes = tuple[tuple[int, ...], ...]
_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")


class Options(NamedTuple):
    dtype: Any = None
    casting: str = "same_kind"
    order: str | None = "K"
    subok: bool = True
    axes: Axes | None = None
    out_dtype: Any = None
    precision: str | Precision = "strict"
    reproducible: bool = False
    device: Any = None
    kernel: str | None = None

    def checked(self) -> Options:
        """These options in their one spelling, or an error."""
        order = "K" if self.order is None else self.order
        require_choice("casting", self.casting, _CASTINGS)
        require_choice("order", order.upper() if isinstance(order, str) else order, tuple("CFAK"))
        if not isinstance(self.precision, Precision):
            require_choice("precision", self.precision, MODES, ", or a gemmsmith.Precision")
        require_flag("subok", self.subok)
        require_flag("reproducible", self.reproducible)
        if not (self.kernel is None or isinstance(self.kernel, str)):
            raise TypeError(f"kernel must be a family's name, not {self.kernel!r}")
        device = None if self.device is None else str(self.device)
        if device is not None:
            backends.kind_of(device)
        return self._replace(order=order.upper(), device=device)


def frozen_axes(axes: Any) -> Axes:
    """NumPy's `axes` keyword, as three tuples."""
    if not isinstance(axes, list):
        raise TypeError(f"axes should be a list, not {axes!r}")
    if len(axes) != 3:
        raise ValueError("axes should be a list with an entry for all 3 inputs and outputs")
    try:
        entries = (entry if isinstance(entry, tuple) else (entry,) for entry in axes)
        return tuple(tuple(map(operator.index, entry)) for entry in entries)
    except TypeError:
        raise TypeError(f"each item of axes should be a tuple of integers: {axes!r}") from None


def name_of(position: int) -> str:
    """What the caller calls the value at this position."""
    names = ("a", "b", "out", "alpha", "beta", "bias")
    return names[position] if position < EXTRAS else f"extras[{position - EXTRAS}]"
