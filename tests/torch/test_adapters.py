"""peft's adapters on accelerated layers."""

import copy

import peft
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gemmsmith as gs

pytestmark = pytest.mark.filterwarnings("ignore:a quantised weight was written")


def base():
    """Its weights are exact in q8_0."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4))
    for layer in model[::2]:
        layer.weight.data = gs.quantize(layer.weight, "q8_0").dequantize()
    return model


def adapted(model, **keywords):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules=["0"], **keywords))


def trained(model, x):
    optimiser = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    for _ in range(2):
        optimiser.zero_grad()
        model(x).square().sum().backward()
        optimiser.step()
    return model


@pytest.mark.parametrize("format", [None, "q8_0"])
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize(
    ("accelerates_first", "keywords"),
    [
        (True, {}),
        (True, {"use_dora": True}),
        (True, {"init_lora_weights": "pissa"}),
        (True, {"modules_to_save": ["2"]}),
        (False, {}),
        (False, {"modules_to_save": ["2"]}),
    ],
)
def test_lora_trains_and_merges(x, format, safe_merge, accelerates_first, keywords):
    if accelerates_first:
        model = adapted(gs.torch.accelerate(base(), format), **keywords)
    else:
        model = gs.torch.accelerate(adapted(base(), **keywords), format)
    model, plain = trained(model, x), trained(adapted(base(), **keywords), x)
    assert (plain(x) - base()(x)).abs().max() > 1e-3
    assert_close(*map(peft.get_peft_model_state_dict, (model, plain)))

    merged = model.merge_and_unload(safe_merge=safe_merge)
    assert_close(merged(x), plain(x))
    fresh = gs.torch.accelerate(base(), format)
    fresh.load_state_dict(merged.state_dict())
    assert_close(fresh(x), plain(x))


def test_only_the_base_is_quantised():
    model = gs.torch.accelerate(adapted(base()), "q8_0")
    keys = [key for key in model.state_dict() if key.endswith("q8_0")]
    assert keys == [f"base_model.model.{name}.weight_q8_0" for name in ("0.base_layer", "2")]


def test_a_state_dict_with_quantised_adapters_loads(x):
    model = gs.torch.accelerate(trained(adapted(base()), x), "q8_0")
    old = copy.deepcopy(model)
    for adapter in (old.base_model.model[0].lora_A, old.base_model.model[0].lora_B):
        gs.torch.accelerate(adapter, "q8_0")
    model.load_state_dict(old.state_dict())
    assert torch.equal(model(x), old(x))


def test_freezing_another_kind_of_adapter_is_reported():
    model = base()
    model[0].requires_grad_(False)
    with pytest.warns(UserWarning, match="quantising freezes 2,"):
        gs.torch.accelerate(model, "q8_0")


@pytest.mark.parametrize("name", ["head", "head.0"])
def test_every_adapter_trains_its_modules_to_save(name):
    def trainable(format):
        head = nn.Sequential(nn.Linear(32, 4, bias=False))
        model = nn.ModuleDict({"body": nn.Linear(32, 32), "head": head})
        config = peft.LoraConfig(target_modules=["body"], modules_to_save=[name])
        model = peft.get_peft_model(gs.torch.accelerate(model, format), config)
        model.add_adapter("second", config)
        for adapter in ("default", "second"):
            if adapter != model.active_adapter:
                model.set_adapter(adapter)
            yield [key for key, value in model.named_parameters() if value.requires_grad]

    assert list(trainable("q8_0")) == list(trainable(None))
