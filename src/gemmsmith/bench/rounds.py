"""Timing contenders in interleaved rounds, so that a machine's drift falls on all alike."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gemmsmith.bench.cases import Case
from gemmsmith.bench.contenders import OURS, Contender
from gemmsmith.bench.reference import Reference

# A peer this many times slower than another cannot be the best, and is timed no further.
OUTCLASSED = 3
ROOFLINE_SHARE = 0.9

Timer = Callable[[Callable[[], Any], float], Sequence[float]]
"""Repeats a call for about so many seconds, and gives the time of each."""


@dataclass
class Measurement:
    case: Case
    kernel: str = ""
    seconds: dict[str, float] = field(default_factory=dict)
    """For each contender that was right, the time of one call."""
    failures: dict[str, str] = field(default_factory=dict)
    """For each of the others, what was wrong."""
    roofline_seconds: float | None = None
    launch_seconds: float | None = None
    """On a GPU, the host's time for one call of a plan."""

    @property
    def best_peer(self) -> str | None:
        peers = (name for name in self.seconds if name != OURS)
        return min(peers, key=self.seconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The best peer's time over ours."""
        if self.best_peer is None or OURS not in self.seconds:
            return None
        return self.seconds[self.best_peer] / self.seconds[OURS]

    @property
    def roofline_share(self) -> float | None:
        if self.roofline_seconds is None or OURS not in self.seconds:
            return None
        return self.roofline_seconds / self.seconds[OURS]

    @property
    def met(self) -> bool | None:
        """Whether it reaches its target, or nearly all that the machine allows."""
        if self.case.target is None or self.ratio is None:
            return None
        return self.ratio >= self.case.target or (self.roofline_share or 0) >= ROOFLINE_SHARE

    def as_json(self) -> dict[str, Any]:
        derived = ("best_peer", "ratio", "roofline_share", "met")
        measured = {name: value for name, value in vars(self).items() if name != "case"}
        return self.case.as_json() | measured | {name: getattr(self, name) for name in derived}


@dataclass(frozen=True)
class Race:
    budget: float
    """Seconds of timed calls for one case, shared among contenders and rounds."""
    rounds: int
    summary: Callable[[list[float]], float]
    """From the median call of each round to the one time that is reported."""

    def run(
        self, case: Case, contenders: Sequence[Contender], reference: Reference, timer: Timer
    ) -> Measurement:
        """Check each contender's result, which also warms it up, and time those that are right."""
        result, running = Measurement(case), []
        for contender in contenders:
            if failure := _failure(contender, reference):
                result.failures[contender.name] = failure
            else:
                running.append(contender)
        self.time(result, running, timer)
        return result

    def time(self, result: Measurement, contenders: Sequence[Contender], timer: Timer) -> None:
        running = list(contenders)
        medians: dict[str, list[float]] = defaultdict(list)
        for _ in range(self.rounds):
            for contender in running:
                times = timer(contender.call, self.budget / self.rounds / len(running))
                medians[contender.name].append(statistics.median(times))
                result.seconds[contender.name] = self.summary(medians[contender.name])
            if result.best_peer:
                limit = OUTCLASSED * result.seconds[result.best_peer]
                running = [c for c in running if c.name == OURS or result.seconds[c.name] < limit]
            running.reverse()  # Whoever goes first finds the hardware coolest.


def _failure(contender: Contender, reference: Reference) -> str | None:
    try:
        values = contender.to_numpy(contender.call())
    except (RuntimeError, TypeError, ValueError) as error:
        return f"{type(error).__name__}: " + str(error).partition("\n")[0]
    return reference.mismatch(values, is_peer=contender.name != OURS)
