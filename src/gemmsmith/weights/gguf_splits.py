"""A model that llama.cpp has split into several GGUF files."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from gemmsmith.weights import gguf_layout
from gemmsmith.weights.gguf_layout import Contents

_KEYS = _NUMBER, _COUNT, _TENSORS = "split.no", "split.count", "split.tensors.count"


def read_whole(path: str) -> Contents:
    """The first part's metadata and every part's tensors, given any part."""
    given = gguf_layout.read(path)
    if not _is_part(given.metadata, len(given.tensors)):
        return given
    number, count, total = map(given.metadata.get, _KEYS)
    if not path.endswith(ending := _ending(number, count)):
        warnings.warn(
            f"{path} is one of {count} parts of a model, and only its own tensors are loaded: to "
            f"find the others, its name must end in {ending}",
            stacklevel=4,
        )
        return given

    whole = Contents({}, {})
    for index in range(given.metadata[_COUNT]):
        name = path.removesuffix(ending) + _ending(index, count)
        if not os.path.exists(name):
            raise ValueError(f"{path} is part of a split model, and {name} is missing: fetch it")
        part = given if index == number else gguf_layout.read(name)
        is_in_place = list(map(part.metadata.get, _KEYS)) == [index, count, total]
        if not is_in_place or part.tensors.keys() & whole.tensors.keys():
            raise ValueError(f"{name} is not part {index + 1} of the model in {path}: fetch both")
        whole.metadata.update(part.metadata if index == 0 else {})
        whole.tensors.update(part.tensors)
    if total not in (None, len(whole.tensors)):
        raise ValueError(
            f"the parts of {path} hold {len(whole.tensors)} tensors, not {total}: fetch them again"
        )
    return whole


def metadata_for(path: str, metadata: Mapping[str, Any], tensors: int) -> Mapping[str, Any]:
    """Without the keys that send a reader to look for other parts, unless this is such a part."""
    number, count, _ = map(metadata.get, _KEYS)
    is_part = _is_part(metadata, tensors) and path.endswith(_ending(number, count))
    if is_part or not _is_split(metadata):
        return metadata
    return {key: value for key, value in metadata.items() if key not in _KEYS}


def _is_split(metadata: Mapping[str, Any]) -> bool:
    number, count, _ = map(metadata.get, _KEYS)
    return isinstance(number, Integral) and isinstance(count, Integral) and int(count) > 1


def _is_part(metadata: Mapping[str, Any], tensors: int) -> bool:
    """A later part may have every tensor, if the first has only the metadata."""
    return _is_split(metadata) and (metadata[_NUMBER], metadata.get(_TENSORS)) != (0, tensors)


def _ending(number: Any, count: Any) -> str:
    return f"-{int(number) + 1:05}-of-{int(count):05}.gguf"
