"""From a problem to the steps that compute it, in the same way for every back end.

steps     a schedule: launches in stages, and the workspace that holds their temporaries
protocols what a family, a rewrite and a back end are
axes      a contraction's axes, and the plain products in them
rewrites  ways to turn a problem into others
choice    which family serves, and by which of its schedules
"""

from gemmsmith.schedule.protocols import Backend, Choice, Executable, Family, Solver, UserKernel
from gemmsmith.schedule.steps import WORKSPACE, Schedule, Workspace

__all__ = [
    "WORKSPACE", "Backend", "Choice", "Executable", "Family", "Schedule", "Solver", "UserKernel",
    "Workspace",
]  # fmt: skip
