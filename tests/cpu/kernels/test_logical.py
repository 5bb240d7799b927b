import mmap

import numpy as np
import pytest
from support.emulated import multiply_on_neon, needs_qemu
from support.guard import guarded, guarded_bytes

import gemmsmith as gs
from gemmsmith.cpu import target

CASES = [
    ((70, 130, 3001), "row", "row"),
    ((130, 5, 3001), "col", "col"),
    ((2, 3, 5, 9001), "row", "col"),
    ((3, 9, 700), "reversed", "step2"),
]


def check(shape, a_layout, b_layout, rng):
    """With every sum true, with the last alone false, and with few true."""
    *batch, m, n, k = shape
    for density, has_a_false_sum in ((0.5, False), (0.5, True), (0.01, False)):
        a, b = (rng.random((*batch, *sides)) < density for sides in ((m, k), (k, n)))
        if has_a_false_sum:
            a.reshape(-1, k)[-1] &= ~b.reshape(-1, k, n)[-1, :, -1]
        expected = a.astype(np.float32) @ b.astype(np.float32) > 0
        out = guarded(~expected, "end")
        gs.matmul(guarded(a, "end", a_layout), guarded(b, "end", b_layout), out, kernel="logical")
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.parametrize("case", CASES)
def test_settled_and_unsettled_products(case, threads, rng):
    gs.set_num_threads(threads)
    check(*case, rng)


def test_a_true_sum_reads_no_further():
    page = guarded_bytes(mmap.PAGESIZE, "end").view(bool)
    page[-300] = True
    beyond_the_page = np.lib.stride_tricks.as_strided(page, (10**7,))
    assert gs.matmul(beyond_the_page, beyond_the_page)


def test_any_byte_but_zero_is_true():
    a, b = (np.full(100_000, byte, np.uint8).view(bool) for byte in (2, 4))
    assert gs.matmul(a, b, kernel="logical").view(np.uint8) == 1


def test_a_settled_product_has_its_epilogue():
    a, mask = np.ones((3, 5000), bool), np.eye(3, dtype=bool)
    result = gs.matmul(a, a.T.copy(), epilogue=lambda x, y: x & y, extras=(mask,), kernel="logical")
    np.testing.assert_array_equal(result, mask)


@pytest.mark.parametrize("name", ["sse2", "avx2"])
def test_lesser_instruction_sets(name, rng):
    if not target.runs_here(target.NAMED[name]):
        pytest.skip(f"{name} does not run here")
    with target.forced(name):
        check(*CASES[0 if name == "avx2" else 2], rng)


@needs_qemu
def test_neon(rng, tmp_path):
    a, b = rng.random((5, 900)) < 0.5, rng.random((900, 21)) < 0.5
    for rows in (a, a & (np.arange(5) < 4)[:, None]):
        found = multiply_on_neon(rows, b, tmp_path, kernel="logical", threads=3)
        np.testing.assert_array_equal(found, rows @ b)
