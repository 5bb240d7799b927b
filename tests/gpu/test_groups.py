from dataclasses import replace

import numpy as np
import pytest
from support.operands import laid_out

import gemmsmith as gs
from gemmsmith import backends, dtypes
from gemmsmith.cuda.backend import FAMILIES
from gemmsmith.problem import Layout, Place

SERVING = [family.name for family in FAMILIES if family.serves_groups]


def grouped(x, weights, sizes, family):
    """The back end's result, with none of the checks that sizes on the host would get."""
    out = np.full((len(x), weights.shape[2]), np.nan, x.dtype)
    product = gs.plan(x, weights[0], out, device="sim:sm_90", kernel="naive")._prepared.problem
    strides = zip(product.layouts, (0, weights.strides[0], 0), strict=True)
    product = product.with_layouts([replace(x, batch_strides=(step,)) for x, step in strides])
    groups = Layout(Place(3), dtypes.of(sizes.dtype), sizes.strides, 0, 0, sizes.itemsize)
    problem = replace(product, batch=(len(sizes),), groups=groups)
    executable = backends.named("sim:sm_90").prepare(problem, family, on_host=True)
    executable.run([array.ctypes.data for array in (x, weights, out, sizes)], ())
    return out


def operands(rows, groups, layout="row"):
    rng = np.random.default_rng(0)
    x, weights = (rng.integers(-3, 4, s).astype("f2") for s in ((rows, 24), (groups, 24, 72)))
    return laid_out(x, layout), weights


def expected(x, weights, sizes):
    result = np.zeros((len(x), weights.shape[2]), x.dtype)
    for group, end in enumerate(np.cumsum(sizes)):
        rows = slice(end - sizes[group], end)
        result[rows] = x[rows] @ weights[group]
    return result


@pytest.mark.parametrize("family", SERVING)
@pytest.mark.parametrize("layout", ["row", "col"])
def test_uneven_groups_past_one_warp_of_them(family, layout):
    sizes = np.zeros(70, np.int32)
    sizes[[1, 2, 31, 32, 69]] = 3, 133, 1, 6, 17
    x, weights = operands(160, 70, layout)
    np.testing.assert_array_equal(grouped(x, weights, sizes, family), expected(x, weights, sizes))


@pytest.mark.parametrize("family", SERVING)
@pytest.mark.parametrize(
    ("sizes", "clamped"),
    [([5, -7, 2**40, 2**62], [5, 0, 35, 0]), ([2, 0, 3, 1], [2, 0, 3, 1]), ([0] * 4, [0] * 4)],
)
def test_wrong_sizes_are_clamped_and_rows_left_over_are_zero(family, sizes, clamped):
    x, weights = operands(40, 4)
    result = grouped(x, weights, np.array(sizes, np.int64), family)
    np.testing.assert_array_equal(result, expected(x, weights, clamped))
