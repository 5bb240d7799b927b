"""gemmsmith and its peers, each as a call that computes one case."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmsmith import dtypes
from gemmsmith.bench.cases import Case
from gemmsmith.bench.operands import Operands

OURS = "gemmsmith"
PEERS = ("numpy", "torch")


@dataclass(frozen=True)
class Contender:
    name: str
    call: Callable[[], Any]
    to_numpy: Callable[[Any], NDArray[Any]] = np.asarray


def executable_of(plan: Any) -> Any:
    """The back end's side of a plan, which the public interface does not show."""
    return plan._prepared.executable


def version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def versions(peers: Sequence[str]) -> dict[str, str]:
    """Peers are asked themselves, since they may be importable without being installed."""
    return {OURS: version(OURS)} | {name: str(import_module(name).__version__) for name in peers}


def installed_peers() -> list[str]:
    return [name for name in PEERS if find_spec(name)]


def numpy_peer(case: Case, operands: Operands) -> Contender | None:
    a, b, bias = operands
    if case.activation == "gelu":
        return None  # NumPy has no erf.
    if bias is None:
        widened = {"dtype": np.int32} if "dtype" in case.keywords else {}
        return Contender("numpy", partial(np.matmul, a, b, **widened))

    def fused() -> NDArray[Any]:
        total = a @ b
        total += bias
        return np.maximum(total, 0, out=total) if case.activation else total

    return Contender("numpy", fused)


def torch_peer(case: Case, operands: Operands, device: str = "cpu") -> Contender | None:
    """PyTorch's fastest call for the case, or None if it has none."""
    import torch

    from gemmsmith.weights import transfers  # Not at the top: it would slow every command's start.

    try:
        a, b, bias = operands.map(partial(transfers.place, device=device, as_tensor=True))
        if case.dtype is dtypes.int8:
            product = partial(torch._int_mm, a, b)
        elif case.dtype.is_float8:
            one = torch.ones((), device=device)
            product = partial(torch._scaled_mm, a, b, one, one, bias, out_dtype=torch.bfloat16)
        elif case.result is not case.dtype or case.dtype is dtypes.bool_:
            return None
        elif bias is None:
            product = partial(torch.matmul, a, b)
        elif case.batch == 1:
            product = partial(torch.nn.functional.linear, a, b.T, bias)
        else:
            product = partial(torch.baddbmm, bias, a, b)
    except ValueError:  # It has no negative strides.
        return None
    if case.activation is None:
        return Contender("torch", product, transfers.to_numpy)
    activate = getattr(torch.nn.functional, case.activation)
    return Contender("torch", lambda: activate(product()), transfers.to_numpy)
