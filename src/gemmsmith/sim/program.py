"""A compiled kernel: straight runs of steps."""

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


@dataclass(eq=False)
class Program:
    kernel: Kernel
    slots: Slots
    needs: Needs
    steps: list[Step]
    segments: dict[int, Segment]  # by the index of the first step
