"""Arrays of any library to NumPy's, and bytes to where a weight is to live."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from gemmsmith import arrays, dtypes
from gemmsmith.arrays import View
from gemmsmith.problem import HOST
from gemmsmith.quant import PANEL

ALIGNMENT = 64


def is_tensor(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def view_of(array: Any) -> View:
    adopted = arrays.adopt(array)
    if (library := arrays.library_of(adopted)) is None:
        raise TypeError(f"expected an array, not {type(array).__name__}")
    return library.view(adopted)


def device_of(array: Any) -> str:
    return view_of(array.detach() if is_tensor(array) else array).device


def to_numpy(array: Any) -> np.ndarray:
    """The array on the host. It is not copied if it is there already."""
    if is_tensor(array):
        tensor, dtype = array.detach().cpu().resolve_neg(), dtypes.of(array.dtype)
        if not dtype.is_float:
            return tensor.numpy()
        bits = getattr(sys.modules["torch"], dtypes.SIGNED[dtype.itemsize].name)
        return tensor.view(bits).numpy().view(dtype.numpy)
    for method in ("to_host", "get"):  # Our own arrays on a GPU, and CuPy's.
        if hasattr(array, method) and hasattr(array, "shape"):
            return getattr(array, method)()
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("a masked array cannot be quantised: fill it first, with .filled(0)")
    is_foreign = hasattr(array, "__dlpack__") and not hasattr(array, "__array__")
    return np.from_dlpack(array) if is_foreign else np.asarray(array)


def aligned(size: int) -> np.ndarray:
    """Bytes that start on a cache line."""
    padded = np.empty(size + ALIGNMENT, np.uint8)
    return padded[-padded.ctypes.data % ALIGNMENT :][:size]


def place(host: np.ndarray, device: str, as_tensor: bool) -> Any:
    """A host array on "cpu" or "cuda:N", as a PyTorch tensor if that is asked for."""
    if as_tensor:
        import torch

        dtype = dtypes.of(host.dtype)
        # NumPy and PyTorch share no bfloat16 or float8 type, so floats cross as integers.
        bits = host.view(dtypes.SIGNED[dtype.itemsize].numpy) if dtype.is_float else host
        return torch.from_numpy(bits).view(getattr(torch, dtype.name)).to(device)
    if device == HOST:
        return host
    from gemmsmith.cuda.driver import DeviceArray

    return DeviceArray.upload(host, device)


def part(data: Any, start: int, size: int) -> Any:
    """Some of the bytes, in the same memory."""
    if isinstance(data, np.ndarray) or is_tensor(data):
        return data[start : start + size]
    return replace(data, offset=data.offset + start, shape=(size,))


def panels_with(data: Any, panel_bytes: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Panels on the host that hold these rows, and the rows' numbers among them."""
    if isinstance(data, np.ndarray) or (is_tensor(data) and data.is_cpu):
        return to_numpy(data), rows
    needed, positions = np.unique(rows // PANEL, return_inverse=True)
    if 8 * len(needed) * panel_bytes > data.shape[0] or not len(needed):
        return to_numpy(data), rows
    fetched = [to_numpy(part(data, panel * panel_bytes, panel_bytes)) for panel in needed.tolist()]
    return np.concatenate(fetched), positions * PANEL + rows % PANEL
