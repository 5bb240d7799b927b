"""The kernels of `direct` and `fitted`, on shapes that reach each of their edges."""

import numpy as np
import pytest
from support.emulated import multiply_on_neon, needs_qemu
from support.guard import SIDES, guarded
from support.operands import random_array, random_values
from support.reference import assert_product, check_product

import gemmsmith as gs
from gemmsmith.cpu import target

ROWS, DOTS = "fitted/by_rows", "fitted/by_dots"


def check_guarded(kernel, shape, dtype, layout, rng):
    m, n, k = shape
    a, b = random_values(rng, (m, k), dtype), random_values(rng, (k, n), dtype)
    for side in SIDES:
        out = guarded(np.zeros((m, n), dtype), side)
        check_product(guarded(a, side), guarded(b, side, layout), out, kernel=kernel)


@pytest.mark.parametrize(
    ("kernel", "m"), [("direct", 1), ("direct", 7), ("direct", 13), (ROWS, 2), (ROWS, 40)]
)
def test_columns_that_are_computed_twice_are_summed_once(kernel, m, rng):
    """K has two blocks, and the last vector of a tile overlaps its neighbour by any amount."""
    a, b = (rng.integers(-3, 4, s).astype("f4") for s in ((m, 300), (300, 140)))
    for n in range(2, 141):
        padded = np.full((m, n + 1), np.nan, "f4")
        gs.matmul(a, b[:, :n], padded[:, :n], kernel=kernel)
        np.testing.assert_array_equal(padded[:, :n], a @ b[:, :n])
        assert np.isnan(padded[:, n]).all()


CASES = [
    (ROWS, (13, 59, 270), "float32", "row"),
    (ROWS, (9, 2100, 3), "float64", "step2"),
    (ROWS, (5, 27, 33), "complex64", "row"),
    (DOTS, (1, 1, 20_001), "float32", "row"),
    (DOTS, (9, 3, 4500), "float32", "row"),
    (DOTS, (4, 2, 1001), "complex128", "row"),
    (DOTS, (2, 139, 301), "float64", "col"),
    (DOTS, (3, 5, 77), "int16", "col"),
]


@pytest.mark.parametrize(("kernel", "shape", "dtype", "layout"), CASES)
def test_nothing_past_an_array_is_touched(kernel, shape, dtype, layout, rng):
    check_guarded(kernel, shape, dtype, layout, rng)


@pytest.mark.parametrize(
    ("kernel", "shape"), [(ROWS, (2, 1301, 491)), (ROWS, (9, 9001, 5)), (DOTS, (1, 139, 5001))]
)
def test_threads_change_no_bit(kernel, shape, rng):
    m, n, k = shape
    a = random_array(rng, (m, k), "float32")
    b = random_array(rng, (k, n), "float32", "col" if kernel == DOTS else "row")
    results = []
    for threads in (1, 2, 7, 64):
        gs.set_num_threads(threads)
        results.append(gs.matmul(a, b, kernel=kernel))
    assert_product(results[0], a, b)
    assert len({x.tobytes() for x in results}) == 1


def test_a_long_dot_loses_no_ones():
    ones = np.broadcast_to(np.float32(1), 1 << 25)
    assert gs.matmul(ones, ones, kernel=DOTS) == 1 << 25


@pytest.mark.parametrize("name", ["sse2", "avx2"])
def test_lesser_instruction_sets(name, rng):
    if not target.runs_here(target.NAMED[name]):
        pytest.skip(f"{name} does not run here")
    with target.forced(name):
        for case in (CASES[0], CASES[4], CASES[5], ("direct", (13, 29, 9), "float64", "row")):
            check_guarded(*case, rng)


@needs_qemu
@pytest.mark.parametrize(("kernel", "n"), [(ROWS, 27), (DOTS, 3)])
def test_neon(kernel, n, rng, tmp_path):
    a, b = random_array(rng, (13, 1101), "float32"), random_array(rng, (1101, n), "float32")
    assert_product(multiply_on_neon(a, b, tmp_path, kernel=kernel, threads=3), a, b)
