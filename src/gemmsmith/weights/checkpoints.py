"""The arrays that checkpoints hold for one matrix, to and from codes and fields."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gemmsmith import dtypes
from gemmsmith.quant import RUN, Format
from gemmsmith.quant.formats import DEFAULT_BLOCKS, GGUF, NAMES, WHOLE_ROW, grouped
from gemmsmith.tracer import ceil_div
from gemmsmith.weights import gguf_blocks
from gemmsmith.weights.panels import Parts, pack_bits, unpack_bits

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in AWQ's int32 each of its eight rows lies."""


class Source(NamedTuple):
    """A matrix that is ready to be put in panels."""

    format: Format
    n: int
    k: int
    parts_of: Callable[[slice], Parts]


def checked_name(name: Any) -> str:
    if not isinstance(name, str) or name.lower() not in NAMES:
        raise ValueError(f"unknown format {name!r}; use one of {', '.join(NAMES)}")
    return name.lower()


def format_for(name: str, k: int, group_size: Any, scale_dtype: dtypes.DType) -> Format:
    """The format for rows of `k` weights, which must be whole blocks."""
    if isinstance(group_size, bool) or not isinstance(group_size, int | np.integer | None):
        raise TypeError(f"group_size must be an integer, not {group_size!r}")
    if name in GGUF:
        format = GGUF[name]
        if group_size not in (None, format.block):
            raise ValueError(f"{name} has blocks of {format.block}, so it takes no group_size")
    elif group_size in (k, -1):
        format = grouped(name, WHOLE_ROW, scale_dtype)
    elif group_size is None or (group_size > 0 and group_size % RUN == 0):
        format = grouped(name, int(group_size or DEFAULT_BLOCKS[name]), scale_dtype)
    else:
        raise ValueError(
            f"group_size must be a positive multiple of {RUN}, or -1 for whole rows, not "
            f"{group_size}"
        )
    if format.block and k % format.block:
        remedy = "pad the rows, or choose another " + ("format" if name in GGUF else "group_size")
        raise ValueError(
            f"the last axis (K) has length {k}, which is not a multiple of {name}'s block size of "
            f"{format.block}: {remedy}"
        )
    if name in ("int4", "nf4") and k % 2:
        raise ValueError(f"the last axis (K) has odd length {k}, but {name} holds pairs of weights")
    return format


def read(
    name: str,
    weight: np.ndarray,
    scales: np.ndarray | None,
    zeros: np.ndarray | None,
    group_size: int | None,
    packing: str | None,
) -> Source:
    if packing is not None and (name, packing) != ("int4", "awq"):
        raise ValueError(f"unknown packing {packing!r} for {name}; the only one is int4's 'awq'")
    if zeros is not None and name != "int4":
        raise ValueError(f"{name} has no zero points")
    if name in GGUF:
        if scales is not None:
            raise ValueError(f"{name} keeps its scales in its blocks: pass those alone")
        return _read_blocks(GGUF[name], _bytes(weight, name, "uint8"), group_size)
    if scales is None:
        raise ValueError(f"{name} needs `scales`")
    if not dtypes.of(scales.dtype).is_float:
        raise TypeError(f"scales must be floats, not {scales.dtype}")
    if packing == "awq":
        codes, scales = _from_awq(weight, "weight"), scales.T
        zeros = None if zeros is None else _from_awq(zeros, "zeros")
    else:
        codes = _codes(name, weight)
    return _read_grouped(name, codes, scales, zeros, group_size)


def _bytes(weight: np.ndarray, name: str, *allowed: str) -> np.ndarray:
    if weight.dtype.name not in allowed:
        raise TypeError(f"the weight of {name} must be {' or '.join(allowed)}, not {weight.dtype}")
    return weight.view(np.uint8)


def _read_blocks(format: Format, blocks: np.ndarray, group_size: int | None) -> Source:
    count, rest = divmod(blocks.shape[1], size := format.row_bytes(format.block))
    if rest:
        raise ValueError(
            f"the last axis has {blocks.shape[1]} bytes, which is not a multiple of the {size} in "
            f"a block of {format.name}"
        )
    k = count * format.block
    format_for(format.name, k, group_size, dtypes.float16)
    return Source(format, len(blocks), k, lambda rows: gguf_blocks.read(format, blocks[rows]))


