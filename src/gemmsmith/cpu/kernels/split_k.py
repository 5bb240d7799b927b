"""The family for a small result and a deep K. It has no kernel: it splits K for three others."""

from __future__ import annotations

from operator import attrgetter

from gemmsmith.cpu.kernels import fitted, packed, skinny
from gemmsmith.cpu.kernels.skinny import cutting, planning
from gemmsmith.cpu.target import Target
from gemmsmith.problem import Problem
from gemmsmith.schedule import Family, Schedule
from gemmsmith.schedule.rewrites import SplitK, Transpose


def _of_parts(problem: Problem, target: Target) -> list[Schedule]:
    """Estimates are good to a tenth, and within that packing pays only for a broad result."""
    streaming, cached, packing = (
        min(x.FAMILY.schedules(problem, target), key=attrgetter("seconds"))
        for x in (skinny, fitted, packed)
    )
    in_place = min(streaming, cached, key=attrgetter("seconds"))
    margin = 1.1 if min(problem.m, problem.n) >= cutting.BROAD_SIDE else 0.9
    return [packing if packing.seconds < margin * in_place.seconds else in_place]


def _objection(problem: Problem, target: Target) -> str | None:
    return None if cutting.starvation(problem, target) else "the product is not one to split"


FAMILY = Family(
    "split_k",
    _of_parts,
    rewrites=(Transpose(planning.better_way), SplitK(cutting.cuts, keeps_whole=False)),
    accept=cutting.check,
    objection=_objection,
)
