"""What several families refuse, leave to others, or split."""

from __future__ import annotations

from gemmsmith.gpu.launch import Gpu
from gemmsmith.problem import MAX_ALIGNMENT, Problem, Unsupported
from gemmsmith.schedule.rewrites import Cut, SplitK
from gemmsmith.tracer import ceil_div

TINY_SIDE = 32
LONGEST_SIDE = 2**31 - 2**16
"""Tiled kernels count rows and columns in 32 bits, and step a tile past the last."""
SHALLOWEST_PART = 256
LARGEST_SPLIT_RESULT = 1 << 20
"""Elements. A result larger than this has tiles enough for every SM."""


def check_sides(problem: Problem) -> None:
    if _is_too_long(problem):
        raise Unsupported(f"M, N and K must be at most {LONGEST_SIDE}")


def keep_one_order(problem: Problem, gpu: Gpu) -> Problem:
    """Tensor cores sum in an order of their own, so they get every shape of a type, or none."""
    if problem.reproducible and for_tensor_cores(problem, gpu):
        raise Unsupported("with reproducible=True, its sums would differ from another shape's")
    return problem


def tiled_on_cores(problem: Problem, gpu: Gpu) -> Problem:
    check_sides(problem)
    return keep_one_order(problem, gpu)


def for_tensor_cores(problem: Problem, gpu: Gpu) -> str | None:
    is_served = not _is_too_long(problem) and gpu.tensor_cores_serve(problem)
    return "tensor cores serve these types" if is_served else None


def too_large(problem: Problem, gpu: Gpu) -> str | None:
    """The objection of a kernel whose threads share nothing that they load, as `simt`'s do."""
    is_large = sorted((problem.m, problem.n, problem.k))[1] > TINY_SIDE and not problem.encoding
    return f"two of M, N and K are more than {TINY_SIDE}" if is_large else None


def _is_too_long(problem: Problem) -> bool:
    return max(problem.m, problem.n, problem.k) > LONGEST_SIDE


def _cuts(problem: Problem, gpu: Gpu) -> list[Cut]:
    if problem.reproducible or problem.batch_count * problem.m * problem.n > LARGEST_SPLIT_RESULT:
        return []
    tiles = problem.batch_count * ceil_div(problem.m, 256) * ceil_div(problem.n, 256)
    most = min(problem.k // SHALLOWEST_PART, 2 * gpu.sms // tiles)
    counts = {2, 4, 8, 16, 32, gpu.sms // tiles, most}
    return sorted({_cut(problem.k, parts) for parts in counts if 2 <= parts <= most})


def _cut(k: int, most: int) -> Cut:
    """What the equal parts leave runs after them, so keep it short."""

    def serial_depth(parts: int) -> int:
        rest = k % (parts * MAX_ALIGNMENT)
        return k // parts + (rest + SHALLOWEST_PART if rest else 0)

    parts = min(range(most // 2 + 1, most + 1), key=serial_depth)
    return Cut(parts, k // (parts * MAX_ALIGNMENT) * MAX_ALIGNMENT)


SPLIT_K = SplitK(_cuts)
