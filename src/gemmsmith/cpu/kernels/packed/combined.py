"""The loops around the micro-kernel, for one part of a `Combined`.

Operands are summed as they are packed. The totals build up in a temporary, and each strip is added
to its blocks of `out` straight after its last layer, while it is still in L1.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gemmsmith.cpu.kernels.packed.buffers import Buffers
from gemmsmith.cpu.kernels.packed.config import Config, Sizes
from gemmsmith.cpu.kernels.packed.microkernel import Strip, Sums
from gemmsmith.cpu.kernels.packed.panels import BAND, pack_rhs
from gemmsmith.cpu.kernels.packed.sharing import blocks_of, steps_of
from gemmsmith.cpu.kernels.packed.strips import multiply_strip
from gemmsmith.cpu.kernels.packed.term_lookahead import Offsets
from gemmsmith.cpu.kernels.packed.terms import Summed, Terms, spread
from gemmsmith.cpu.kernels.product import Product
from gemmsmith.cpu.kernels.task import Task
from gemmsmith.tracer import loop, minimum, when


class PartSizes(NamedTuple):
    sizes: Sizes
    a: Terms
    b: Terms
    out: Terms


def combined(config: Config, part: PartSizes, batch: Product, task: Task) -> None:
    """The totals are the first input of `batch.out`."""
    sizes, (a, b) = part.sizes, _operands(config, part, batch)
    buffers, offsets = Buffers(config, sizes, task, pack_rhs), Offsets(a.terms, b.terms, part.out)

    with blocks_of(task, config, sizes.division, replace(batch, operands=(a, b))) as block:
        product = block.product

        with steps_of(block, task, sizes) as step:
            panels = buffers.panels(block, step)
            step.wait_for_sums()

            with loop(step.top, step.bottom, config.group) as top:
                bottom = minimum(top + config.group, step.bottom)
                group = buffers.rows(product.a.at(top, step.k), bottom - top, step.depth)

                with loop(top, bottom, config.rows) as i:
                    out, totals = product.out.matrix.at(i, 0), product.out.inputs[0].at(i, 0)
                    strip = Strip(
                        a=group.at(i - top, 0),
                        b=panels,
                        sums=Sums(totals, 0, totals),
                        rows=minimum(bottom - i, config.rows),
                        columns=product.n,
                        words=step.depth,
                        is_first=step.k == 0,
                        ahead=offsets.lookaheads(config, product, step, top, i),
                    )
                    multiply_strip(config, strip)
                    with when(step.k + step.depth == product.k):
                        spread(totals, out, part.out, strip.rows, product.n, config.lanes)


def _operands(config: Config, part: PartSizes, batch: Product) -> tuple[Summed, Summed]:
    """Packing prefetches the band that it reads next. A strip of plain rows has no next one."""
    a, b = batch.operands
    a_band = None if config.lhs.along_k else BAND * a.column_stride
    b_band = config.lanes * b.column_stride if config.rhs.along_k else BAND * b.row_stride
    return Summed.of(a, part.a, a_band), Summed.of(b, part.b, b_band)
