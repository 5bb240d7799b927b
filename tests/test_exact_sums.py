"""A sum of integers that is to saturate or become a float is exact first, by Python's integers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.devices import every_family, on_every_device
from support.standin import driver

import gemmsmith as gs
from gemmsmith.cuda.driver import DeviceArray

__all__ = ["driver"]
rng = np.random.default_rng(11)


def integers(shape, dtype, bits=64):
    """Rows of every magnitude, so that some sums saturate and others do not."""
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = rng.integers(max(least, -(2**bits)), min(greatest, 2**bits), shape, dtype, endpoint=True)
    shifts = np.linspace(0, min(bits, np.iinfo(dtype).bits) - 2, shape[-2]).astype(dtype)
    return x >> shifts[:, None]


def operands(left, right, bits=48, k=70):
    return integers((9, k), left, bits), integers((11, k), right, bits).T


def exact(a, b):
    return a.astype(object) @ b.astype(object)


def stored(sums, dtype):
    if np.dtype(dtype).kind in "iu":
        sums = np.clip(sums, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array(sums).astype(dtype)


def check(found, sums, dtype):
    assert_array_equal(found, stored(sums, dtype), strict=True)


def test_the_greatest_values():
    x, y = np.int16([32767] * 3), np.int32([2**31 - 1] * 3)
    assert gs.matmul(x, x, out_dtype="int16") == 32767
    assert gs.matmul(y, y, alpha=1.0) == np.float32(3 * (2**31 - 1) ** 2)
    assert gs.matmul(y, y, out_dtype="uint64") == 3 * (2**31 - 1) ** 2
    assert gs.matmul(y, -y, out_dtype="int64") == -(2**63)
    assert gs.matmul(np.int64([2**32]), np.int64([2**32]), out_dtype=bool)


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("int16", "int16", "int32"),
        ("uint16", "uint16", "uint16"),
        ("uint8", "uint8", "uint64"),
        ("int8", "int32", "int32"),
        ("int32", "int32", "int64"),
        ("uint32", "uint32", "uint64"),
        ("uint32", "int32", "float64"),
        ("int64", "int64", "float64"),
        ("int64", "int64", "int8"),
        ("uint64", "uint64", "uint64"),
    ],
)
def test_types(left, right, result):
    a, b = operands(left, right)
    check(gs.matmul(a, b, out_dtype=result), exact(a, b), result)
    check(gs.matmul(a, gs.pack(b), out_dtype=result), exact(a, b), result)


@on_every_device
@pytest.mark.parametrize("dtype", ["int16", "int32"])
def test_every_family(device, dtype):
    a, b = operands(dtype, dtype, k=300)
    for keywords in every_family(device, a, b, out_dtype="float64"):
        check(gs.matmul(a, b, **keywords), exact(a, b), "float64")


def test_a_sum_of_more_than_64_bits_is_rounded_once():
    ones = np.ones(3, np.int64)
    for last in (-1, 0, 1):  # Either side of a tie, and on it.
        a, b = np.int64([[2**40, 2**27, last], [-(2**40), -(2**27), last]]), ones << [40, 0, 0]
        check(gs.matmul(a, b, out_dtype="float64"), exact(a, b), "float64")


def test_what_cancels_leaves_the_exact_rest():
    a, b = np.int64([2**50 + 1, 1, -(2**50) - 1]), np.int64([2**50 + 3, 5, 2**50 + 3])
    assert gs.matmul(a, b, alpha=0.5) == 2.5
    assert gs.matmul(a, b, out_dtype="int8") == 5
    assert gs.matmul(a, b, epilogue=lambda v: v >> 1, out_dtype="int8") == 2


def test_a_long_sum_of_bytes():
    a = np.full(2**17 + 1, -128, np.int8)
    assert gs.matmul(a, a, out_dtype="int32") == 2**31 - 1
    assert gs.matmul(a, a, alpha=1.0) == 2**31 + 2**14
    assert gs.matmul(a, a, epilogue=lambda v: v >> 14, out_dtype="int32") == 2**17 + 1


@pytest.mark.parametrize(
    ("dtype", "result", "alpha", "beta"),
    [
        ("int8", "int32", 100_000, -3),
        ("uint8", "int16", -1, 1),
        ("int8", "int64", 2**50, 2**40),
        ("int32", "int64", -7, 5),
        ("uint64", "uint64", 3, 1),
    ],
)
@pytest.mark.parametrize("epilogue", [None, "relu"])
def test_integer_terms_do_not_wrap(dtype, result, alpha, beta, epilogue):
    (a, b), out, bias = operands(dtype, dtype), integers((9, 11), result), integers((9, 1), "i8")
    sums = alpha * exact(a, b) + beta * out.astype(object) + bias.astype(object)
    gs.matmul(a, b, out, alpha=alpha, beta=beta, bias=bias, epilogue=epilogue, out_dtype=result)
    check(out, np.maximum(sums, 0) if epilogue else sums, result)


def test_integer_terms_before_a_float_or_a_function():
    a, b = operands("uint8", "uint8")
    scales = integers((9, 1), "int32")
    sums = exact(a, b) * scales
    check(gs.matmul(a, b, alpha=scales, out_dtype="float64"), sums, "float64")
    shifted = gs.matmul(a, b, alpha=scales, epilogue=lambda v: (v >> 31) - 9, out_dtype="int16")
    check(shifted, (sums >> 31) - 9, "int16")
    true = np.ones(1, bool)
    assert gs.matmul(true, true, bias=np.array(127, np.int8), out_dtype="int8") == 127


def test_batches_groups_casts_and_layouts():
    a, w = integers((2, 9, 40), "int32"), integers((2, 40, 5), "int32")
    check(gs.matmul(a, w, out_dtype="float64", order="F"), exact(a, w), "float64")
    swapped = a.astype(">i8")[:, ::-1]
    check(gs.matmul(swapped, w, out_dtype="int64"), exact(swapped, w), "int64")
    cast = gs.matmul(a.astype("i8") + 2**40, w, dtype="i4", casting="unsafe", out_dtype="f8")
    check(cast, exact(a, w), "float64")
    sums = np.vstack([exact(a[0, :4], w[0]), exact(a[0, 4:], w[1])]) + 1
    for device in ("cpu", "sim:sm_80"):
        found = gs.grouped_matmul(a[0], w, [4, 5], bias=1, out_dtype="int64", device=device)
        check(found, sums, "int64")


def test_arrays_on_a_gpu(driver):
    a, b = operands("int64", "int64", k=8)
    found = gs.matmul(*map(DeviceArray.upload, (a[::-1], b)), out_dtype="float64")
    check(found.to_host(), exact(a[::-1], b), "float64")
    check(gs.matmul(a, b, out_dtype="float64", device="cuda"), exact(a, b), "float64")
    with pytest.raises(OverflowError, match="too large to be exact"):
        gs.matmul(*map(DeviceArray.upload, (a[::-1] << 14, b << 14)), out_dtype="float64")


def test_what_cannot_be_exact_is_refused_before_anything_is_written():
    small, out = np.ones((3, 3), np.int64), np.zeros((3, 3), np.int64)
    huge = small << 62
    plan = gs.plan(small, small, out, out_dtype="int64")
    assert (plan(small, small, out) == 3).all()
    with pytest.raises(OverflowError, match="too large to be exact: pass dtype='float64'"):
        plan(huge, -huge, out)
    with pytest.raises(OverflowError, match="too large to be exact"):
        gs.matmul(huge, gs.pack(huge), out, out_dtype="int64")
    with pytest.raises(OverflowError, match="too large to be exact"):
        gs.grouped_matmul(huge, np.stack([small, huge]), [1, 2], out, out_dtype="int64")
    with pytest.raises(OverflowError, match="too large for the int64 that a function"):
        gs.matmul(huge, small, out, epilogue=lambda v: v >> 8, out_dtype="int64")
    with pytest.raises(OverflowError, match="beta is too large"):
        gs.matmul(small, small, out, beta=2**60, out_dtype="int64")
    assert (out == 3).all()
    assert (gs.matmul(huge, huge, dtype="float64") == 3 * 2.0**124).all()


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "uint32", "int64"])
def test_results_that_wrap_take_one_product_in_the_narrow_accumulator(dtype):
    a, b = operands(dtype, dtype, bits=64)
    plan = gs.plan(a, b, alpha=3)
    assert_array_equal(plan(a, b), 3 * (a @ b), strict=True)
    assert plan.precision.acc.register.itemsize == max(4, a.itemsize)
    assert "may pass 64 bits" not in str(plan)
    assert ("may pass 64 bits" in str(gs.plan(a, b, alpha=0.5))) == (a.itemsize >= 4)
