"""One operand's way from global memory, through a stage, to a warp's fragments.

Both operands are seen with K along their columns, so B appears transposed.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from gemmsmith.cuda.parts.decoding_loader import DecodingLoader
from gemmsmith.cuda.parts.loaders import AsyncLoader, Copying, Loader, RegisterLoader
from gemmsmith.cuda.parts.tiles import SharedTile, Swizzle
from gemmsmith.dtypes import DType, int32
from gemmsmith.quant import Format, Panel
from gemmsmith.tiles import Form, Matrix
from gemmsmith.tracer import Pointer, Value, parameter

PAIRED_K = {1: 2, 2: 4, 4: 1}
"""The TF32 instruction's indices t and t + 4 stand for memory's 2t and 2t + 1, in both operands.
The sum is the same, and a lane's two elements of a row are one 64-bit load."""

INTERLEAVED = {1: 4, 2: 8, 4: 16, 8: 1, 16: 2}
"""Column g of the 8-wide tile j stands for memory's column 32 * (j // 4) + 4 * g + j % 4.
One 128-bit load then feeds four instructions, and a lane's sums end up side by side."""

PAIRED_ROWS = {1: 2, 2: 4, 4: 8, 8: 1}
"""Rows g and g + 8 of A stand for memory's 2g and 2g + 1: one 64-bit load down a column."""


@dataclass(frozen=True)
class Staging:
    form: Form
    dtype: DType
    """The stage's type."""
    shape: tuple[int, int]
    column_major: bool
    """Whether elements are adjacent along M or N, in memory and in the stage, and not along K."""
    copying: Copying
    through_registers: bool
    wide: bool
    """Whether 32-bit elements are renumbered for the widest loads. Otherwise each is loaded
    straight into the register where the instruction wants it."""
    format: Format | None = None
    """That of quantised weights, which are decoded on their way to the stage."""

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.itemsize

    @property
    def swizzle(self) -> Swizzle:
        """The one that spreads a fragment load over all the banks."""
        if self.wide or (self.column_major and self.dtype.itemsize == 4):
            # One pass serves 32 bytes of four lines: adjacent ones, or every other index of K.
            return Swizzle(count=4, step=2, period=2 if self.column_major and self.wide else 1)
        return Swizzle.for_lines(self.shape[0 if self.column_major else 1] * self.dtype.itemsize)

    def numbering(self, *, is_lhs: bool) -> dict[int, int]:
        """Where the bits of the instruction's M or N go. `ldmatrix` transposes only 16 bits."""
        if not self.column_major or self.dtype.itemsize != 4:
            return {}
        return INTERLEAVED if self.wide else PAIRED_ROWS if is_lhs else {}

    def __str__(self) -> str:
        how = "loads" if self.through_registers else "cp.async"
        width = self.copying.run * self.form.dtype.itemsize
        how = f"decoded from {self.format.name}" if self.format else f"{width}-byte {how}"
        order = "K strided" if self.column_major else "K contiguous"
        return f"{self.dtype}, {order}, {how}, swizzle {self.swizzle}"

    def loader(
        self, source: Matrix, rows: tuple[Value, Value], k: Value, origin: Pointer
    ) -> Loader:
        """Copies the source's rows from `rows[0]` on, and zeros from `rows[1]` on."""
        tile = SharedTile(origin.cast(self.dtype), self.shape, self.column_major, self.swizzle)
        if self.format:
            # With groups, a block's own K may be zero, but the rows in memory keep their length.
            panel_at = partial(Panel.of, self.format, source.pointer, parameter("k", int32))
            return DecodingLoader(panel_at, rows, tile, self.copying.threads, k)
        if self.through_registers:
            return RegisterLoader(source, rows, tile, self.copying, k)
        return AsyncLoader(source, rows, tile, self.copying)
