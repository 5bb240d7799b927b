"""Rewrites compose, on any back end, with a family that knows nothing of them."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from support.devices import on_every_device

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.cpu.backend import Cpu
from gemmsmith.cpu.kernels import naive
from gemmsmith.problem import Place, Temporary
from gemmsmith.schedule import Family, Workspace
from gemmsmith.schedule.rewrites import Copy, Cut, SplitK, Transpose, Wanted
from gemmsmith.tiles import Output

TRANSPOSE = Transpose(lambda problem, machine: (True,))
COPY = Copy(lambda problem, machine: [(Wanted(k_contiguous=False), Wanted())])
SPLIT = SplitK(lambda problem, machine: [Cut(2, problem.k // 32 * 16)], keeps_whole=False)


def computed(device, family, a, b, **keywords):
    backend = Cpu() if device == "cpu" else backends.named(device)
    out = np.full((*a.shape[:-1], b.shape[-1]), np.nan, "f4")
    backend.families_for = lambda problem: [family]
    prepared = gs.plan(a, b, out, **keywords)._prepared
    executable = backend.prepare(prepared.problem, None, on_host=True)
    arrays = (a, b, out, *([keywords["bias"]] if "bias" in keywords else []))
    executable.run([x.ctypes.data for x in arrays], prepared.scalars)
    return out, executable


def operands():
    rng = np.random.default_rng(0)
    a, b, bias = (rng.integers(-3, 4, s).astype("f4") for s in ((2, 5, 150), (2, 75, 7), (7,)))
    return a[..., ::2], b, bias


@on_every_device
@pytest.mark.parametrize(
    "rewrites",
    [(TRANSPOSE, COPY), (SPLIT, COPY, TRANSPOSE), (COPY, TRANSPOSE, SPLIT, TRANSPOSE)],
    ids=lambda rewrites: "-".join(type(x).__name__ for x in rewrites),
)
def test_any_order_of_rewrites_gives_the_product(device, rewrites):
    a, b, bias = operands()
    family = replace(backends.like(device).family_named("naive"), rewrites=rewrites)
    out, executable = computed(device, family, a, b, alpha=0.5, bias=bias, epilogue="relu")
    np.testing.assert_array_equal(out, np.maximum(0.5 * a @ b + bias, 0))
    assert executable.precision == gs.plan(a, b).precision
    assert len(executable.schedule.stages) == 2 + (SPLIT in rewrites)


@on_every_device
def test_the_source_covers_every_step(device):
    a, b = np.ones((4, 2**16), "f4"), np.ones((2**16, 4), "f4")
    plan = gs.plan(a, b, device=device, epilogue="relu")
    assert "split K" in str(plan)
    assert plan.source().count("gemmsmith_kernel:" if device == "cpu" else ".entry") == 2


def test_a_temporary_has_room_only_while_it_is_used():
    problem = gs.plan(*np.ones((2, 4, 4)))._prepared.problem
    first, second, third = (Temporary(name, 1000) for name in "xyz")

    def stage(source, target):
        a, out = (replace(problem.a, place=Place(x)) for x in (source, target))
        return (naive.schedules(replace(problem, a=a, out=out), Cpu().machine)[0].launches[0],)

    workspace = Workspace(
        (stage(0, first), stage(first, second), stage(second, 2), stage(0, third))
    )
    assert [workspace.locate(Place(x, 8))[1] for x in (first, second, third)] == [8, 1032, 8]
    assert workspace.nbytes == 2048


@dataclass(frozen=True, eq=False)
class RowSums(Output):
    """Adds each value to the first of its row."""

    def store(self, row, column, results, count=None):
        self.matrix.store(row, 0, self.matrix[row, 0] + results)


def summing_rows(config, sizes, batch, task):
    out = RowSums(batch.out.matrix, batch.out.inputs, batch.out.scalars, batch.out.epilogue)
    naive.naive(config, sizes, replace(batch, out=out), task)


def test_a_result_can_be_reduced_in_place_of_being_stored():
    def schedules(problem, target):
        (launch,) = naive.schedules(problem, target)[0].launches
        return [launch._replace(kernel=summing_rows).scheduled()]

    a, b, _ = operands()
    backend, out = Cpu(), np.zeros((2, 5, 7), "f4")
    backend.families_for = lambda problem: [Family("sums", schedules)]
    executable = backend.prepare(gs.plan(a, b, out, epilogue="relu")._prepared.problem)
    executable.run([x.ctypes.data for x in (a, b, out)], ())
    np.testing.assert_array_equal(out[..., 0], np.maximum(a @ b, 0).sum(-1))
    assert not out[..., 1:].any()
