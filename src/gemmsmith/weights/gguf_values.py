"""The numbers, strings and arrays of a GGUF header, to and from bytes."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

UINT32, INT32, FLOAT32, BOOL, STRING, ARRAY, UINT64, INT64 = range(4, 12)
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
"""The struct module's letter for each of GGUF's types of number."""
_KINDS = {np.dtype(letter).name: kind for kind, letter in _NUMBERS.items()}

# In a model of many gigabytes, a damaged count can fit the file and still exhaust memory. A
# vocabulary of a million tokens, with its scores and merges, is well inside these.
LONGEST_HEADER, MOST_ITEMS, DEEPEST = 2**28, 2**24, 16


class Damaged(ValueError):
    """What is wrong with some bytes, for a caller who knows the file's name."""


class _Typed:
    """A value that remembers its type in the file, where the value alone would give another."""

    kind: int

    def __reduce__(self) -> tuple[Any, ...]:
        plain = type(self).__bases__[-1]  # So that no pickle names these classes.
        return plain, (plain(self),)

    def __deepcopy__(self, _: Any = None) -> Any:
        return _typed(self, self.kind)

    __copy__ = __deepcopy__


class _Int(_Typed, int): ...


class _Float(_Typed, float): ...


class _List(_Typed, list[Any]): ...


def _typed(value: Any, kind: int) -> Any:
    number = _Int if isinstance(value, int) else _Float
    typed: Any = (_List if isinstance(value, list) else number)(value)
    typed.kind = kind
    return typed


class Cursor:
    """Reads a header in order, and checks each count before it uses it."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._items, self.position = data, 0, 0
        self.subject = "its header"
        """What is being read, for messages."""

    def take(self, size: int) -> memoryview:
        self._require(size)
        self.position += size
        return self._data[self.position - size : self.position]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, what: str, least_size: int) -> int:
        """The number of things that follow, each of at least that size."""
        count = self.integer(8)
        self._require(count * least_size, f"claims {count} {what}, and so ")
        self._items += count
        if self._items > MOST_ITEMS:
            raise Damaged(f"{self.subject} takes the header past its limit of {MOST_ITEMS} items")
        return count

    def string(self) -> str:
        # A token may be part of a character.
        return str(self.take(self.integer(8)), "utf-8", "surrogateescape")

    def value(self) -> Any:
        kind = self.integer(4)
        if kind == ARRAY:
            return self._array(depth=1)
        [value] = items = self._items_of(kind, 1, depth=0)
        return value if _usual_kind(items) == kind else _typed(value, kind)

    def _array(self, depth: int) -> list[Any]:
        if depth > DEEPEST:
            raise Damaged(f"{self.subject} has arrays nested more than {DEEPEST} deep")
        kind = self.integer(4)
        items = self._items_of(kind, self.count("items", 8 if kind == STRING else 1), depth)
        return items if kind == ARRAY or _usual_kind(items) == kind else _typed(items, kind)

    def _items_of(self, kind: int, count: int, depth: int) -> list[Any]:
        if kind == STRING:
            return [self.string() for _ in range(count)]
        if kind == ARRAY:
            return [self._array(depth + 1) for _ in range(count)]
        if kind not in _NUMBERS:
            raise Damaged(f"{self.subject} has the unknown type {kind}")
        layout = struct.Struct(f"<{count}{_NUMBERS[kind]}")
        return list(layout.unpack(self.take(layout.size)))

    def _require(self, size: int, claim: str = "") -> None:
        if self.position + size > len(self._data):
            raise Damaged(f"{self.subject} {claim}runs past the end of the file")
        if self.position + size > LONGEST_HEADER:
            raise Damaged(
                f"{self.subject} {claim}takes the header past its limit of {LONGEST_HEADER} bytes"
            )


def string_bytes(text: str) -> bytes:
    data = str.encode(text, "utf-8", "surrogateescape")
    return struct.pack("<Q", len(data)) + data


def entry_bytes(key: str, value: Any) -> bytes:
    if not isinstance(key, str) or not key:
        raise TypeError(f"a metadata key must be a string that is not empty, not {key!r}")
    kind = value.kind if isinstance(value, _Typed) else None
    if isinstance(value, np.ndarray):
        kind = STRING if value.dtype.kind == "U" else _KINDS.get(value.dtype.name)
        value = value[()] if value.ndim == 0 else list(value)
    is_list = isinstance(value, list | tuple)
    items = value if is_list else [value]
    if any(isinstance(item, list | tuple | np.ndarray) for item in items):
        raise TypeError(f"metadata {key!r} is nested, which ggml cannot read: flatten or remove it")
    if kind is None and (kind := _usual_kind(items)) is None:
        raise TypeError(
            f"metadata {key!r} must be a string, a number, a boolean, or a list of one of those; "
            f"got {items[:3]!r}. An empty list needs a type, as numpy.array([], 'int32') has"
        )
    try:
        if kind == STRING:
            data = b"".join(map(string_bytes, items))
        else:
            data = struct.pack(f"<{len(items)}{_NUMBERS[kind]}", *items)
    except (struct.error, OverflowError, TypeError, UnicodeError) as error:
        raise ValueError(
            f"metadata {key!r} does not fit its type ({error}): give another with NumPy"
        ) from None
    head = struct.pack("<IIQ", ARRAY, kind, len(items)) if is_list else struct.pack("<I", kind)
    return string_bytes(key) + head + data


def _usual_kind(items: Any) -> int | None:
    """The type in which these are written unless they say otherwise, if there is one."""
    types = set(map(type, items))
    if not types:
        return None
    if all(issubclass(x, str) for x in types):
        return STRING
    if any(issubclass(x, bool | np.generic) for x in types):
        return _KINDS.get(np.dtype(types.pop()).name) if len(types) == 1 else None
    if all(issubclass(x, int) for x in types):
        least, greatest = min(items), max(items)
        ranges = {kind: np.iinfo(_NUMBERS[kind]) for kind in (UINT32, INT32, INT64, UINT64)}
        return next((k for k, x in ranges.items() if x.min <= least and greatest <= x.max), None)
    return FLOAT32 if all(issubclass(x, int | float) for x in types) else None
