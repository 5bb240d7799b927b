import numpy as np
import pytest
from support.devices import serves
from support.emulated import multiply_on_neon, needs_qemu
from support.guard import SIDES, guarded
from support.operands import random_array, random_values
from support.reference import assert_product, check_product

import gemmsmith as gs
from gemmsmith.cpu import target

KERNEL = "small/lengthwise transposed"


def folding(a, b, out=None):
    """The name of the folded kernel, whichever way round it serves."""
    return "small/folded" if serves(a, b, out, kernel="small/folded") else "small/folded transposed"


@pytest.mark.parametrize(
    ("n", "depths", "dtype", "layout"),
    [
        (1, (17, 20), "complex64", "row"),
        (3, (9, 12), "complex128", "swapped"),
        (2, (15, 16), "float64", "padded"),
        (5, (29, 32), "float32", "offset"),
        (4, (25, 27), "float16", "row"),
        (2, (25, 27), "int8", "row"),
        (1, (57, 63), "bool", "row"),
    ],
)
def test_short_rows_are_folded_within_their_arrays(n, depths, dtype, layout, rng):
    gs.set_num_threads(3)
    keywords = {"dtype": "int32"} if dtype == "int8" else {}
    for m, k in zip((17, 4099), depths, strict=True):
        a = guarded(random_values(rng, (2, m, k), dtype), "end", layout)
        b = guarded(random_values(rng, (2, k, n), dtype), "end")
        out = guarded(np.zeros((2, m, n), keywords.get("dtype", dtype)), "end")
        check_product(a, b, out, kernel=folding(a, b), **keywords)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_batch_of_dots(dtype, rng):
    a, b = (guarded(random_values(rng, s, dtype), "end") for s in ((301, 1, 13), (301, 13, 1)))
    check_product(a, b, kernel=folding(a, b))


def test_an_infinity_stays_in_its_own_short_row():
    a, b = np.ones((40, 19), np.float32), np.zeros(19, np.float32)
    a[7, 0] = np.inf
    assert np.flatnonzero(gs.matmul(a, b, kernel=folding(a, b))).tolist() == [7]


@pytest.mark.parametrize(
    ("n", "k", "dtype", "layout"),
    [
        (1, 3, "float32", "row"),
        (1, 2, "float32", "padded"),
        (6, 7, "float32", "step2"),
        (5, 12, "float64", "row"),
        (4, 16, "float64", "col"),
        (3, 5, "complex64", "swapped"),
        (2, 1, "complex128", "padded"),
        (3, 3, "float16", "unaligned"),
        (2, 4, "int64", "reversed"),
        (3, 2, "bool", "row"),
        (2, 0, "int8", "row"),
    ],
)
def test_points_are_read_and_written_within_their_arrays(n, k, dtype, layout, rng):
    gs.set_num_threads(3)
    b = random_array(rng, (k, n), dtype)
    for m in (17, 64, 4099):
        a, like = random_values(rng, (2, m, k), dtype), np.zeros((2, m, n), dtype)
        for side in SIDES:
            points, out = guarded(a, side, layout), guarded(like, side)
            check_product(points, np.stack([b, b]), out, kernel=KERNEL)


def test_gaps_in_the_result_are_left_alone(rng):
    a, b = random_array(rng, (100, 3), "float32"), random_array(rng, (3, 3), "float32")
    wider = np.full((100, 4), np.nan, np.float32)
    check_product(a, b, wider[:, :3], kernel=KERNEL)
    assert np.isnan(wider[:, 3]).all()


def test_an_epilogue_and_the_reproducible_order(rng):
    a, b = random_array(rng, (1001, 5), "float32"), random_array(rng, (5, 3), "float32")
    bias, before = (random_values(rng, shape, "float32") for shape in ((3,), (1001, 3)))
    keywords = {"beta": 2.0, "bias": bias, "epilogue": "relu", "reproducible": True}
    ours, naive = (gs.matmul(a, b, before.copy(), kernel=x, **keywords) for x in (KERNEL, "naive"))
    np.testing.assert_array_equal(ours, naive)


@pytest.mark.parametrize("name", ["sse2", "avx2"])
def test_lesser_instruction_sets(name, rng):
    if not target.runs_here(target.NAMED[name]):
        pytest.skip(f"{name} does not run here")
    with target.forced(name):
        for n, k, dtype in ((3, 6, "float32"), (6, 5, "float64")):
            a = guarded(random_values(rng, (203, k), dtype), "end")
            check_product(a, random_array(rng, (k, n), dtype), kernel=KERNEL)
        a, b = random_array(rng, (203, 13), "complex64"), random_array(rng, (13, 2), "complex64")
        check_product(guarded(a, "end"), b, kernel=folding(a, b))


@needs_qemu
def test_neon(rng, tmp_path):
    a, b = random_array(rng, (203, 6), "float32"), random_array(rng, (6, 3), "float32")
    assert_product(multiply_on_neon(a, b, tmp_path, kernel=KERNEL, threads=3), a, b)
