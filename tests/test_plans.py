import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.operands import LAYOUTS, laid_out

import gemmsmith as gs


def counting(*shape):
    return (np.arange(np.prod(shape)) % 7 - 3).reshape(shape).astype(np.float32)


A, B = counting(8, 8), counting(8, 8)[::-1].copy()


def test_planning_computes_nothing_and_keeps_no_operand():
    a, out = A.copy(), np.full((8, 8), 7, np.float32)
    plan = gs.plan(a, B, out)
    assert_array_equal(out, 7)
    assert plan(a, B, out) is out
    assert plan(a, B) is not out
    references = [weakref.ref(a), weakref.ref(out)]
    del a, out
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_what_is_omitted_stays_as_planned():
    bias, gate = counting(8), counting(8, 1)
    plan = gs.plan(A, B, alpha=2.0, bias=bias)
    for _ in range(2):
        assert_array_equal(plan(A, B), 2 * A @ B + bias)
        assert_array_equal(plan(A, B, alpha=3.0), 3 * A @ B + bias)
        assert_array_equal(plan(A, B, bias=-bias), 2 * A @ B - bias)
        assert_array_equal(plan(A, B, bias=gate), 2 * A @ B + gate)
        assert_array_equal(plan(A, B, bias=None), 2 * A @ B)
        assert_array_equal(plan(A, B, bias=1.0), 2 * A @ B + 1)
        assert_array_equal(plan(A, B, bias=5.0), 2 * A @ B + 5)
        assert_array_equal(plan(A, B, A.copy(), beta=1), 2 * A @ B + bias + A)
        bias += 1
    gated = gs.plan(A, B, epilogue=lambda v, g: v * g, extras=(gate,))
    assert_array_equal(gated(A, B), A @ B * gate)
    assert_array_equal(gated(A, B, extras=(4,)), A @ B * 4)


def test_other_sizes_strides_and_kinds_of_operand():
    plan = gs.plan(A, B)
    for a in (*(laid_out(A, layout) for layout in LAYOUTS), A[:3], A[:0], counting(20, 8)):
        for _ in range(2):
            assert_array_equal(plan(a, B), a @ B)
    assert_array_equal(plan(memoryview(A), B), A @ B)


def test_a_repeated_call_still_notices_overlap():
    plan = gs.plan(A, B, np.empty_like(A))
    for _ in range(2):
        plan(A, B, np.empty_like(A))
        a = A.copy()
        assert_array_equal(plan(a, B, a), A @ B)


def test_ranks_and_dtypes_are_fixed():
    plan = gs.plan(A, B)
    plan(A, B)
    with pytest.raises(TypeError, match="a is float32, not int32"):
        plan(A.view(np.int32), B)
    with pytest.raises(TypeError, match="not made for object"):
        plan(A.astype(object), B)
    with pytest.raises(ValueError, match="b has 2 dimensions"):
        plan(A, B[0])


def test_threads_share_a_plan():
    plan = gs.plan(A, B, alpha=1.0)

    def is_right(index):
        a = counting(8 + index % 2, 8)
        return all(
            (plan(a, B, alpha=index + 0.5) == (index + 0.5) * a @ B).all() for _ in range(200)
        )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_right, range(8)))


def test_it_describes_itself():
    plan = gs.plan(A, B, kernel="packed", epilogue="relu")
    assert plan.kernel == "packed"
    assert plan.precision == gs.Precision.uniform("float32")
    for part in ("float32 (8, 8) @ float32 (8, 8)", "packed", "relu", "not naive"):
        assert part in str(plan)
    assert repr(plan).startswith("<Plan packed on cpu")
    assert "gemmsmith_kernel" in plan.source()
    plan(A, B)
    assert plan.report is None


def test_a_simulated_plan_keeps_its_latest_report():
    plan, other = (gs.plan(A, B, device="sim:sm_80", kernel="naive") for _ in range(2))
    assert ".target sm_80" in plan.source()
    assert plan.report is None
    plan(A, B)
    first = plan.report.store_sectors
    plan(counting(64, 8), B)
    assert plan.report.store_sectors > first > 0
    assert other.report is None


def test_a_plan_can_be_copied_but_says_why_it_cannot_be_pickled():
    a, bias = np.ones((2, 2)), np.zeros(2)
    plan = gs.plan(a, a, bias=bias)
    plan(a, a)
    shallow, deep = copy.copy(plan), copy.deepcopy(plan)
    bias += 1
    assert (shallow(a, a) == 3).all() and (deep(a, a) == 2).all()
    assert deep.kernel == plan.kernel
    with pytest.raises(TypeError, match="this plan's a is float64"):
        deep(a.astype(np.float32), a)
    with pytest.raises(TypeError, match=r"cannot be pickled: call gemmsmith\.plan"):
        pickle.dumps(plan)
