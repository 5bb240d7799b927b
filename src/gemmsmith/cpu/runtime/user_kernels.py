"""A user's kernel as a job of the pool, a block to a task.

After the pool's two words its frame has two for each argument: an address and a size, or a number.
After the `Job` its table has the number of the access that failed, or -1.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, cast

from gemmsmith import arrays
from gemmsmith.cpu.codegen import jit
from gemmsmith.cpu.codegen.blocks import ON_SIMULATOR, Block
from gemmsmith.cpu.runtime import jobs
from gemmsmith.cpu.runtime.pool import shared_pool
from gemmsmith.cpu.runtime.program import apart
from gemmsmith.cpu.target import Target
from gemmsmith.cpu.threads import get_num_threads
from gemmsmith.dtypes import int64, uint8
from gemmsmith.schedule import UserKernel
from gemmsmith.tracer import Pointer, Value, parameter, pointer_parameter
from gemmsmith.tracer.builder import active


def launch(kernel: UserKernel, values: Sequence[Any], blocks: int, target: Target) -> None:
    if kernel.threads > 1:
        raise ValueError(f"a block has one thread on the CPU, not {kernel.threads}: {ON_SIMULATOR}")
    code, accesses, shared_bytes = _compiled(kernel, target)
    words = b""
    for (name, _, _), x in zip(kernel.signature, values, strict=True):
        if not (library := arrays.library_of(x)):
            words += x.tobytes().ljust(16)
            continue
        words += struct.pack("=QQ", library.address(x), library.view(x).extent[1])
        try:
            if any(access[:2] == ("store", name) for access in accesses):
                library.claim(x)
        except ValueError:
            raise ValueError(f"{name} is stored to, but is read-only: pass a copy") from None
    threads = min(blocks, get_num_threads())
    job: Any = jobs.Job(code.address, blocks, threads, 0, 0, apart(shared_bytes))
    table, workspace = array("q", [*job, -1]), shared_pool().borrow(job.workspace_bytes)
    frame = struct.pack("=QQ", table.buffer_info()[0], workspace.address) + words
    shared_pool().run(job, frame, workspace)
    if table[-1] >= 0:
        raise IndexError("a {} is out of the bounds of {}, at {}".format(*accesses[table[-1]]))


@lru_cache(maxsize=jit.MAX_LOADED)
def _compiled(kernel: UserKernel, target: Target) -> tuple[jit.Code, list[Any], int]:
    """It is never kept on disk, since no key could name all that the function depends on."""
    block: Any = None

    def body() -> None:
        nonlocal block
        frame, task = pointer_parameter("frame", int64), parameter("task", int64)
        fault = Pointer.at(frame[0], int64) + len(jobs.Job._fields)
        count = cast(Value, jobs.of(frame).tasks)
        block = Block(task, count, pointer_parameter("scratch", uint8), fault)
        args: list[Any] = []
        for index, (name, dtype, is_array) in enumerate(kernel.signature, 1):
            cell = frame + 2 * index
            args.append(Pointer.at(cell[0], dtype) if is_array else cell.cast(dtype)[0])
            if is_array:
                block.arrays[args[-1].base] = name, cell[1]
        active.set(block)
        kernel.body(*args)

    return jit.Code(jit.object_file(body, target), target), block.accesses, block.shared_bytes
