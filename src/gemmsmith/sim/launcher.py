"""Launches a kernel: checks the arguments, then runs the grid wave by wave."""

import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .compiler import compile_kernel
from .errors import Hazard, Kind
from .floats import FORMATS
from .geometry import Extent, Geometry, Threads, architecture, triple
from .global_memory import GlobalMemory, Region
from .parser import BITS, Kernel, Parameter, find_kernel
from .program import Program
from .report import Report, Tally
from .tensor_maps import TensorMap
from .wave import Launch, Wave

# A wave is wide enough to hide NumPy's cost for each call, and small enough to stay in cache.
_WAVE_THREADS = 4096
_WAVE_SHARED_CELLS = 2**18


def launch(
    ptx: str,
    args: Sequence[Any],
    *,
    grid: Extent,
    block: Extent,
    shared_bytes: int = 0,
    arch: str | None = None,
    entry: str | None = None,
    cluster: Extent | None = None,
    max_steps: int = 2_000_000,
    regions: Iterable[Region] = (),
    blocks: Iterable[Extent] | None = None,
) -> Report:
    """Run a kernel of the PTX module `ptx`, and report what it did.

    Args:
        args: One for each parameter. An array is passed as a pointer, bounded by its own extent and
            changed in place. A number takes its parameter's type. A `tensor_map` or `bytes` fills a
            parameter of that size.
        grid, block, cluster: One to three sizes each. `cluster` defaults to `.reqnctapercluster`.
        shared_bytes: Dynamic shared memory for each block.
        arch: The device, such as "sm_80". It defaults to the text's `.target`.
        entry: The kernel's name, if the module has several.
        max_steps: The most instructions that blocks which run side by side may take.
        regions: Further memory that the kernel may reach, for pointers passed as integers.
        blocks: Run only these blocks of the grid, and the rest of their clusters.

    Raises:
        PTXError: The text cannot be run.
        Hazard: The kernel or the launch is at fault. Arrays may have been partly written.
    """
    kernel = find_kernel(ptx, entry)
    sm = architecture(kernel, arch)
    program = compile_kernel(kernel)
    if cluster is None:
        cluster = kernel.directives.get("reqnctapercluster")
    if cluster is None and "explicitcluster" in kernel.directives:
        raise Hazard(Kind.LAUNCH_LIMIT, "the kernel must be given a cluster", kernel.line)
    geometry = Geometry(
        sm=sm,
        grid=triple(grid, "grid"),
        block=triple(block, "block"),
        cluster=triple(1 if cluster is None else cluster, "cluster"),
        static_shared=program.slots.static_shared_bytes,
        dynamic_shared=operator.index(shared_bytes),
    )
    geometry.check(kernel)

    arrays = [arg.array if isinstance(arg, TensorMap) else arg for arg in args]
    owned = [_region(array) for array in arrays if isinstance(array, np.ndarray)]
    memory = GlobalMemory([*owned, *(Region(*region) for region in regions)])
    tally = Tally(kernel)
    with np.errstate(all="ignore"):
        state = Launch(program, _parameter_block(kernel, args), memory, tally, max_steps)
        for wave in geometry.waves(blocks, _clusters_in_a_wave(program, geometry)):
            Wave(state, Threads.of(geometry, wave)).run()
    return Report([tally])


def _clusters_in_a_wave(program: Program, geometry: Geometry) -> int:
    cells = geometry.shared_bytes // program.needs.smallest_shared_write
    blocks = min(_WAVE_THREADS // (32 * geometry.warps), _WAVE_SHARED_CELLS // max(cells, 1))
    return max(blocks // geometry.cluster_size, 1)


def _region(array: np.ndarray) -> Region:
    if array.dtype.hasobject:
        raise TypeError("an array of Python objects cannot be passed to a kernel")
    low, high = byte_bounds(array)
    return Region(low, high - low if array.size else 0, writable=array.flags.writeable)


def _parameter_block(kernel: Kernel, args: Sequence[Any]) -> np.ndarray:
    if len(args) != len(kernel.parameters):
        names = ", ".join(parameter.name for parameter in kernel.parameters)
        count = len(kernel.parameters)
        raise TypeError(f"{kernel.name} takes {count} arguments ({names}), not {len(args)}")
    block = b""
    for parameter, arg in zip(kernel.parameters, args, strict=True):
        data = _encode(parameter, arg)
        if len(data) != parameter.size:
            given = f"the {type(arg).__name__} given for it has {len(data)}"
            raise TypeError(f"{parameter.name} has {parameter.size} bytes, and {given}")
        block = block.ljust(parameter.offset, b"\0") + data
    return np.frombuffer(block, np.uint8)


def _encode(parameter: Parameter, arg: Any) -> bytes:
    if isinstance(arg, TensorMap):
        return arg.blob
    if isinstance(arg, bytes | bytearray):
        return bytes(arg)
    if isinstance(arg, np.ndarray):
        return arg.ctypes.data.to_bytes(8, "little")
    bits = BITS[parameter.type]
    if parameter.type in FORMATS and isinstance(arg, numbers.Real | np.generic):
        return FORMATS[parameter.type].encode(np.array([arg], np.float64)).tobytes()
    if isinstance(arg, numbers.Integral | np.bool_):
        if not -(2 ** (bits - 1)) <= int(arg) < 2**bits:
            raise ValueError(f"{arg} does not fit {parameter.name}, which is a .{parameter.type}")
        return (int(arg) % 2**bits).to_bytes(bits // 8, "little")
    if parameter.type[0] == "b":  # untyped bits
        if isinstance(arg, np.generic) and arg.nbytes == parameter.size:
            return arg.tobytes()
        if isinstance(arg, float) and bits > 8:
            return np.array(arg, f"f{bits // 8}").tobytes()
    kind = type(arg).__name__
    raise TypeError(f"{parameter.name} is a .{parameter.type}, and cannot take a {kind}")
