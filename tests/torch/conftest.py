import copy

import pytest
import torch
from torch import nn

import gemmsmith as gs


@pytest.fixture
def twins():
    """Makes an accelerated layer, and a plain one with the same values."""

    def make(format="q8_0", seed=0):
        torch.manual_seed(seed)
        plain = nn.Linear(32, 4)
        if format:
            plain.weight = nn.Parameter(gs.quantize(plain.weight, format).dequantize(), False)
        return gs.torch.accelerate(copy.deepcopy(plain), format), plain

    return make


@pytest.fixture
def x():
    return torch.randn(3, 32, generator=torch.Generator().manual_seed(1))
