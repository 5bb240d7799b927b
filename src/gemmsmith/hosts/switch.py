"""`enable` and `disable`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from gemmsmith import forks
from gemmsmith.hosts import faults, imports, settings
from gemmsmith.hosts.report import Counts, Report
from gemmsmith.hosts.settings import Settings
from gemmsmith.modes import MODES, require_choice, require_flag


class Hooks(Protocol):
    def apply(self, chosen: Settings | None) -> None:
        """Take products as these settings say, or leave the host as it was."""

    def counts(self) -> Counts: ...

    def clear(self) -> None: ...


def _numpy() -> Hooks:
    from gemmsmith.hosts.numpy_host import NumpyHooks

    return NumpyHooks()


def _torch() -> Hooks:
    from gemmsmith.hosts.torch_host import TorchHooks

    return TorchHooks()


_waiting: dict[str, Callable[[], Hooks]] = {"numpy": _numpy, "torch": _torch}
_hooked: dict[str, Hooks] = {}
_open: dict[Report, Settings] = {}


def enable(
    *, precision: str = "strict", reproducible: bool = False, everything: bool = False
) -> Report:
    """Compute NumPy's and PyTorch's own CPU products, wherever that is estimated to be faster.

    It holds for the whole process until `disable()`, or until the end of a `with` block on the
    result, which is a report of the products.

    Args:
        precision: "strict", or a permission such as "fast", as in `matmul`.
        reproducible: Give a row the same bits in any batch. It implies `everything`.
        everything: Take every product that gemmsmith can compute, whatever the speed.
    """
    require_choice("precision", precision, MODES)
    require_flag("reproducible", reproducible)
    require_flag("everything", everything)

    with forks.exclusive():
        if not _open:
            for hooks in _hooked.values():
                hooks.clear()
        report = Report(_counts, _close)
        _open[report] = Settings(precision, bool(reproducible), bool(everything or reproducible))
        _apply()
    _watcher.run(lambda: None)
    return report


def disable() -> None:
    """End every call of `enable`, and give NumPy and PyTorch their products back."""
    _close(*list(_open))


def _close(*reports: Report) -> None:
    with forks.exclusive():
        for report in reports:
            if _open.pop(report, None):
                report._freeze()
        _apply()


def _apply() -> None:
    chosen = next(reversed(_open.values()), None)
    settings.current = chosen or settings.current
    for name, hooks in list(_hooked.items()):
        try:
            hooks.apply(chosen)
        except Exception as error:
            _hooked.pop(name).apply(None)
            faults.cannot_hook(name, error)
    _watcher.watch(bool(chosen and _waiting))


def _hook_the_imported() -> None:
    # Hooks import modules, so they are made under no lock that an importing thread may want.
    for name in list(_waiting):
        if _open and imports.is_imported(name) and (make := _waiting.pop(name, None)):
            try:
                with forks.postponed():
                    hooks = make()
            except Exception as error:
                faults.cannot_hook(name, error)
                continue
            except BaseException:
                _waiting[name] = make
                raise
            with forks.exclusive():
                _hooked[name] = hooks
                _apply()


def _counts() -> Counts:
    return {key: x for hooks in list(_hooked.values()) for key, x in hooks.counts().items()}


_watcher = imports.Watcher(_hook_the_imported)
