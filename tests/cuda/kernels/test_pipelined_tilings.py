"""Which tiling is chosen, what is refused, and what `ptxas` makes of each kernel."""

from dataclasses import replace

import numpy as np
import pytest
from support.devices import offers
from support.ptxas import tensor_loops

import gemmsmith as gs
from gemmsmith import dtypes
from gemmsmith.cuda import inspection
from gemmsmith.cuda.gpus import NAMED
from gemmsmith.cuda.ptx import compile_kernel
from gemmsmith.problem import Unsupported


def problem(size, dtype="float32", mode="tf32", *, k=1024, batch=(), transposed=False, format=None):
    """Nothing is run, so the operands' memory is never touched."""
    a = np.empty((*batch, size, k), dtypes.of(dtype).numpy)
    b = np.empty((*batch, k, size), a.dtype) if not transposed else np.empty_like(a).mT
    if format:
        b = gs.quantize(np.ones((16, k), np.float32), format).T
    keywords = {"dtype": "int32"} if "int" in dtype else {}
    return gs.plan(a, b, precision=mode, device="sim:sm_80", **keywords)._prepared.problem


def best(problem, gpu):
    whole = (x for x in offers("pipelined", problem, gpu) if "split" not in x.label)
    return min(whole, key=lambda schedule: schedule.seconds).label


@pytest.mark.parametrize("k", [32, 4096])
@pytest.mark.parametrize(
    ("size", "label"),
    [(4096, "256x128x3"), (1024, "128x128x4"), (768, "128x64x3"), (512, "64x64x3")],
)
def test_an_a100_takes_the_tables_rows_in_order(size, label, k):
    assert best(problem(size, k=k), NAMED["A100"]) == label


def test_the_tiles_of_the_whole_batch_count():
    assert best(problem(512, k=64, batch=(108,)), NAMED["A100"]) == "256x128x3"


@pytest.mark.parametrize("gpu", ["RTX3090", "RTX4090", "RTX5090"])
def test_smaller_shared_memory_gets_only_what_fits(gpu):
    schedules = offers("pipelined", problem(4096), NAMED[gpu])
    assert [schedule.label for schedule in schedules] == ["128x128x3", "128x64x3", "64x64x3"]
    for schedule in schedules:
        assert inspection.occupancy(schedule.launches[-1], NAMED[gpu]).blocks_per_sm >= 1


def test_a_device_that_fits_no_tiling_is_refused():
    with pytest.raises(Unsupported, match="no tiling fits"):
        offers("pipelined", problem(512), replace(NAMED["A100"], shared_per_block=32768))


@pytest.mark.parametrize(
    ("dtype", "mode", "device", "reason"),
    [
        ("float32", "strict", "sm_90", "precision='tf32'"),
        ("float32", "tf32", "sm_75", "needs sm_80"),
        ("bfloat16", "strict", "sm_75", "needs sm_80"),
        ("e4m3", "strict", "sm_80", "needs sm_89"),
        ("float64", "tf32", "sm_80", "no tensor-core instruction for float64"),
        ("float16", gs.Precision.uniform("float16"), "sm_80", "sums in float32"),
    ],
)
def test_forcing_what_a_device_cannot_serve_gives_the_reason(dtype, mode, device, reason):
    x = np.ones((256, 256), dtypes.of(dtype).numpy)
    with pytest.raises(ValueError, match=reason):
        gs.plan(x, x, precision=mode, device=f"sim:{device}", kernel="pipelined")
    plan = gs.plan(x, x, precision=mode, device=f"sim:{device}")
    assert plan.kernel != "pipelined" and reason in " ".join(str(plan).split())


@pytest.mark.parametrize("device", ["sm_75", "sm_80", "sm_89", "sm_90"])
def test_float32_stays_strict_by_default(device):
    x = np.empty((2048, 2048), np.float32)
    assert gs.plan(x, x, device=f"sim:{device}").precision.lhs.register is dtypes.float32


def assembled(schedule, gpu):
    """Its machine code, which must neither spill nor leave fewer blocks on an SM than planned."""
    launch = schedule.launches[-1]
    code = inspection.assemble(compile_kernel(launch.kernel).text, gpu.arch)
    assert code.spilled_bytes == 0 and not code.notices, schedule.label
    resident = inspection.occupancy(launch, gpu, code.registers).blocks_per_sm
    assert resident >= launch.kernel.min_blocks
    return code, resident


# For each row of the table: its blocks per SM, and Triton 3.9's other instructions for each MMA.
@pytest.mark.parametrize(
    ("dtype", "triton"),
    [("float32", (1.21, 1.26, 1.86, 3.09)), ("float16", (0.96, 1.04, 1.61, 2.72))],
)
def test_the_table_fits_an_a100_with_a_main_loop_no_longer_than_tritons(dtype, triton):
    schedules = offers("pipelined", problem(4096, dtype), NAMED["A100"])
    for schedule, blocks, limit in zip(schedules, (1, 1, 2, 3), triton, strict=True):
        code, resident = assembled(schedule, NAMED["A100"])
        assert resident == blocks
        loop = tensor_loops(code)[0]
        rounding = loop["FSET"] + loop["IDP"]
        assert (loop.total() - rounding - loop["HMMA"]) / loop["HMMA"] <= limit


@pytest.mark.parametrize(
    ("gpu", "dtype", "mode", "keywords"),
    [
        ("T4", "float16", "strict", {}),
        ("A100", "float32", "tf32x3", {}),
        ("A100", "float32", "flex32", {}),
        ("A100", "int8", "strict", {"transposed": True}),
        ("RTX4090", "e4m3", "strict", {"transposed": True}),
        ("H100", "bfloat16", "strict", {"format": "q4_k"}),
        ("RTX5090", "float32", "tf32", {"transposed": True}),
    ],
)
def test_the_largest_tiling_of_each_other_kind_does_not_spill(gpu, dtype, mode, keywords):
    assembled(
        offers("pipelined", problem(4096, dtype, mode, **keywords), NAMED[gpu])[0], NAMED[gpu]
    )