def _codes(name: str, weight: np.ndarray) -> np.ndarray:
    if name == "int8":
        return _bytes(weight, name, "int8") ^ 128
    if name == "fp8":
        codes = _bytes(weight, name, dtypes.e4m3.name, "uint8")
        if np.any(codes & 127 == 127):
            raise ValueError("the fp8 weight holds NaN")
        return codes
    pairs = _bytes(weight, name, "uint8")
    return unpack_bits(_swapped_nibbles(pairs) if name == "nf4" else pairs, 4, 1)


def _swapped_nibbles(pairs: np.ndarray) -> np.ndarray:
    """bitsandbytes puts the first code of a pair in the high nibble."""
    return pairs >> 4 | pairs << 4


def _from_awq(packed: np.ndarray, what: str) -> np.ndarray:
    """The (N, K) codes of an int32 (K, N/8)."""
    if packed.dtype.name not in ("int32", "uint32") or packed.ndim != 2:
        raise TypeError(f"AWQ's {what} is an int32 matrix, not {packed.dtype} {packed.shape}")
    nibbles = unpack_bits(np.ascontiguousarray(packed, "<u4").view(np.uint8), 4, 1)
    return nibbles.reshape(len(packed), -1, 8)[..., AWQ_NIBBLES].reshape(len(packed), -1).T


def _read_grouped(
    name: str, codes: np.ndarray, scales: np.ndarray, zeros: Any, group_size: int | None
) -> Source:
    (n, k), given = codes.shape, scales.shape
    if scales.ndim == 1 and scales.size % n == 0:
        scales = scales.reshape(n, -1)
    elif scales.size == 1:
        scales = scales.reshape(1, 1)
    columns = scales.shape[1] if scales.ndim == 2 else 0
    is_tiled = name == "fp8" and columns > 1 and len(scales) != n
    # Tiles may overhang, so their count would not tell their size.
    if group_size is None and columns and k % columns == 0 and not is_tiled:
        group_size = k // columns
    scale_dtype = dtypes.of(scales.dtype) if scales.itemsize == 2 else dtypes.float32
    format = format_for(name, k, group_size, scale_dtype)

    size = format.block or k
    wanted = n, k // size
    if scales.shape == (1, 1) == (1, wanted[1]):
        scales = np.broadcast_to(scales, wanted)
    elif name == "fp8" and scales.shape == (ceil_div(n, size), k // size):
        scales = scales.repeat(size, axis=0)[:n]
    if scales.shape != wanted:
        raise ValueError(
            f"scales of shape {given} do not fit a weight of {n} rows and {k} columns in groups of "
            f"{size}, which has {wanted}"
        )
    with np.errstate(over="ignore"):
        fields = {"codes": codes, "scale": scales.astype(scale_dtype.numpy)}
    if not np.isfinite(fields["scale"]).all():
        raise ValueError("the scales hold NaN or infinity")
    if name == "int4":
        fields["zero"] = _zeros(np.array(8) if zeros is None else zeros, wanted)
    return Source(format, n, k, lambda rows: {key: x[rows] for key, x in fields.items()})


def _zeros(zeros: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    if zeros.shape not in (shape, (), (shape[0] * shape[1],)):
        raise ValueError(f"zeros must have the scales' shape {shape}, not {zeros.shape}")
    if not np.isin(zeros, np.arange(17)).all():
        raise ValueError("zeros must be whole numbers from 0 to 16, one to an element")
    return np.broadcast_to(zeros, shape) if zeros.ndim == 0 else zeros.reshape(shape)


def write(format: Format, parts: Parts) -> dict[str, np.ndarray]:
    """The arrays that `read` takes."""
    if format.name in GGUF:
        return {"weight": gguf_blocks.write(format, parts)}
    codes, arrays = parts["codes"], {"scales": parts["scale"][..., 0]}
    if format.name == "int8":
        return {"weight": (codes ^ 128).view(np.int8)} | arrays
    if format.name == "fp8":
        return {"weight": codes.copy().view(dtypes.e4m3.numpy)} | arrays
    if format.name == "nf4":
        return {"weight": _swapped_nibbles(pack_bits(codes, 4, 1))} | arrays
    return {"weight": pack_bits(codes, 4, 1), **arrays, "zeros": parts["zero"][..., 0]}
