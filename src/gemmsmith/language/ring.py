"""The `pipelined` family's ring of stages, for kernels that multiply two row-major matrices."""

from __future__ import annotations

from gemmsmith.cuda.parts import ring
from gemmsmith.cuda.parts.loaders import Copying
from gemmsmith.cuda.parts.staging import Staging
from gemmsmith.cuda.parts.tiles import BANK_ROW, CHUNK, SharedTile
from gemmsmith.dtypes import int64, uint8
from gemmsmith.gpu.threads import as_int32, shared_memory
from gemmsmith.tiles import Form, Matrix
from gemmsmith.tracer import Index, Pointer, TraceError, ceil_div, target


class Ring:
    """Copies a block's rows of A and columns of B into shared memory, several steps ahead.

    `a` and `b` point to row-major matrices of the `sizes` (M, N, K), whose rows must start at
    multiples of 16 bytes. The block's `tile` (rows, columns, depth) of the result starts at
    `corner`. Whatever lies past the matrices' edges reads as zero::

        with loop(ring.steps):
            lhs, rhs = ring.next_stage()
    """

    def __init__(
        self,
        a: Pointer,
        b: Pointer,
        *,
        sizes: tuple[Index, Index, Index],
        corner: tuple[Index, Index],
        tile: tuple[int, int, int],
        stages: int,
        threads: int,
    ) -> None:
        (m, n, k), (row, column) = map(as_int32, sizes), map(as_int32, corner)
        if stages < 2:
            raise TraceError(f"a ring has at least two stages, not {stages}")
        lhs, left = _operand(a, k, (tile[0], tile[2]), threads, transposed=False)
        rhs, right = _operand(b, n, (tile[1], tile[2]), threads, transposed=True)
        memory = shared_memory(uint8, stages * (lhs.nbytes + rhs.nbytes), align=BANK_ROW)
        loaders = [
            lhs.loader(left, (row, m), k, memory),
            rhs.loader(right, (column, n), k, memory + lhs.nbytes),
        ]
        self.steps = ceil_div(k, tile[2])
        self._ring = ring.Ring(loaders, stages, k)
        self._ring.prime()

    def next_stage(self) -> tuple[SharedTile, SharedTile]:
        """Wait for the next tiles of A and B, and start to refill the last ones' memory."""
        self._ring.wait()
        lhs, rhs = self._ring.stage
        self._ring.request(checked=True)
        self._ring.commit()
        return lhs, rhs.transposed()


def _operand(
    origin: Pointer, row_length: Index, shape: tuple[int, int], threads: int, *, transposed: bool
) -> tuple[Staging, Matrix]:
    dtype = origin.dtype
    run, line = CHUNK // dtype.itemsize, shape[0 if transposed else 1]
    if any(size.bit_count() != 1 for size in (*shape, threads)):
        raise TraceError(f"a ring's sizes and threads are powers of two, not {shape} and {threads}")
    if line < run or shape[0] * shape[1] < threads * run:
        raise TraceError(
            f"a tile of {shape} is too small for {threads} threads to copy 16 bytes each"
        )
    form = Form(dtype, None, dtype.itemsize, align=CHUNK)
    matrix = Matrix.of_form(form, origin, lambda _: as_int32(row_length).to(int64) * dtype.itemsize)
    form, matrix = (form.T, matrix.T) if transposed else (form, matrix)
    copying = Copying(threads, run, ragged=False)
    staging = Staging(
        form,
        dtype,
        shape,
        transposed,
        copying,
        through_registers=not target().has("cp.async"),
        wide=False,
    )
    return staging, matrix
