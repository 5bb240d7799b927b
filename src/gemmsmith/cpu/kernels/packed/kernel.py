"""The loops around the micro-kernel.

A thread packs a layer of `b` that fills much of its L2 cache, and runs the rows of `a` past it,
one strip at a time. Rows that already are words in memory are read where they lie.
"""

from __future__ import annotations

from dataclasses import replace

from gemmsmith.cpu.kernels.packed import amx, lookahead, mirror, strips
from gemmsmith.cpu.kernels.packed.buffers import Buffers, Packer
from gemmsmith.cpu.kernels.packed.config import Config, Sizes
from gemmsmith.cpu.kernels.packed.microkernel import Strip, Sums
from gemmsmith.cpu.kernels.packed.panels import pack_rhs
from gemmsmith.cpu.kernels.packed.prepacked import Prepacked
from gemmsmith.cpu.kernels.packed.sharing import blocks_of, fitted, steps_of
from gemmsmith.cpu.kernels.product import Product
from gemmsmith.cpu.kernels.routine import routine
from gemmsmith.cpu.kernels.task import Task
from gemmsmith.tiles import Matrix, Output
from gemmsmith.tracer import Value, ceil_div, loop, minimum, when


def packed(
    config: Config, sizes: Sizes, batch: Product, task: Task, pack: Packer = pack_rhs
) -> None:
    sizes = fitted(sizes, batch)
    a = Prepacked.of(batch.a, config.lhs.panels, batch.m, batch.k)
    b = Prepacked.of(batch.b, config.rhs.panels, batch.k, batch.n)
    buffers, batch = Buffers(config, sizes, task, pack), replace(batch, operands=(a, b))
    multiply_strip = (amx if config.uses_amx else strips).multiply_strip

    with amx.registers(config), blocks_of(task, config, sizes.division, batch) as block:
        product = block.product
        in_out = strips.in_whole_tiles(config, product.n) if config.stores_sums else 0

        with steps_of(block, task, sizes) as step:
            panels = buffers.panels(block, step)
            is_last = step.k + step.depth == product.k
            step.wait_for_sums()

            with loop(step.top, step.bottom, config.group) as top:
                bottom = minimum(top + config.group, step.bottom)
                group = buffers.rows(product.a.at(top, step.k), bottom - top, step.depth)

                with loop(top, bottom, config.rows) as i:
                    out, totals = product.out.at(i, 0), buffers.totals(block, i)
                    strip = Strip(
                        a=group.at(i - top, 0),
                        b=panels,
                        sums=Sums(out.matrix, in_out, totals),
                        rows=minimum(bottom - i, config.rows),
                        columns=mirror.columns_of(config, block, i),
                        words=ceil_div(step.depth, config.multiplier.depth),
                        is_first=step.k == 0,
                        ahead=lookahead.for_strip(config, product, step, top, i),
                    )
                    multiply_strip(config, strip)
                    if not config.mirrors:
                        with when(is_last & (in_out < product.n)):
                            rest = product.n - in_out
                            _finish(config, out.at(0, in_out), totals, strip.rows, rest)
                if config.mirrors:
                    with when(is_last):
                        mirror.finish(config, block, buffers.totals(block, top), top, bottom)


@routine
def _finish(config: Config, out: Output, totals: Matrix, rows: Value, columns: Value) -> None:
    out.write_block(totals, rows, columns, config.lanes)
