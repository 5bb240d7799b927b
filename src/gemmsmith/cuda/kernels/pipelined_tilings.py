"""The tile sizes of the `pipelined` family, and the model of what each would cost."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from gemmsmith.cuda.gpus import Gpu
from gemmsmith.cuda.parts.mma import Mma
from gemmsmith.cuda.parts.staging import Staging
from gemmsmith.cuda.parts.tiles import BANK_ROW
from gemmsmith.dtypes import tf32
from gemmsmith.gpu.extents import memory_seconds
from gemmsmith.gpu.groups import tile_count
from gemmsmith.gpu.threads import WARP, warp_id
from gemmsmith.problem import Problem
from gemmsmith.tracer import Value, ceil_div


@dataclass(frozen=True)
class Tiling:
    block: tuple[int, int]
    warp: tuple[int, int]
    stages: int
    efficiency: float = field(repr=False, compare=False)
    """Its speed on a full GPU, relative to the best tiling's."""
    registers: int = 255
    """What a thread needs at most, which bounds the blocks that share an SM."""
    line_bytes: int = BANK_ROW
    """The depth of a stage."""

    @property
    def warps(self) -> int:
        return math.prod(self.block) // math.prod(self.warp)

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def label(self) -> str:
        return f"{self.block[0]}x{self.block[1]}x{self.stages}"

    def warp_corner(self) -> tuple[Value, Value]:
        """Where this warp's tile starts within the block's."""
        across = self.block[1] // self.warp[1]
        return warp_id() // across * self.warp[0], warp_id() % across * self.warp[1]


TILINGS = (
    Tiling(block=(256, 128), warp=(64, 64), stages=3, efficiency=1.00),
    Tiling(block=(128, 128), warp=(64, 64), stages=4, efficiency=0.90),
    Tiling(block=(128, 64), warp=(64, 32), stages=3, efficiency=0.75),
    Tiling(block=(64, 64), warp=(32, 32), stages=3, efficiency=0.55, registers=168),
)
THREE_STAGES = replace(TILINGS[1], stages=3, efficiency=0.92)
"""For a GPU where four stages do not fit, or where three let two blocks share an SM."""
TINY = Tiling(block=(32, 32), warp=(32, 32), stages=2, efficiency=0.25, registers=168)

# A warp of 64 x 64 spends half its registers on sums, which leaves too few for some kernels.
CONVERTING = (replace(THREE_STAGES, warp=(64, 32), efficiency=0.80), *TILINGS[2:])
ADDING_OUTSIDE = (
    Tiling(block=(128, 64), warp=(32, 32), stages=3, efficiency=0.70),
    Tiling(block=(64, 64), warp=(32, 32), stages=3, efficiency=0.65),
)
# With few rows the wait for weights is all that counts, so blocks are many and stages deep.
DECODING = (
    Tiling(block=(256, 64), warp=(64, 32), stages=3, efficiency=0.80),
    *CONVERTING,
    Tiling(block=(64, 32), warp=(32, 16), stages=3, efficiency=0.40, line_bytes=256),
    Tiling(block=(32, 32), warp=(16, 16), stages=3, efficiency=0.30, line_bytes=512),
)

# Multiply-adds of 16-bit operands into float32, for one SM in one cycle, by the data sheets.
# sm_90's is measured: `mma.sync` gets little over half of the 2048 that `wgmma` does.
_RATES = {75: 512, 80: 1024, 86: 256, 89: 256, 90: 1150}
_OTHER_RATE = 512
_SUSTAINED = 0.85
"""The share of that rate that the best tiling keeps up."""
_START_AND_END = 2
"""What priming the ring and storing the results cost, in steps."""
_DECODING_CYCLES = 0.04
"""An SM's time for one quantised weight."""
_LATENCY = 0.6e-6


def tilings(problem: Problem, gpu: Gpu, mma: Mma, *, converting: bool) -> list[Tiling]:
    """The tilings to consider. Some may not fit the device's shared memory."""
    if mma.adds_outside:
        return list(ADDING_OUTSIDE)
    if problem.encoding:
        return list(DECODING[1:4] if converting else DECODING)
    found = list(CONVERTING if converting else TILINGS)
    two_fit = gpu.resident_blocks(THREE_STAGES.threads, _ring_bytes(THREE_STAGES)) > 1
    if not converting and (two_fit or _ring_bytes(TILINGS[1]) > gpu.shared_per_block):
        found.insert(2, THREE_STAGES)
    rows = problem.m // problem.batch_count if problem.groups else problem.m
    return [*found, TINY] if min(rows, problem.n) <= 32 else found


def _ring_bytes(tiling: Tiling) -> int:
    return tiling.stages * sum(tiling.block) * tiling.line_bytes


def seconds(
    problem: Problem, gpu: Gpu, tiling: Tiling, mma: Mma, stagings: tuple[Staging, Staging]
) -> float:
    """The time of the busiest SM, blended with the time to move each array once."""
    depth = stagings[0].shape[1]
    tiles = ceil_div(tile_count(problem, tiling.block), gpu.sms)
    rate = _rate(mma, gpu) * tiling.efficiency * min(map(_loading_speed, stagings))
    decoded = sum(staging.shape[0] for staging in stagings if staging.format)
    step = tiles * depth * (math.prod(tiling.block) / rate + decoded * _DECODING_CYCLES) / gpu.clock
    if decoded:
        step = math.hypot(step, _LATENCY * ceil_div(tiles, 2))
    computing = step * (ceil_div(problem.k, depth) + _START_AND_END)
    return math.hypot(computing, memory_seconds(problem, gpu))


def _rate(mma: Mma, gpu: Gpu) -> float:
    """The multiply-adds that an SM keeps up in a cycle."""
    rate = _SUSTAINED * _RATES.get(gpu.arch, _OTHER_RATE) * 2 / mma.lhs.itemsize
    if mma.split:
        return rate / 3
    if gpu.has("wgmma") and mma.adds_outside:
        # Its `mma.sync` has no float8, so the assembler widens the operands to float16.
        return rate / 2
    return 0.9 * rate if mma.lhs is tf32 else rate


def _loading_speed(staging: Staging) -> float:
    """Roughly, relative to `cp.async` of whole chunks."""
    if staging.format:
        return 1
    speed = {16: 1.0, 8: 0.85, 4: 0.65}.get(staging.copying.run * staging.form.dtype.itemsize, 0.4)
    return speed * (0.4 if staging.form.dtype is not staging.dtype else 1)
