"""Activations rounded to 8 bits, times the weights' codes, by integer dot products.

For a group of weights `scale * code + offset` and activations `step * byte`, the sum of products is
`step * scale * dot(bytes, codes) + offset * sum(step * bytes)`.
"""

from __future__ import annotations

import operator
from dataclasses import replace
from functools import partial, reduce

from gemmsmith.cpu.kernels.packed.multipliers import ByteDot, has_vnni
from gemmsmith.cpu.kernels.product import Product
from gemmsmith.cpu.kernels.quant import streaming
from gemmsmith.cpu.kernels.quant.streaming import Config, Sizes, steps_of
from gemmsmith.cpu.kernels.quant.weights import groups_of, rounds_weights
from gemmsmith.cpu.kernels.task import Task
from gemmsmith.cpu.kernels.vectors import pair_products
from gemmsmith.cpu.target import Target
from gemmsmith.dtypes import float32, int8, int16, int32, uint8
from gemmsmith.precision import Levels
from gemmsmith.problem import Problem, Unsupported
from gemmsmith.quant import PANEL, RUN, Format, Run
from gemmsmith.quant.formats import as_float
from gemmsmith.quant.orientation import format_of
from gemmsmith.schedule import Schedule
from gemmsmith.tracer import (
    Pointer,
    Type,
    Value,
    constant,
    fma,
    fold_lanes,
    maximum,
    minimum,
    native,
    select,
    target,
)
from gemmsmith.tracer.elementary.floats import nearest_whole

# A record is a run's bytes, and then these floats: its step, and the sum of each group.
STEP, SUMS = RUN // 4, RUN // 4 + 1


def int8_dots(config: Config, sizes: Sizes, batch: Product, task: Task) -> None:
    format = config.format
    batch = replace(batch, operands=(replace(batch.a, conversions=(float32,)), batch.b))
    stage = partial(_round_to_bytes, group=format.group)

    with steps_of(config, sizes, batch, task, stage) as step:
        for v, weights in enumerate(step.weights):
            for group, octets in enumerate(groups_of(format)):
                quads, scale, offset = _group(format, weights, octets)
                for i, record in enumerate(step.records):
                    floats, words = record.cast(float32), record.cast(int32)
                    dot = _dot(quads, words + group * len(quads), format.bits).to(float32)
                    total = step.totals[i, v]
                    total.value = fma(dot, scale * floats[STEP], total.value)
                    if offset is not None:
                        total.value = fma(offset, floats[SUMS + group], total.value)


def _round_to_bytes(x: Value, record: Pointer, group: int) -> None:
    # Magnitudes order as their bits do, with NaN above all, so that it reaches the result.
    step = fold_lanes(abs(x).view(int32), maximum).view(float32) * (1 / 127)
    _, whole = nearest_whole(x / select(step == 0, 1, step), 1)
    whole = maximum(minimum(whole, 127), -127)
    record.cast(int8).store(whole.to(int8))
    floats = record.cast(float32)
    floats[STEP] = step
    for i in range(RUN // group):
        floats[SUMS + i] = step * fold_lanes(whole[i * group : (i + 1) * group]).to(float32)


def _group(format: Format, run: Run, octets: range) -> tuple[list[Value], Value, Value | None]:
    """The group's quads, and the scale and offset that turn them into weights."""
    quads = [quad.view(int32) for octet in octets for quad in run.quads(octet)]
    scale, zero, offset = run.scaling(octets[0])
    if format.bits == 8 and not has_vnni(target()):  # Only VNNI takes all of an unsigned byte.
        return [quad ^ 0x8080_8080 for quad in quads], scale, None
    if offset is None:
        offset = scale * (-as_float(zero) if isinstance(zero, Value) else -zero)
    return quads, scale, offset


def _dot(quads: list[Value], words: Pointer, bits: int) -> Value:
    """For each lane, the sum of its codes times the bytes at `words`."""
    lanes = quads[0].lanes
    total = constant(0, int32, lanes)
    if has_vnni(target()) or target().is_arm:
        for i, quad in enumerate(quads):
            total = ByteDot(int8, uint8, int32).multiply_add(words[i].splat(lanes), quad, total)
        return total

    pairs = [_pair_sums(quad, words[i].splat(lanes), bits) for i, quad in enumerate(quads)]
    # Sums of pairs are added in 16 bits for as long as they cannot overflow.
    at_once = max(1, 2**15 // (2 * 127 << bits))
    for first in range(0, len(pairs), at_once):
        short = reduce(operator.add, pairs[first : first + at_once])
        total += pair_products(constant(1, int16, 2 * lanes), short)
    return total


def _pair_sums(quad: Value, word: Value, bits: int) -> Value:
    """`pmaddubsw`: unsigned bytes times signed ones, with adjacent products added."""
    codes, activations, width = quad.view(int8), word.view(int8), 32 * quad.lanes
    if bits == 8:  # The codes' signs move to the activations, which are never -128.
        if width == 512:
            activations = select(codes < 0, -activations, activations)
        else:
            name = {128: "ssse3.psign.b.128", 256: "avx2.psign.b"}[width]
            activations = _x86(name, activations, codes, result=codes.op.type)
        codes = abs(codes)
    names = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}
    return _x86(names[width], codes, activations, result=Type(int16, 2 * quad.lanes))


def _x86(name: str, *operands: Value, result: Type) -> Value:
    return native(f"llvm.x86.{name}", *operands, result=result, pure=True)


def schedules(problem: Problem, target: Target) -> list[Schedule]:
    format = format_of(problem.b)
    assert format
    precision = problem.precision
    if problem.mode != "int8":
        raise Unsupported("it rounds the activations, which needs precision='int8'")
    if problem.reproducible:
        raise Unsupported("a reproducible sum has the order of `skinny`, for any number of rows")
    if format.levels != "integer":
        raise Unsupported(f"the levels of {format.name} are not integers")
    if precision.acc.register is not float32 or rounds_weights(precision):
        raise Unsupported("it serves only products that would otherwise be in float32")
    if not (target.has("ssse3") or target.has("dotprod")):
        raise Unsupported("this CPU has no 8-bit dot products")
    rounded = Levels(precision.lhs.memory, int8, float32)
    problem = replace(problem, precision=replace(precision, lhs=rounded))

    lanes = target.vector_bytes // 4
    rows = streaming.tile_rows(problem.m, 6 if target.registers == 16 else 8)
    vectors = PANEL // lanes if rows == 1 else 1
    config = Config(format, lanes, rows, vectors, 4 * (SUMS + RUN // format.group))

    per_row = 0.4 if format.bits == 8 and target.is_x86 and not has_vnni(target) else 0.25
    cycles = per_row * rows + 0.2
    return [streaming.schedule(int8_dots, config, problem, target, cycles)]
