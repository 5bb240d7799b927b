"""Compiled kernels on disk: one checksummed file each, in a folder that only the user can write.

A cache that is damaged, unwritable or open to others costs a compilation and nothing else.
"""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import platformdirs

from gemmsmith import system

MAX_BYTES = 256 << 20
"""Past this size, the files that were used longest ago are removed."""

_SUFFIX = ".kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    """The cache's folder, which may not exist yet."""
    chosen = os.environ.get("GEMMSMITH_CACHE_DIR")
    return Path(os.path.expanduser(chosen)) if chosen else platformdirs.user_cache_path("gemmsmith")


def load(key: str) -> bytes | None:
    """What was stored under `key`, if it is there and intact."""
    path = _path(key)
    try:
        _require_private(path.parent)
        content = path.read_bytes()
    except OSError:
        return None
    checksum, data = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, data):
        return None
    with suppress(OSError):
        path.touch()
    return data


def store(key: str, data: bytes) -> None:
    """Keep `data` for later processes. Readers see the whole file or none of it."""
    path = _path(key)
    try:
        if not path.parent.exists():
            path.parent.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                system.current.make_private(path.parent)
        _require_private(path.parent)
        # A draft has the entries' suffix, so one that a killed process leaves is evicted in time.
        # On Windows, `tempfile` would try other names for hours if the folder refused this one.
        draft = path.with_stem(f"draft-{os.urandom(8).hex()}")
        with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
            file.write(_checksum(key, data) + data)
        _publish(draft, path)
    except OSError as error:
        _warn_once(path.parent, error.strerror or str(error))
    # Listing the folder is slow next to a store, so one store in sixteen does it.
    if path.name.startswith("0"):
        _evict()


def entries() -> list[Path]:
    """The cached kernels' files."""
    return sorted(directory().glob(f"*{_SUFFIX}"))


def clear() -> int:
    """Remove every cached kernel, and nothing else in the folder. Gives how many there were."""
    paths = entries()
    for path in paths:
        path.unlink(missing_ok=True)
    return len(paths)


@cache
def source_digest(*subpackages: str) -> str:
    """A digest of the named parts of gemmsmith (folders or modules), for keys to include."""
    digest = hashlib.sha256()
    for name in subpackages:
        # Not pathlib, which takes three times as long over a hundred files.
        part = os.path.join(os.path.dirname(__file__), *name.split("."))
        for path in sorted(_sources(part)) if os.path.isdir(part) else [f"{part}.py"]:
            with open(path, "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.hexdigest()


def package_digest() -> str:
    """That of all of gemmsmith, for a key that can spare some milliseconds to miss nothing."""
    return source_digest("")


def _sources(folder: str) -> Iterator[str]:
    for entry in list(os.scandir(folder)):
        if entry.name.endswith(".py"):
            yield entry.path
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry.path)


def _path(key: str) -> Path:
    return directory() / (hashlib.sha256(key.encode()).hexdigest() + _SUFFIX)


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _require_private(folder: Path) -> None:
    """Cached code is executed, so nobody else may be able to put it there."""
    if not system.current.is_private(folder):
        raise PermissionError("other users can write to it")


def _publish(draft: Path, path: Path) -> None:
    try:
        os.replace(draft, path)
    except PermissionError:  # Windows replaces no file that another process is reading.
        os.unlink(draft)
        if not path.exists():
            raise


def _evict() -> None:
    files = []
    # On Windows a listing holds each file's status, whereas `stat` would open every one.
    with suppress(OSError), os.scandir(directory()) as listing:
        for entry in listing:
            with suppress(OSError):
                if entry.name.endswith(_SUFFIX):
                    status = entry.stat()
                    files.append((status.st_mtime, status.st_size, entry.path))
    room = MAX_BYTES
    for _, size, path in sorted(files, reverse=True):
        room -= size
        if room < 0:
            with suppress(OSError):
                os.unlink(path)


_warned: dict[Path, object] = {}


def _warn_once(folder: Path, reason: str) -> None:
    if _warned.setdefault(folder, first := object()) is first:
        warnings.warn(
            f"gemmsmith cannot keep compiled kernels in {folder} ({reason}), so each process will "
            "compile its own; set GEMMSMITH_CACHE_DIR to a folder that only you can write",
            RuntimeWarning,
            stacklevel=2,
        )
