"""Time `precision="fast"` beside the strict product, NumPy and PyTorch, and compare their errors.

python benchmarks/fast.py [type:MxNxK | type:side ...]

A ratio is the other's time over ours. Integers have no peer that is worth the wait.
"""

import argparse
from functools import partial

import numpy as np
import torch
from timing import best_of_round

import gemmsmith as gs

CASES = [
    *(f"{x}:{side}" for x in ("float32", "float64") for side in (2048, 3000, 4096)),
    "float32:2500x4097x3000",
    *(f"{x}:{side}" for x in ("complex64", "complex128") for side in (1024, 2048)),
    "int32:2048",
    "int64:2048",
]
PAUSE = 0.15
"""Seconds, in which the last library's threads stop spinning."""
ROUND = 0.25
CHECKED = 97
"""One row in so many is checked."""
rng = np.random.default_rng(0)


def random(shape, dtype):
    if dtype.kind == "i":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    parts = rng.standard_normal((*shape, 1 + (dtype.kind == "c")), np.finfo(dtype).dtype)
    return parts.view(dtype).reshape(shape)


def errors(a, b, results):
    """Norm-wise, on a grid of the elements."""
    dtype = a.dtype if a.dtype.kind == "i" else np.result_type(a.dtype, np.longdouble)
    exact = a[::CHECKED].astype(dtype) @ b[:, ::CHECKED].astype(dtype)
    found = [
        np.linalg.norm(x[::CHECKED, ::CHECKED] - exact) / np.linalg.norm(exact) for x in results
    ]
    assert max(found) <= (0 if a.dtype.kind == "i" else 100 * np.finfo(a.dtype).eps)
    return found


def compare(case, rounds):
    name, shape = case.split(":")
    dtype, (m, n, k, *_) = np.dtype(name), 3 * list(map(int, shape.split("x")))
    a, b = random((m, k), dtype), random((k, n), dtype)
    fast, strict = gs.plan(a, b, precision="fast"), gs.plan(a, b, kernel="packed/packed")
    calls = [partial(fast, a, b), partial(strict, a, b)]
    error, strict_error = errors(a, b, (call() for call in calls))
    if dtype.kind != "i":
        calls += partial(np.matmul, a, b), partial(torch.matmul, *map(torch.from_numpy, (a, b)))

    times = [[best_of_round(call, ROUND, PAUSE) for call in calls] for _ in range(rounds)]
    ours, plain, *peers = np.min(times, axis=0)
    ratios = f"{plain / ours:6.2f} {min(peers, default=np.nan) / ours:6.2f}"
    lines = str(fast).splitlines()
    method = next((x.split("products")[1].strip() for x in lines if "fewer products" in x), "")
    print(f"{case:24} {ours * 1e3:7.1f} {ratios} {error:8.1e} {strict_error:8.1e}  {method}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(f"{'':24} {'ms':>7} {'strict':>6} {'peers':>6} {'error':>8} {'strict':>8}")
    for case in arguments.cases:
        compare(case, arguments.rounds)


if __name__ == "__main__":
    main()
