"""Choosing codes and fields for float weights.

Each function takes float32 `groups` with a *column* for each group, since NumPy reduces across
short rows slowly. It gives the codes in the same order, and the fields a block after another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from gemmsmith.dtypes import e4m3
from gemmsmith.quant import Format
from gemmsmith.quant.formats import GGUF, NF4_LEVELS
from gemmsmith.weights.panels import Parts, stepped_fields

E4M3_MAX = 448


def parts_for(format: Format, rows: np.ndarray) -> Parts:
    """Quantise finite float32 rows."""
    size = format.group if format.name in GGUF else format.block or rows.shape[1]
    with np.errstate(all="ignore"):
        parts = _QUANTIZERS[format.name](format, np.ascontiguousarray(rows.reshape(-1, size).T))
    return parts | {"codes": parts["codes"].T.astype(np.uint8, order="C").reshape(rows.shape)}


def underflowing(format: Format, rows: np.ndarray) -> int:
    """How many weights are in blocks whose scale would be zero, or one of the least few."""
    steps = {"q4_k": 64, "q5_k": 64, "q6_k": 128, "fp8": 2}.get(format.name, 1)
    least = 2 * (steps << format.bits) * float(format.fields[0].dtype.finfo.smallest_subnormal)
    blocks = rows.reshape(-1, format.block or rows.shape[1])
    return int(np.count_nonzero(blocks[abs(blocks).max(axis=1) < least]))


def _stored(format: Format, values: np.ndarray) -> np.ndarray:
    """Scales or minima as the format will round them. Codes are chosen to suit these."""
    dtype = format.fields[0].dtype
    rounded = values.astype(dtype.numpy).astype(np.float32)
    if not np.isfinite(rounded).all():
        raise ValueError(
            f"the weights are too large for {format.name}, whose scales are {dtype}: scale them "
            "down, and multiply with `alpha`"
        )
    return rounded


def _ratio(x: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return x / np.where(scale == 0, np.inf, scale)


def _nearest(x: np.ndarray, scale: np.ndarray, least: int, greatest: int) -> np.ndarray:
    ratio = _ratio(x, scale)
    return np.clip(np.rint(ratio, out=ratio), least, greatest, out=ratio)


def _extreme(groups: np.ndarray) -> np.ndarray:
    """The number of greatest magnitude, with its sign."""
    low, high = groups.min(axis=0), groups.max(axis=0)
    return np.where(-low > high, low, high)


def _symmetric(format: Format, groups: np.ndarray) -> Parts:
    zero = 1 << format.bits - 1
    # There is one more level below zero than above, so the scale's sign puts the extreme there.
    scale = _extreme(groups) / -zero if format.bits < 8 else abs(_extreme(groups)) / (zero - 1)
    scale = _stored(format, scale)
    least = -zero if format.bits < 8 else 1 - zero
    return {"scale": scale, "codes": _nearest(groups, scale, least, zero - 1) + zero}


def _from_minimum(format: Format, groups: np.ndarray) -> Parts:
    top, low = (1 << format.bits) - 1, groups.min(axis=0)
    scale, minimum = _stored(format, (groups.max(axis=0) - low) / top), _stored(format, low)
    return {"scale": scale, "minimum": minimum, "codes": _nearest(groups - minimum, scale, 0, top)}


def _with_zero_point(format: Format, groups: np.ndarray) -> Parts:
    low, high = groups.min(axis=0, initial=0), groups.max(axis=0, initial=0)
    scale = _stored(format, (high - low) / 15)
    zero = _nearest(-low, scale, 0, 15)
    codes = np.clip(_nearest(groups, scale, -15, 15) + zero, 0, 15)
    return {"scale": scale, "zero": zero, "codes": codes}


def _normal_float(format: Format, groups: np.ndarray) -> Parts:
    scale, levels = abs(_extreme(groups)), np.array(NF4_LEVELS, np.float32)
    ratio, codes = _ratio(groups, scale), np.zeros(groups.shape, np.uint8)
    for boundary in (levels[1:] + levels[:-1]) / 2:
        codes += ratio > boundary
    return {"scale": scale, "codes": codes}


def _float8(format: Format, groups: np.ndarray) -> Parts:
    scale = abs(_extreme(groups)) / E4M3_MAX
    levels = np.clip(_ratio(groups, scale), -E4M3_MAX, E4M3_MAX).astype(e4m3.numpy)
    return {"scale": scale, "codes": levels.view(np.uint8)}


def _dot(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x * y).sum(axis=0)


def _best(candidates: Iterable[tuple[np.ndarray, ...]]) -> np.ndarray:
    """For each group, the candidate with the least error. A candidate is (error, *numbers)."""
    stacked = np.array(list(candidates))
    choice = np.nan_to_num(stacked[:, 0], nan=np.inf).argmin(axis=0)
    return np.take_along_axis(stacked[:, 1:], choice[None, None], axis=0)[0]


def _in_steps(format: Format, x: np.ndarray, extreme: int) -> tuple[np.ndarray, np.ndarray]:
    """A unit for each block, and each group's number as a count of that unit."""
    blocks = x.reshape(-1, format.block // format.group)
    unit = _stored(format, _extreme(blocks.T) / extreme)[:, None]
    return unit, _nearest(blocks, unit, min(extreme, 0), extreme if extreme > 0 else -extreme - 1)


def _stepped_from_minimum(format: Format, groups: np.ndarray) -> Parts:
    """Try several grids, fit a line through each one's codes, and keep the closest."""
    top, low = (1 << format.bits) - 1, groups.min(axis=0, initial=0)
    span, mean = groups.max(axis=0) - low, groups.mean(axis=0)
    lifted, centred = groups - low, groups - mean

    def fitted(stretch: float) -> tuple[np.ndarray, ...]:
        codes = _nearest(lifted, span / (top + stretch), 0, top)
        middle, squares = codes.mean(axis=0), _dot(codes, codes)
        scale = _ratio(_dot(codes, centred), squares - len(groups) * middle**2)
        drop = scale * middle - mean
        # A format's line cannot start above zero, so such a group's goes through it.
        scale = np.where(drop < 0, _ratio(_dot(codes, groups), squares), scale)
        drop = np.maximum(drop, 0)
        error = codes * scale - drop - groups
        return _dot(error, error), scale, drop

    scales, drops = _best(map(fitted, (0, -0.8, -0.4, 0.4, 0.8)))
    (scale, steps), (drop, drops) = _in_steps(format, scales, 63), _in_steps(format, drops, 63)
    codes = _nearest(groups + (drop * drops).ravel(), (scale * steps).ravel(), 0, top)
    fields = stepped_fields(steps.astype(np.uint8), drops.astype(np.uint8))
    return fields | {"scale": scale, "drop": drop, "codes": codes}


def _stepped(format: Format, groups: np.ndarray) -> Parts:
    extreme = _extreme(groups)

    def fitted(stretch: float) -> tuple[np.ndarray, ...]:
        codes = _nearest(groups, extreme / -(32 + stretch), -32, 31)
        scale = _ratio(_dot(codes, groups), _dot(codes, codes))
        error = codes * scale - groups
        return _dot(error, error), scale

    (scales,) = _best(map(fitted, (0, -1.6, -1.2, -0.8, -0.4, 0.4)))
    scale, steps = _in_steps(format, scales, -128)
    codes = _nearest(groups, (scale * steps).ravel(), -32, 31) + 32
    return {"scale": scale, "steps": steps, "codes": codes}


_QUANTIZERS: dict[str, Callable[[Format, np.ndarray], Parts]] = {
    **dict.fromkeys(("int8", "q4_0", "q5_0", "q8_0"), _symmetric),
    **dict.fromkeys(("q4_1", "q5_1"), _from_minimum),
    **dict.fromkeys(("q4_k", "q5_k"), _stepped_from_minimum),
    "q6_k": _stepped,
    "int4": _with_zero_point,
    "nf4": _normal_float,
    "fp8": _float8,
}
