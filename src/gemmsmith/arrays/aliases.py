"""Whether arrays at different addresses are the same bytes, through two mappings of one file.

Only the system knows, and asking it takes far longer than a small product. So it is asked only
about memory that a library has borrowed, and the answer is kept for as long as the lender lives.
"""

from __future__ import annotations

import itertools
import re
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gemmsmith.arrays.overlap import overlaps
from gemmsmith.arrays.view import View

_LISTING = Path("/proc/self/maps")
_LINE = re.compile(rb"^(\w+)-(\w+) (....) (\w+) (\S+ \d+)", re.MULTILINE)
_WRITTEN_FILE = re.compile(rb"w.s \w+ (\S+ \d+)")


class _Mapping(NamedTuple):
    start: int
    end: int
    origin: int
    """The address that the file's first byte would have."""
    file: bytes
    writes_through: bool


_readings = itertools.count()
_known: dict[int, tuple[int, list[_Mapping]]] = {}
"""By a lender's id, a numbered reading that was begun while it lived."""


def aliased(out: View, other: View, lenders: Sequence[object]) -> bool:
    """Whether writing `out` changes `other` through a file. In doubt, it does."""
    try:
        mappings = _mappings(lenders)
    except OSError:
        return True
    return any(
        overlaps(other._replace(address=other.address - read.origin + written.origin), out)
        for written in _under(out, mappings)
        if written.writes_through
        for read in _under(other, mappings)
        if read.file == written.file and read.origin != written.origin
    )


def _under(view: View, mappings: list[_Mapping]) -> list[_Mapping]:
    start, end = (view.address + offset for offset in view.extent)
    return [x for x in mappings if x.start < end and start < x.end]


def _mappings(lenders: Sequence[object]) -> list[_Mapping]:
    if all(id(lender) in _known for lender in lenders):
        return max(_known[id(lender)] for lender in lenders)[1]
    reading = next(_readings), _read()
    for lender in lenders:
        with suppress(TypeError):  # It takes no weak reference, and so is never known.
            if id(lender) not in _known:
                weakref.finalize(lender, _known.pop, id(lender), None)
            _known[id(lender)] = reading
    return reading[1]


def _read() -> list[_Mapping]:
    """Every mapping of each file that some mapping writes through to."""
    listing = _LISTING.read_bytes()
    files = set(_WRITTEN_FILE.findall(listing))
    return [
        _Mapping(int(start, 16), int(end, 16), int(start, 16) - int(offset, 16), file, b"s" in mode)
        for start, end, mode, offset, file in (_LINE.findall(listing) if files else ())
        if file in files
    ]
