"""The kernel language: what our own kernels are written in. docs/writing-kernels.md is its manual.

It has all of `gemmsmith.math` too. In `__all__`, `abs` and `round` would hide Python's.
"""

from gemmsmith import math as _math
from gemmsmith.cuda.parts.fragments import read_fragment, write_fragment
from gemmsmith.cuda.parts.layouts import FragmentLayout
from gemmsmith.cuda.parts.mma import Accumulator, Mma
from gemmsmith.cuda.parts.tiles import SharedTile, Swizzle
from gemmsmith.dtypes import (
    bfloat16,
    bool_,
    complex64,
    complex128,
    e4m3,
    e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    tf32,
    uint8,
    uint16,
    uint32,
    uint64,
)
from gemmsmith.gpu.threads import (
    barrier,
    block_count,
    block_id,
    lane_id,
    shared_memory,
    shuffle_xor,
    thread_id,
    warp_id,
)
from gemmsmith.language.launching import kernel
from gemmsmith.language.ring import Ring
from gemmsmith.math import *  # noqa: F403
from gemmsmith.tracer import (  # type: ignore[assignment]
    Pointer,
    TraceError,
    Value,
    Variable,
    ceil_div,
    constant,
    fma,
    loop,
    loop_while,
    maximum,
    minimum,
    otherwise,
    select,
    sqrt,
    vector,
    when,
)

__all__ = [
    "Accumulator", "FragmentLayout", "Mma", "Pointer", "Ring", "SharedTile", "Swizzle",
    "TraceError", "Value", "Variable", "barrier", "bfloat16", "block_count", "block_id", "bool_",
    "ceil_div", "complex64", "complex128", "constant", "e4m3", "e5m2", "float16", "float32",
    "float64", "fma", "int8", "int16", "int32", "int64", "kernel", "lane_id", "loop", "loop_while",
    "maximum", "minimum", "otherwise", "read_fragment", "select", "shared_memory", "shuffle_xor",
    "sqrt", "tf32", "thread_id", "uint8", "uint16", "uint32", "uint64", "vector", "warp_id", "when",
    "write_fragment",
]  # fmt: skip
__all__ += sorted({*_math.__all__} - {*__all__, "abs", "round"})


def __dir__() -> list[str]:
    return __all__
