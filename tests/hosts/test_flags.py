"""`numpy.errstate` hears of a product's floating-point exceptions, and of no others."""

import numpy as np
import pytest

import gemmsmith as gs

DOT_REPORTS = np.lib.NumpyVersion(np.__version__) >= "2.3.0"
CAUSES = {"overflow": (1e30, 1e30), "underflow": (1e-30, 1e-30), "invalid": (np.inf, 0)}


@pytest.mark.parametrize("name", CAUSES)
def test_whichever_thread_meets_it(two_threads, name):
    with gs.enable(everything=True) as report, np.errstate(all="raise"):
        for place in range(0, 320, 20):
            a, b = np.ones((2, 320, 320), "f4")
            a[place], b[:, -place] = CAUSES[name]
            with pytest.raises(FloatingPointError, match=f"{name}.* in matmul"):
                a @ b
    assert report.taken == 16


def test_one_in_an_early_part_of_the_batch_is_kept():
    a = np.ones((4, 3, 5, 5), "f4").swapaxes(0, 1)
    a[0, 0] = 1e30
    with gs.enable(everything=True) as report, pytest.warns(RuntimeWarning, match="overflow"):
        a @ a.copy()
    assert report.taken > 1


def test_a_sum_too_large_for_float16():
    a = np.full((20, 20), 100, "f2")
    with gs.enable(everything=True), pytest.warns(RuntimeWarning, match="overflow"):
        a @ a


def test_dot_warns_as_numpy_does_and_names_the_programs_line(recwarn):
    a = np.full((20, 20), 1e30, "f4")
    with gs.enable(everything=True):
        np.dot(a, a), np.einsum("ij,jk", a, a)
    found = [(str(x.message), x.filename) for x in recwarn]
    assert found == [("overflow encountered in dot", __file__)] * DOT_REPORTS


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize(
    "shape", [(1, 5, 7, 3), (1, 131, 77, 301), (1, 3, 999, 301), (999, 3, 3, 3)]
)
def test_spare_lanes_raise_none(dtype, shape):
    count, m, n, k = shape
    a, b = np.ones((count, m, k), dtype), np.ones((count, k, n), dtype)
    with gs.enable(everything=True), np.errstate(all="raise"):
        assert ((a @ b) == k).all()
        assert np.isposinf((a * np.inf) @ b).all() and np.isposinf(a @ (b * np.inf)).all()
