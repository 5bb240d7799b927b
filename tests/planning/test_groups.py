import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.devices import on_every_device
from support.guard import guarded

import gemmsmith as gs


def counting(*shape):
    return (np.arange(np.prod(shape)) % 7 - 3).reshape(shape).astype(np.float32)


def by_rows(x, weights, sizes):
    return np.einsum("tk,tkn->tn", x, np.repeat(weights, sizes, axis=0))


X, WEIGHTS = counting(40, 9), counting(4, 9, 7)


@on_every_device
def test_each_group_meets_its_own_matrix(device):
    x, weights = guarded(X, "end"), guarded(WEIGHTS, "end", "col")
    for sizes in ([1, 0, 30, 9], [0, 40, 0, 0]):
        result = gs.grouped_matmul(x, weights, sizes, device=device)
        assert_array_equal(result, by_rows(X, WEIGHTS, sizes), strict=True)


def test_matmuls_keywords():
    sizes, gate, out = np.array([10, 10, 15, 5], ">i2"), counting(40, 1), counting(40, 7)
    expected = (2 * by_rows(X, WEIGHTS, sizes) + out + counting(7)) * gate
    terms = {"alpha": 2, "beta": 1, "bias": counting(7), "extras": (gate,)}
    assert gs.grouped_matmul(X, WEIGHTS, sizes, out, epilogue=lambda v, g: v * g, **terms) is out
    assert_array_equal(out, expected)
    assert gs.grouped_matmul(X, WEIGHTS, sizes, out_dtype="int8").dtype == np.int8


def test_out_may_overlap_any_matrix():
    weights, x = counting(2, 4, 4), counting(4, 4)
    expected = by_rows(x, weights, [2, 2])
    assert_array_equal(gs.grouped_matmul(x, weights, [2, 2], out=weights[1]), expected)


def test_no_rows_and_no_groups():
    assert gs.grouped_matmul(X[:0], WEIGHTS, [0] * 4).shape == (0, 7)
    assert gs.grouped_matmul(X[:0], WEIGHTS[:0], []).shape == (0, 7)


@pytest.mark.parametrize(
    ("x", "sizes", "error", "message"),
    [
        (X, [10, 10, 10, 9], ValueError, "add up to 39, but x has 40 rows"),
        (X, [50, -10, 0, 0], ValueError, "negative"),
        (X, np.uint64([2**63, 2**63, 40, 0]), ValueError, "add up to"),
        (X, [20, 20], ValueError, "E group sizes"),
        (X, [10.0] * 4, TypeError, "must be integers"),
        (X, 40, TypeError, "arrays"),
        (X[:, :8], [10] * 4, ValueError, "core dimension"),
    ],
)
def test_bad_groups_are_refused(x, sizes, error, message):
    out = np.full((40, 7), 7, np.float32)
    with pytest.raises(error, match=message):
        gs.grouped_matmul(x, WEIGHTS, sizes, out)
    assert_array_equal(out, 7)


def test_quantised_and_packed_experts():
    x, experts = counting(6, 32), gs.quantize(counting(3, 16, 32), "q8_0")
    weights, sizes = experts.dequantize().mT, [1, 0, 5]
    for encoded in (experts.T, gs.pack(weights)):
        assert_allclose(gs.grouped_matmul(x, encoded, sizes), by_rows(x, weights, sizes), atol=1e-4)


def test_nothing_is_handed_to_numpy():
    with pytest.raises(TypeError, match="grouped_matmul cannot multiply object"):
        gs.grouped_matmul(X, WEIGHTS, [10] * 4, dtype=object)


@pytest.mark.parametrize("dtype", ["f4", "c8", "i1"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("sizes", [[0, 1, 0, 0, 3, 0, 1], [0, 0, 0, 4], [2, 0, 0], [1]])
def test_a_few_rows_among_many_groups_are_one_launch(sizes, transposed, dtype, monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.delattr("gemmsmith.backends.GroupByGroup")
    x, bias = (rng.integers(-3, 4, (sum(sizes), n)).astype(dtype) for n in (300, 150))
    weights = rng.integers(-3, 4, (len(sizes), 300, 150)).astype(dtype)
    weights = weights.mT.copy().mT if transposed else weights
    expected = (x[:, None] @ np.repeat(weights, sizes, axis=0))[:, 0]
    np.testing.assert_array_equal(gs.grouped_matmul(x, weights, np.array(sizes)), expected)
    if dtype != "i1":
        result = gs.grouped_matmul(x, weights, sizes, bias=bias)
        np.testing.assert_array_equal(result, expected + bias)
