"""Instructions that pass values between the lanes of a warp."""

import numpy as np

from ..errors import Fault, Kind
from ..instruction import Array, Instruction, Role, Step
from ..lanes import Lanes
from ..wave import Wave
from .table import INSTRUCTIONS, defines


def _ballot(flags: Array) -> Array:
    """For each thread, its warp's flags as bits."""
    return np.packbits(flags, bitorder="little").view(np.uint32).repeat(32)


def _members(ins: Instruction, text: str) -> tuple[int, int]:
    """The slot of a member mask, and how many threads are known to need to come together."""
    slot = ins.source(text, "b32")
    return slot, 32 * (int(ins.slots.initial[slot][0]) == 0xFFFFFFFF)


def _check_members(wave: Wave, lanes: Lanes, members: Array) -> None:
    lane = (wave.threads.tid & 31).astype(np.uint32)
    absent = members & _ballot(wave.scheduler.alive.mask & ~lanes.mask)
    if wrong := lanes.where((absent != 0) | (members >> lane & 1 == 0)):
        message = "the threads that run this instruction are not those of its member mask"
        raise Fault(Kind.DIVERGENT_BARRIER, message, wrong.threads[0])


def _value_and_predicate(ins: Instruction, text: str) -> list[int]:
    value, _, predicate = text.partition("|")
    return [ins.target(value.strip(), "b32"), ins.target(predicate.strip() or "_", "pred")]


@defines(INSTRUCTIONS, "shfl.sync")
def _shuffle(ins: Instruction) -> Step:
    mode, type_ = ins.need("up", "down", "bfly", "idx"), ins.need("b32")
    target, *sources, mask = ins.operands(5)
    members, together = _members(ins, mask)

    def run(wave: Wave, lanes: Lanes, value: Array, b: Array, c: Array, mask: Array) -> list[Array]:
        _check_members(wave, lanes, mask)
        lane, b, segment = wave.threads.tid & 31, b & 31, c >> 8 & 31
        bound = lane & segment | c & 31 & ~segment
        if mode == "idx":
            source = lane & segment | b & ~segment
        else:
            source = {"up": np.subtract, "down": np.add, "bfly": np.bitwise_xor}[mode](lane, b)
        valid = source >= bound if mode == "up" else source <= bound
        if len(value) == 1:
            return [value, valid]
        return [value[np.arange(wave.size) + (source - lane) * valid], valid]

    reads = [*(ins.source(text, type_) for text in sources), members]
    return ins.step(Role.FUNCTION, run, reads, _value_and_predicate(ins, target), together=together)


@defines(INSTRUCTIONS, "vote.sync")
def _vote(ins: Instruction) -> Step:
    mode = ins.need("all", "any", "uni", "ballot")
    type_ = ins.need("b32" if mode == "ballot" else "pred")
    target, source, mask = ins.operands(3)
    members, together = _members(ins, mask)

    def run(wave: Wave, lanes: Lanes, flags: Array, mask: Array) -> list[Array]:
        _check_members(wave, lanes, mask)
        votes = _ballot(lanes.mask & (flags ^ source.startswith("!"))) & mask
        everyone, nobody = votes == _ballot(lanes.mask) & mask, votes == 0
        return [{"all": everyone, "any": ~nobody, "uni": everyone | nobody, "ballot": votes}[mode]]

    reads = [ins.source(source.removeprefix("!"), "pred"), members]
    return ins.step(Role.FUNCTION, run, reads, [ins.target(target, type_)], together=together)


@defines(INSTRUCTIONS, "elect.sync")
def _elect(ins: Instruction) -> Step:
    ins.since(90)
    target, mask = ins.operands(2)
    members, together = _members(ins, mask)

    def run(wave: Wave, lanes: Lanes, mask: Array) -> list[Array]:
        _check_members(wave, lanes, mask)
        present = _ballot(lanes.mask) & mask
        leader = np.bitwise_count(~present & present - 1).astype(np.uint32)
        return [leader, leader == wave.threads.tid & 31]

    writes = _value_and_predicate(ins, target)
    return ins.step(Role.FUNCTION, run, [members], writes, together=together)


@defines(INSTRUCTIONS, "activemask")
def _active_mask(ins: Instruction) -> Step:
    writes = [ins.target(ins.operands(1)[0], ins.need("b32"))]
    return ins.step(Role.FUNCTION, lambda wave, lanes: [_ballot(lanes.mask)], (), writes)


@defines(INSTRUCTIONS, "bar.warp.sync")
def _sync_warp(ins: Instruction) -> Step:
    members, together = _members(ins, *ins.operands(1))

    def run(wave: Wave, lanes: Lanes, mask: Array) -> None:
        _check_members(wave, lanes, mask)
        wave.clocks.sync_warps(lanes.warps)

    return ins.step(Role.EFFECT, run, [members], together=together)
