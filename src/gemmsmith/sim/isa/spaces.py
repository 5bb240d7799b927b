"""Loads and stores in each state space, counted and checked."""

import numpy as np

from ..errors import Fault, Kind
from ..global_memory import Loaded, check_alignment
from ..instruction import Array, Instruction, Opcode
from ..ordering import Queue
from ..registers import depends_on_garbage
from ..report import sectors
from ..wave import Wave

# Generic addresses of the other spaces lie above any host address.
WINDOWS = {"global": 0, "shared": 1 << 60, "shared::cluster": 1 << 60, "param": 1 << 61}
_SPELLINGS = {"shared::cta": "shared", "param::entry": "param"}
WRITABLE = ("global", "shared", "shared::cluster")
SHARED = ("shared", "shared::cta")
SCOPES = ("cta", "cluster", "gpu", "sys")


def take_space(ins: Opcode, *allowed: str) -> str:
    """The instruction's state space, or "generic"."""
    aliases = [alias for alias, space in _SPELLINGS.items() if space in allowed]
    space = ins.take(*allowed, *aliases) or "generic"
    if space == "shared::cluster":
        ins.since(90)
    return _SPELLINGS.get(space, space)


def take_cache_hints(ins: Instruction) -> None:
    """Drop what only guides the caches, and the operand that gives a policy."""
    ins.ignore("ca", "cg", "cs", "lu", "cv", "wb", "wt", "L2::64B", "L2::128B")
    ins.ignore("L1::no_allocate", "L1::evict_first", "L1::evict_last", "L1::evict_normal")
    if ins.take("L2::256B"):
        ins.since(80)
    if ins.take("L2::cache_hint") and ins.texts:
        ins.since(80)
        ins.source(ins.texts.pop(), "b64")


def resolve(space: str, addresses: Array) -> tuple[str, Array]:
    """The space that generic addresses point into, and the addresses within it."""
    if space != "generic":
        return space, addresses
    for name in ("param", "shared::cluster"):
        if addresses[0] & WINDOWS[name]:
            return name, addresses - WINDOWS[name]
    return "global", addresses


def locate_shared(wave: Wave, space: str, threads: Array, addresses: Array, size: int) -> Array:
    """Check and count an access to shared memory, and give its offsets in the wave's."""
    remote = space == "shared::cluster"
    offsets = wave.shared.locate(threads, addresses, size, cluster=remote)
    wave.tick()
    wave.tally.shared_access(wave.step.index, threads, offsets, size)
    if remote:
        wave.shared.visit(threads, offsets, wave.clocks.agent(Queue.WARP, threads >> 5))
    return offsets


def load(wave: Wave, space: str, threads: Array, addresses: Array, size: int) -> Loaded:
    space, addresses = resolve(space, addresses)
    if space == "global":
        wave.tally.loads[wave.step.index] += sectors(threads, addresses)
        return wave.memory.load(threads, addresses, size)
    if space == "param":
        check_alignment(threads, addresses, size, "parameter")
        return Loaded(parameter_bytes(wave, threads, addresses, size))
    return wave.shared.read(threads, locate_shared(wave, space, threads, addresses, size), size)


def parameter_bytes(wave: Wave, threads: Array, offsets: Array, size: int) -> Array:
    block = wave.launch.parameters
    outside = (offsets < 0) | (offsets > len(block) - size)
    if outside.any():
        first = outside.argmax()
        message = f"{size} bytes at offset {offsets[first]} in {len(block)} bytes of parameters"
        raise Fault(Kind.OUT_OF_BOUNDS, message, threads[first])
    return block[offsets[:, None] + np.arange(size)]


def store(wave: Wave, space: str, threads: Array, addresses: Array, value: Loaded) -> None:
    space, addresses = resolve(space, addresses)
    if space == "param":
        raise Fault(Kind.OUT_OF_BOUNDS, "parameters are read-only", threads[0])
    if space != "global":
        offsets = locate_shared(wave, space, threads, addresses, value.data.shape[1])
        wave.shared.write(threads, offsets, value)
        return
    if value.doubt is not None and value.doubt.any():
        thread = threads[value.doubt.any(axis=1).argmax()]
        raise depends_on_garbage("a value stored to global memory", thread)
    wave.tally.stores[wave.step.index] += sectors(threads, addresses)
    wave.memory.store(threads, addresses, value.data)
