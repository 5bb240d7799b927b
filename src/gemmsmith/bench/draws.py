"""Random products, with the shapes, types and layouts that programs really have."""

from __future__ import annotations

import math
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmsmith import dtypes
from gemmsmith.bench.cases import Case
from gemmsmith.bench.operands import Operands, random_array

# Each table gives how often its keys are drawn.
TYPES = {
    **{"float32": 36, "float64": 36, "complex64": 7, "complex128": 7},
    **{"float16": 3, "int32": 3, "int64": 4, "bool": 4},
}
LAYOUTS = {"row": 58, "col": 22, "fortran": 5, "padded": 7, "step2": 4, "reversed": 2, "same": 2}
BATCH_RANKS = {0: 64, 1: 24, 2: 10, 3: 2}
SIDES = {"one": (1, 1), "few": (1, 4), "small": (2, 32), "any": (2, 2048), "long": (1000, 2**21)}
KINDS = {  # The sides M, N and K.
    "any any any": 30,
    "small small small": 14,
    "any one any": 9,
    "one any any": 7,
    "one one any": 3,
    "one one long": 2,
    "any any one": 4,
    "any any few": 5,
    "small any any": 6,
    "any small any": 5,
    "long small small": 4,
    "long one small": 4,
    "small long small": 2,
    "one long small": 2,
    "small small long": 3,
}
MOST_BYTES = 24 << 20
MOST_PRODUCTS = 2e8
MOST_LOOPED_PRODUCTS = 4e6
"""For the types that NumPy multiplies without BLAS."""


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    layout: str
    """Beyond a `Case`'s: "fortran" reverses the order of all axes, "padded" has rows a power of two
    apart, and "same" repeats one entry of the first axis with a stride of 0."""

    def __str__(self) -> str:
        return f"{self.shape} {self.layout}".removesuffix(" row")

    @property
    def stored(self) -> tuple[int, ...]:
        """The shape of the array in C order of which it is a view."""
        *outer, last = shape = self.shape
        return {
            "col": (*shape[:-2], *shape[-2:][::-1]),
            "fortran": shape[::-1],
            "padded": (*outer, 1 << last.bit_length()),
            "step2": (*outer, 2 * last),
            "same": (1, *shape[1:]),
        }.get(self.layout, shape)

    def view(self, stored: NDArray[Any]) -> NDArray[Any]:
        match self.layout:
            case "col" if stored.ndim > 1:
                return stored.mT
            case "fortran":
                return stored.T
            case "step2":
                return stored[..., ::2]
            case "reversed":
                return stored[::-1]
            case "same":
                return np.broadcast_to(stored, self.shape)
        return stored[..., : self.shape[-1]]


@dataclass(frozen=True)
class Draw:
    case: Case
    """Its sizes, with the batch's axes as one."""
    a: Operand
    b: Operand

    def arrays(self) -> tuple[NDArray[Any], NDArray[Any]]:
        rng = np.random.default_rng(0)
        a, b = (
            x.view(random_array(self.case, rng, x.stored, self.case.dtype, period))
            for x, period in ((self.a, 100_003), (self.b, 99_991))
        )
        return a, b

    def as_case(self, a: NDArray[Any], b: NDArray[Any]) -> Operands:
        """Its arrays in the shapes of its case."""
        case, batch = self.case, np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        sides = (a, (case.m, case.k)), (b if b.ndim > 1 else b[:, None], (case.k, case.n))
        return Operands(*(np.broadcast_to(x, batch + s).reshape(-1, *s) for x, s in sides))


def draw(seed: int, number: int) -> Draw:
    """One of a seed's products. It does not depend on how many others are drawn."""
    rng = Random(f"{seed} {number}")
    dtype = dtypes.of(_pick(rng, TYPES))
    has_blas = dtype.kind in ("float", "complex") and dtype.itemsize > 2
    most = MOST_PRODUCTS * 4 / dtype.itemsize if has_blas else MOST_LOOPED_PRODUCTS
    density = rng.choice((0.02, 0.5)) if dtype is dtypes.bool_ else None
    kind, rank = _pick(rng, KINDS).split(), _pick(rng, BATCH_RANKS)
    while True:
        m, n, k = (_size(rng, *SIDES[side]) for side in kind)
        if len(set(kind)) == 1 and rng.random() < 0.3:
            n = k = m
        batch = tuple(_size(rng, 2, round(30_000 ** (1 / rank))) for _ in range(rank))
        a, b = _operands(rng, batch, m, n, k)
        count = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
        case = Case(name=f"{a} @ {b}", dtype=dtype, batch=count, m=m, n=n, k=k, density=density)
        if case.traffic <= MOST_BYTES and count * m * n * k <= most:
            return Draw(case, a, b)


def _operands(rng: Random, batch: tuple[int, ...], m: int, n: int, k: int) -> list[Operand]:
    batches = [batch, batch]
    if rng.random() < 0.4:  # One operand is broadcast, along every axis or some.
        partly = tuple(rng.choice((1, length)) for length in batch)
        batches[rng.random() < 0.7] = rng.choice(((), (), partly))
    shapes = [(*batches[0], m, k), (*batches[1], k, n)]
    for index, side in enumerate((m, n)):
        if side == 1 and not batches[index] and rng.random() < 0.8:
            shapes[index] = (k,)
    return [Operand(shape, _pick(rng, LAYOUTS)) for shape in shapes]


def _size(rng: Random, low: int, high: int) -> int:
    """Every octave is as likely as any other, and a third of sizes are powers of two."""
    exponent = rng.uniform(math.log2(low), math.log2(high))
    return round(2 ** (round(exponent) if rng.random() < 1 / 3 else exponent))


def _pick(rng: Random, weights: dict[Any, int]) -> Any:
    return rng.choices(list(weights), list(weights.values()))[0]
