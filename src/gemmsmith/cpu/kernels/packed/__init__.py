"""The family for large products: cache blocks, packed panels and a register-tiled micro-kernel.

Inside the kernel:

    kernel       the loops over blocks, layers of K and strips of rows
    sharing      which thread takes which of them
    strips       the tiles of a strip
    microkernel  the loop of one tile, and `amx` the same for Intel's matrix registers
    multipliers  the instruction at its heart, for each type
    mirror       the other triangle of a symmetric product
    panels       packing, and `prepacked` for weights that were packed beforehand
    buffers      where packed operands and unfinished sums are kept
    lookahead    prefetching
    combined     the same loops for a part of Strassen's product, or of three real ones
    terms        its sums of blocks, and `term_lookahead` their prefetching

Before it, `tiling` chooses what is compiled in, and `planning` and `blocking` choose the sizes.
`fewer` does both for `combined`.
"""

from gemmsmith.cpu.kernels.packed import fewer, planning
from gemmsmith.cpu.kernels.packed.prepacked import PanelEncoding
from gemmsmith.cpu.kernels.skinny.cutting import starvation
from gemmsmith.schedule import Family
from gemmsmith.schedule.rewrites import Strassen, ThreeReal, Transpose

FAMILY = Family(
    "packed",
    fewer.schedules,
    rewrites=(Transpose(planning.along_out), Strassen(fewer.levels), ThreeReal(fewer.is_large)),
    objection=starvation,
    encodings=(PanelEncoding,),
)
