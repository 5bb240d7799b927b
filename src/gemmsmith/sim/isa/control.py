"""Branches, barriers, fences and the register budget."""

import numpy as np

from ..errors import Fault, Kind
from ..geometry import REGISTERS_PER_BLOCK
from ..instruction import Array, Instruction, Role, Step
from ..lanes import Lanes
from ..wave import Wave
from .spaces import SCOPES
from .table import INSTRUCTIONS, defines


@defines(INSTRUCTIONS, "bra")
def _branch(ins: Instruction) -> Step:
    ins.take("uni")
    destination = ins.label(*ins.operands(1))

    def run(wave: Wave, lanes: Lanes) -> None:
        scheduler = wave.scheduler
        if scheduler.polled and destination <= wave.step.index:
            # A loop that polls memory lets the other threads run, or it might never end.
            scheduler.polled = False
            scheduler.progress()
            scheduler.sleep(destination, lanes)
        else:
            scheduler.resume(destination, lanes)

    return ins.step(Role.CONTROL, run, jumps=(destination,))


@defines(INSTRUCTIONS, "ret", "exit")
def _exit(ins: Instruction) -> Step:
    ins.take("uni")
    ins.operands(0)
    return ins.step(Role.CONTROL, lambda wave, lanes: wave.exit(lanes), jumps=())


@defines(INSTRUCTIONS, "trap")
def _trap(ins: Instruction) -> Step:
    def run(wave: Wave, lanes: Lanes) -> None:
        raise Fault(Kind.ILLEGAL, "the kernel ran a trap", lanes.threads[0])

    ins.operands(0)
    return ins.step(Role.EFFECT, run)


@defines(INSTRUCTIONS, "bar", "barrier")
def _barrier(ins: Instruction) -> Step:
    ins.take("cta")
    waits = ins.need("sync", "arrive") == "sync"
    aligned = ins.name == "bar" or bool(ins.take("aligned"))
    name, count = ins.operands(1 if waits else 2, 2)

    def run(wave: Wave, lanes: Lanes, names: Array, counts: Array) -> None:
        if absent := wave.scheduler.alive.where(lanes.warp_mask.repeat(32) & ~lanes.mask):
            message = "the thread skips a barrier that others of its warp run"
            raise Fault(Kind.DIVERGENT_BARRIER, message, absent.threads[0])
        keys = names.astype(np.int64) << 32 | counts
        for key in keys.tolist() if len(keys) == 1 else np.unique(lanes.pick(keys)).tolist():
            these, (number, threads) = lanes.where(keys == key), divmod(key, 2**32)
            if not 0 <= number < 16 or (count and (threads % 32 or not threads)):
                message = f"barrier {number} for {threads} threads: there are 16, for whole warps"
                raise Fault(Kind.ILLEGAL, message, these.threads[0])
            warps = threads // 32 if count else None
            wave.barriers[number].arrive(wave.step, these, warps, wait=waits)

    reads = [ins.source(name, "u32"), ins.source(count or "0", "u32")]
    role = Role.CONTROL if waits else Role.EFFECT
    return ins.step(role, run, reads, together=32, aligned_barrier=aligned and not count)


def pass_or_sleep(wave: Wave, lanes: Lanes, going: Lanes) -> None:
    """Send `going` past the current instruction, and have the other lanes try it again later."""
    wave.scheduler.resume(wave.step.index + 1, going)
    if going is not lanes:
        wave.scheduler.sleep(wave.step.index, lanes.where(~going.mask))


@defines(INSTRUCTIONS, "barrier.cluster")
def _cluster_barrier(ins: Instruction) -> Step:
    ins.since(90)
    ins.operands(0)
    together = 32 if ins.take("aligned") else 0
    if ins.need("arrive", "wait") == "arrive":
        ins.take("release", "relaxed")
        return ins.step(
            Role.EFFECT, lambda wave, lanes: wave.cluster_barrier.arrive(lanes), together=together
        )

    def wait(wave: Wave, lanes: Lanes) -> None:
        if going := wave.cluster_barrier.wait(lanes):
            wave.scheduler.progress()
        pass_or_sleep(wave, lanes, going)

    ins.take("acquire")
    return ins.step(Role.RETRY, wait, together=together)


@defines(INSTRUCTIONS, "fence.proxy.async")
def _proxy_fence(ins: Instruction) -> Step:
    ins.since(90)
    ins.operands(0)
    ins.needs.async_proxy = True
    if ins.take("global", "shared::cta", "shared::cluster") == "global":
        return ins.nothing()
    return ins.step(Role.EFFECT, lambda wave, lanes: wave.clocks.proxy_fence(lanes.warps))


@defines(INSTRUCTIONS, "fence", "membar")
def _fence(ins: Instruction) -> Step:
    ins.operands(0)
    if ins.take("mbarrier_init") or "cluster" in ins.modifiers:
        ins.since(90)
    ins.take("sc", "acq_rel", "acquire", "release")
    ins.need(*(SCOPES if ins.name == "fence" else ("cta", "gl", "sys")))
    return ins.nothing()


@defines(INSTRUCTIONS, "griddepcontrol")
def _grid_dependency(ins: Instruction) -> Step:
    ins.since(90)
    ins.operands(0)
    ins.need("launch_dependents", "wait")  # launches run one after another
    return ins.nothing()


@defines(INSTRUCTIONS, "nanosleep")
def _sleep(ins: Instruction) -> Step:
    ins.source(ins.operands(1)[0], ins.need("u32"))
    return ins.nothing()


def _starting_registers(wave: Wave) -> int:
    """The most registers that a thread can have been launched with."""
    directives = wave.program.kernel.directives
    threads = 32 * wave.threads.geometry.warps * directives.get("minnctapersm", [1])[0]
    return min(REGISTERS_PER_BLOCK // threads // 8 * 8, *directives.get("maxnreg", [256]))


@defines(INSTRUCTIONS, "setmaxnreg")
def _set_registers(ins: Instruction) -> Step:
    """A warpgroup that asks for more registers waits until others of its block give them up."""
    ins.only_sm_90a()
    ins.need("inc", "dec")
    ins.need_all("sync", "aligned", "u32")
    count = ins.constant(ins.operands(1)[0], range(24, 257, 8))

    def run(wave: Wave, lanes: Lanes) -> None:
        start, warps = _starting_registers(wave), wave.threads.geometry.warps
        if wave.register_counts is None:
            wave.register_counts = np.full(wave.size // 32, start)
        held = wave.register_counts * wave.scheduler.alive.warp_mask
        wanted = np.where(lanes.warp_mask, count, held).reshape(-1, warps).sum(axis=1)
        if going := lanes.where((wanted <= start * warps).repeat(32 * warps)):
            wave.register_counts[going.warps] = count
            wave.scheduler.progress()
        pass_or_sleep(wave, lanes, going)

    return ins.step(Role.RETRY, run, together=32)
