"""A compiled kernel: straight runs of steps, and the ways between them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from .instruction import Needs, Step
from .parser import Kernel
from .slots import Slots


@dataclass(slots=True)
class Segment:
    """Steps that a set of threads runs from first to last, with no other thread running between."""

    start: int
    end: int
    steps: list[Step] = field(default_factory=list)
    control: Step | None = None
    meeting: Step | None = None  # the step that needs the most threads together

    @property
    def successors(self) -> tuple[int, ...]:
        if self.control is None or self.control.jumps is None:
            return (self.end,)
        return self.control.jumps if self.control.guard is None else (*self.control.jumps, self.end)

    @property
    def only_jumps(self) -> bool:
        """It is a lone `bra` or `ret`, such as compilers send every early return through."""
        control = self.control
        return not self.steps and bool(
            control and control.jumps is not None and control.guard is None
        )


@dataclass(eq=False)
class Program:
    kernel: Kernel
    slots: Slots
    needs: Needs
    steps: list[Step]
    segments: dict[int, Segment]  # by the index of the first step

    def lies_past(self, barrier: Step, start: int) -> bool:
        """Whether a thread that last worked in this segment has gone round the barrier.

        Otherwise it has returned early: before the barrier, on a path of its own, or from a loop
        in which it ran the barrier.
        """
        home = max(index for index in self.segments if index <= barrier.index)
        if start not in self._reached(home, lambda source, target: target > source):
            return False
        loops = home in self._reached(start, lambda source, target: True)
        return not loops or start in self._reached(0, lambda source, target: source != home)

    def _reached(self, start: int, may_go: Callable[[int, int], bool]) -> set[int]:
        found, left = {start}, [start]
        while left:
            if segment := self.segments.get(left.pop()):
                new = {x for x in segment.successors if may_go(segment.start, x)} - found
                found |= new
                left += new
        return found
