"""Interrupts that are never lost.

Python drops a KeyboardInterrupt that is raised in a finaliser, as do some libraries while they are
imported. So each is also noted, and raised again before the next piece of work.
"""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_received: list[int] = []


@contextmanager
def heeded(*endings: signal.Signals) -> Iterator[None]:
    """A block in which these signals raise KeyboardInterrupt, unless they were set to do else."""
    with ExitStack() as restore:
        restore.callback(_received.clear)
        for ending in endings:
            if signal.getsignal(ending) in (signal.SIG_DFL, signal.default_int_handler):
                restore.callback(signal.signal, ending, signal.signal(ending, _interrupt))
        yield


def check() -> None:
    if _received:
        raise KeyboardInterrupt


def _interrupt(ending: int, frame: object) -> None:
    _received.append(ending)
    raise KeyboardInterrupt
