"""Calls whose blocked result must be the one that they give in memory.

The operands are small whole numbers, whose sums are exact in any order, so results are compared
for equality.
"""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs

rng = np.random.default_rng(8)


def whole(shape, dtype="float32", top=4):
    return rng.integers(-top, top, shape, endpoint=True).astype(dtype)


@dataclass
class Call:
    a: np.ndarray
    b: np.ndarray
    keywords: dict = field(default_factory=dict)

    def converted(self, convert):
        """The operands and keywords, with every array passed through `convert`."""

        def each(x):
            if isinstance(x, tuple):
                return tuple(map(each, x))
            return convert(x) if isinstance(x, np.ndarray) else x

        return each(self.a), each(self.b), {name: each(x) for name, x in self.keywords.items()}

    def check(self, found):
        a, b, keywords = self.converted(np.copy)
        np.testing.assert_array_equal(found, gs.matmul(a, b, **keywords), strict=True)


A, B = whole((21, 150)), whole((150, 19))
A8, B8 = whole((21, 150), "int8", 127), whole((150, 19), "int8", 127)
# In float16, these sums would lose their last bits if a part of one were ever rounded.
A16, B16 = whole((21, 150), "float16", 40), whole((150, 19), "float16", 40)
A32, B32 = whole((21, 150), "int32", 2**31 - 1), whole((150, 19), "int32", 2**31 - 1)
# The sums are small, though their halves pass 64 bits.
CANCELLING = np.hstack([A32, -A32, A8]), np.vstack([abs(B32), abs(B32), B8])
HALF = gs.Levels("float32", "float16", "float16")

CALLS = {
    "plain": Call(A, B),
    "fortran and big-endian": Call(np.asfortranarray(A), B.astype(">f4")),
    "float16": Call(A16, B16),
    "bfloat16": Call(*(x.astype(ml_dtypes.bfloat16) for x in (A, B))),
    "complex": Call(A + 1j * A[::-1], B),
    "bool": Call(A > 3, B > 3),
    "int8 wraps": Call(A8, B8),
    "int8 wraps into a wider out": Call(
        A8, B8, {"out": whole((21, 19), "int32"), "epilogue": "relu"}
    ),
    "int8 widened": Call(A8, B8, {"dtype": "int32"}),
    "int8 scaled": Call(A8, B8, {"alpha": 1 / 256, "out_dtype": "int8"}),
    "int16 saturates": Call(A32.astype("int16"), B32.astype("int16"), {"out_dtype": "int32"}),
    "past 64 bits, as floats": Call(A32, B32, {"out_dtype": "float64", "alpha": 3}),
    "past 64 bits, saturating": Call(*CANCELLING, {"out_dtype": "int16", "bias": B32[0] >> 20}),
    "past 64 bits, unsigned": Call(*(abs(x).astype("u8") for x in (A32, B32)), {"alpha": 1.0}),
    "past 64 bits, to a function": Call(
        *CANCELLING, {"epilogue": lambda v: v >> 2, "out_dtype": "int32"}
    ),
    "wrapping by order": Call(A32, B32, {"precision": gs.Precision.uniform("int32"), "alpha": 3}),
    "cast to integers": Call(A / 3, B, {"dtype": "int8", "casting": "unsafe"}),
    "fused": Call(A, B, {"alpha": whole((21, 1)), "bias": whole(19), "epilogue": "relu"}),
    "extras": Call(A, B, {"epilogue": lambda v, g, s: v * g + s, "extras": (whole((21, 19)), 2)}),
    "beta": Call(A, B, {"out": whole((21, 19)), "beta": 3}),
    "explicit precision": Call(
        A * (1 + 2**-13), B, {"precision": gs.Precision(HALF, HALF, gs.Levels(*["float32"] * 3))}
    ),
    "broadcast batch": Call(whole((3, 1, 7, 150)), whole((4, 150, 5)), {"bias": whole((4, 1, 5))}),
    "out with another axis": Call(A, B, {"out": whole((2, 21, 19))}),
    "vector on the left": Call(A[0], whole((3, 150, 5)), {"bias": whole((3, 1))}),
    "vector on the right": Call(A, B[:, 0], {"bias": whole(21)}),
    "two vectors": Call(whole(900), whole(900)),
    "axes": Call(
        whole((150, 2, 7)), whole((5, 150)), {"axes": [(2, 0), (1, 0), (2, 0)], "bias": whole(7)}
    ),
    "empty K": Call(A[:, :0], B[:0], {"bias": whole(19)}),
    "empty result": Call(A[:0], B),
}


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]
