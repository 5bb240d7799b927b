"""The CPU back end: kernels compiled with LLVM for this machine, and run on a pool of threads."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gemmsmith import forks
from gemmsmith.cpu.threads import exchange_limit, get_num_threads, set_num_threads, share_openmp

if TYPE_CHECKING:
    from collections.abc import Sequence

    from gemmsmith.problem import Executable, Problem

__all__ = [
    "exchange_limit",
    "get_num_threads",
    "prepare",
    "run_together",
    "set_num_threads",
    "share_openmp",
]


def prepare(problem: Problem, kernel: str | None = None) -> Executable:
    """Choose a family for the problem, or take the named one. Nothing is compiled yet."""
    # LLVM is slow to import, so it waits for the first product.
    from gemmsmith.cpu import choice, target

    return choice.choose(problem, kernel, target.host())


def run_together(calls: Sequence[tuple[Any, Sequence[int]]], scalars: Sequence[Any]) -> None:
    """Run what `prepare` gave, each with its addresses, in one launch and in no fixed order."""
    with forks.postponed():
        from gemmsmith.cpu import together

    together.run_together(calls, scalars)
