"""The family for batches of tiny matrices, and for a tall matrix times a tiny one.

rows     the kernel in which a row of the result is one vector, however short
columns  the two whose vectors of results run along the long side, and are always full
"""

from collections.abc import Callable

from gemmsmith.cpu.kernels.costs import SHALLOW
from gemmsmith.cpu.kernels.rounding import EXACT
from gemmsmith.cpu.kernels.small import columns, rows
from gemmsmith.cpu.target import Target
from gemmsmith.problem import Problem, Unsupported
from gemmsmith.schedule import Family, Schedule
from gemmsmith.schedule.rewrites import Transpose
from gemmsmith.schedule.rewrites.transpose import may_transpose


def _schedules(problem: Problem, target: Target) -> list[Schedule]:
    return [schedule(problem, target) for schedule in _methods(problem, target)]


def _methods(problem: Problem, target: Target) -> list[Callable[[Problem, Target], Schedule]]:
    m, n, k = problem.m, problem.n, problem.k
    serves = {
        rows.schedule: n <= EXACT and k <= EXACT,
        columns.by_lanes: n > EXACT and k <= (EXACT if m <= EXACT else SHALLOW),
        columns.by_folds: columns.can_fold(problem, target),
    }
    return [method for method in serves if serves[method]]


def _accept(problem: Problem, target: Target) -> Problem:
    ways = (problem, problem.transposed()) if may_transpose(problem) else (problem,)
    if not any(_methods(way, target) for way in ways):
        raise Unsupported(f"neither operand is within {EXACT} x {EXACT}, or a few short rows")
    return problem


FAMILY = Family("small", _schedules, (Transpose(lambda problem, target: (False, True)),), _accept)
