import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cuda import inspection
from gemmsmith.sim.report import Line


def executable(m, n, k):
    a, b = np.empty((m, k), np.float32), np.empty((k, n), np.float32)
    plan = gs.plan(a[::-1], b, precision="tf32", device="sim:A100", kernel="pipelined/64x64x3")
    return plan._prepared.executable


def test_occupancy_counts_shared_memory_and_registers():
    chosen = executable(18 * 64, 36 * 64, 64)
    (launch,) = chosen.schedule.launches
    assert inspection.occupancy(launch, chosen.gpu) == (48 * 1024, 3, 12, 2.0)
    assert inspection.occupancy(launch, chosen.gpu, registers=170).blocks_per_sm == 2


def test_the_first_block_is_counted_and_drawn():
    chosen = executable(1024, 1024, 64)
    report = inspection.simulate_first_block(chosen.problem, chosen.schedule)
    assert report.instructions["mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"] == 4 * 8 * 8
    pictures = inspection.bank_pictures(report)
    assert [picture.split(",")[0] for picture in pictures] == [
        "cp.async.cg.shared.global",
        "ld.shared.v2.b32",
        "ld.shared.v4.b32",
    ]
    assert [picture.count("\n") - 1 for picture in pictures] == [4, 2, 4]


def test_a_product_too_long_to_simulate_is_refused():
    chosen = executable(64, 64, 1 << 17)
    with pytest.raises(ValueError, match="smaller shape"):
        inspection.simulate_first_block(chosen.problem, chosen.schedule)


def test_lanes_that_meet_in_a_bank_are_drawn_below_each_other():
    banks = tuple((2 * lane % 32,) for lane in range(32))
    picture = inspection.bank_picture(Line(7, "ld.shared.b32", "", 1, 1, 0, banks)).splitlines()
    assert picture[0] == "ld.shared.b32, line 7: 1 bank conflicts"
    assert picture[2].split()[2:6] == ["0", ".", "1", "."]
    assert picture[3].split()[:4] == ["16", ".", "17", "."]


def test_ptxas_errors_and_its_absence_are_explained(monkeypatch):
    with pytest.raises(RuntimeError, match="ptxas failed"):
        inspection.assemble("not ptx", 80)
    monkeypatch.setattr(inspection, "files", lambda wheel: None)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ImportError, match="pip install"):
        inspection.assemble("", 80)


def test_a_ptxas_on_the_path_serves_without_the_wheel(monkeypatch):
    (ptxas,) = (x.locate() for x in inspection.files("nvidia-cuda-nvcc") if x.name == "ptxas")
    monkeypatch.setattr(inspection, "files", lambda wheel: None)
    monkeypatch.setenv("PATH", str(ptxas.parent))
    assert inspection.assemble(".version 7.0\n.target sm_80\n.entry k() { ret; }", 80).cubin
