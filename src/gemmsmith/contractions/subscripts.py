"""NumPy's grammar of subscripts, down to a number for each index."""

from __future__ import annotations

import operator
import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_tuple

LETTERS = string.ascii_uppercase + string.ascii_lowercase
"""In the order of their numbers in a sublist."""

Labels = tuple[int, ...]
"""The index of each axis. Those of an ellipsis are negative, and count from its end."""
Shape = tuple[int, ...]


class Equation(NamedTuple):
    inputs: tuple[Labels, ...]
    output: Labels

    def sizes(self, shapes: Sequence[Shape], out: Shape | None = None) -> dict[int, int]:
        """The length of each index. An axis of length 1 is broadcast."""
        sizes: dict[int, int] = {}
        for position, (labels, shape) in enumerate(zip(self.inputs, shapes, strict=True)):
            own: dict[int, int] = {}
            for label, size in zip(labels, shape, strict=True):
                if own.setdefault(label, size) != size:
                    raise ValueError(
                        f"einsum: operand {position} repeats {_name(label)} with lengths "
                        f"{own[label]} and {size}, which must be equal"
                    )
                if (known := sizes.get(label, 1)) == 1:
                    sizes[label] = size
                elif size not in (1, known):
                    raise ValueError(
                        f"einsum: operands could not be broadcast together: {_name(label)} has "
                        f"length {size} in operand {position}, and {known} in an earlier one"
                    )
        if out is not None:
            shape = tuple(sizes[label] for label in self.output)
            if len(out) != len(shape) or any(
                x not in (1, y) for x, y in zip(shape, out, strict=True)
            ):
                raise ValueError(f"einsum: out has shape {out}, but the result has {shape}")
            sizes.update(zip(self.output, out, strict=True))
        return sizes

    def text(self) -> str:
        """As subscripts, with the letters dealt anew."""
        labels = dict.fromkeys(label for labels in self.inputs for label in labels)
        if len(labels) > len(LETTERS):
            raise ValueError(f"einsum: NumPy has letters for only {len(LETTERS)} indices")
        letters = dict(zip(labels, LETTERS, strict=False))
        *inputs, output = (
            "".join(map(letters.__getitem__, x)) for x in (*self.inputs, self.output)
        )
        return f"{','.join(inputs)}->{output}"


def from_sublists(arguments: Sequence[Any]) -> tuple[str, tuple[Any, ...]]:
    """The subscripts and operands of `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""
    if len(arguments) < 2:
        raise ValueError("einsum: give subscripts and operands, or each operand and its sublist")
    paired = len(arguments) // 2 * 2
    text = ",".join(map(_spelt, arguments[1:paired:2]))
    if paired < len(arguments):
        text += f"->{_spelt(arguments[-1])}"
    return text, tuple(arguments[:paired:2])


def parse(text: str, ranks: Sequence[int]) -> Equation:
    left, arrow, right = text.partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks):
        raise ValueError(
            f"einsum: {text!r} is for {len(terms)} operands, but {len(ranks)} were given"
        )
    inputs = []
    for position, (term, rank) in enumerate(zip(terms, ranks, strict=True)):
        before, dots, after = _split(term)
        spare = rank - len(before) - len(after)
        if spare < 0 or (spare and not dots):
            raise ValueError(
                f"einsum: operand {position} has {rank} dimensions, but its subscripts are "
                f"{term!r}: give one for each, or '...' for those left over"
            )
        inputs.append((*before, *range(-spare, 0), *after))

    counts = Counter(label for labels in inputs for label in labels)
    broadcast = sorted(label for label in counts if label < 0)
    if not arrow:
        once = sorted(label for label, count in counts.items() if label >= 0 and count == 1)
        return Equation(tuple(inputs), (*broadcast, *once))
    before, dots, after = _split(right)
    if broadcast and not dots:
        raise ValueError("einsum: an operand's '...' stands for axes, so the output needs one too")
    for label, count in Counter((*before, *after)).items():
        if count > 1 or label not in counts:
            fault = "more than once" if count > 1 else "but no operand does"
            raise ValueError(f"einsum: the output has {_name(label)} {fault}")
    return Equation(tuple(inputs), (*before, *broadcast, *after))


class Pairing(NamedTuple):
    """The axes that `tensordot` sums over: a number of them, or those of each operand."""

    axes: int | tuple[Shape, Shape]

    @staticmethod
    def of(axes: Any) -> Pairing:
        if type(axes) is int:
            return Pairing(axes)
        if (
            type(axes) in (tuple, list)
            and len(axes) == 2
            and type(axes[0]) is type(axes[1]) in (tuple, list)
        ):
            return Pairing(
                (tuple(map(operator.index, axes[0])), tuple(map(operator.index, axes[1])))
            )
        if not isinstance(axes, Iterable) or getattr(axes, "ndim", 1) == 0:
            return Pairing(operator.index(axes))
        if len(both := tuple(axes)) != 2:
            raise ValueError(
                f"tensordot: axes must be a number, or one entry for each operand: {axes}"
            )
        left, right = (
            tuple(map(operator.index, x if isinstance(x, Iterable) else (x,))) for x in both
        )
        return Pairing((left, right))

    def equation(self, a: Shape, b: Shape) -> Equation:
        axes = self.axes
        given = (tuple(range(-axes, 0)), tuple(range(axes))) if isinstance(axes, int) else axes
        left, right = (
            normalize_axis_tuple(own, len(shape), "axes")
            for own, shape in zip(given, (a, b), strict=True)
        )
        if [a[axis] for axis in left] != [b[axis] for axis in right]:
            raise ValueError(
                f"tensordot: shape-mismatch for sum over axes {left} of {a} and {right} of {b}"
            )
        first, partners = tuple(range(len(a))), dict(zip(right, left, strict=True))
        second = tuple(partners.get(axis, len(a) + axis) for axis in range(len(b)))
        return Equation((first, second), tuple(x for x in first + second if x not in left))


Subscripts = str | Pairing | Equation


@lru_cache(maxsize=256)
def equation_of(subscripts: Subscripts, shapes: tuple[Shape, ...]) -> Equation:
    if isinstance(subscripts, str):
        return parse(subscripts, [len(shape) for shape in shapes])
    return subscripts.equation(*shapes) if isinstance(subscripts, Pairing) else subscripts


def _spelt(sublist: Any) -> str:
    def letter(item: Any) -> str:
        if item is Ellipsis:
            return "..."
        if not 0 <= (number := operator.index(item)) < len(LETTERS):
            raise ValueError(f"einsum: subscript {number} is not within the valid range [0, 52)")
        return LETTERS[number]

    try:
        return "".join(map(letter, sublist))
    except TypeError:
        raise TypeError(
            "einsum: give a string of subscripts first, or follow each operand by a list of "
            f"integers and ellipses, not by a {type(sublist).__name__} of other things"
        ) from None


def _split(term: str) -> tuple[Labels, bool, Labels]:
    """The indices before any ellipsis, whether there is one, and those after it."""
    before, dots, after = (part.replace(" ", "") for part in term.partition("..."))
    if stray := re.search("[^a-zA-Z]", before + after):
        raise ValueError(
            f"einsum: invalid subscript {stray[0]!r} in {term!r}: use letters, and one '...'"
        )
    return tuple(map(LETTERS.index, before)), bool(dots), tuple(map(LETTERS.index, after))


def _name(label: int) -> str:
    return repr(LETTERS[label]) if 0 <= label < len(LETTERS) else f"axis {label} of '...'"
