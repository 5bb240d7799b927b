"""The one product that is not ours: objects, long doubles, masks and `__array_ufunc__` types."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

# Not numpy.matmul, which a program may have replaced by ours.
from numpy._core.umath import matmul as numpy_matmul

from gemmsmith.arrays import NUMPY, Foreign
from gemmsmith.planning.options import ALPHA, BETA, BIAS, EXTRAS, OUT, A, B, Options
from gemmsmith.precision import Precision
from gemmsmith.problem import HOST, Encoded

_NUMPY_ONLY = (np.object_, np.longdouble, np.clongdouble)
_DEFAULTS = Options()
KINDS = "object, long-double or masked arrays, or types that override __array_ufunc__"


def is_lazy(value: Any) -> bool:
    """Whether it is Dask's. Such arrays override `__array_ufunc__`, but are not handed over."""
    array = value.array if type(value) is Foreign else value
    # Wrappers such as pint's and xarray's have the method, but no graph when they are in memory.
    return hasattr(type(array), "__dask_graph__") and array.__dask_graph__() is not None


def is_needed(options: Options, values: Sequence[Any]) -> bool:
    kinds = [x.dtype.type for x in values if type(x) is np.ndarray]
    if options.dtype is not None:
        with suppress(TypeError, ValueError):  # It may be another library's type.
            kinds.append(np.dtype(options.dtype).type)
    return Foreign in map(type, values) or any(kind in _NUMPY_ONLY for kind in kinds)


def check(options: Options, values: Sequence[Any], epilogue: Any) -> None:
    """Refuse the keywords that `numpy.matmul` lacks."""
    used = {
        "packed or quantised operands": any(isinstance(x, Encoded) for x in values),
        "alpha": not (type(values[ALPHA]) is int and values[ALPHA] == 1),
        "beta": bool(values[BETA]),
        "bias": values[BIAS] is not None,
        "epilogue": epilogue is not None,
        "extras": len(values) > EXTRAS,
        "out_dtype": options.out_dtype is not None,
        "precision": isinstance(options.precision, Precision),
        "reproducible": options.reproducible,
        "device": options.device not in (None, HOST),
        "kernel": options.kernel not in (None, "numpy"),
    }
    if names := [name for name, is_used in used.items() if is_used]:
        raise TypeError(
            f"with {KINDS}, the product is handed to numpy.matmul, which has no "
            f"{' or '.join(names)}: convert them to plain arrays of an ordinary type"
        )


def multiply(options: Options, values: Sequence[Any]) -> Any:
    a, b, out = (getattr(x, "array", x) for x in (values[A], values[B], values[OUT]))
    if is_borrowed(out):  # NumPy would not notice two mappings of one file.
        a, b = (x.copy() if is_borrowed(x) else x for x in (a, b))
    # An override is shown only the keywords that the caller used.
    keywords = {
        name: value
        for name in ("dtype", "casting", "order", "subok")
        if (value := getattr(options, name)) is not None
        and str(value) != str(getattr(_DEFAULTS, name))
    }
    if options.axes is not None:
        keywords["axes"] = list(options.axes)
    if out is not None:
        keywords["out"] = out
    with np.errstate(all="ignore"):
        return numpy_matmul(a, b, **keywords)


def is_borrowed(x: Any) -> bool:
    return isinstance(x, np.ndarray) and NUMPY.lender(x) is not None
