"""Which products took the time, and who computed them."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import NamedTuple

MOST_LINES = 12
OTHER_SHAPES = "other shapes"
"""Those that came after the bounded tables had filled."""
US = "gemmsmith"


class Kind(NamedTuple):
    operation: str
    dtype: str
    shape: str
    computed_by: str


class Cost(NamedTuple):
    calls: int = 0
    nanoseconds: int = 0


Counts = dict[Kind, Cost]


def shape_of(count: int, m: int, n: int, k: int) -> str:
    """As the command takes it."""
    return "x".join(map(str, (m, n, k) if count == 1 else (count, m, n, k)))


class Report:
    """The products since a call of `enable`, until it ends. Print it."""

    def __init__(self, counts: Callable[[], Counts], close: Callable[[Report], None]) -> None:
        self._counts, self._close, self._before = counts, close, counts()

    @property
    def taken(self) -> int:
        """How many products gemmsmith has computed."""
        return sum(cost.calls for kind, cost in self._own().items() if kind.computed_by == US)

    def __enter__(self) -> Report:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close(self)

    def __repr__(self) -> str:
        return f"<report of gemmsmith.enable: {self.taken:,} products taken>"

    def __str__(self) -> str:
        # They take as long to import as all the rest that a program needs to start.
        from rich import box
        from rich.console import Console
        from rich.table import Column, Table
        from rich.text import Text

        own = self._own()
        if not own:
            return "gemmsmith has seen no products."
        numbers = (Column(name, justify="right") for name in ("calls", "seconds"))
        table = Table("operation", "type", "shape", *numbers, "computed by", box=box.MARKDOWN)
        for kind, cost in _lines(own):
            cells = *kind[:3], f"{cost.calls:,}", f"{cost.nanoseconds / 1e9:.4f}", kind.computed_by
            table.add_row(*map(Text, cells))
        Console(file=(text := io.StringIO()), width=200, force_jupyter=False).print(table)

        totals = _summed(own, lambda kind: Kind("", "", "", kind.computed_by))
        summary = "; ".join(
            f"{kind.computed_by} computed {cost.calls:,} in {cost.nanoseconds / 1e9:.3f} s"
            for kind, cost in totals.items()
        )
        return f"Products: {summary}.\n\n{text.getvalue().strip()}"

    def _own(self) -> Counts:
        own = {}
        for kind, cost in self._counts().items():
            before = self._before.get(kind, Cost())
            if cost.calls > before.calls:
                own[kind] = Cost(cost.calls - before.calls, cost.nanoseconds - before.nanoseconds)
        return own

    def _freeze(self) -> None:
        self._counts = self._counts().copy


def _lines(counts: Counts) -> list[tuple[Kind, Cost]]:
    """The longest of each library's, and the rest by operation, so that nothing is left out."""
    ranked = sorted(counts, key=lambda kind: -counts[kind].nanoseconds)
    owners = {kind.computed_by for kind in ranked}
    shown = {x for y in owners for x in [x for x in ranked if x.computed_by == y][:MOST_LINES]}
    lines = _summed(
        counts, lambda x: x if x in shown else x._replace(dtype="any", shape=OTHER_SHAPES)
    )
    return sorted(lines.items(), key=lambda line: -line[1].nanoseconds)


def _summed(counts: Counts, heading: Callable[[Kind], Kind]) -> Counts:
    sums: Counts = {}
    for kind, cost in counts.items():
        add(sums, heading(kind), *cost)
    return sums


def add(counts: Counts, kind: Kind, calls: int, nanoseconds: int) -> None:
    before = counts.get(kind, Cost())
    counts[kind] = Cost(before.calls + calls, before.nanoseconds + nanoseconds)
