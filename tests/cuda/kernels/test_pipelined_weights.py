"""Quantised weights and grouped products on the `pipelined` family."""

import numpy as np
import pytest
from support.operands import random_array
from support.reference import assert_product

import gemmsmith as gs
from gemmsmith import dtypes
from gemmsmith.quant.formats import NAMES

SMALLEST = {"device": "sim:sm_80", "kernel": "pipelined/64x64x3"}


@pytest.fixture
def rng():
    return np.random.default_rng(6)


def check(x, q, **keywords):
    """The weights are rounded once, to the activations' type, and the plan says so."""
    plan = gs.plan(x, q.T, **keywords)
    result = plan(x, q.T)
    assert plan.kernel == "pipelined" and result.dtype == x.dtype
    assert plan.precision.rhs.register is plan.precision.lhs.register
    assert "gemmsmith_copy" not in plan.source()
    assert_product(result, x, q.dequantize().astype(x.dtype).mT, **keywords)
    return plan


@pytest.mark.parametrize("format", NAMES)
def test_every_format_decodes_exactly(rng, format):
    q = gs.quantize(random_array(rng, (72, 256), "float32"), format)
    picks = np.eye(256, dtype=np.float16)[rng.permutation(256)[:64]]
    plan = gs.plan(picks, q.T, **SMALLEST)
    expected = q.dequantize().astype(np.float16).T[picks.argmax(axis=1)]
    np.testing.assert_array_equal(plan(picks, q.T), expected)
    assert plan.report.bank_conflicts == 0


@pytest.mark.parametrize(
    ("dtype", "mode", "arch", "tiling", "format"),
    [
        ("float16", "strict", 90, "256x64x3", "q4_0"),
        ("bfloat16", "strict", 80, "128x128x3", "q5_k"),
        ("float16", "strict", 89, "32x32x3", "q4_k"),
        ("float16", "strict", 80, "64x32x3", "nf4"),
        ("bfloat16", "strict", 89, "128x64x3", "int4"),
        ("float16", "strict", 75, "128x128x2", "q6_k"),
        ("float32", "tf32", 80, "64x64x3", "q6_k"),
        ("float32", "tf32", 90, "256x64x3", "q5_1"),
        ("float32", "tf32", 90, "32x32x3", "fp8"),
        ("float32", "flex32", 80, "64x64x2", "q8_0"),
    ],
)
def test_types_and_tilings(rng, dtype, mode, arch, tiling, format):
    rows, columns, _ = map(int, tiling.split("x"))
    q = gs.quantize(random_array(rng, (columns + 5, 256 if rows > 64 else 1024), "float32"), format)
    x = random_array(rng, (rows, q.shape[1]), dtype)
    check(x, q, precision=mode, device=f"sim:sm_{arch}", kernel=f"pipelined/{tiling}")


@pytest.mark.parametrize(("format", "k"), [("q4_0", 32), ("q4_0", 96), ("int8", 40), ("int8", 328)])
def test_k_that_ends_inside_a_stage(rng, format, k):
    q = gs.quantize(random_array(rng, (19, k), "float32"), format)
    check(random_array(rng, (33, k), "float16"), q, **SMALLEST)


def test_weights_on_the_left(rng):
    q = gs.quantize(random_array(rng, (70, 128), "float32"), "q4_1")
    x = random_array(rng, (128, 40), "float16")
    plan = gs.plan(q, x, **SMALLEST)
    assert_product(plan(q, x), q.dequantize().astype(x.dtype), x)


def test_a_batch_of_weights(rng):
    q = gs.quantize(random_array(rng, (3, 24, 64), "float32"), "q8_0")
    check(random_array(rng, (3, 20, 64), "bfloat16"), q, **SMALLEST)


def test_float32_activations_need_permission(rng):
    q = gs.quantize(random_array(rng, (64, 64), "float32"), "q4_0")
    with pytest.raises(ValueError, match="precision='tf32'"):
        gs.plan(np.ones((128, 64), np.float32), q.T, **SMALLEST)


@pytest.mark.parametrize(
    ("layout", "format"), [("row", None), ("col", None), ("row", "q4_0")], ids=str
)
def test_groups_may_be_empty_and_start_at_any_row(rng, layout, format):
    sizes = np.array([3, 0, 70, 1, 0, 22])
    x = random_array(rng, (sizes.sum(), 96), "float16", layout)
    weights = dense = random_array(rng, (len(sizes), 96, 40), "float16")
    if format:
        q = gs.quantize(dense.swapaxes(1, 2), format)
        weights, dense = q.T, q.dequantize().swapaxes(1, 2).astype(dtypes.float16.numpy)
    result = gs.grouped_matmul(x, weights, sizes, **SMALLEST)
    for end, size, matrix in zip(np.cumsum(sizes), sizes, dense, strict=True):
        assert_product(result[end - size : end], x[end - size : end], matrix)
