"""The family for batches of tiny matrices, and for a tall matrix times a tiny one.

Both kernels have the tiny operand's sizes compiled in, and sum in the reproducible order.

rows        a row of the result is one vector, however short
lengthwise  vectors run along the long side, and are always full
"""

from gemmsmith.cpu.kernels.rounding import EXACT
from gemmsmith.cpu.kernels.small import lengthwise, rows
from gemmsmith.cpu.target import Target
from gemmsmith.problem import Problem, Unsupported
from gemmsmith.schedule import Family, Schedule
from gemmsmith.schedule.rewrites import Transpose


def _accept(problem: Problem, target: Target) -> Problem:
    if problem.k > EXACT or min(problem.m, problem.n) > EXACT:
        raise Unsupported(f"neither operand is within {EXACT} x {EXACT}")
    return problem


def _schedules(problem: Problem, target: Target) -> list[Schedule]:
    return [(rows if problem.n <= EXACT else lengthwise).schedule(problem, target)]


FAMILY = Family("small", _schedules, (Transpose(lambda problem, target: (False, True)),), _accept)
