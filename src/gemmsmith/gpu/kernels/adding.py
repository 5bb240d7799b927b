"""The kernel of a `Sum` of dense parts in a temporary: it adds them in a fixed order."""

from __future__ import annotations

from dataclasses import dataclass

from gemmsmith.dtypes import int32
from gemmsmith.gpu.arguments import OutputForm, batch_position
from gemmsmith.gpu.kernels import copy
from gemmsmith.gpu.launch import Gpu, Kernel, Launch
from gemmsmith.gpu.threads import WARP, await_previous_kernel, block_id, sum_over_lanes, thread_id
from gemmsmith.problem import MAX_ALIGNMENT, Sum
from gemmsmith.schedule import Schedule
from gemmsmith.tracer import Variable, ceil_div, constant, loop, parameter, pointer_parameter, when

THREADS = 128


@dataclass(frozen=True)
class Config:
    output: OutputForm
    run: int
    """Adjacent results that a thread adds."""
    team: int
    """Neighbouring lanes that divide the parts of one run among them."""


def add_parts(cfg: Config) -> None:
    m, n, pitch, parts, size = (parameter(x, int32) for x in ("m", "n", "pitch", "k", "size"))
    dtype = cfg.output.epilogue.accumulator
    thread = block_id() * THREADS + thread_id()
    element, member = thread // cfg.team * cfg.run, thread % cfg.team
    sums = pointer_parameter("a", dtype) + element
    await_previous_kernel()

    total = Variable(constant(0, dtype, cfg.run), "total")
    with loop(member, parts, cfg.team, unroll=4, name="part") as part:
        align = cfg.run * dtype.itemsize
        total.value += (sums + part * size).load(cfg.run, mask=element < size, align=align)
    total.value = sum_over_lanes(total.value, cfg.team)

    with when((element < size) & (member == 0)):
        position = batch_position(element // pitch // m, cfg.output.batch_rank)
        cfg.output.declare(m, n, position).write(element // pitch % m, element % pitch, total.value)


def schedule(problem: Sum, gpu: Gpu) -> Schedule:
    if problem.k == 1:
        return copy.schedule(problem, gpu)
    itemsize, parts = problem.a.dtype.itemsize, problem.k
    run, size = MAX_ALIGNMENT // itemsize, problem.part_stride // itemsize
    # A small result has too few threads to hide the latency of a long sum.
    team = min(WARP, 1 << (parts // 8).bit_length()) if size < THREADS * gpu.sms * run else 1
    kernel = Kernel(add_parts, Config(OutputForm.of(problem), run, team), gpu.kernel_arch, THREADS)
    sizes = {"pitch": problem.a.row_stride // itemsize, "size": size}
    launch = Launch(problem, kernel, ceil_div(size // run * team, THREADS), lambda: sizes)
    return launch.scheduled(parts * problem.part_stride / gpu.bandwidth)
