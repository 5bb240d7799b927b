import itertools

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cpu.backend import FAMILIES, Cpu
from gemmsmith.cpu.kernels.direct.kernels import by_dots, by_rows
from gemmsmith.cpu.kernels.product import Signature
from gemmsmith.cpu.target import NAMED


def problem_of(shape, layouts="rr", dtype="float32", **keywords):
    """No memory is behind the arrays, since planning reads none."""
    *batch, m, n, k = shape
    a, b = (
        np.empty((*batch, rows, columns), dtype)
        if layout == "r"
        else np.empty((*batch, columns, rows), dtype).swapaxes(-1, -2)
        for (rows, columns), layout in zip(((m, k), (k, n)), layouts, strict=True)
    )
    return gs.plan(a, b, **keywords)._prepared.problem


@pytest.mark.parametrize("target", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize(
    ("shape", "layouts", "family"),
    [
        ((1, 4096, 4096), "rc", "skinny"),
        ((8, 4096, 4096), "rc", "skinny"),
        ((1, 4096, 4096), "rr", "split_k"),
        ((16, 16, 200_000), "rr", "split_k"),
        ((300, 400, 20_000), "cr", "split_k"),
        ((300, 400, 10_000), "cr", "packed"),
        ((1_000_000, 3, 3), "rr", "small"),
        ((100_000, 4, 4, 4), "rr", "small"),
        ((8, 8, 8), "rr", "direct"),
        ((2048, 2048, 2048), "rr", "packed"),
    ],
)
def test_typical_shapes_go_to_their_families(shape, layouts, family, target):
    executable = Cpu(NAMED[target]).prepare(problem_of(shape, layouts))
    assert executable.family == family
    assert {family, *executable.passed_over} == {family.name for family in FAMILIES}


@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize("layouts", ["rr", "rc"])
def test_m_of_1000_and_of_1024_share_a_kernel(target, layouts):
    def compiled(shape):
        schedule = Cpu(NAMED[target]).prepare(problem_of(shape, layouts)).schedule
        return [(x.kernel, x.config, Signature.of(x.problem)) for x in schedule.launches]

    sides = itertools.product([1, 3, 8, 16, 32, 64, 100, 128, 256, 512, 768, 1024], repeat=2)
    pairs = [(compiled((1000, n, k)), compiled((1024, n, k))) for n, k in sides]
    # One of the two may be the last that is brief, and all of those share their kernel.
    assert all(x == y or x[0][0] in (by_rows, by_dots) for x, y in pairs)


@pytest.mark.parametrize(
    ("shape", "layouts"),
    [
        ((1, 4096, 4096), "rc"),
        ((1, 4096, 4096), "rr"),
        ((32, 4096, 4096), "rr"),
        ((16, 16, 200_000), "rr"),
        ((200_000, 16, 16), "rr"),
        ((96, 128, 128, 64), "rc"),
    ],
)
def test_there_is_work_for_64_threads(shape, layouts):
    schedule = Cpu(NAMED["avx512"]).prepare(problem_of(shape, layouts)).schedule
    divided = [launch.tasks(64) for launch in schedule.stages[0]]
    assert sum(tasks.total for tasks in divided) >= 64
    assert divided[0].scratch_bytes < 2 << 20


@pytest.mark.parametrize(
    ("kernel", "shape", "keywords", "reason"),
    [
        ("small", (40, 40, 40), {}, "within 16 x 16"),
        ("split_k", (4, 4, 8), {}, "too little to split"),
        ("split_k", (900, 900, 900), {}, "large enough"),
        ("split_k", (4, 4, 9000), {"reproducible": True}, "not reproducible"),
        ("fastest", (4, 4, 4), {}, "naive, direct, packed"),
    ],
)
def test_a_family_that_cannot_serve_says_why(kernel, shape, keywords, reason):
    with pytest.raises(ValueError, match=reason):
        problem_of(shape, kernel=kernel, **keywords)
