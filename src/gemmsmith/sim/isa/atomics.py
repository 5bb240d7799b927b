"""atom and red. Threads that name one address take turns in the order of their indices."""

from collections.abc import Callable

import numpy as np

from ..global_memory import Loaded, as_bytes
from ..instruction import Array, Instruction, Role, Step, number_type
from ..lanes import Lanes
from ..parser import BITS
from ..registers import Twinned
from ..slots import STORAGE
from ..wave import Wave
from . import spaces
from .memory import to_registers
from .table import INSTRUCTIONS, defines


def _compare_and_swap(old: Array, expected: Array, new: Array) -> Array:
    return np.where(old == expected, new, old)


_OPERATIONS: dict[str, tuple[Callable[..., Array], tuple[str, ...]]] = {
    "add": (np.add, ("u32", "s32", "u64", "f32", "f64")),
    "min": (np.minimum, ("u32", "s32", "u64", "s64")),
    "max": (np.maximum, ("u32", "s32", "u64", "s64")),
    "and": (np.bitwise_and, ("b32", "b64")),
    "or": (np.bitwise_or, ("b32", "b64")),
    "xor": (np.bitwise_xor, ("b32", "b64")),
    "exch": (lambda old, new: new, ("b32", "b64")),
    "cas": (_compare_and_swap, ("b16", "b32", "b64")),
    "inc": (lambda old, top: np.where(old >= top, 0, old + 1), ("u32",)),
    "dec": (lambda old, top: np.where((old == 0) | (old > top), top, old - 1), ("u32",)),
}


def _in_turn(
    update: Callable[..., Array], addresses: Array, memory: Array, operands: Array
) -> tuple[Array, Array]:
    """For each thread, the bytes that it finds, and those finally left at its address."""
    _, first, place, counts = np.unique_all(addresses)
    order, starts = np.argsort(place, kind="stable"), np.cumsum(counts) - counts
    current = memory.view(operands.dtype)[first, 0]
    found = np.empty(len(addresses), operands.dtype)
    for turn in range(counts.max()):
        busy = counts > turn
        threads = order[starts[busy] + turn]
        found[threads] = current[busy]
        current[busy] = update(current[busy], *operands[:, threads])
    return as_bytes(found), as_bytes(current[place])


def _apply(
    update: Callable[..., Array], addresses: Array, old: Loaded, operands: Array
) -> tuple[Loaded, Loaded]:
    found, left = _in_turn(update, addresses, old.data, operands)
    if old.doubt is None:
        return Loaded(found), Loaded(left)
    found_twin, left_twin = _in_turn(update, addresses, old.data ^ old.doubt, operands)
    return Loaded(found, found ^ found_twin), Loaded(left, left ^ left_twin)


@defines(INSTRUCTIONS, "atom", "red")
def _atomic(ins: Instruction) -> Step:
    declared = spaces.take_space(ins, *spaces.WRITABLE)
    ins.ignore("relaxed", "acquire", "release", "acq_rel", *spaces.SCOPES)
    spaces.take_cache_hints(ins)
    operation = ins.need(*_OPERATIONS)
    update, types = _OPERATIONS[operation]
    type_ = ins.need(*types)
    number, size, returns = number_type(type_), BITS[type_] // 8, ins.name == "atom"
    texts = ins.operands(2 + returns + (operation == "cas"))
    writes = [ins.target(texts.pop(0), type_)] if returns else []
    address, reads = ins.address(texts[0]), [ins.source(text, type_) for text in texts[1:]]
    if declared != "global":
        ins.writes_shared(size)

    def run(wave: Wave, lanes: Lanes, base: Array, *values: Array) -> Twinned | None:
        threads, operands = lanes.threads, lanes.stack(values).view(number)
        space, addresses = spaces.resolve(declared, address.of(lanes.pick(base)))
        if space.startswith("shared"):
            offsets = spaces.locate_shared(wave, space, threads, addresses, size)
            found, left = _apply(update, offsets, wave.shared.peek(offsets, size), operands)
            wave.shared.write(threads, offsets, left, atomic=True)
        else:
            old = spaces.load(wave, space, threads, addresses, size)
            found, left = _apply(update, addresses, old, operands)
            spaces.store(wave, space, threads, addresses, left)
        if not returns:
            return None
        wave.scheduler.polled = True
        return to_registers(found, lambda data: lanes.spread(data.view(STORAGE[8 * size]).T))

    return ins.step(Role.EFFECT, run, [address.slot, *reads], writes)
