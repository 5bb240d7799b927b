"""The fragment writer and its mirror, the reader: between a warp's registers and a shared tile.

Both take the instruction, and every address, from the fragment's layout and the tile's type.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gemmsmith.cuda.parts.layouts import FragmentLayout, Step, across, walk
from gemmsmith.cuda.parts.tiles import CHUNK, SharedTile
from gemmsmith.dtypes import uint32
from gemmsmith.gpu.threads import lane_id
from gemmsmith.tracer import (
    Index,
    Pointer,
    TraceError,
    Type,
    Value,
    Variable,
    native,
    target,
    vector,
)

Corner = tuple[Index, Index]


@dataclass(frozen=True)
class Access:
    """How one instruction moves a part of a fragment."""

    bits: list[int]
    """It moves the elements whose numbers differ in these bits."""
    address_steps: tuple[Step, ...]
    """The place whose address a lane supplies."""
    suffix: str = ""
    """What follows `ldmatrix` or `stmatrix`. Without it, the access is a plain one."""


class Packed:
    """A variable that holds narrow elements as they were loaded, several to a register."""

    def __init__(self, initial: Value, name: str = "") -> None:
        self._dtype = initial.dtype
        self._word = initial.dtype if initial.lanes * initial.dtype.itemsize % 4 else uint32
        self._words = Variable(initial.view(self._word), name)

    @property
    def value(self) -> Value:
        return self._words.value.view(self._dtype)

    @value.setter
    def value(self, new: Value) -> None:
        self._words.value = new.view(self._word)


def write_fragment(
    tile: SharedTile, layout: FragmentLayout, fragment: Value, corner: Corner = (0, 0)
) -> None:
    """Store a warp's fragment, cast to the tile's type, at a multiple of the layout's shape."""
    if tile.column_major:
        return write_fragment(tile.transposed(), layout.transposed(), fragment, corner[::-1])
    if fragment.lanes != layout.elements:
        raise TraceError(f"this layout has {layout.elements} elements, not {fragment.lanes}")
    has_stmatrix = target().has("stmatrix") and tile.dtype.itemsize == 2
    access = (has_stmatrix and _matrices(tile, layout)) or _vectors(tile, layout)
    for pointer, elements in _addresses(tile, layout, access, corner):
        values = fragment[elements].to(tile.dtype)
        if access.suffix:
            native(f"stmatrix{access.suffix} [$0], {{$1}}", pointer, values.view(uint32))
        else:
            pointer.store(values, align=len(elements) * tile.dtype.itemsize)


def read_fragment(tile: SharedTile, layout: FragmentLayout, corner: Corner = (0, 0)) -> Value:
    """Load a warp's fragment, in the tile's type, from a multiple of the layout's shape."""
    if tile.column_major:
        return read_fragment(tile.transposed(), layout.transposed(), corner[::-1])
    access = _matrices(tile, layout) or _vectors(tile, layout)
    parts, order = [], []
    for pointer, elements in _addresses(tile, layout, access, corner):
        size = len(elements) * tile.dtype.itemsize
        if access.suffix:
            template = f"ldmatrix{access.suffix} {{$out}}, [$0]"
            parts.append(native(template, pointer, result=Type(uint32, size // 4)).view(tile.dtype))
        else:
            parts.append(pointer.load(len(elements), align=size))
        order += elements
    return vector(parts)[[order.index(n) for n in range(layout.elements)]]


def _vectors(tile: SharedTile, layout: FragmentLayout) -> Access:
    """Each lane moves its own elements: several at once if they run along the tile's rows."""
    bits = layout.adjacent_bits(max(tile.alignment // tile.dtype.itemsize, 1))
    return Access(bits, layout.lane_steps)


def _matrices(tile: SharedTile, layout: FragmentLayout) -> Access | None:
    """The warp moves one, two or four matrices of eight 16-byte rows, if the layout allows.

    Lanes 8i to 8i + 7 supply the addresses of the rows of matrix i.
    """
    if tile.alignment < CHUNK or tile.dtype.itemsize > 4:
        return None
    word = 4 // tile.dtype.itemsize
    in_quad, quads = layout.lane_steps[:2], layout.lane_steps[2:]
    bits = layout.adjacent_bits(word)
    if 1 << len(bits) == word and in_quad == across(word, 4 * word):
        # Four neighbouring lanes share a row, a word each.
        rows, transposed = quads, ""
    elif word == 2 and quads == across(1, 8) and layout.element_steps:
        # Four neighbouring lanes share a column, two elements each.
        bits, rows, transposed = [0], (layout.element_steps[0], *in_quad), ".trans"
    else:
        return None
    matrices = [bit for bit in range(len(layout.element_steps)) if bit not in bits][:2]
    steps = (*rows, *(layout.element_steps[bit] for bit in matrices))
    suffix = f".sync.aligned.m8n8.x{1 << len(matrices)}{transposed}.shared.b16"
    return Access(bits + matrices, steps, suffix)


def _addresses(
    tile: SharedTile, layout: FragmentLayout, access: Access, corner: Corner
) -> Iterator[tuple[Pointer, list[int]]]:
    """For each instruction, this lane's address and the elements that it moves."""
    place, fixed = list(walk(access.address_steps, lane_id())), [0, 0]
    for axis, start in enumerate(corner):
        size = layout.shape[axis]
        if isinstance(start, Value):
            place[axis] += start
        elif start % size or not 0 <= start <= tile.shape[axis] - size:
            raise TraceError(f"a fragment of {layout.shape} cannot be at {corner} of {tile.shape}")
        else:
            fixed[axis] = start
    for (row, column), elements in layout.groups(access.bits):
        yield tile.at(place[0], place[1], plus=(fixed[0] + row, fixed[1] + column)), elements


def warp_barrier() -> None:
    native("bar.warp.sync 0xffffffff")
