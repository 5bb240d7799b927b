"""Record a contraction in PyTorch's autograd. Its gradients are contractions too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith.arrays.dlpack import Borrowed
from gemmsmith.contractions.subscripts import Equation
from gemmsmith.contractions.views import rearranged
from gemmsmith.planning.gradients import as_tensor

Contract = Callable[[Equation, Sequence[Any]], torch.Tensor]


def record(
    compute: Callable[[], Any], contract: Contract, equation: Equation, values: Sequence[Any]
) -> torch.Tensor:
    *operands, out = values
    if out is not None or any(isinstance(x, Borrowed) for x in operands):
        obstacle = "another library's arrays" if out is None else "out"
        raise ValueError(
            f"a tensor requires a gradient, which cannot be recorded with {obstacle}: do without, "
            "or pass tensor.detach(), or call under torch.no_grad()"
        )
    return _Contraction.apply(compute, contract, equation, *operands)


class _Contraction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Any, contract: Contract, equation: Equation, *operands: Any) -> Any:
        ctx.contract, ctx.equation = contract, equation
        ctx.save_for_backward(*(x if torch.is_tensor(x) else None for x in operands))
        ctx.constants = [None if torch.is_tensor(x) else x for x in operands]
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        operands = [as_tensor(y, grad.device) if x is None else x for x, y in pairs]
        found = (
            _gradient(ctx.contract, ctx.equation, operands, position, grad) if is_needed else None
            for position, is_needed in enumerate(ctx.needs_input_grad[3:])
        )
        return None, None, None, *found


def _gradient(
    contract: Contract, equation: Equation, operands: list[Any], position: int, grad: torch.Tensor
) -> torch.Tensor:
    x, labels = operands[position], equation.inputs[position]
    others = [i for i in range(len(operands)) if i != position]
    inputs = (equation.output, *(equation.inputs[i] for i in others))
    sizes, theirs = dict(zip(labels, x.shape, strict=True)), set().union(*inputs)
    # Along its other axes, the gradient is the same everywhere.
    varying = tuple(label for label, size in sizes.items() if size != 1 and label in theirs)
    found = contract(Equation(inputs, varying), [grad, *(operands[i].conj() for i in others)])
    found = (found if x.is_complex() or not found.is_complex() else found.real).to(x.dtype)
    found = found[tuple(slice(None) if label in varying else None for label in sizes)]
    found = found.expand(tuple(sizes.values()))
    if len(sizes) == len(labels):
        return found
    whole = found.new_zeros(x.shape)
    rearranged(Equation((labels,), tuple(sizes)), whole).copy_(found)
    return whole
