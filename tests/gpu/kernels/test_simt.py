import numpy as np
import pytest
from support.devices import offers
from support.operands import random_array
from support.reference import check_product

import gemmsmith as gs
from gemmsmith import dtypes
from gemmsmith.cuda.kernels import simt_mma
from gemmsmith.gpu.kernels import simt


@pytest.mark.parametrize("index", range(len(simt.TILINGS)))
def test_each_tiling_with_ragged_edges_has_no_bank_conflict(index):
    tiling, rng = simt.TILINGS[index], np.random.default_rng(index)
    dtype = dtypes.float32 if min(tiling.thread) >= 4 else dtypes.float64
    tiling = tiling.for_type(dtype)
    left, right = [("row", "row"), ("col", "col"), ("row", "col"), ("col", "row")][index % 4]
    m, n, k = tiling.block[0] + 4, tiling.block[1] + 4, 2 * tiling.depth + 4
    a, b = random_array(rng, (m, k), dtype, left), random_array(rng, (k, n), dtype, right)
    _, plan = check_product(a, b, device="sim:sm_89", kernel=f"simt/{tiling.label}")
    assert plan.report.bank_conflicts == 0


@pytest.mark.parametrize(
    ("index", "dtype", "device"),
    [
        (0, "f8", "H100"),
        (1, "f8", "A100"),
        (2, "f8", "H100"),
        (3, "c16", "H100"),
        (4, "c16", "A100"),
    ],
)
def test_float64_on_tensor_cores(index, dtype, device):
    tiling, rng = simt_mma.TILINGS[index].for_type(dtypes.of(dtype)), np.random.default_rng(index)
    m, n, k = tiling.block[0] + 2, tiling.block[1] + 6, 2 * tiling.depth + 3
    layout = ("row", "col")[index % 2]
    a, b = random_array(rng, (m, k), dtype, layout), random_array(rng, (k, n), dtype, layout)
    _, plan = check_product(a, b, device=f"sim:{device}", kernel=f"simt/{tiling.label}")
    assert "mma.sync" in plan.source() and plan.report.bank_conflicts == 0


@pytest.mark.parametrize("dtype", ["int64", "complex128"])
def test_wider_types_have_no_bank_conflict(dtype):
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (34, 20), dtype), random_array(rng, (20, 34), dtype)
    _, plan = check_product(a, b, device="sim:sm_75", kernel="simt")
    assert plan.report.bank_conflicts == 0


def test_a_scattered_operand_is_copied_if_it_is_used_often():
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (9, 12), "float32", "step2"), random_array(rng, (12, 512), "float32")
    _, plan = check_product(a, b, device="sim:sm_80", kernel="simt")
    assert "gemmsmith_copy" in plan.source()
    assert "gemmsmith_copy" not in gs.plan(a, b[:, :8], device="sim:sm_80", kernel="simt").source()


@pytest.mark.parametrize("family", ["naive", "simt"])
def test_small_products_are_not_lost_in_a_large_sum(family, monkeypatch):
    # The state that 2^25 ones reach halfway, without the wait: in one chain, no 1 would count.
    monkeypatch.setattr(simt, "LONGEST_CHAIN", 256)
    a, b = np.ones((1, 500), "f4"), np.ones((500, 1), "f4")
    a[0, :256] = 2**16
    label = {"naive": "naive", "simt": f"simt/{simt.TILINGS[-2].label}"}[family]
    assert gs.plan(a, b, device="sim:sm_80", kernel=label)(a, b) == 2**24 + 244


def test_every_way_to_sum_2_to_the_25_ones_does_so_in_blocks():
    ones = np.broadcast_to(np.float32(1), (2**25,))
    executable = gs.plan(ones, ones, device="sim:sm_80")._prepared.executable
    for schedule in offers("simt", executable.problem, executable.gpu):
        launch = schedule.launches[0]
        assert launch.kernel.config.blocked or launch.problem.k <= simt.LONGEST_CHAIN
