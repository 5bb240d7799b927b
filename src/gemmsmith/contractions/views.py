"""Contractions that only permute axes and take diagonals, and so give a view, as NumPy's do."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy._core._multiarray_umath import c_einsum

from gemmsmith.contractions.subscripts import Equation
from gemmsmith.planning.options import Options


def is_view(equation: Equation, options: Options) -> bool:
    (labels, *others), output = equation
    is_as_it_lies = options.order == "K" and options.dtype is None and options.out_dtype is None
    return is_as_it_lies and not others and set(labels) == set(output)


def maker(equation: Equation, like: Any) -> Callable[[Any], Any]:
    """What gives the view of any such array. NumPy's `diagonal` could not be written to."""
    return (
        partial(c_einsum, equation.text())
        if isinstance(like, np.ndarray)
        else partial(rearranged, equation)
    )


def rearranged(equation: Equation, x: Any) -> Any:
    """A view of an array, if its library has them, and otherwise a copy."""
    (labels,), output = equation
    if len(labels) == len(output):
        return transpose(x, [labels.index(label) for label in output])
    first = next(i for i, label in enumerate(labels) if label in labels[i + 1 :])
    second = labels.index(labels[first], first + 1)
    rest = (label for i, label in enumerate(labels) if i not in (first, second))
    diagonal = x.diagonal(0, first, second) if _is_tensor(x) else np.diagonal(x, 0, first, second)
    return rearranged(Equation(((*rest, labels[first]),), output), diagonal)


def has_views(x: Any) -> bool:
    return isinstance(x, np.ndarray) or _is_tensor(x) or type(x).__module__.startswith("cupy")


def transpose(x: Any, axes: Sequence[int]) -> Any:
    if _is_tensor(x):
        return x.permute(tuple(axes))
    if hasattr(x, "transpose") or not hasattr(x, "__array_namespace__"):
        return x.transpose(tuple(axes))
    return x.__array_namespace__().permute_dims(x, tuple(axes))


def _is_tensor(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))
