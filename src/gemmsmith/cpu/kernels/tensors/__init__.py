"""The families for a `Contraction`, whose rows, columns and K may each have many axes.

boxes        walking through an array of any rank, a box at a time
moves        copying a tile, in whichever way suits how it lies
traffic      what it costs to visit memory in boxes
gathered     the kernel that gathers boxes as it packs, and `fetching` its prefetching
shaping      the choice of its boxes, and `gathering` the rest of its plan
elementwise  the kernel that multiplies lane by lane, and `sweeping` its plan
parts        splitting a deep K among threads
"""

from gemmsmith.cpu.kernels.tensors import gathering, sweeping, traffic
from gemmsmith.cpu.target import Target
from gemmsmith.problem import OUT, A, B, Contraction, Problem
from gemmsmith.schedule import Family, axes
from gemmsmith.schedule.rewrites import Transpose
from gemmsmith.schedule.rewrites.products import Products

MOST_COPIED_BYTES = 18 << 20
THIN = 8, 128


def as_matrices(problem: Contraction, target: Target) -> Problem | None:
    """The plain product, if it is no more than that, with memory running within each matrix."""
    batch, rows, columns = axes.Roles.of(problem)
    if problem.is_unary or max(map(len, (rows, columns, problem.summed))) > 1:
        return None
    if any(axes.fastest((*problem.kept, *problem.summed), x) in batch for x in (A, B)):
        return None
    if (rows or columns) and axes.fastest(problem.kept, OUT) in batch:
        return None
    plain = axes.as_product(problem, *axes.sides(problem))
    # Where memory sets the pace, `gathered` may gain by fetching a whole box ahead.
    is_thin = THIN[0] < min(plain.m, plain.n, plain.k) <= THIN[1] and not (
        batch or plain.is_symmetric
    )
    return None if is_thin and axes.nbytes(problem, (A, B, OUT)) > 4 * target.caches.l2 else plain


def is_brief(problem: Contraction) -> bool:
    """Whether one launch of `elementwise` takes no longer than its call, whatever the layout."""
    is_ordered = problem.has_fixed_order and problem.k > 1
    return problem.batch_count * problem.k <= sweeping.BRIEF and not is_ordered


def _copies_too_much(problem: Problem, target: Target) -> str | None:
    assert isinstance(problem, Contraction)
    nbytes = axes.nbytes(problem, axes.to_copy(problem)[0])
    return f"it would copy {nbytes:,} bytes" if nbytes > MOST_COPIED_BYTES else None


FAMILIES = (
    Family(
        "products",
        lambda problem, target: [],
        rewrites=(Products(traffic.surcharge, MOST_COPIED_BYTES),),
        objection=_copies_too_much,
    ),
    Family("gathered", gathering.schedules, (Transpose(lambda problem, target: (False, True)),)),
    Family("elementwise", sweeping.schedules),
)
