"""Time symmetric products, and a product whose `a` is transposed.

python benchmarks/symmetric.py [type | transposed ...] [--shapes 500x500 16x200x64 ...]

Types that BLAS has are compared with the better of NumPy, which calls syrk, and PyTorch. The others
are compared with our own product of x and a copy of it. A ratio is the peer's time over ours.
"""

import argparse
from functools import partial

import numpy as np
import torch
from timing import best_of_round

import gemmsmith as gs

BLAS_TYPES = ("float32", "float64", "complex64", "complex128")
TYPES = (*BLAS_TYPES, "float16", "int8", "int16", "int32", "int64")
SHAPES = ("500x500", "1000x1000", "3000x100", "5000x500", "20000x500", "100000x20", "64x4096")
PAUSE, ROUND = 0.12, 0.03
"""Seconds. In the pause, the last library's threads stop spinning."""
rng = np.random.default_rng(0)


def random(shape, dtype):
    values = rng.uniform(-100, 100, shape) if dtype[0] == "i" else rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if dtype[0] == "c" else values).astype(dtype)


def compare(name, calls, rounds):
    """The first call is ours."""
    found, *others = (np.asarray(call())[..., ::37, :].astype(complex) for call in calls.values())
    for expected in others:
        assert np.abs(found - expected).max() <= 2e-3 * np.abs(expected).max(), name
    pause = PAUSE if "NumPy" in calls else 0
    times = [[best_of_round(call, ROUND, pause) for call in calls.values()] for _ in range(rounds)]
    ours, *theirs = np.min(times, axis=0)
    peer, best = list(calls)[1 + np.argmin(theirs)], min(theirs)
    print(f"{name:34} {ours * 1e3:9.3f} {best * 1e3:9.3f} {best / ours:6.2f}  {peer}", flush=True)


def with_libraries(a, b):
    return {
        "ours": partial(gs.matmul, a, b),
        "NumPy": partial(np.matmul, a, b),
        "PyTorch": partial(torch.matmul, torch.from_numpy(a), torch.from_numpy(b)),
    }


def symmetric(dtype, shape, arguments):
    x = random(tuple(map(int, shape.split("x"))), dtype)
    for name, a, copy in (("x.T @ x", x.mT, x.copy()), ("x @ x.T", x, x.copy().mT)):
        if a[..., 0].nbytes * a.shape[-2] <= arguments.megabytes << 20:
            own = {"ours": partial(gs.matmul, a, a.mT), "a copy": partial(gs.matmul, a, copy)}
            calls = with_libraries(a, a.mT) if dtype in BLAS_TYPES else own
            compare(f"{name} {dtype} {shape}", calls, arguments.rounds)


def transposed(rounds):
    """The time depends on the pages that the arrays get, so they are allocated several times."""
    pairs = [[random((1024, 1024), "float32") for _ in "ab"] for _ in range(4)]
    for a, b in pairs:
        compare("a.T @ b float32 1024x1024", with_libraries(a.T, b), rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", default=(*TYPES, "transposed"))
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="of x")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--megabytes", type=int, default=100, help="skip larger results")
    arguments = parser.parse_args()
    print(f"{'milliseconds':34} {'ours':>9} {'peer':>9} {'ratio':>6}")
    for dtype in arguments.types:
        if dtype == "transposed":
            transposed(arguments.rounds)
            continue
        for shape in arguments.shapes:
            symmetric(dtype, shape, arguments)


if __name__ == "__main__":
    main()
