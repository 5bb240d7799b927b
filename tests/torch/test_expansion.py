"""Reading, writing and tying the `weight` of a quantised layer."""

import copy
import ctypes
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrize
from torch.testing import assert_close

import gemmsmith as gs
from gemmsmith.torch import operators

pytestmark = pytest.mark.filterwarnings("ignore:a quantised weight was written")
modes = pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
SMALL = torch.linspace(0, 1e-4, 128).reshape(4, 32)  # less than a step of q8_0


def is_quantised(layer):
    return "weight_q8_0" in layer.state_dict()


def given_data(data):
    other = torch.empty(0)
    other.data = data
    return other


READS = {
    "arithmetic": lambda w: w * 2 + w,
    "views": lambda w: w.T[3:9:2, 1].unsqueeze(0).expand(2, 3).clone(),
    "pieces": lambda w: torch.cat(w.chunk(2)[::-1]),
    "reshaped": lambda w: w.T.reshape(-1),
    "bits": lambda w: w[1].view(torch.uint8)[1:] + 0,
    "indexed": lambda w: w[torch.tensor([2, 0])],
    "converted": lambda w: w.double(),
    "a changed copy": lambda w: w.clone().zero_() + w.half().zero_() + w,
    "numpy": lambda w: (w.data.numpy(), np.asarray(w[1])),
    "numbers": lambda w: (w.tolist(), w[1, 2].item(), float(f"{w[1, 2]:.3f}")),
    "pickled": lambda w: pickle.loads(pickle.dumps(w)),
    "copied": copy.deepcopy,
    "another's data": lambda w: given_data(w.data[1:]) + 0,
    "raw memory": lambda w: list(ctypes.string_at(w.data_ptr(), 512)),
    "device": lambda w: (w.is_cpu, w.is_meta, torch.ones_like(w), w.new([1.0]), w.to("cpu") + 0),
    "autocast": torch.autocast("cpu")(lambda w: nn.functional.linear(w, w)),
    "storage": lambda w: torch.empty(0).set_(w.untyped_storage()),
    "gs.matmul": lambda w: gs.matmul(w, w.T),
    "gs.plan": lambda w: gs.plan(w, w.T)(w, w.T),
    "gs.torch.linear": lambda w: gs.torch.linear(w, w),
    "gs.quantize": lambda w: gs.quantize(w, "q4_0").dequantize(),
    "gs.pack": lambda w: np.asarray(gs.pack(w)),
}


@modes
@pytest.mark.parametrize("name", READS)
def test_reading(twins, mode, name):
    layer, plain = twins()
    with mode():
        assert_close(READS[name](layer.weight), READS[name](plain.weight))
    assert is_quantised(layer)


def test_describing_a_weight_does_not_expand_it(twins, monkeypatch):
    layer, _ = twins()
    monkeypatch.delattr(operators, "dequantize")
    assert layer.weight is layer.weight
    weight = layer.bfloat16().weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((4, 32), torch.bfloat16, "cpu")


WRITES = [
    "layer.weight.data.zero_()",
    "layer.weight.data += SMALL",
    "layer.weight += SMALL",
    "layer.weight.data = layer.weight.data + SMALL",
    "layer.weight.data[1, ::2] = 3",
    "layer.weight[torch.tensor([0, 2])] = 3",
    "layer.weight.detach().T[5].mul_(2).add_(1)",
    "layer.weight.view(-1).split(50)[1].neg_()",
    "torch.add(SMALL, 1, out=layer.weight)",
    "torch._foreach_add_([layer.weight], [SMALL])",
    "nn.init.eye_(layer.weight)",
    "torch.manual_seed(5); layer.reset_parameters()",
    "w = layer.weight; row = w[0]; w.add_(1); row.mul_(2); w.add_(row.clone())",
    "old = layer.weight.data; layer.weight.data = SMALL.clone(); layer.weight.add_(old)",
    "layer.weight = nn.Parameter(SMALL)",
    "layer._parameters['weight'] = nn.Parameter(SMALL); layer.weight.data.add_(1); layer(SMALL)",
    "layer.weight = nn.Parameter(layer.weight * 2)",
    "layer.weight = nn.Parameter(layer.weight.data); layer.weight.data += SMALL",
    "w = layer.weight; layer.cpu(); layer.weight.add_(1); layer.bias.data.copy_(w[:, 0])",
    "layer.load_state_dict({'weight': SMALL}, strict=False)",
    "layer.load_state_dict({'weight': SMALL}, strict=False, assign=True)",
]


