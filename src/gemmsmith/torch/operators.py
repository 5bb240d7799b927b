"""Custom operators, and the shapes of their results. Saved graphs name them."""

import torch
from torch import Tensor

from gemmsmith import api, dtypes, quant
from gemmsmith.arrays.torch_tensors import TORCH
from gemmsmith.problem import MAX_ALIGNMENT
from gemmsmith.weights import Quantized


@torch.library.custom_op("gemmsmith::matmul", mutates_args=())
def matmul(a: Tensor, b: Tensor, precision: str = "strict") -> Tensor:
    """`torch.matmul`, by gemmsmith's kernels."""
    return api.matmul(a, b, precision=precision)


@torch.library.custom_op("gemmsmith::linear", mutates_args=())
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, precision: str = "strict"
) -> Tensor:
    """`x @ weight.T + bias` in one pass, as `torch.nn.functional.linear` gives it."""
    return api.matmul(x, weight.t(), bias=bias, precision=precision)


@torch.library.custom_op("gemmsmith::quantized_linear", mutates_args=())
def quantized_linear(
    x: Tensor, panels: Tensor, bias: Tensor | None, format: str, n: int, precision: str
) -> Tensor:
    weight = weight_of(panels, format, n, x.shape[-1])
    return api.matmul(x, weight.T, bias=bias, precision=precision)


@torch.library.custom_op("gemmsmith::dequantize", mutates_args=())
def dequantize(panels: Tensor, format: str, n: int, k: int) -> Tensor:
    return weight_of(panels, format, n, k).dequantize()


def weight_of(panels: Tensor, format: str, n: int, k: int) -> Quantized:
    """The quantised weight whose bytes are `panels`."""
    if panels.data_ptr() % MAX_ALIGNMENT:  # as in a memory-mapped checkpoint
        panels = panels.clone()
    return Quantized(quant.parse(format), (n, k), panels)


@matmul.register_fake
def _matmul_result(a: Tensor, b: Tensor, precision: str = "strict") -> Tensor:
    mismatch = f"matmul: operands of {a.ndim} and {b.ndim} dimensions do not match"
    torch._check_value(a.ndim > 0 and b.ndim > 0, lambda: mismatch)
    torch._check_value(a.shape[-1] == b.shape[-2:][0], lambda: mismatch)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    dtype = TORCH.promote(dtypes.of(a.dtype), dtypes.of(b.dtype))
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
    return a.new_empty(shape, dtype=getattr(torch, dtype.name))


@linear.register_fake
def _linear_result(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, precision: str = "strict"
) -> Tensor:
    result = _matmul_result(x, weight.t())
    is_exact = not (result.is_floating_point() or result.is_complex())
    if is_exact and bias is not None and bias.is_floating_point():
        return result.to(torch.promote_types(bias.dtype, torch.float32))
    return result


@quantized_linear.register_fake
def _quantized_linear_result(
    x: Tensor, panels: Tensor, bias: Tensor | None, format: str, n: int, precision: str
) -> Tensor:
    return x.new_empty((*x.shape[:-1], n))


@dequantize.register_fake
def _dequantize_result(panels: Tensor, format: str, n: int, k: int) -> Tensor:
    return panels.new_empty((n, k), dtype=torch.float32)
