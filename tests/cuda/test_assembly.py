"""NVIDIA's assembler accepts what each family would launch on each GPU, and spills nothing."""

import numpy as np
import pytest
from support.ptxas import ARCHITECTURES, assemble

import gemmsmith as gs
from gemmsmith.cuda.backend import FAMILIES
from gemmsmith.cuda.ptx import compile_kernel

# A family, a shape, a type, and the step between the columns of A.
CASES = [
    ("naive", (5, 7, 9), "bool", 1),
    ("small", (2**20, 4, 4), "f2", 1),
    ("skinny", (4, 512, 2**15), "f4", 1),
    ("pipelined", (512, 512, 512), "f2", 2),
    ("simt", (4096, 4096, 4096), "f4", 1),
]
WIDE_CASES = [
    ("hopper", (4096, 4096, 4096), "f2", 1),
    ("simt", (4095, 4095, 4095), "f4", 1),
    ("simt", (4096, 4096, 2**15), "f4", 1),
    ("simt", (4096, 4096, 4096), "f8", 1),
    ("simt", (2048, 2048, 2048), "i8", 1),
    ("simt", (2048, 2048, 2048), "c16", 1),
    ("small", (2**20, 16, 16), "c16", 1),
]


@pytest.mark.parametrize(
    ("arch", "family", "shape", "dtype", "step"),
    [(arch, *case) for arch in ARCHITECTURES for case in CASES] + [(90, *x) for x in WIDE_CASES],
)
def test_no_spills(arch, family, shape, dtype, step):
    m, n, k = shape
    a, b = np.empty((m, k * step), dtype)[:, ::step], np.empty((k, n), dtype)
    schedule = gs.plan(a, b, device=f"sim:sm_{arch}", kernel=family)._prepared.executable.schedule
    for launch in schedule.launches:
        assembled = assemble(compile_kernel(launch.kernel).text, arch)
        assert (assembled.spilled_bytes, assembled.notices) == (0, [])


def test_every_family_has_a_case():
    assert {case[0] for case in CASES + WIDE_CASES} == {family.name for family in FAMILIES}
