"""When a result has too little work to share among threads, and how K is then cut."""

from __future__ import annotations

from gemmsmith.cpu.kernels import costs
from gemmsmith.cpu.kernels.division import LONGEST_TASK
from gemmsmith.cpu.kernels.skinny import planning
from gemmsmith.cpu.target import Target
from gemmsmith.problem import Problem, Unsupported
from gemmsmith.schedule.rewrites.split_k import Cut, check_splits
from gemmsmith.tracer import ceil_div, round_up

DESIGN_THREADS = 64
"""K is split if the result alone could not occupy this many threads, whatever the machine has."""
SHORTEST_PART = 20e-6
SHORTEST_HALVED = 12e-6
"""A product that only one thread could work on is halved sooner, as each half then fits an L2."""
FEWEST_PRODUCTS = 64
"""In one part of a sum."""
WORKSPACE_BYTES = 4 << 20


def check(problem: Problem, target: Target) -> Problem:
    check_splits(problem)
    if problem.k <= FEWEST_PRODUCTS:
        raise Unsupported(f"K is only {problem.k}, too little to split")
    if _result_bytes(problem) > WORKSPACE_BYTES // 16:
        raise Unsupported("the result is large enough to divide among threads")
    return problem


def starvation(problem: Problem, target: Target) -> str | None:
    """The objection of a family that divides only the result among threads."""
    try:
        check(problem, target)
    except Unsupported:
        return None
    whole = planning.best_way(problem, target)
    useful = _useful_parts(problem, whole.cycles, target)
    if planning.parallelism(whole) == 1 and problem.k > 16 * FEWEST_PRODUCTS:
        is_deep = costs.seconds(problem, target, whole.cycles) > SHORTEST_HALVED
    elif planning.parallelism(whole) >= min(useful, DESIGN_THREADS) / 4:
        return None
    else:
        is_deep = problem.k > 3 * _cut(problem, useful).depth
    return "the result has too little work to share among many threads" if is_deep else None


def cuts(problem: Problem, target: Target) -> list[Cut]:
    cycles = planning.best_method(problem, target).cycles
    return [_cut(problem, _useful_parts(problem, cycles, target))]


def _useful_parts(problem: Problem, cycles: float, target: Target) -> float:
    seconds = costs.seconds(problem, target, problem.batch_count * cycles)
    return max(min(4 * DESIGN_THREADS, seconds / SHORTEST_PART), seconds / LONGEST_TASK)


def _cut(problem: Problem, useful: float) -> Cut:
    """A part's sums are written and read again, which must be little next to its operands."""
    most = min(int(useful / problem.batch_count), WORKSPACE_BYTES // _result_bytes(problem))
    shortest = FEWEST_PRODUCTS * max(1, round(problem.m * problem.n / (problem.m + problem.n)))
    possible = problem.k // shortest
    parts = max(2, min(most, possible if possible <= 16 else possible // 2))
    # A power of two of them divides evenly among the usual numbers of threads.
    parts = 1 << parts.bit_length() - 1

    def like(k: int) -> Cut:
        depth = round_up(ceil_div(k, parts), 32)
        return Cut((k - 1) // depth, depth)

    return Cut(parts - 1, like(problem.k).depth, like)


def _result_bytes(problem: Problem) -> int:
    return problem.batch_count * problem.m * problem.n * problem.precision.acc.register.itemsize
