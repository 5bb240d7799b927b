"""The loader for quantised weights, which exist decoded only in a ring's stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from gemmsmith.cuda.parts.tiles import CHUNK, SharedTile
from gemmsmith.dtypes import DType
from gemmsmith.gpu.threads import thread_id
from gemmsmith.quant import PANEL, RUN, Panel, Run
from gemmsmith.quant.decoding import OCTET
from gemmsmith.tracer import Index, Pointer, Type, Value, Variable, native, vector

Load = Callable[[Pointer], Value]


@dataclass(frozen=True, eq=False)
class _Diverted(Panel):
    """A panel whose loads go through a function, which lets them run a step before their use."""

    through: Load = field(kw_only=True)

    def load(self, items: Pointer, item: Index, dtype: DType) -> Value:
        return self.through(items.cast(dtype) + self.row + item * PANEL)

    def look_up(self, table: Sequence[float], index: Value) -> Value:
        """Each lane holds one entry of the table, so that a look-up is one shuffle."""
        entry = super().look_up(table, thread_id())
        template = "shfl.sync.idx.b32 $out, $0, $1, 31, 0xffffffff"
        return native(template, entry, index, result=Type(entry.dtype), pure=True)


class DecodingLoader:
    """Each thread decodes a stretch of one row, so a block decodes each weight once.

    Registers hold the stored words for a whole step, which hides the latency of loading them.
    """

    lead = 1

    def __init__(
        self,
        panel_at: Callable[[Value], Panel],
        rows: tuple[Value, Value],
        tile: SharedTile,
        threads: int,
        k: Value,
    ) -> None:
        self.tile = tile
        height, self._depth = tile.shape
        self._length = height * self._depth // threads
        self._place = thread_id() % height, thread_id() // height * self._length
        self._panel = panel_at(rows[0] + self._place[0])
        self._in_matrix = rows[0] + self._place[0] < rows[1]
        self._start = Variable(0, "decoded")
        self._held = [Variable(item, "held") for item in self._fetch(self._start.value, k)]
        self._octets: list[Callable[[], Value]] = []

    def copy(self, slot: Value, share: tuple[int, int], k_left: Value | None) -> None:
        index, count = share
        if index == 0:
            stored, start = iter([item.value for item in self._held]), self._start.value
            self._octets = self._decoders(start, lambda address: next(stored))
            k_ahead = None if k_left is None else k_left - self._depth
            following = self._fetch(start + self._depth, k_ahead)
            for variable, item in zip(self._held, following, strict=True):
                variable.value = item
        run = CHUNK // self.tile.dtype.itemsize
        for octet, decode in enumerate(self._octets):
            if octet * count // len(self._octets) == index:
                weights = decode().to(self.tile.dtype)
                for i in range(0, OCTET, run):
                    target = self.tile.shifted(slot).at(*self._place, plus=(0, octet * OCTET + i))
                    target.store(weights[i : i + run], align=CHUNK)

    def advance(self) -> None:
        self._start.value += self._depth

    def _fetch(self, start: Value, k_left: Value | None) -> list[Value]:
        """Load what this thread's weights of a stage are made from. Zeros decode to zeros.

        Tracing the decoders shows what they load. Their arithmetic is unused here, and is dropped.
        """
        items: list[Value] = []
        mask = None

        def load(address: Pointer) -> Value:
            items.append(address.load(mask=mask))
            return items[-1]

        for octet, decode in enumerate(self._decoders(start, load)):
            if k_left is not None:
                run_start = (self._place[1] + octet * OCTET) // RUN * RUN
                mask = self._in_matrix & (run_start < k_left)
            decode()
        return items

    def _decoders(self, start: Value, load: Load) -> list[Callable[[], Value]]:
        """For each eight weights of this thread's, a function that decodes them."""
        panel = _Diverted(**vars(self._panel), through=load)
        k = start + self._place[1]
        runs = [panel.run(k // RUN + i) for i in range(max(self._length // RUN, 1))]
        first = self._place[1] % RUN // OCTET if self._length < RUN else 0
        return [
            partial(_octet, run, first + i)
            for run in runs
            for i in range(min(self._length, RUN) // OCTET)
        ]


def _octet(run: Run, index: Index) -> Value:
    return vector(run.weights(index))
