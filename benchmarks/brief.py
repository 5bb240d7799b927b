"""Time brief products beside NumPy, where calls, planning and compiling cost more than arithmetic.

python benchmarks/brief.py [single] [growing] [grouped] [compiling]
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial

import numpy as np

import gemmsmith as gs

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def compare(name, ours, theirs, calls=200, rounds=30):
    np.testing.assert_allclose(ours(), theirs(), atol=1e-3)
    times = [[timeit.timeit(f, number=calls) for f in (ours, theirs)] for _ in range(rounds)]
    own, other = np.min(times, axis=0) / calls * 1e6
    print(f"{name:34} {own:9.2f} µs, NumPy {other:9.2f}: {other / own:.2f}")


def in_new_process(name, cache):
    environment = os.environ | {"GEMMSMITH_CACHE_DIR": cache}
    command = [sys.executable, __file__, name]
    return float(subprocess.run(command, env=environment, check=True, stdout=-1).stdout)


def single():
    shapes = [((n, n), (n, n)) for n in (8, 20, 32, 48, 64, 80, 100)] + [((90, 90), (90,))]
    for left, right in shapes:
        a, b = normal(*left), normal(*right)
        compare(f"{left} @ {right}", partial(gs.matmul, a, b), partial(np.matmul, a, b))


def attend(matmul, heads=12, width=64):
    """Seconds for one pass over growing lengths."""
    q = normal(heads, 1, width)
    pairs = [(normal(heads, width, n), normal(heads, n, width)) for n in range(1, 301)]
    start = time.perf_counter()
    for keys, values in pairs:
        matmul(matmul(q, keys), values)
    return time.perf_counter() - start


def first_pass(matmul):
    matmul(normal(2, 2), normal(2, 2))
    return attend(matmul)


def known_kind(matmul):
    attend(matmul, heads=11, width=72)
    return attend(matmul)


def growing():
    for f in (first_pass, known_kind):
        with tempfile.TemporaryDirectory() as cache:
            children = [f"{f.__name__} {library}" for library in ("gemmsmith", "numpy")]
            times = [[in_new_process(x, cache) for x in children] for _ in range(6)]
        own, other = np.median(times[1:], axis=0) * 1e3
        name = f"300 growing lengths, {f.__name__}"
        print(f"{name:34} {own:9.2f} ms, NumPy {other:9.2f}: {other / own:.2f}")


def grouped():
    x, weights = normal(8, 256), normal(256, 256, 256)
    routings = [np.bincount(rng.integers(256, size=8), minlength=256) for _ in range(50)]

    def by_numpy(x, weights, sizes):
        out, row = np.empty((8, 256), np.float32), 0
        for group in np.flatnonzero(sizes).tolist():
            rows = slice(row, row := row + sizes[group])
            np.matmul(x[rows], weights[group], out=out[rows])
        return out

    def over(some, multiply):
        return lambda: [multiply(x, weights, sizes) for sizes in some]

    for name, some in (("one routing", routings[:1] * 50), ("50 routings", routings)):
        contenders = over(some, gs.grouped_matmul), over(some, by_numpy)
        compare(f"8 rows, 256 experts, {name}", *contenders, calls=1)


def first_call():
    a = normal(20, 20)
    start = time.perf_counter()
    gs.matmul(a, a.copy())
    return time.perf_counter() - start


def small_shapes():
    for m, n, k in rng.integers(1, 129, (100, 3)):
        gs.matmul(normal(m, k), normal(k, n))
    return len(os.listdir(os.environ["GEMMSMITH_CACHE_DIR"]))


def compiling():
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (in_new_process("_first", cache) for _ in range(2))
    print(f"The first call takes {cold:.3f} s, and {warm:.3f} s with its kernel on disk")
    with tempfile.TemporaryDirectory() as cache:
        count = in_new_process("_shapes", cache)
    print(f"100 shapes with sides up to 128 compile {count:.0f} functions")


MODES = {f.__name__: f for f in (single, growing, grouped, compiling)}
CHILDREN = {"_first": first_call, "_shapes": small_shapes} | {
    f"{f.__name__} {library.__name__}": partial(f, library.matmul)
    for f in (first_pass, known_kind)
    for library in (gs, np)
}

if __name__ == "__main__":
    for mode in sys.argv[1:] or MODES:
        print(CHILDREN[mode]()) if mode in CHILDREN else MODES[mode]()
