"""How matrices lie in the registers of a warp.

Lane 4g + t holds row g of an 8-row tile, and the t-th quarter of its columns. Registers go down the
tiles first, then across. Each function takes or gives an array of (register, lane), with the lanes
of several warps side by side.
"""

import numpy as np

from ..instruction import Array
from ..tensor_core import decode

ACCUMULATORS = {"f16": np.float16, "f32": np.float32, "f64": np.float64, "s32": np.int32}
ELEMENT_BITS = {"f64": 64, "tf32": 32, "f16": 16, "bf16": 16}
ELEMENT_BITS |= dict.fromkeys(("s8", "u8", "e4m3", "e5m2"), 8)


def operand(registers: Array, type_: str, rows: int) -> Array:
    """A as (warp, M, K), or B as (warp, N, K)."""
    down, warps = rows // 8, registers.shape[1] // 32
    tiles = decode(registers, type_).reshape(len(registers) // down, down, warps, 8, -1)
    return tiles.transpose(2, 1, 3, 0, 4).reshape(warps, rows, -1)


def accumulator(registers: Array, type_: str, rows: int) -> Array:
    """C as (warp, M, N). A lane has two neighbouring columns, in one register if they are f16."""
    down, warps = rows // 8, registers.shape[1] // 32
    values = registers.view(ACCUMULATORS[type_])
    if type_ == "f16":
        tiles = values.reshape(-1, down, warps, 8, 8).transpose(2, 1, 3, 0, 4)
    else:
        tiles = values.reshape(-1, down, 2, warps, 8, 4).transpose(3, 1, 4, 0, 5, 2)
    return tiles.reshape(warps, rows, -1)


def accumulator_registers(matrices: Array) -> Array:
    """The reverse of `accumulator`."""
    warps, rows, _ = matrices.shape
    tiles = matrices.reshape(warps, rows // 8, 8, -1, 4, 2)
    if matrices.dtype == np.float16:
        return tiles.transpose(3, 1, 0, 2, 4, 5).copy().reshape(-1, 64 * warps).view(np.uint32)
    registers = tiles.transpose(3, 1, 5, 0, 2, 4).reshape(-1, 32 * warps)
    return registers.view(f"u{matrices.itemsize}")
