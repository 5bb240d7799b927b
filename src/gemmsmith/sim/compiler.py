"""Compiles a kernel's statements, once, to straight runs of steps."""

from functools import lru_cache

from .batching import batched
from .errors import Invalid, PTXError
from .instruction import Instruction, Needs, Role, Step
from .isa import compile_instruction
from .parser import Kernel, Statement
from .program import Program, Segment
from .slots import Slots


@lru_cache(maxsize=32)
def compile_kernel(kernel: Kernel) -> Program:
    slots, needs = Slots(kernel), Needs()
    steps = [_compile(statement, kernel, slots, needs) for statement in kernel.statements]
    background = frozenset().union(*(step.wgmma_registers for step in steps))
    for index, step in enumerate(steps):
        step.index = index
        if background and not step.wgmma_registers:
            step.watched = not background.isdisjoint((*step.reads, *step.writes))
        step.plain = step.role is Role.FORMULA and step.guard is None and not step.watched
    segments = _segments(steps, kernel.labelled)
    for segment in segments:
        segment.steps = list(batched(segment.steps))
    _mark_temporaries(segments)
    return Program(kernel, slots, needs, steps, {segment.start: segment for segment in segments})


def _compile(statement: Statement, kernel: Kernel, slots: Slots, needs: Needs) -> Step:
    try:
        instruction = Instruction(statement, kernel.target, slots, needs)
        step = compile_instruction(instruction)
        if statement.guard:
            step.guard = instruction.target(statement.guard.lstrip("!"), "pred")
            step.negated = statement.guard[0] == "!"
    except Invalid as error:
        raise PTXError(str(error), statement.line) from None
    return step


def _segments(steps: list[Step], labelled: set[int]) -> list[Segment]:
    segments: list[Segment] = []
    for index, step in enumerate(steps):
        if not segments or segments[-1].control or index in labelled or step.role is Role.RETRY:
            segments.append(Segment(index, index))
        segment = segments[-1]
        segment.end += 1
        if step.role in (Role.CONTROL, Role.RETRY):
            segment.control = step
        else:
            segment.steps.append(step)
        most = segment.meeting.together if segment.meeting else 0
        if step.together > most and step.guard is None:
            segment.meeting = step
    return segments


def _mark_temporaries(segments: list[Segment]) -> None:
    """Find the registers that live within one segment.

    They need no merging with the values of inactive lanes, and dropping each after its last use
    keeps the live arrays in the processor's cache.
    """
    home: dict[int, Segment] = {}
    last_use: dict[int, Step] = {}
    lasting: set[int] = set()
    for segment in segments:
        for step in filter(None, [*segment.steps, segment.control]):
            kept = step.reads if step.guard is None else (step.guard, *step.reads, *step.writes)
            for slot in kept:
                if home.get(slot) is not segment:
                    lasting.add(slot)
                last_use[slot] = step
            for slot in step.writes:
                if home.setdefault(slot, segment) is not segment:
                    lasting.add(slot)
                last_use[slot] = step
    for segment in segments:
        for step in segment.steps:
            step.private = step.guard is None and lasting.isdisjoint(step.writes)
    for slot, step in last_use.items():
        if slot not in lasting:
            step.dead += (slot,)
