"""Looking for products on which NumPy is faster: a glance at many, and a race for the suspects."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import gemmsmith as gs
from gemmsmith.bench import cpu, report
from gemmsmith.bench.contenders import OURS, Contender
from gemmsmith.bench.draws import Draw
from gemmsmith.bench.reference import Reference
from gemmsmith.bench.rounds import Measurement, Race

FLOOR, LEVEL, LEVEL_SHARE, BRIEF = 0.8, 0.95, 0.99, 20e-6
"""The goal: no ratio under the floor, and that share level among products that are not brief."""
GROUP = 16
"""Each library takes so many in a row, as the other's threads take long to fall asleep."""
GLANCE = 0.003


def measure(draws: Sequence[Draw], race: Race) -> list[Measurement]:
    """Check and time each product. One that seems to miss the goal is timed again, in a race."""
    arrays = [draw.arrays() for draw in draws]
    found = [_checked(draw, *pair) for draw, pair in zip(draws, arrays, strict=True)]
    right = [(x, pair) for x, pair in zip(found, arrays, strict=True) if not x.failures]
    libraries: dict[str, Callable[..., Any]] = {OURS: gs.matmul, "numpy": np.matmul}
    for name, matmul in libraries.items():
        cpu.wait_until_idle()
        for measurement, pair in right:
            times = cpu.time_at_once(partial(matmul, *pair), GLANCE, fewest=3)
            measurement.seconds[name] = statistics.median(times)
    for measurement, pair in right:
        if _is_under(measurement, LEVEL if _is_long(measurement) else FLOOR):
            contenders = [Contender(name, partial(f, *pair)) for name, f in libraries.items()]
            race.time(measurement, contenders, cpu.time_calls)
    return found


def _checked(draw: Draw, a: Any, b: Any) -> Measurement:
    case, result = draw.case, gs.matmul(a, b)
    shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1]
    shape += b.shape[-1:] if b.ndim > 1 else ()
    failure: str | None = f"the result is {result.dtype} of the shape {result.shape}"
    if (result.shape, result.dtype) == (shape, a.dtype):
        reference = Reference(case, draw.as_case(a, b), on_cpu=True)
        failure = reference.mismatch(np.reshape(result, (case.batch, case.m, case.n)))
    measurement = Measurement(case, gs.plan(a, b).kernel)
    return replace(measurement, failures={OURS: failure}) if failure else measurement


def worst(measurements: Sequence[Measurement], count: int) -> list[Measurement]:
    return sorted(measurements, key=lambda x: x.ratio or 0)[:count]


def summary(measurements: Sequence[Measurement]) -> str:
    timed = [x for x in measurements if x.ratio]
    long = [x for x in timed if _is_long(x)]
    slow, level = (
        sum(_is_under(x, FLOOR) for x in timed),
        sum(not _is_under(x, LEVEL) for x in long),
    )
    is_met = len(timed) == len(measurements) and not slow and level >= LEVEL_SHARE * len(long)
    return (
        f"Of {len(measurements)} products, {len(measurements) - len(timed)} are wrong and {slow} "
        f"under {FLOOR} of NumPy's speed. Of the {len(long)} that take over "
        f"{report.duration(BRIEF)}, {level} are at {LEVEL} or better. The geometric mean is "
        f"{report.mean_ratio(timed) or 0:.2f}. The goal, none and {LEVEL_SHARE:.0%}, is "
        f"{'met' if is_met else 'missed'}."
    )


def _is_long(measurement: Measurement) -> bool:
    return measurement.seconds[OURS] > BRIEF


def _is_under(measurement: Measurement, ratio: float) -> bool:
    return (measurement.ratio or 0) < ratio
