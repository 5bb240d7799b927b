"""wgmma: four warps multiply matrices in shared memory, in the background.

The product is computed when it is issued. The clocks and the watch on its registers make sure that
nobody could have told.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..errors import Fault, Kind
from ..global_memory import Loaded
from ..instruction import Array, Instruction, Role, Step
from ..lanes import Lanes
from ..ordering import Groups, Queue
from ..registers import Twinned
from ..tensor_core import INTEGERS, decode, multiply_add
from ..tensor_maps import swizzled
from ..wave import Wave
from . import fragments
from .fragments import ELEMENT_BITS
from .mma import Types
from .table import INSTRUCTIONS, defines


def _begin(ins: Instruction) -> None:
    ins.only_sm_90a()
    ins.need_all("sync", "aligned")
    ins.needs.async_proxy = True


def _leaders(wave: Wave, lanes: Lanes) -> Array:
    """The first thread of each warpgroup. All 128 must be here."""
    leaders = lanes.threads - wave.threads.tid[lanes.threads] % 128
    if lanes.count % 128 or (leaders[::128] != leaders[127::128]).any():
        message = "all 128 threads of a warpgroup must run this instruction together"
        raise Fault(Kind.DIVERGENT_BARRIER, message, lanes.threads[0])
    return leaders[::128]


@lru_cache(maxsize=1024)
def _chunk_addresses(descriptor: int, rows: int, transposed: bool) -> Array:
    """The shared addresses of a matrix's 16-byte chunks, in the order of its fast axis."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = (0, 128, 64, 32)[descriptor >> 62]
    pitch = span or 16  # between the eight lines of a core matrix
    if transposed:
        k, chunk = np.ogrid[:16, : rows // 8]
        along, across = (leading, stride) if span else (stride, leading)
        atom, within = np.divmod(16 * chunk, pitch)
        offsets = atom * along + within + k // 8 * across + k % 8 * pitch
    else:
        row, chunk = np.ogrid[:rows, :2]
        offsets = row // 8 * stride + row % 8 * pitch + chunk * (16 if span else leading)
    pattern_start = (descriptor >> 49 & 7) << 7
    return swizzled(start + offsets.ravel() - pattern_start, span) + pattern_start


class _SharedOperand(NamedTuple):
    type: str
    rows: int
    transposed: bool

    def read(self, wave: Wave, leader: int, descriptors: Array) -> Loaded:
        if (descriptors != descriptors[0]).any():
            message = "the threads of a warpgroup give different descriptors"
            raise Fault(Kind.ILLEGAL, message, leader)
        addresses = _chunk_addresses(int(descriptors[0]), self.rows, self.transposed)
        chunks = wave.shared.locate(np.full(len(addresses), leader), addresses, 16)
        warp = leader // 32
        known = wave.clocks.release(slice(warp, warp + 4)).min(axis=0)
        agent = int(wave.clocks.agent(Queue.WGMMA, warp))
        return wave.shared.read_async(leader, known, chunks, agent)

    def matrix(self, data: Array) -> Array:
        """(rows, K)"""
        values = decode(data, self.type)
        return values.reshape(-1, self.rows).T if self.transposed else values.reshape(self.rows, -1)


class _Product(NamedTuple):
    """One wgmma instruction."""

    types: Types
    a: _SharedOperand | None  # None when it is in registers
    b: _SharedOperand
    sign: int
    accumulators: int

    def compute(self, wave: Wave, tiles: list[Array], registers: Array, keep: Array) -> Array:
        """One warpgroup's new accumulators, from its tiles of shared memory and its registers."""
        held, rest = registers[: self.accumulators], registers[self.accumulators :]
        a = self.a.matrix(tiles[1]) if self.a else fragments.operand(rest, self.types.a, 16)
        b = self.b.matrix(tiles[0]).T
        c = fragments.accumulator(held * keep, self.types.result, 16)
        unit = self.types.unit(wave, wgmma=True)
        d = multiply_add(unit, self.sign * a.reshape(1, 64, -1), b[None], c.reshape(1, 64, -1))
        return fragments.accumulator_registers(d.reshape(4, 16, -1))

    def run(self, wave: Wave, lanes: Lanes, keep: Array, *values: Array) -> Twinned:
        leaders = _leaders(wave, lanes)
        wave.wgmma.issue(wave.step, lanes, wave.tick())
        operands = [self.b, self.a] if self.a else [self.b]
        descriptors, keep = lanes.stack(values[: len(operands)]), lanes.pick(keep)
        registers = lanes.stack(values[len(operands) :])
        twins = wave.registers.twins_of(wave.step.reads[1 + len(operands) :])
        twin_registers = registers if twins is None else lanes.stack(twins)

        results, twin_results, doubtful = [], [], False
        for index, leader in enumerate(leaders.tolist()):
            own = slice(128 * index, 128 * index + 128)
            loads = [x.read(wave, leader, descriptors[i, own]) for i, x in enumerate(operands)]
            result = self.compute(wave, [load.data for load in loads], registers[:, own], keep[own])
            results.append(result)
            if twins or any(load.doubt is not None for load in loads):
                tiles = [data if doubt is None else data ^ doubt for data, doubt in loads]
                result = self.compute(wave, tiles, twin_registers[:, own], keep[own])
                doubtful = True
            twin_results.append(result)
        twin = lanes.spread(np.hstack(twin_results)) if doubtful else None
        return Twinned(lanes.spread(np.hstack(results)), twin)


@defines(INSTRUCTIONS, "wgmma.mma_async")
def _multiply(ins: Instruction) -> Step:
    _begin(ins)
    types = Types.take(ins)
    if types.a == "f64":
        raise ins.unknown()
    integers, depth = types.a in INTEGERS, 256 // ELEMENT_BITS[types.a]
    widths = (8, 16, 24, *range(32, 257, 16)) if integers else range(8, 257, 8)
    shapes = {f"m64n{width}k{depth}": width for width in widths}
    width = shapes[ins.need(*shapes)]
    count = width // (4 if types.result == "f16" else 2)

    a_is_shared = len(ins.texts) > 1 and not ins.texts[1].startswith("{")
    sign_count, flag_count = 0 if integers else 2, 1 + a_is_shared if depth == 16 else 0
    d_text, a_text, b_text, keep_text, *options = ins.operands(4 + sign_count + flag_count)
    signs = [ins.constant(text, (1, -1)) for text in options[:sign_count]]
    flags = [bool(ins.constant(text, (0, 1))) for text in options[sign_count:]] or [False]
    product = _Product(
        types,
        a=_SharedOperand(types.a, 64, flags[0]) if a_is_shared else None,
        b=_SharedOperand(types.b, width, flags[-1]),
        sign=-1 if signs.count(-1) == 1 else 1,
        accumulators=count,
    )

    writes = ins.targets(d_text, "b32", count)
    descriptors = [ins.source(text, "b64") for text in [b_text, a_text][: 1 + a_is_shared]]
    registers = writes + ([] if a_is_shared else ins.sources(a_text, "b32", 4))
    return ins.step(
        Role.EFFECT,
        product.run,
        [ins.source(keep_text, "pred"), *descriptors, *registers],
        writes,
        together=128,
        payload=len(registers),
        wgmma_registers=frozenset(registers),
    )


@defines(INSTRUCTIONS, "wgmma.fence")
def _fence(ins: Instruction) -> Step:
    _begin(ins)
    ins.operands(0)
    return ins.step(Role.EFFECT, lambda wave, lanes: wave.wgmma.fence(lanes), together=32)


@defines(INSTRUCTIONS, "wgmma.commit_group")
def _commit(ins: Instruction) -> Step:
    _begin(ins)
    ins.operands(0)
    return ins.step(Role.EFFECT, lambda wave, lanes: wave.commit(Queue.WGMMA, lanes), together=32)


@defines(INSTRUCTIONS, "wgmma.wait_group")
def _wait(ins: Instruction) -> Step:
    _begin(ins)
    pending = ins.constant(ins.operands(1)[0], range(Groups.DEPTH))

    def run(wave: Wave, lanes: Lanes) -> None:
        finished = wave.groups[Queue.WGMMA].finished(lanes, pending)
        wave.wgmma.retire(lanes, finished)
        # One warp's wait speaks for its warpgroup: kernels let a single thread free the stage.
        first_warps = lanes.warps - wave.threads.tid[32 * lanes.warps] // 32 % 4
        clock = np.zeros((len(finished), wave.clocks.width), np.int32)
        clock[np.arange(len(finished)), wave.clocks.agent(Queue.WGMMA, first_warps)] = finished
        wave.clocks.acquire(lanes.warps, clock)

    return ins.step(Role.EFFECT, run, together=32)
