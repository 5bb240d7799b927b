"""What a worker asks of Linux's scheduler, in the kernel language. Elsewhere it asks nothing."""

from __future__ import annotations

from gemmsmith.cpu.system import HAS_AFFINITY
from gemmsmith.dtypes import int32, int64
from gemmsmith.tracer import Type, Value, constant, native, stack, when

_MASK_WORDS = 16


def current_core() -> Value:
    """The core that this thread runs on, or -1."""
    if not HAS_AFFINITY:
        return constant(-1, int64)
    return native("sched_getcpu", result=Type(int32)).to(int64)


def leave_core(core: Value) -> None:
    """If this thread is on that core, move it to any other that it may use. It is not pinned."""
    if not HAS_AFFINITY:
        return
    allowed = stack(int64, _MASK_WORDS)
    args = constant(0, int32), constant(8 * _MASK_WORDS, int64), allowed
    with when((current_core() == core) & (core >= 0) & (core < 64 * _MASK_WORDS)):
        with when(native("sched_getaffinity", *args, result=Type(int32)) == 0):
            word = allowed + core // 64
            before = word.load()
            for bits in (before & ~(1 << core % 64), before):
                word.store(bits)
                native("sched_setaffinity", *args, result=Type(int32))
