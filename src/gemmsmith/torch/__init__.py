"""gemmsmith as PyTorch operators, and a way to put them into a model."""

import torch

from gemmsmith import cpu
from gemmsmith.torch import transforms
from gemmsmith.torch.acceleration import accelerate, expand_trained_copies
from gemmsmith.torch.operators import linear, matmul

__all__ = ["accelerate", "linear", "matmul"]

transforms.register()
torch.nn.modules.module.register_module_module_registration_hook(expand_trained_copies)

# PyTorch's threads spin between its operations, so workers of our own would fight them for cores.
cpu.share_openmp(torch._C.__file__)


def __dir__() -> list[str]:
    return __all__
