"""Lessons in native memory. Those that begin alike share their beginning."""

from __future__ import annotations

from array import array
from typing import Any

from gemmsmith.planning.repeating import interpreter
from gemmsmith.planning.repeating.interpreter import ALTERNATIVE, NODE_WORDS
from gemmsmith.planning.repeating.lessons import Lesson
from gemmsmith.planning.repeating.symbols import Instruction, Op, operand

_MASK = 2**64 - 1


class _Root(int):
    """The address that the native function is bound to, with all that it may reach from there."""

    kept: list[Any]


class Tree:
    """Two calls take the same steps until a check comes out differently, or asks for another
    value. So they part at a check, where the later becomes the earlier's alternative.

    Nodes are never changed but for that link, so other threads may follow them meanwhile.
    """

    def __init__(self) -> None:
        self._head = array("Q", [0, *interpreter.Outside.here()])
        self._root = _Root(self._head.buffer_info()[0])
        self._root.kept = [self._head]
        self._first: _Run | None = None
        self.repeat, self.lessons = interpreter.bound(self._root), 0

    def add(self, lesson: Lesson) -> None:
        self.lessons += 1
        run, at, done = self._first, 0, 0
        link: tuple[array[int], int] = self._head, 0
        parent = None
        while run is not None:
            if at == len(run.instructions):
                return  # Another thread has taught the same.
            if (
                done < len(lesson.instructions)
                and run.instructions[at] == lesson.instructions[done]
            ):
                at, done = at + 1, done + 1
                continue
            if run.instructions[at].op is not Op.CHECK:
                # Arithmetic cannot fail, so a lesson that differs here could never be reached.
                return
            link, parent = (run.nodes, at * NODE_WORDS + ALTERNATIVE), (run, at)
            run, at = run.alternatives.get(at), 0

        new = _Run(lesson, done)
        self._root.kept += new.nodes, new.order, lesson.kept
        if parent:
            parent[0].alternatives[parent[1]] = new
        else:
            self._first = new
        link[0][link[1]] = new.nodes.buffer_info()[0]


class _Run:
    """The rest of a lesson, from where it leaves the others."""

    def __init__(self, lesson: Lesson, start: int) -> None:
        self.instructions = lesson.instructions[start:]
        self.alternatives: dict[int, _Run] = {}
        operands = (word & _MASK for x in lesson.order for word in operand(x))
        self.order = array("Q", [len(lesson.order), *operands])
        finish = Instruction(Op.FINISH, 0, 0, self.order.buffer_info()[0])
        nodes = (word & _MASK for x in (*self.instructions, finish) for word in (*x, 0))
        self.nodes = array("Q", nodes)
