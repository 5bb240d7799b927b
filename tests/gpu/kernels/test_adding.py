import numpy as np
import pytest
from support.operands import random_array
from support.reference import assert_within, check_product, error_bound, reference

import gemmsmith as gs


def splits(a, b, family, device="sim:sm_90", **keywords):
    names = gs.plan(a, b, device=device, **keywords)._prepared.executable.alternatives()
    found = [name for name in names if name.startswith(family) and " split " in name]
    assert found
    return sorted(found, key=lambda name: int(name.split()[-1]))


@pytest.mark.parametrize(
    ("family", "dtype", "k", "keywords"),
    [
        ("hopper", "float16", 1096, {}),
        ("hopper", "float32", 1024, {"precision": "tf32"}),
        ("pipelined", "int8", 1031, {"dtype": "int32"}),
        ("skinny", "complex64", 777, {}),
        ("skinny", "bool", 600, {}),
    ],
)
def test_any_family_can_be_split(family, dtype, k, keywords):
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (2, 9, k), dtype), random_array(rng, (2, k, 24), dtype)
    name = splits(a, b, family, **keywords)[-1]
    _, plan = check_product(a, b, device="sim:sm_90", kernel=name, **keywords)
    assert plan.kernel == family


def test_many_parts_are_added_by_teams_and_the_epilogue_runs_once():
    rng = np.random.default_rng(1)
    a, b = random_array(rng, (3, 5000), "f4"), random_array(rng, (5000, 5), "f4")
    bias, name = random_array(rng, (5,), "f4"), splits(a, b, "skinny")[-1]
    assert int(name.split()[-1]) >= 8
    plan = gs.plan(a, b, device="sim:sm_90", kernel=name, bias=bias, epilogue="relu")
    expected = np.maximum(reference(a, b) + bias, 0)
    assert_within(plan(a, b), expected, error_bound(a, b))


def test_partial_sums_never_pass_through_the_result_type():
    a, b = np.zeros((1, 1024), "f2"), np.ones((1024, 8), "f2")
    a[0, :2], a[0, -1] = 60000, -60000
    assert (gs.matmul(a, b, device="sim:sm_90", kernel=splits(a, b, "hopper")[0]) == 60000).all()


def test_a_small_deep_product_is_split_unless_it_must_be_reproducible():
    a, b = np.zeros((128, 65536), "f2"), np.zeros((65536, 128), "f2")
    assert "split K" in str(gs.plan(a, b, device="sim:sm_90"))
    assert "split K" not in str(gs.plan(a, b, device="sim:sm_90", reproducible=True))
