"""An exception inside a host's call is either our failure, or an interruption of the program."""

from __future__ import annotations

import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

_HOSTS = {"numpy": "NumPy", "torch": "PyTorch"}
_warned: dict[str, object] = {}


def is_interruption(error: BaseException) -> bool:
    """Whether it is Ctrl-C or the like, or comes from one of the program's signal handlers."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return not isinstance(error, Exception) or any(map(_is_handler, frames))


def _is_handler(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupts, and nothing that we call is."""
    given = (y for x in frame.f_locals.values() for y in (x if type(x) is tuple else (x,)))
    return frame.f_back is not None and any(x is frame.f_back for x in given)


def again(compute: Callable[[], Any], interruption: BaseException) -> Any:
    """Repeat a product whose result the program will see. A second Ctrl-C would add nothing."""
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if not (isinstance(interruption, KeyboardInterrupt) and callable(handler) and is_main):
        return compute()
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return compute()
    finally:
        signal.signal(signal.SIGINT, handler)


def attempt(
    ours: Callable[[], Any], theirs: Callable[[], Any], host: str, writes: bool
) -> tuple[Any, bool]:
    """Our result or else the host's, and whether it is ours.

    If they write to the program's own array, an interruption waits until that is whole.
    """
    try:
        return ours(), True
    except BaseException as error:
        if is_interruption(error):
            if writes:
                try:
                    again(ours, error)
                except BaseException:
                    theirs()
            raise
        failure = repr(error)
    result = theirs()  # If it raises too, the arguments were at fault, and this is its error.
    failed(host, failure)
    return result, False


def failed(host: str, failure: str) -> None:
    _warn_once(
        "failed",
        f"gemmsmith failed with {failure}, so {_HOSTS[host]} computes this product, and any other "
        "on which it fails; the report lists them",
    )


def cannot_hook(host: str, error: Exception) -> None:
    name = f"{_HOSTS[host]} {getattr(sys.modules[host], '__version__', '')}"
    _warn_once(
        host,
        f"gemmsmith cannot take the products of {name} ({error}), which computes them itself; "
        "gemmsmith.matmul needs no hook",
    )


def _warn_once(subject: str, message: str) -> None:
    if _warned.setdefault(subject, first := object()) is first:
        try:
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        except (
            RuntimeWarning
        ) as error:  # The host's call is sound, so even -W error must not end it.
            warnings.showwarning(error, RuntimeWarning, __file__, 0)
