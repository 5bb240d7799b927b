"""Reading .npy files in place, and writing one whole or not at all."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib.format import MAGIC_PREFIX, open_memmap

from gemmsmith import drafts
from gemmsmith.large.mappings import reserve


def read(path: Path) -> np.memmap[Any, Any]:
    """Map the file's array. Nothing is ever unpickled."""
    try:
        array = open_memmap(path, mode="r")
    except (ValueError, TypeError, SyntaxError, TokenError, OverflowError) as error:
        raise ValueError(f"{path} {_diagnosis(path, str(error))}") from None
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"{path} holds {array.dtype}, not numbers; save them as a NumPy number type "
            "(.npy has no name for bfloat16 or float8, so use float32 for those)"
        )
    return array


def _diagnosis(path: Path, complaint: str) -> str:
    with path.open("rb") as file:
        is_npy = file.read(len(MAGIC_PREFIX)) == MAGIC_PREFIX
    if not is_npy:
        kind = "an .npz archive" if zipfile.is_zipfile(path) else "not an .npy file"
        return f"is {kind}; save one array with numpy.save"
    if "Python objects" in complaint:
        return "holds pickled objects, which are never loaded; save an array of numbers"
    if "file size" in complaint or "EOF: reading" in complaint:
        return "is truncated: it ends before its array does; copy or save it again"
    return f"has a header that NumPy cannot read ({complaint.splitlines()[0]}); save it again"


@contextmanager
def replacing(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[Any]:
    """A mapped array that becomes the file `path` if the block ends without an exception."""
    if dtype.type.__module__ != "numpy":
        raise TypeError(f".npy files have no name for {dtype}; choose another with --out-dtype")
    with drafts.replacing(path) as draft:
        try:
            array = open_memmap(draft, "w+", dtype, shape)
            with draft.open("r+b") as file:
                reserve(file, draft.stat().st_size)
        except OSError as error:
            raise OSError(
                f"cannot write {path}: {error.strerror}; the result, of shape {shape} and type "
                f"{dtype}, needs room there beside any file that it replaces"
            ) from None
        yield array
        array.flush()
