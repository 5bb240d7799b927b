"""`accelerate`."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import nn

from gemmsmith import weights
from gemmsmith.modes import MODES
from gemmsmith.torch.expansion import Source
from gemmsmith.torch.layers import Linear, QuantizedLinear

_NAMES_SHOWN = 8


def accelerate(
    model: nn.Module,
    quantize: str | None = None,
    precision: str = "strict",
    skip: Iterable[str] = (),
) -> nn.Module:
    """Make a model's linear layers multiply with gemmsmith, in place, and return the model.

    One warning lists the layers that had to be left alone, and why. After an error the model is
    as it was.

    Args:
        quantize: A format of `gemmsmith.quantize` in which to hold the weights. An embedding that
            shares a layer's weight keeps it as it is, and so do peft's adapters.
        precision: A named mode of `gemmsmith.matmul`.
        skip: Names of modules to leave alone, with all that is in them: whole ("layers.0"), by
            their last parts ("lm_head", "mlp.down_proj"), or with wildcards ("layers.1?.mlp").
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    if precision not in MODES:
        raise ValueError(f"precision must be one of {MODES} (got {precision!r})")
    if quantize is not None:
        _sample(quantize, 256)  # An unknown format raises.

    chosen, left_alone, adapters = {}, defaultdict(list), _adapters(model)
    for name, layer in _linear_layers(model, [skip] if isinstance(skip, str) else list(skip)):
        if reason := _obstacle(layer, None if layer in adapters else quantize):
            left_alone[reason].append(name)
        else:
            chosen[name] = layer
    base = {name: layer for name, layer in chosen.items() if layer not in adapters}
    quantized = _quantized_weights(base, quantize) if quantize else {}
    trained = [name for name in quantized if base[name].weight.requires_grad]
    if 0 < len(trained) < len(quantized):
        warnings.warn(
            f"quantising freezes {_listed(trained)}, while the other layers are frozen already: "
            "name in skip those that are to be trained",
            stacklevel=2,
        )

    # Changing a layer's class keeps its hooks, and every reference to it.
    for name, layer in chosen.items():
        layer.__class__ = Linear
        layer.precision = precision
        if name in quantized:
            layer.adopt(quantized[name])
        elif quantize and not _misfit(quantize, layer.in_features):
            # An older state dict holds adapters quantised.
            layer.expect(repr(_sample(quantize, layer.in_features)._format))
    if left_alone:
        lines = (f"\n  {_listed(names)}: {reason}" for reason, names in left_alone.items())
        warnings.warn(f"gemmsmith left these layers alone:{''.join(lines)}", stacklevel=2)
    return model


def _linear_layers(model: nn.Module, skip: list[str]) -> list[tuple[str, nn.Module]]:
    modules = list(model.named_modules(remove_duplicate=False))
    skipped = set()
    for pattern in skip:
        found = {x for name, x in modules if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not found:
            raise ValueError(f"skip has {pattern!r}, which names no module of the model")
        skipped |= found
    return [
        (name or "the model", module)
        for name, module in model.named_modules()
        # Conv1D is the linear layer of GPT-2 in transformers.
        if module not in skipped
        and (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
    ]


def _adapters(model: nn.Module) -> set[nn.Module]:
    """The modules that peft trains, saves and merges. Its layers name them."""
    return {
        module
        for layer in model.modules()
        for name, child in layer.named_children()
        if name in getattr(layer, "adapter_layer_names", ())
        for module in child.modules()
    }


def expand_trained_copies(parent: nn.Module, name: str, child: Any) -> None:
    """peft trains a module in `modules_to_save` by the parameters of its copies."""
    if type(child).__name__ == "ModulesToSaveWrapper":
        # The original too, which later adapters copy.
        for adapter, module in [(None, child.original_module), *child.modules_to_save.items()]:
            is_frozen = not all(x.requires_grad for x in module.parameters())
            for layer in module.modules():
                if isinstance(layer, QuantizedLinear):
                    weight = layer.weight.source.writable()
                    weight.requires_grad = adapter in child.active_adapters and not is_frozen


def _obstacle(layer: nn.Module, format: str | None) -> str | None:
    if isinstance(layer, QuantizedLinear):
        return "quantised already"
    if type(layer) not in (nn.Linear, Linear):
        return f"a {type(layer).__name__} may compute something else than nn.Linear"
    if "forward" in vars(layer):
        return "its forward has been replaced"
    weight = layer.weight
    if type(weight) is not nn.Parameter or weight.layout != torch.strided:
        return "its weight is not an ordinary parameter"
    if format and weight.shape != (layer.out_features, layer.in_features):
        return "its weight is not of the shape that it declares"
    if weight.device.type not in ("cpu", "cuda"):
        return f"its weight is on {weight.device}"
    if format and not (weight.is_floating_point() and weight.numel()):
        return "only a matrix of real floats can be quantised"
    return format and _misfit(format, layer.in_features)


def _sample(format: str, k: int) -> weights.Quantized:
    return weights.quantize(np.zeros((1, k), np.float32), format)


def _misfit(format: str, k: int) -> str | None:
    try:
        _sample(format, k)
    except ValueError as error:
        return str(error)
    return None


def _quantized_weights(layers: dict[str, nn.Module], format: str) -> dict[str, Source]:
    by_parameter: dict[nn.Parameter, Source] = {}
    for name, layer in layers.items():
        if layer.weight not in by_parameter:
            try:
                held = weights.quantize(layer.weight.detach(), format)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            source = Source(held._data, repr(held._format), held.shape, layer.weight.dtype)
            by_parameter[layer.weight] = source
    return {name: by_parameter[layer.weight] for name, layer in layers.items()}


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
