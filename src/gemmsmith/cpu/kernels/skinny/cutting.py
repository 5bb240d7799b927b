"""When a result has too little work to share among threads, and how K is then cut."""

from __future__ import annotations

from gemmsmith.cpu.kernels import costs
from gemmsmith.cpu.kernels.division import LONGEST_TASK
from gemmsmith.cpu.kernels.skinny import planning
from gemmsmith.cpu.target import Target
from gemmsmith.problem import Problem, Unsupported
from gemmsmith.schedule.rewrites.combining import may_combine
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
FEWEST_PARTS = 16
"""The workspace grows if it could not hold so many."""
BROAD_SIDE, MOST_RESULTS = 64, 512 * 512
"""A result of between these sizes would give each thread a block too small to repay its packing."""
BROAD_PART_BYTES = 16 << 10
"""Of a row of `a`, in a part of such a result. Adding the parts then takes a hundredth."""


def check(problem: Problem, target: Target) -> Problem:
    check_splits(problem)
    if problem.k <= FEWEST_PRODUCTS:
        raise Unsupported(f"K is only {problem.k}, too little to split")
    if not (_is_small(problem) or _is_broad(problem)):
        raise Unsupported("the result is large enough to divide among threads")
    return problem


def starvation(problem: Problem, target: Target) -> str | None:
    """The objection of a family that divides only the result among threads."""
    try:
        check(problem, target)
    except Unsupported:
        return None
    if _starves_packed(problem) or (_is_small(problem) and _starves_in_place(problem, target)):
        return "the result has too little work to share among many threads"
    return None


def _starves_packed(problem: Problem) -> bool:
    """Parts never use fewer multiplications, so a product that might is left whole."""
    is_deep = problem.k * problem.a.dtype.itemsize >= 4 * BROAD_PART_BYTES
    return is_deep and _is_broad(problem) and not may_combine(problem)


def _starves_in_place(problem: Problem, target: Target) -> bool:
    whole = planning.best_way(problem, target)
    useful = _useful_parts(problem, whole.cycles, target)
    if planning.parallelism(whole) == 1 and problem.k > 16 * FEWEST_PRODUCTS:
        return costs.seconds(problem, target, whole.cycles) > SHORTEST_HALVED
    if planning.parallelism(whole) >= min(useful, DESIGN_THREADS) / 4:
        return False
    return problem.k > 3 * _cut(problem, useful).depth


def cuts(problem: Problem, target: Target) -> list[Cut]:
    cycles = planning.best_method(problem, target).cycles
    return [_cut(problem, _useful_parts(problem, cycles, target))]


def _useful_parts(problem: Problem, cycles: float, target: Target) -> float:
    seconds = costs.seconds(problem, target, problem.batch_count * cycles)
    return max(min(4 * DESIGN_THREADS, seconds / SHORTEST_PART), seconds / LONGEST_TASK)


def _cut(problem: Problem, useful: float) -> Cut:
    room = max(WORKSPACE_BYTES // _result_bytes(problem), FEWEST_PARTS)
    most = min(int(useful / problem.batch_count), room)
    possible = problem.k // _shortest_part(problem)
    parts = max(2, min(most, possible if possible <= 16 else possible // 2))
    # A power of two of them divides evenly among the usual numbers of threads.
    parts = 1 << parts.bit_length() - 1

    def like(k: int) -> Cut:
        depth = round_up(ceil_div(k, parts), 32)
        return Cut((k - 1) // depth, depth)

    return Cut(parts - 1, like(problem.k).depth, like)


def _shortest_part(problem: Problem) -> int:
    """A part's sums are written and read again, which must be little next to its other work."""
    for_arithmetic = BROAD_PART_BYTES // problem.a.dtype.itemsize
    for_operands = FEWEST_PRODUCTS * max(1, round(problem.m * problem.n / (problem.m + problem.n)))
    return min(for_arithmetic, for_operands) if _is_small(problem) else for_arithmetic


def _is_small(problem: Problem) -> bool:
    return _result_bytes(problem) <= WORKSPACE_BYTES // FEWEST_PARTS


def _is_broad(problem: Problem) -> bool:
    m, n = problem.m, problem.n
    return min(m, n) >= BROAD_SIDE and problem.batch_count * m * n <= MOST_RESULTS


def _result_bytes(problem: Problem) -> int:
    return problem.batch_count * problem.m * problem.n * problem.precision.acc.register.itemsize
