"""What `naive`, `small` and `simt` have in common: every type and layout, and one order of sums."""

import itertools
import mmap

import numpy as np
import pytest
from support.operands import DTYPES, LAYOUTS, laid_out, random_array
from support.reference import check_product

import gemmsmith as gs
from gemmsmith.cuda.simulated import simulate

DEVICE = "sim:sm_80"
FAMILIES = ("naive", "small", "simt")
pytestmark = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_every_type_each_in_other_layouts(family, rng):
    layouts = itertools.cycle(LAYOUTS)
    for dtype in DTYPES:
        a = random_array(rng, (7, 19), dtype, next(layouts))
        b = random_array(rng, (19, 6), dtype, next(layouts))
        out = random_array(rng, (7, 6), gs.plan(a, b)._prepared.result.dtype, next(layouts))
        check_product(a, b, out, device=DEVICE, kernel=family)


def test_batches_broadcast_and_permuted(family, rng):
    a = random_array(rng, (3, 2, 1, 5, 4), "float32").transpose(1, 0, 2, 3, 4)
    b = random_array(rng, (3, 4, 4, 8), "float32")
    check_product(a, b, device="sim:sm_90", kernel=family)


def test_no_depth_gives_zeros(family):
    out = np.full((3, 2, 3), np.nan)
    gs.matmul(np.ones((3, 2, 0)), np.ones((3, 0, 3)), out, device=DEVICE, kernel=family)
    np.testing.assert_array_equal(out, 0)


def test_an_infinity_reaches_only_its_own_row(family):
    a, b = np.ones((5, 3), "f4"), np.ones((3, 5), "f4")
    a[4, 2], b[2, 0] = np.inf, 0
    expected = np.full((5, 5), 3, "f4")
    expected[:, 0], expected[4] = 2, [np.nan, *[np.inf] * 4]
    np.testing.assert_array_equal(gs.matmul(a, b, device=DEVICE, kernel=family), expected)


def test_the_epilogue_is_fused(family, rng):
    a, b, out, bias = (rng.integers(-4, 5, s).astype("f4") for s in ((9, 5), (5, 6), (9, 6), 6))
    expected = np.maximum(0.5 * (a @ b) - 2 * out + bias, 0)
    keywords = {"alpha": 0.5, "beta": -2, "bias": bias, "epilogue": "relu"}
    gs.matmul(a, b, out, device=DEVICE, kernel=family, **keywords)
    np.testing.assert_array_equal(out, expected)


def test_an_explicit_precision_rounds_the_operands(family):
    levels = gs.Levels("float32", "float16", "float16")
    precision = gs.Precision(levels, levels, gs.Levels(*["float32"] * 3))
    a, b = np.array([[1024.5]], "f4"), np.ones((1, 1), "f4")
    assert gs.matmul(a, b, device=DEVICE, kernel=family, precision=precision) == 1024
    assert gs.matmul(a, b, device=DEVICE, kernel=family) == 1024.5


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_reproducible_bits_are_the_cpus(family, dtype, rng):
    k = 70 if family == "small" else 530
    a, b = random_array(rng, (6, k), dtype), random_array(rng, (k, 5), dtype, "col")
    a[0], b[:, 0] = -1e-30, 1e-30  # a sum that underflows to -0.0
    expected = gs.matmul(a, b, reproducible=True, kernel="naive") + 0  # a GPU gives +0.0
    out = laid_out(np.zeros_like(expected), "col")
    gs.matmul(a, b, out, device=DEVICE, kernel=family, reproducible=True)
    assert out.tobytes() == expected.tobytes()


def untouched(shape, dtype):
    """Zeros that cost no memory until they are written."""
    nbytes = np.prod(shape) * np.dtype(dtype).itemsize
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    return np.ndarray(shape, dtype, memory)


def run_blocks(a, b, out, family, blocks):
    executable = gs.plan(a, b, out, device=DEVICE, kernel=family)._prepared.executable
    addresses = [x.ctypes.data for x in (a, b, out)]
    simulate(executable.problem, executable.schedule, addresses, blocks=blocks)


@pytest.mark.parametrize("batch", [65535, 65536, 65537])
def test_the_last_of_a_long_batch(family, batch, rng):
    a, b = (rng.integers(1, 9, (batch, *shape)).astype("f4") for shape in ((3, 2), (2, 1)))
    out = np.zeros((batch, 3, 1), "f4")
    run_blocks(a, b, out, family, [0, -2, -1])
    np.testing.assert_array_equal(out[[0, -1]], a[[0, -1]] @ b[[0, -1]])


def test_a_result_past_2_to_the_31(family, rng):
    a, b = (rng.integers(1, 9, (8209, *shape)).astype("f4") for shape in ((512, 1), (1, 512)))
    out = untouched((8209, 512, 512), "f4")
    run_blocks(a, b, out, family, [-1])
    np.testing.assert_array_equal(out[-1, -1, -64:], a[-1, -1] * b[-1, 0, -64:])


def test_operands_whose_rows_are_far_apart(family, rng):
    a, b = untouched((3, 2**30), "f4")[:, :3], untouched((3, 2**30), "f4")[:, :4]
    a[...], b[...] = rng.standard_normal((3, 3)), rng.standard_normal((3, 4))
    check_product(a, b, device=DEVICE, kernel=family)
