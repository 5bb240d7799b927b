"""What the simulator raises."""

import re
from collections.abc import Mapping
from enum import StrEnum


class PTXError(ValueError):
    """Text that cannot be run. `line` counts from 1."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message, line)
        self.line = line

    def __str__(self) -> str:
        return f"line {self.line}: {self.args[0]}"


class Kind(StrEnum):
    """The kinds of hazard. Each equals its text."""

    OUT_OF_BOUNDS = "out of bounds"
    MISALIGNED = "misaligned"
    UNINITIALISED = "uninitialised"
    RACE = "race"
    MISSING_WAIT = "missing wait"
    MISSING_FENCE = "missing fence"
    DIVERGENT_BARRIER = "divergent barrier"
    DEADLOCK = "deadlock"
    EARLY_EXIT = "early exit"
    ILLEGAL = "illegal"
    LAUNCH_LIMIT = "launch limit"
    STEP_LIMIT = "step limit"


class Hazard(RuntimeError):
    """Something a kernel did that a GPU would refuse, or would get right only by luck.

    `thread` is the flat index within `block`. A refused launch has neither, and its `line` is
    the kernel's first.
    """

    def __init__(
        self,
        kind: Kind,
        message: str,
        line: int,
        thread: int | None = None,
        block: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__(kind, message, line, thread, block)
        self.kind, self.line, self.thread, self.block = kind, line, thread, block
        self.sources: Mapping[int, str] = {}  # where lines of the PTX came from, if that is known

    def __str__(self) -> str:
        who = "" if self.thread is None else f", thread {self.thread} of block {self.block}"
        text = f"{self.kind} at line {self.line}{who}: {self.args[1]}"
        named = dict.fromkeys(map(int, re.findall(r"line (\d+)", text)))
        sources = (f"line {n} is from {self.sources[n]}" for n in named if n in self.sources)
        return "\n".join((text, *sources))


class Invalid(Exception):
    """Becomes a PTXError once the line is known."""


class Fault(Exception):
    """Becomes a Hazard once the line is known. `thread` is an index into the wave."""

    def __init__(self, kind: Kind, message: str, thread: int, line: int | None = None) -> None:
        self.kind, self.message, self.thread, self.line = kind, message, int(thread), line
