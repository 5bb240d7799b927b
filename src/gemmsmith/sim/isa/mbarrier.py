"""The mbarrier instructions."""

from collections.abc import Iterator

import numpy as np

from ..errors import Fault, Invalid, Kind
from ..instruction import Address, Array, Instruction, Role, Step
from ..lanes import Lanes
from ..mbarriers import LIMIT, MBarrier
from ..ordering import Queue
from ..registers import Twinned
from ..wave import Wave
from .control import pass_or_sleep
from .spaces import take_space
from .table import INSTRUCTIONS, defines


class _Operand:
    """An instruction's mbarrier."""

    def __init__(self, ins: Instruction, text: str, *, may_be_remote: bool = False) -> None:
        ins.since(80)
        ins.need("b64")
        if ins.take("cta", "cluster") == "cluster":
            ins.since(90)
        space = take_space(ins, "shared", *["shared::cluster"] * may_be_remote)
        self.remote = may_be_remote and space != "shared"
        self.address: Address = ins.address(text)
        self.slot = self.address.slot

    def offsets(self, wave: Wave, lanes: Lanes, base: Array) -> Array:
        addresses = self.address.of(lanes.pick(base))
        offsets = wave.shared.locate(lanes.threads, addresses, 8, cluster=self.remote)
        wave.tick()
        if self.remote:
            agents = wave.clocks.agent(Queue.WARP, lanes.threads >> 5)
            wave.shared.visit(lanes.threads, offsets, agents)
        return offsets

    def each(
        self, wave: Wave, lanes: Lanes, base: Array
    ) -> Iterator[tuple[MBarrier, Array, Array]]:
        """Each mbarrier that is named, with the threads that name it and their warps."""
        offsets = self.offsets(wave, lanes, base)
        for offset in dict.fromkeys(offsets.tolist()):
            threads = lanes.threads[offsets == offset]
            warps = np.flatnonzero(np.bincount(threads >> 5))
            yield wave.mbarriers.find(offset, threads[0], warps), threads, warps


def _total(value: Array, threads: Array) -> int:
    return int(value[0]) * len(threads) if len(value) == 1 else int(value[threads].sum())


@defines(INSTRUCTIONS, "mbarrier.init")
def _initialise(ins: Instruction) -> Step:
    where, count = ins.operands(2)
    operand = _Operand(ins, where)

    def run(wave: Wave, lanes: Lanes, base: Array, counts: Array) -> None:
        columns = lanes.threads, operand.offsets(wave, lanes, base), lanes.pick(counts)
        for thread, offset, count in zip(*(column.tolist() for column in columns), strict=True):
            if not 0 < count < LIMIT:
                raise Fault(Kind.ILLEGAL, f"an mbarrier cannot have the count {count}", thread)
            wave.mbarriers.create(offset, thread, count)

    return ins.step(Role.EFFECT, run, [operand.slot, ins.source(count, "u32")])


@defines(INSTRUCTIONS, "mbarrier.inval")
def _invalidate(ins: Instruction) -> Step:
    operand = _Operand(ins, ins.operands(1)[0])

    def run(wave: Wave, lanes: Lanes, base: Array) -> None:
        for offset in set(operand.offsets(wave, lanes, base).tolist()):
            wave.mbarriers.remove(offset)

    return ins.step(Role.EFFECT, run, [operand.slot])


@defines(INSTRUCTIONS, "mbarrier.arrive")
def _arrive(ins: Instruction) -> Step:
    expects = ins.take("expect_tx")
    ins.take("release", "relaxed")
    state, where, amount = ins.operands(3 if expects else 2, 3)
    if amount:
        ins.since(90)
    if "shared::cluster" in ins.modifiers and state != "_":
        raise Invalid("an arrival in another block gives no state: its target must be _")
    operand = _Operand(ins, where, may_be_remote=True)

    def run(wave: Wave, lanes: Lanes, base: Array, amounts: Array) -> list[Array]:
        phases = np.zeros(wave.size, np.uint64)
        for barrier, threads, warps in operand.each(wave, lanes, base):
            phases[threads] = barrier.phase
            clock, total = wave.clocks.release(warps).max(axis=0), _total(amounts, threads)
            arrivals, nbytes = (len(threads), total) if expects else (total, 0)
            barrier.signal(threads[0], clock, arrivals, nbytes)
        wave.scheduler.progress()
        return [phases]

    reads = [operand.slot, ins.source(amount or "1", "u32")]
    return ins.step(Role.EFFECT, run, reads, [ins.target(state, "b64")])


@defines(INSTRUCTIONS, "mbarrier.expect_tx")
def _expect(ins: Instruction) -> Step:
    ins.since(90)
    ins.take("relaxed")
    where, amount = ins.operands(2)
    operand = _Operand(ins, where, may_be_remote=True)

    def run(wave: Wave, lanes: Lanes, base: Array, amounts: Array) -> None:
        for barrier, threads, _ in operand.each(wave, lanes, base):
            barrier.signal(threads[0], barrier.gathering, nbytes=_total(amounts, threads))
        wave.scheduler.progress()

    return ins.step(Role.EFFECT, run, [operand.slot, ins.source(amount, "u32")])


@defines(INSTRUCTIONS, "cp.async.mbarrier.arrive")
def _arrive_after_copies(ins: Instruction) -> Step:
    counts = bool(ins.take("noinc"))
    operand = _Operand(ins, ins.operands(1)[0])

    def run(wave: Wave, lanes: Lanes, base: Array) -> None:
        for barrier, threads, warps in operand.each(wave, lanes, base):
            clock = np.zeros_like(barrier.gathering)
            clock[wave.clocks.agent(Queue.CP_ASYNC, warps)] = wave.clocks.now
            barrier.signal(threads[0], clock, arrivals=len(threads) * counts)
        wave.scheduler.progress()

    return ins.step(Role.EFFECT, run, [operand.slot])


@defines(INSTRUCTIONS, "mbarrier.try_wait", "mbarrier.test_wait")
def _wait(ins: Instruction) -> Step:
    """Threads sleep until the phase ends. They hear "not yet" only if nothing else can run."""
    tries = ins.name.endswith("try_wait")
    if tries:
        ins.since(90)
    ins.take("acquire", "relaxed")
    target, where, phase, *hint = ins.operands(3, 3 + tries)
    if any(hint):
        ins.source(hint[0], "u32")
    operand = _Operand(ins, where)
    reads = [operand.slot, ins.source(phase, "u32" if ins.take("parity") else "b64")]
    writes = [ins.target(target, "pred")]

    def run(wave: Wave, lanes: Lanes, base: Array, phases: Array) -> None:
        over = np.zeros(wave.size, bool)
        parities = np.broadcast_to(phases & 1, over.shape)
        for barrier, threads, warps in operand.each(wave, lanes, base):
            over[threads] = ended = parities[threads] != barrier.phase % 2
            if ended.any():
                warps = warps if ended.all() else np.unique(threads[ended] >> 5)
                wave.clocks.acquire(warps, barrier.completed)
        going = lanes if wave.scheduler.gives_up(wave.step.index) else lanes.where(over)
        wave.registers.write(writes, Twinned([over], None), going.mask)
        pass_or_sleep(wave, lanes, going)

    return ins.step(Role.RETRY, run, reads, writes)
