import ml_dtypes
import numpy as np
import pytest

from gemmsmith import dtypes
from gemmsmith.bench.cases import LAYOUTS, Case
from gemmsmith.bench.operands import blank_operands, random_operands
from gemmsmith.bench.reference import Reference

TYPES = [dtype for dtype in dtypes.ALL if dtype is not dtypes.tf32]


def numpy_result(case, a, b):
    wide = np.float32 if case.dtype in dtypes.NARROW_FLOATS else case.result.numpy
    return (a.astype(wide) @ b.astype(wide)).astype(case.result.numpy)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_it_passes_the_product_and_fails_one_that_drops_a_term(dtype):
    case = Case(dtype=dtype, batch=2, m=19, n=23, k=130)
    a, b, _ = operands = random_operands(case)
    reference = Reference(case, operands)
    assert reference.mismatch(numpy_result(case, a, b)) is None
    assert "wrong" in reference.mismatch(numpy_result(case, a[..., 1:], b[..., 1:, :]))


def test_it_tells_half_precision_from_single():
    case = Case(m=64, n=64, k=256)
    a, b, _ = operands = random_operands(case)
    assert Reference(case, operands).mismatch(a.astype(np.float16) @ b)


@pytest.mark.parametrize("k", [1, 48, 1104])
@pytest.mark.parametrize("mode", ["tf32", "flex32"])
def test_a_mode_permits_its_own_rounding_and_no_coarser(mode, k):
    case = Case(m=300, n=300, k=k, precision=mode)
    reference = Reference(case, operands := random_operands(case))
    for narrow, passes in ((np.float16, True), (ml_dtypes.bfloat16, False)):
        a, b = (x.astype(narrow).astype(np.float32) for x in operands[:2])
        assert (reference.mismatch(a @ b) is None) == passes


@pytest.mark.parametrize(
    ("dtype", "mode"), [("float64", "tf32"), ("complex64", "flex32"), ("float32", "int8")]
)
def test_a_mode_permits_nothing_to_other_types(dtype, mode):
    case = Case(m=16, n=16, k=48, dtype=dtypes.of(dtype), precision=mode)
    a, b, _ = operands = random_operands(case)
    assert Reference(case, operands).mismatch(a @ b * (1 + 2.0**-12))


def test_only_tensor_cores_may_cut_a_sum_of_float8():
    case = Case(m=16, n=16, k=1104, dtype=dtypes.e4m3)
    a, b, _ = operands = random_operands(case)
    result = numpy_result(case, a, b).astype(np.float32) + 0.25
    assert Reference(case, operands).mismatch(result) is None
    assert Reference(case, operands, on_cpu=True).mismatch(result)


@pytest.mark.parametrize("spoilt", [np.s_[-1, -1], np.s_[0, :], np.s_[704:720, 1312:1328]])
def test_a_sampled_check_finds_a_corner_a_row_or_a_tile(spoilt):
    case = Case(m=1500, n=1700, k=4)
    operands = random_operands(case)
    result = operands.a @ operands.b
    result[spoilt] = np.nan
    assert "is nan" in Reference(case, operands).mismatch(result)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_blank_operands_lie_as_real_ones_do(layout):
    layouts = {"a_layout": layout, "b_layout": layout}
    case = Case(dtype=dtypes.e5m2, batch=2, m=3, n=4, k=5, epilogue="bias", **layouts)
    for blank, real in zip(blank_operands(case), random_operands(case), strict=True):
        assert (blank.shape, blank.strides, blank.dtype) == (real.shape, real.strides, real.dtype)


def test_a_deep_sum_cannot_hide_in_the_tolerance():
    case = Case(m=2, n=2, k=3_000_000)
    a, b, _ = operands = random_operands(case)
    reference = Reference(case, operands)
    assert reference.mismatch(a @ b) is None
    assert reference.mismatch(a[:, 100_000:] @ b[100_000:])
