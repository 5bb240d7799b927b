"""What a release stored opens with the values that it had."""

import pickle
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn

import gemmsmith as gs
import gemmsmith.torch


@pytest.fixture
def expected(release):
    with np.load(release / "expected.npz") as arrays:
        return dict(arrays)


def formats(expected):
    """expected.npz has the weight w, its value in each format, and each model's y for an x."""
    return {name for name in expected if name not in ("w", "x") and not name.startswith("y-")}


def models(expected):
    names = [name.removeprefix("y-") for name in expected if name.startswith("y-")]
    assert names
    return names


def assert_multiplies_as(operand, values):
    """The kernels read the stored layout by other code than `dequantize` does."""
    x = np.random.default_rng(0).standard_normal((2, len(values)), np.float32)
    error = np.abs(gs.matmul(x, operand) - x.astype(float) @ values)
    assert (error <= 1e-5 * (np.abs(x) @ np.abs(values))).all()


def assert_holds(weight, name, expected):
    assert isinstance(weight, gs.Quantized) and weight.format == name
    np.testing.assert_array_equal(weight.dequantize(), expected[name], strict=True)


def assert_answers(model, name, expected):
    x = torch.from_numpy(expected["x"])
    for records_gradients in (False, True):
        with torch.set_grad_enabled(records_gradients):
            y = model(x).detach().numpy()
        np.testing.assert_allclose(y, expected[f"y-{name}"], 1e-5, 1e-6, err_msg=name, strict=True)


def test_pickled_objects(release, expected):
    objects = pickle.loads((release / "objects.pickle").read_bytes())
    for name in sorted(formats(expected)):
        weight = objects.pop(name)
        assert_holds(weight, name, expected)
        assert_multiplies_as(weight.T, expected[name].T)

    transposed, packed = objects.pop("transposed"), objects.pop("packed")
    assert_holds(transposed.T, transposed.format, expected)
    assert_multiplies_as(transposed, expected[transposed.format].T)
    np.testing.assert_array_equal(np.asarray(packed), expected["w"].T, strict=True)
    assert_multiplies_as(packed, expected["w"].T)

    precision, w = objects.pop("precision"), expected["w"]
    assert precision == gs.Precision.uniform("float32")
    assert gs.plan(w, w.T, precision=precision).precision == precision
    assert not objects


def test_arrays(release, expected):
    weights = defaultdict(dict)
    with np.load(release / "arrays.npz") as arrays:
        for key, array in arrays.items():
            name, part = key.split(".")
            weights[name][part] = array
    assert set(weights) == formats(expected) - {"fp8"}  # .npz has no name for float8.
    for name, parts in weights.items():
        assert_holds(gs.Quantized.from_arrays(name, **parts), name, expected)


def test_gguf(release, expected):
    tensors = gs.load_gguf(release / "weights.gguf")
    assert tensors.metadata == {"general.architecture": "gemmsmith", "general.name": "released"}
    names = {name for name in formats(expected) if name.startswith("q")}
    assert set(tensors) == {*names, "plain"}
    np.testing.assert_array_equal(tensors["plain"], expected["w"], strict=True)
    for name in names:
        assert_holds(tensors[name], name, expected)


def test_pickled_models(release, expected):
    for name in models(expected):
        assert_answers(torch.load(release / f"model-{name}.pt", weights_only=False), name, expected)


@pytest.mark.parametrize("assign", [False, True])
def test_state_dicts(release, expected, assign):
    for name in models(expected):
        state = release / f"state-{name}.pt"
        fresh = nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 8))
        gemmsmith.torch.accelerate(fresh, quantize=None if name == "plain" else name)
        fresh.load_state_dict(torch.load(state, weights_only=True), assign=assign)
        assert_answers(fresh, name, expected)
