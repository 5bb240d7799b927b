"""The CPU's families for contractions, each forced, with boxes small enough to meet every edge."""

from dataclasses import replace

import numpy as np
import pytest
from support.contractions import check, operands_of, permuted, whole_numbers
from support.guard import guarded

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.contractions import calls, slicing
from gemmsmith.cpu import target
from gemmsmith.problem import Contraction

SIZES = dict(a=19, b=37, c=5, d=18, e=35, f=3)


@pytest.fixture
def force(monkeypatch):
    """Names the family for every contraction, and gives the executables that are then made."""
    prepare, made = backends.prepare, []

    def forcing(family):
        def prepared(problem, device, kernel, on_host):
            own = family if isinstance(problem, Contraction) else kernel
            made.append(prepare(problem, device, own, on_host))
            return made[-1]

        monkeypatch.setattr(backends, "prepare", prepared)
        return made

    monkeypatch.setattr(calls, "calls", {})
    return forcing


@pytest.fixture
def small_cache():
    host = target.host()
    with target.forced(replace(host, caches=replace(host.caches, l2=64 << 10))):
        yield


def check_guarded(subscripts, dtype="float32", sizes=SIZES, layout="row"):
    """With a new result, and with one in C order. No array may be read past its end."""
    rng = np.random.default_rng(5)
    operands = [guarded(x, "end", layout) for x in operands_of(rng, subscripts, sizes, dtype)]
    result = check(subscripts, *operands)
    check(subscripts, *operands, out=guarded(np.zeros_like(result), "end", layout))


@pytest.mark.parametrize(
    ("subscripts", "dtype", "layout"),
    [
        ("dace,bed->abc", "float32", "row"),
        ("fadb,dfce->ebfca", "float32", "row"),
        ("aef,fbec->cab", "complex64", "swapped"),
        ("dae,bed->ba", "int8", "row"),
        ("dae,bed->ab", "float16", "step2"),
    ],
)
def test_gathered(force, small_cache, subscripts, dtype, layout):
    made = force("gathered")
    check_guarded(subscripts, dtype, layout=layout)
    assert {x.family for x in made} == {"gathered"}


@pytest.mark.parametrize(
    ("subscripts", "dtype"),
    [
        ("abe,abe->abe", "float32"),
        ("abe,eba->aeb", "float32"),
        ("abe,abe->e", "float32"),
        ("abe,eba->", "float32"),
        ("abe,e->ba", "complex64"),
        ("abe->b", "bool"),
        ("aade->ed", "int16"),
    ],
)
def test_elementwise(force, subscripts, dtype):
    made = force("elementwise")
    check_guarded(subscripts, dtype)
    assert {x.family for x in made} == {"elementwise"}


def test_products_copy_only_what_they_must(force):
    made = force("products")
    check_guarded("ceda,dbe->cba")
    copy, product = (launch.problem for launch in made[0].schedule.launches)
    assert copy.n == 18 * 37 * 35 and product.k == 35 * 18, "the smaller operand is copied"


@pytest.mark.parametrize("family", ["gathered", "elementwise"])
def test_a_deep_sum_is_split_and_no_bit_depends_on_the_threads(force, small_cache, family):
    made, rng, before = force(family), np.random.default_rng(6), gs.get_num_threads()
    rows = 19 if family == "gathered" else 1
    sizes = dict(a=rows, b=rows, c=5, d=200, e=210)
    check("dace,bedc->ab", *operands_of(rng, "dace,bedc", sizes))
    assert int(made[0].details["parts"]) > 1
    a, b = (rng.standard_normal(x.shape, "f4") for x in operands_of(rng, "dace,bedc", sizes))
    results = []
    try:
        for threads in (1, 2, 7):
            gs.set_num_threads(threads)
            results.append(gs.einsum("dace,bedc->ab", a, b).tobytes())
    finally:
        gs.set_num_threads(before)
    assert len(set(results)) == 1


def test_long_sums_do_not_stop_growing():
    ones = np.broadcast_to(np.ones(1 << 10, "f4"), (1 << 15, 1 << 10))
    assert gs.einsum("ij->", ones) == 1 << 25


def test_a_broadcast_infinity_meets_no_idle_lane(force):
    force("elementwise")
    infinities = np.broadcast_to(np.full((3, 1), np.inf, "f4"), (3, 19))
    assert gs.einsum("ij,ij->i", infinities, np.ones((3, 19), "f4")).tolist() == [np.inf] * 3


def test_operands_in_any_order_of_memory():
    rng = np.random.default_rng(7)
    for _ in range(3):
        operands = operands_of(rng, "acde,bdfe", SIZES)
        check(
            "acde,bdfe->fabc", *(permuted(rng, x, lambda x: guarded(x, "start")) for x in operands)
        )


def test_a_large_operand_is_not_copied(force):
    made, shape = force(None), (200, 200, 200)
    a, b = np.zeros(shape, "f4"), np.zeros(shape, "f4")
    assert not gs.einsum("dac,bcd->ba", a, b).any()
    (planned,) = (x.planned for x in made)
    scratch = max(launch.tasks(2).scratch_bytes for launch in planned.schedule.launches)
    assert planned.workspace.nbytes + 2 * scratch < a.nbytes // 4


def test_chains_are_taken_in_slices(force, monkeypatch):
    monkeypatch.setattr(slicing, "SLICE_BYTES", 8 << 10)
    made, rng = force(None), np.random.default_rng(8)
    x, w = whole_numbers(rng, (1001, 20), "float32"), whole_numbers(rng, (20, 20), "float32")
    check("ni,ij,jk,nk->n", x, w, w, x[::-1], out=np.zeros((1001, 8), "f4")[:, 0])
    (call,) = calls.calls.values()
    assert len(call.steps) > 3 * len(made)
