import numpy as np
import pytest
from support.operands import random_array
from support.reference import check_product

import gemmsmith as gs


@pytest.mark.parametrize("patch", ["1x4", "2x4", "4x4"])
@pytest.mark.parametrize(("m", "n", "k", "layout"), [(8, 8, 24, "col"), (7, 5, 17, "row")])
def test_each_patch(patch, m, n, k, layout):
    rng = np.random.default_rng(0)
    a, b = (random_array(rng, (37, *shape), "float32", layout) for shape in ((m, k), (k, n)))
    check_product(a, b, device="sim:sm_90", kernel=f"small/{patch}")


@pytest.mark.parametrize("shapes", [((10**6, 3, 3), (10**6, 3, 3)), ((10**7, 4), (4, 4))])
def test_it_is_chosen_for_tiny_matrices(shapes):
    a, b = (np.empty(shape, "f4") for shape in shapes)
    assert gs.plan(a, b, device="sim:sm_90").kernel == "small"


def test_a_deep_product_is_refused():
    with pytest.raises(ValueError, match="K is more than 256"):
        gs.plan(np.ones((2, 257)), np.ones((257, 2)), device="sim:sm_90", kernel="small")
