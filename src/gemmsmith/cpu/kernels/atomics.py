"""How threads talk to each other in the kernel language. All of it is sequentially consistent."""

from __future__ import annotations

import time
from collections.abc import Callable

from gemmsmith.dtypes import int32, int64
from gemmsmith.tracer import (
    Index,
    Pointer,
    Type,
    Value,
    Variable,
    constant,
    loop_while,
    native,
    stack,
    target,
    when,
)

PAUSES_PER_YIELD = 64
"""A microsecond or two."""


def load(word: Pointer) -> Value:
    return word.load(hint="acquire")


def store(word: Pointer, value: Index) -> None:
    word.store(value, hint="release")


def add(word: Pointer, value: Index) -> Value:
    """Add to a word, and give what it held before."""
    return _modify("add", word, value)


def include(word: Pointer, bits: Index) -> None:
    _modify("or", word, bits)


def exchange(word: Pointer, value: Index) -> Value:
    """Replace a word, and give what it held before."""
    return _modify("xchg", word, value)


def spin_while(condition: Callable[[], Value]) -> None:
    """Wait without sleeping, but let any thread that is ready to run here have the core."""
    spins = Variable(0)
    with loop_while(condition):
        _pause()
        spins.value += 1
        with when(spins.value % PAUSES_PER_YIELD == 0):
            native("sched_yield", result=Type(int32))


def nanoseconds() -> Value:
    timespec = stack(int64, 2)
    native("clock_gettime", constant(time.CLOCK_MONOTONIC, int32), timespec, result=Type(int32))
    return timespec[0] * 1_000_000_000 + timespec[1]


def _modify(operation: str, word: Pointer, value: Index) -> Value:
    operand = value if isinstance(value, Value) else constant(value, int64)
    return native(f"atomicrmw {operation}", word, operand, result=Type(int64))


def _pause() -> None:
    if target().is_x86:
        native("llvm.x86.sse2.pause")
    elif target().is_arm:
        native("llvm.aarch64.hint", constant(1, int32))  # YIELD
