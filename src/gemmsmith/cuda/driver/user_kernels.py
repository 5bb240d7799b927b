"""A user's kernel on a real GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmsmith import arrays
from gemmsmith.cuda.driver.calls import check, cu
from gemmsmith.cuda.driver.device import Device
from gemmsmith.cuda.driver.memory import Buffer
from gemmsmith.cuda.ptx import compile_user_kernel
from gemmsmith.schedule import UserKernel


def launch(kernel: UserKernel, values: Sequence[Any], blocks: int, device: Device) -> None:
    hosts = [x for x in values if isinstance(x, np.ndarray)]
    others = [(x, lib) for x in values if (lib := arrays.library_of(x)) and lib is not arrays.NUMPY]
    if homes := {library.view(x).device for x, library in others} - {device.name}:
        raise ValueError(f"pass NumPy arrays or arrays on {device.name}, not on {sorted(homes)}")
    program = compile_user_kernel(kernel, device.gpu.kernel_arch)
    joined = [library for _, library in others if library.has_streams]
    stream = joined[0].stream_getter(device.name)() if joined else 0

    with device.current():
        function = device.load(program)
        copies = {id(host): Buffer(device, host.nbytes, stream) for host in hosts}
        for host in hosts:
            copies[id(host)].write(host)
        cells = [_cell(value, copies) for value in values]
        pointers = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
        geometry = (blocks, 1, 1, kernel.threads, 1, 1, program.shared_bytes, stream)
        check(cu.cuLaunchKernel(function, *geometry, ctypes.addressof(pointers), 0))
        for host in sorted(hosts, key=lambda x: x.flags.writeable):
            if host.flags.writeable:
                copies[id(host)].read(host)
            elif copies[id(host)].read(np.empty_like(host)).tobytes() != host.tobytes():
                raise ValueError("an array is stored to, but is read-only: pass a copy")
        if len(joined) < len(others):
            device.synchronize(stream)


def _cell(value: Any, copies: dict[int, Buffer]) -> np.ndarray:
    if id(value) in copies:
        return np.array(copies[id(value)].address, np.uint64)
    library = arrays.library_of(value)
    return np.array(library.address(value), np.uint64) if library else np.array(value)
