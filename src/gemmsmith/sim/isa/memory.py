"""ld, st, and the instructions that make addresses."""

from collections.abc import Callable, Sequence

import numpy as np

from ..errors import Invalid
from ..global_memory import Loaded
from ..instruction import Array, Formula, Instruction, Opcode, Role, Step, number_type
from ..lanes import Lanes
from ..parser import BITS
from ..registers import Twinned
from ..shared_memory import RANK_SHIFT
from ..slots import STORAGE
from ..wave import Wave
from . import spaces
from .integer import NUMBERS, UNTYPED
from .spaces import SCOPES, WINDOWS, take_cache_hints, take_space
from .table import INSTRUCTIONS, INTEGER_FORMULAS, defines

_TYPES = ("b8", "u8", "s8", *UNTYPED, *NUMBERS, "f32", "f64")


def to_registers(loaded: Loaded, convert: Callable[[Array], Array]) -> Twinned:
    twins = None if loaded.doubt is None else convert(loaded.data ^ loaded.doubt)
    return Twinned(convert(loaded.data), twins)


def from_registers(
    wave: Wave, slots: Sequence[int], convert: Callable[[list[Array]], Array]
) -> Loaded:
    data = convert([wave.registers.values[slot] for slot in slots])
    twins = wave.registers.twins_of(slots)
    return Loaded(data, None if twins is None else convert(twins) ^ data)


def _shape(ins: Instruction) -> tuple[str, int, int]:
    """An access's element type, element count and size."""
    count = int((ins.take("v2", "v4") or "v1")[1])
    type_ = ins.need(*_TYPES)
    if count * BITS[type_] > 128:
        raise Invalid(f"{ins.text} is wider than 16 bytes")
    take_cache_hints(ins)
    ins.ignore("weak", *SCOPES)
    return type_, count, count * BITS[type_] // 8


@defines(INSTRUCTIONS, "ld")
def _load(ins: Instruction) -> Step:
    space = take_space(ins, "param", *spaces.WRITABLE)
    polls = ins.take("volatile", "relaxed", "acquire")
    if space == "global":
        ins.take("nc")
    type_, count, size = _shape(ins)
    target, source = ins.operands(2)
    writes, address = ins.targets(target, type_, count, wider=True), ins.address(source)
    widths = {ins.slots.bits[slot] for slot in writes}
    if len(widths) > 1:
        raise Invalid("the registers of a vector must have one width")
    number = number_type(type_.replace("f", "b"))  # a signed load extends its sign
    register = STORAGE[widths.pop()]

    def run(wave: Wave, lanes: Lanes, base: Array) -> Twinned | Array:
        if space == "param" and len(base) == 1:
            loaded = spaces.load(wave, space, lanes.threads[:1], address.of(base), size)
            return loaded.data.view(number).T.astype(register)
        if polls:
            wave.scheduler.polled = True
        loaded = spaces.load(wave, space, lanes.threads, address.of(lanes.pick(base)), size)
        return to_registers(
            loaded, lambda data: lanes.spread(data.view(number).T.astype(register, order="C"))
        )

    return ins.step(Role.EFFECT, run, [address.slot], writes)


@defines(INSTRUCTIONS, "st")
def _store(ins: Instruction) -> Step:
    space = take_space(ins, *spaces.WRITABLE)
    ins.take("volatile", "relaxed", "release")
    type_, count, size = _shape(ins)
    target, source = ins.operands(2)
    address, reads = ins.address(target), ins.sources(source, type_, count, wider=True)
    if space != "global":
        ins.writes_shared(size)

    def run(wave: Wave, lanes: Lanes, base: Array, *_: Array) -> None:
        def interleave(values: list[Array]) -> Array:
            rows = np.empty((lanes.count, count), STORAGE[BITS[type_]])
            for index, value in enumerate(values):
                rows[:, index] = lanes.pick(value)
            return rows.view(np.uint8)

        value = from_registers(wave, reads, interleave)
        spaces.store(wave, space, lanes.threads, address.of(lanes.pick(base)), value)

    return ins.step(Role.EFFECT, run, [address.slot, *reads], payload=count)


@defines(INTEGER_FORMULAS, "cvta")
def _convert_address(op: Opcode) -> Formula:
    convert = np.subtract if op.take("to") else np.add
    space, type_ = take_space(op, *WINDOWS), op.need("u64")
    if space == "generic":
        raise op.unknown()
    return Formula(lambda address: convert(address, WINDOWS[space]), type_, (type_,))


@defines(INTEGER_FORMULAS, "mapa")
def _map_to_block(op: Opcode) -> Formula:
    def run(address: Array, rank: Array) -> Array:
        field = address.dtype.type(255 << RANK_SHIFT)
        return address & ~field | np.minimum(rank, 254) + 1 << RANK_SHIFT

    op.since(90)
    op.take("shared::cluster")
    type_ = op.need("u32", "u64")
    return Formula(run, type_, (type_, "u32"))


@defines(INSTRUCTIONS, "prefetch")
def _prefetch(ins: Instruction) -> Step:
    ins.take("global", "param", "const")
    if ins.need("L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap") == "tensormap":
        ins.since(90)
    ins.address(*ins.operands(1))
    return ins.nothing()


@defines(INSTRUCTIONS, "createpolicy.fractional")
def _cache_policy(ins: Instruction) -> Step:
    ins.since(80)
    ins.ignore(*(f"L2::evict_{when}" for when in ("first", "last", "normal", "unchanged")))
    target, _ = ins.operands(1, 2)
    writes = [ins.target(target, ins.need("b64"))]
    return ins.step(Role.FORMULA, lambda: np.zeros(1, np.uint64), (), writes)
