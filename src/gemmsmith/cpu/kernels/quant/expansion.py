"""Chosen rows of a quantised weight as float32, for embeddings and `dequantize`."""

from __future__ import annotations

import ctypes
from functools import partial

import numpy as np

from gemmsmith.cpu import target
from gemmsmith.cpu.codegen import jit
from gemmsmith.dtypes import float32, int64, uint8
from gemmsmith.quant import Format, Panel, decode
from gemmsmith.quant.decoding import OCTET
from gemmsmith.tracer import iota, loop, parameter, pointer_parameter

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 2)


def _expand(format: Format) -> None:
    matrix, rows = pointer_parameter("matrix", uint8), pointer_parameter("rows", int64)
    out = pointer_parameter("out", float32)
    count, depth = parameter("count", int64), parameter("depth", int64)
    with loop(count) as i:
        panel = Panel.of(format, matrix, depth, rows[i])
        with loop(0, depth, OCTET) as k:
            inside = None if format.block else k + iota(OCTET, k) < depth
            (out + i * depth + k).store(decode(panel, k), mask=inside)


def expand_rows(format: Format, panels: np.ndarray, depth: int, rows: np.ndarray) -> np.ndarray:
    """`rows` must all lie in `panels`."""
    code = jit.load(f"{__name__} {format!r}", partial(_expand, format), target.host())
    rows = np.ascontiguousarray(rows, np.int64)
    out = np.empty((len(rows), depth), np.float32)
    addresses = (array.ctypes.data for array in (panels, rows, out))
    _SIGNATURE(code.address)(*addresses, len(rows), depth)
    return out