@modes
@pytest.mark.parametrize("statement", WRITES)
def test_a_write_takes_effect_exactly(twins, x, mode, statement):
    layer, plain = twins()
    with mode():
        layer(x)
        with pytest.warns(UserWarning, match="now holds floats"):
            exec(statement, globals(), {"layer": layer})
        exec(statement, globals(), {"layer": plain})
        assert_close(layer(x), plain(x))
    assert_close(layer.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert [name for name, _ in layer.named_parameters()] == ["weight", "bias"]
    assert is_quantised(gs.torch.accelerate(layer, "q8_0"))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("layer.weight.numpy()[0] = 1", "read-only"),
        ("torch.from_dlpack(layer.weight)", "no floats in memory"),
        ("layer.weight.apply_(abs)", "no floats in memory"),
        ("given_data(layer.weight)", "incompatible"),
        ("torch.utils.swap_tensors(layer.weight, SMALL.clone())", "Cannot swap"),
        ("layer.weight[0].add_(layer.bias[0])", "cannot be trained"),
        ("layer.weight.t_()", "cannot reshape"),
        ("layer.weight.set_(SMALL)", "cannot reshape"),
        ("layer.weight.requires_grad = True", "cannot be trained"),
        ("layer.weight = SMALL", "must be an nn.Parameter"),
        ("gs.matmul(torch.eye(4), SMALL, out=layer.weight)", "out cannot be"),
        ("del layer.weight", "weight"),
        ("layer.weight.T.data = SMALL", "other data"),
        ("old = layer.weight; layer.load_state_dict(copy.deepcopy(layer.state_dict()), "
         "assign=True); old.zero_()", "no longer"),
        ("parametrize.register_parametrization(layer, 'bias', nn.Identity()); "
         "layer.weight.zero_()", "parametrised"),
    ],
)  # fmt: skip
def test_a_write_that_cannot_take_effect_raises(twins, x, statement, message):
    layer, plain = twins()
    with pytest.raises(Exception, match=message):
        exec(statement, globals(), {"layer": layer, "parametrize": parametrize})
    assert is_quantised(layer)
    assert_close(layer(x), plain(x))


def test_a_layer_can_be_trained_again(twins, x):
    layer, plain = (each.requires_grad_() for each in twins())
    for each in (layer, plain):
        each(x).square().sum().backward()
    assert_close(layer.weight.grad, plain.weight.grad)


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("tied_first", [False, True])
def test_tied_layers_are_written_together(x, tied_first, copied):
    model = nn.ModuleList(nn.Linear(32, 4, bias=False) for _ in range(3))
    for step in ("tie", "quantise") if tied_first else ("quantise", "tie"):
        if step == "tie":
            model[1].weight = model[2].weight = model[0].weight
        else:
            gs.torch.accelerate(model, "q8_0")
    assert all(map(is_quantised, model))
    first, second, third = copy.deepcopy(model) if copied else model
    before = first(x)
    third.weight = nn.Parameter(SMALL)
    second.weight.data *= 2
    assert first.weight is second.weight
    assert_close(first(x), 2 * before)
    assert_close(third(x), x @ SMALL.T)
    assert all(map(is_quantised, model)) == copied


def test_a_weight_can_be_put_back(twins, x):
    layer, plain = twins()
    kept, layer.weight = layer.weight, nn.Parameter(SMALL)
    layer.weight = kept
    assert is_quantised(layer)
    assert_close(
        functional_call(layer, {"weight": nn.Parameter(SMALL)}, x), x @ SMALL.T + layer.bias
    )
    assert_close(layer(x), plain(x))
    assert is_quantised(layer)


def test_a_layer_takes_the_form_of_its_state_dict(twins, x):
    layer, plain = twins()
    saved = copy.deepcopy(layer.state_dict())
    layer.weight.zero_()
    layer.load_state_dict(saved)
    assert is_quantised(layer)
    assert_close(layer(x), plain(x))


@pytest.mark.parametrize("convert", [nn.Module.double, lambda layer: layer.type(torch.float64)])
def test_converting(twins, x, convert):
    layer, plain = map(convert, twins())
    assert_close(layer(x.double()), plain(x.double()), rtol=1e-5, atol=1e-5)
    assert_close(layer.weight.mul_(2).clone(), 2 * plain.weight)


@torch.no_grad()
def test_pytorchs_encoder_layer_reads_the_weights(x):
    torch.manual_seed(0)
    plain = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).eval()
    model = gs.torch.accelerate(copy.deepcopy(plain), "q8_0", skip="self_attn")
    for name in ("linear1", "linear2"):
        plain.get_submodule(name).weight.copy_(model.get_submodule(name).weight)
    assert_close(model(x[None]), plain(x[None]))


@pytest.mark.parametrize("format", [None, "q8_0"])
@pytest.mark.parametrize("sizes", [(32, 64), (64, 31)])
def test_a_weight_of_another_shape_does_not_load(sizes, format):
    layer = gs.torch.accelerate(nn.Linear(64, 32, bias=False), "q8_0")
    before = copy.deepcopy(layer.state_dict())
    other = gs.torch.accelerate(nn.Linear(*sizes, bias=False), format)
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        layer.load_state_dict(other.state_dict(), strict=False)
    assert_close(layer.state_dict(), before)


def test_training_only_the_bias_is_reported(twins, x):
    model = nn.Sequential(twins()[0]).requires_grad_()
    with pytest.warns(UserWarning, match="but its weight does not"):
        model(x).sum().backward()
