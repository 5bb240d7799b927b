"""Seeded products with `reproducible=True`, through public names alone, so any release runs them.

`python products.py cpu=26 sim:sm_80=5` prints so many checksums for each device, by the gemmsmith
that it imports. The operands come from a hash, so they are the same on every machine.
"""

import hashlib
import itertools
import json
import math
import sys

import ml_dtypes  # noqa: F401  It gives NumPy the names of the narrow floats.
import numpy as np

import gemmsmith as gs

TYPES = (
    "float32", "float64", "float16", "bfloat16", "complex64", "int8", "complex128",
    "float8_e4m3fn", "int32", "float8_e5m2", "bool", "uint8", "int64",
)  # fmt: skip
FORMATS = (
    "q4_0", "int8", "nf4", "q6_k", "fp8", "int4", "q4_1", "q5_0", "q5_1", "q8_0", "q4_k", "q5_k",
)  # fmt: skip
SHAPES = (  # The batch, M, N and K.
    ((), 37, 45, 300),
    ((), 1, 70, 777),
    ((), 3, 2, 2100),
    ((9,), 4, 4, 4),
    ((), 67, 1, 530),
    ((2, 3), 5, 18, 33),
    ((), 130, 3, 7),
)
FUSED = (
    lambda draw, m, n: {},
    lambda draw, m, n: {"alpha": 0.3, "bias": draw((n,))},
    lambda draw, m, n: {"bias": draw((m, 1)), "epilogue": "relu"},
    lambda draw, m, n: {"epilogue": lambda x, y: x * y, "extras": (draw((m, n)),)},
)


def numbers(seed, shape, dtype):
    """Integers of 8 bits, or floats within (-1, 1) that use all of their type's bits."""
    dtype = np.dtype(dtype)
    if dtype.kind == "c":
        real, imag = (numbers((seed, part), shape, "float64") for part in range(2))
        return (real + 1j * imag).astype(dtype)
    stream = hashlib.shake_128(repr(seed).encode()).digest(8 * math.prod(shape))
    words = np.frombuffer(stream, "<i8").reshape(shape)
    if dtype.kind == "b":
        return words % 16 == 0
    return (words >> 56 if dtype.kind in "iu" else (words >> 11) / 2**52).astype(dtype)


def product(seed, device, shapes=SHAPES):
    """The name and result of one. The lengths of the tables are coprime, so seeds mix them all."""
    batch, m, n, k = shapes[seed % len(shapes)]
    kind = ("plain", "packed", "columns", "quantised", "grouped")[seed % 5]
    dtype = TYPES[seed % (4 if kind == "quantised" else len(TYPES))]
    dtype = "float32" if (kind, dtype) == ("quantised", "float64") else dtype
    draws = itertools.count()

    def draw(shape, dtype=dtype):
        return numbers((seed, next(draws)), shape, dtype)

    keywords = FUSED[seed // 3 % len(FUSED)](draw, m, n) if "float" in dtype else {}
    keywords |= {"reproducible": True, "device": device}
    a, b = draw((*batch, m, k)), draw((*batch, k, n))
    if kind == "packed" and device == "cpu":
        b = gs.pack(b)
    elif kind == "columns":
        b = b.mT.copy().mT
    elif kind == "quantised":
        kind, k = FORMATS[seed // 5 % len(FORMATS)], k + -k % 256
        a, b = draw((*batch, m, k)), gs.quantize(draw((n, k), "float32"), kind).T
    if kind == "grouped":
        sizes = [m // 3, 0, m - m // 3]
        result = gs.grouped_matmul(draw((m, k)), draw((3, k, n)), sizes, **keywords)
    else:
        result = gs.matmul(a, b, **keywords)
    return f"{seed} on {device}: {kind} {dtype} {result.shape}, K {k}", result


def checksum(result):
    return hashlib.sha256(result.tobytes()).hexdigest()[:16]


def checksums(count, device):
    return {name: checksum(x) for name, x in (product(seed, device) for seed in range(count))}


if __name__ == "__main__":
    counts = dict(argument.split("=") for argument in sys.argv[1:])
    print(json.dumps({x: checksums(int(count), x) for x, count in counts.items()}, indent=1))
