import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cpu import backend

PRODUCTS = [
    ("packed", 200, 130, 70),
    ("packed", 200, 130, 70),
    ("split_k", 5, 20, 9000),
    ("split_k", 5, 20, 9000),
    ("skinny", 5, 20, 90),
    ("naive", 3, 2, 4),
]


@pytest.mark.parametrize("threads", [1, 2, 9])
@pytest.mark.parametrize("most_shared_bytes", [backend.MOST_SHARED_BYTES, 1])
def test_one_launch_gives_the_bits_of_separate_ones(threads, most_shared_bytes, rng, monkeypatch):
    monkeypatch.setattr(backend, "MOST_SHARED_BYTES", most_shared_bytes)
    gs.set_num_threads(threads)
    calls, arrays, expected = [], [], []
    for kernel, m, n, k in PRODUCTS:
        a, b = (rng.standard_normal(shape, np.float32) for shape in ((m, k), (k, n)))
        plan = gs.plan(a, b, kernel=kernel, alpha=0.5)
        expected.append(plan(a, b))
        arrays.append((a, b, np.full((m, n), np.nan, np.float32)))
        calls.append((plan._prepared.executable, [x.ctypes.data for x in arrays[-1]]))

    backend.Cpu().run_all(calls, (0, 0, 0), (0.5,))
    for (_, _, out), result in zip(arrays, expected, strict=True):
        np.testing.assert_array_equal(out, result)


@pytest.mark.parametrize("threads", [2, 9])
def test_a_stage_never_starts_before_the_last_has_ended(threads, rng):
    """Each call's parts differ from those that the last left in the workspace."""
    gs.set_num_threads(threads)
    a, b = (rng.integers(-3, 4, shape).astype("f4") for shape in ((4, 40_001), (40_001, 16)))
    plan, expected = gs.plan(a, b, kernel="split_k", alpha=2.0), 2 * a @ b
    for _ in range(200):
        np.negative(a, out=a), np.negative(expected, out=expected)
        np.testing.assert_array_equal(plan(a, b), expected)
