"""What a launch counted."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gemmsmith.forks import cached_property

from .parser import Kernel

Banks = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Line:
    """The figures for one instruction of the text."""

    number: int
    opcode: str
    text: str
    executions: int  # by warps
    bank_conflicts: int
    sectors: int
    banks: Banks | None  # for each lane of the first warp to run it, the banks that it touched


class Tally:
    """The counters of one launch, by the index of the statement."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.runs: Counter[tuple[int, int]] = Counter()  # by a range of statements
        self.conflicts: Counter[int] = Counter()
        self.loads: Counter[int] = Counter()
        self.stores: Counter[int] = Counter()
        self.banks: dict[int, Banks] = {}

    def shared_access(self, at: int, threads: np.ndarray, offset: np.ndarray, size: int) -> None:
        """Count the extra passes over the 32 banks."""
        width = max(size, 4)
        per_phase = 128 // width  # the lanes in a phase, and also the places in one pass
        item = offset // width
        phase = threads // per_phase
        place = phase * per_phase + item % per_phase
        occupant = np.empty(threads[-1] + 32, np.int64)
        occupant[place] = item
        if np.count_nonzero(occupant[place] != item):
            distinct = np.unique(place << 32 | item) >> 32
            depth = np.bincount(distinct, minlength=(phase[-1] + 1) * per_phase)
            passes = depth.reshape(-1, per_phase).max(axis=1)
            self.conflicts[at] += int(passes.sum() - np.count_nonzero(passes))
        if at not in self.banks:
            banks: list[tuple[int, ...]] = [()] * 32
            first = int(threads[0]) // 32
            for thread, start in zip(threads[:32].tolist(), offset[:32].tolist(), strict=True):
                if thread // 32 == first:
                    banks[thread % 32] = tuple(range(start // 4 % 32, 32)[: width // 4])
            self.banks[at] = tuple(banks)


def sectors(threads: np.ndarray, addresses: np.ndarray) -> int:
    """The 32-byte sectors that an access touches, counted once for each warp."""
    keys = np.sort(threads >> 5 << 48 ^ addresses >> 5)
    return int(np.count_nonzero(keys[1:] != keys[:-1])) + (len(keys) > 0)


class Report:
    """The figures of one launch, or of several added with `+`."""

    def __init__(self, tallies: Iterable[Tally] = ()) -> None:
        self._tallies = tuple(tallies)

    def __add__(self, other: "Report") -> "Report":
        return Report(self._tallies + other._tallies)

    @property
    def bank_conflicts(self) -> int:
        """Extra passes over the banks of shared memory."""
        return sum(tally.conflicts.total() for tally in self._tallies)

    @property
    def load_sectors(self) -> int:
        """32-byte sectors of global memory that were read, counted for each warp's request."""
        return sum(tally.loads.total() for tally in self._tallies)

    @property
    def store_sectors(self) -> int:
        """32-byte sectors of global memory that were written, counted for each warp's request."""
        return sum(tally.stores.total() for tally in self._tallies)

    @cached_property
    def instructions(self) -> Counter[str]:
        """How often a warp reached each opcode."""
        counts: Counter[str] = Counter()
        for line in self.lines:
            counts[line.opcode] += line.executions
        return counts

    @cached_property
    def lines(self) -> tuple[Line, ...]:
        """Every instruction that was reached, kernel by kernel, in the order of the text."""
        executions: Counter[tuple[Kernel, int]] = Counter()
        for tally in self._tallies:
            for (start, end), count in sorted(tally.runs.items()):
                executions.update({(tally.kernel, index): count for index in range(start, end)})
        return tuple(self._line(*place, count) for place, count in executions.items())

    def _line(self, kernel: Kernel, index: int, executions: int) -> Line:
        tallies = [tally for tally in self._tallies if tally.kernel is kernel]
        statement = kernel.statements[index]
        guard = f"@{statement.guard} " if statement.guard else ""
        return Line(
            number=statement.line,
            opcode=statement.opcode,
            text=" ".join(f"{guard}{statement.opcode} {statement.operands}".split()),
            executions=executions,
            bank_conflicts=sum(tally.conflicts[index] for tally in tallies),
            sectors=sum(tally.loads[index] + tally.stores[index] for tally in tallies),
            banks=next((tally.banks[index] for tally in tallies if index in tally.banks), None),
        )

    def __repr__(self) -> str:
        return (
            f"Report(instructions={self.instructions.total()}, "
            f"bank_conflicts={self.bank_conflicts}, "
            f"load_sectors={self.load_sectors}, store_sectors={self.store_sectors})"
        )
