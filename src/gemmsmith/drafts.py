"""Writing a user's file whole, or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gemmsmith import system


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Where to write a draft, which becomes the file `path` if the block raises nothing."""
    path = Path(os.path.realpath(path))  # A link stays, and what it points to is replaced.
    if path.exists() and not path.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"cannot write {path}: it is read-only")
    # On Windows, `tempfile` would try other names for hours if the parent refused this one.
    folder = path.with_name(f".gemmsmith-{os.urandom(8).hex()}")
    try:
        folder.mkdir(system.current.draft_mode)
    except OSError as error:  # Its message would name the draft, which the user never asked for.
        raise type(error)(f"cannot write {path}: {error.strerror}") from None
    try:
        draft = folder / "partial"
        yield draft
        with draft.open("r+b") as file:
            system.current.sync(file)  # Or a power cut could leave the new name on no data.
        if path.exists():
            system.current.copy_permissions(path, draft)
        system.current.replace(draft, path)
    finally:
        shutil.rmtree(folder)
