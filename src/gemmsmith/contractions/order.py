"""Which operands to contract first. opt_einsum does the search."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from gemmsmith.contractions.subscripts import Equation, Labels

Path = tuple[tuple[int, ...], ...]
"""As NumPy's: each step takes these places from the list of operands, and appends its result."""
Pairs = list[tuple[int, int]]
"""The operands are numbered from 0, and each pair's result takes the next number."""


def frozen(optimize: Any) -> str | Path:
    """NumPy's `optimize`, as the name of a search or as a path."""
    if optimize is True or optimize is False or optimize is None:
        return "auto"
    if isinstance(optimize, str):
        return optimize
    if isinstance(optimize, list | tuple) and optimize:
        first, *rest = optimize
        if first == "einsum_path":
            return tuple(tuple(map(operator.index, step)) for step in rest)
        if isinstance(first, str) and len(rest) == 1 and isinstance(rest[0], int | float):
            return first
    raise TypeError(
        f"optimize must be a bool, the name of a search or a path from einsum_path, not {optimize!r}"
    )


def pairs(
    inputs: Sequence[Labels],
    output: Labels,
    sizes: Mapping[int, int],
    optimize: str | Path,
    reproducible: bool,
) -> Pairs:
    if not isinstance(optimize, str):
        return _in_pairs(optimize, len(inputs))
    if optimize == "auto" and len(inputs) <= 2:
        return [(0, 1)] * (len(inputs) - 1)
    from opt_einsum import get_symbol, paths

    if optimize not in (searches := ("auto", "auto-hq", "greedy", "optimal", "dp")):
        raise ValueError(f"optimize must be one of {', '.join(searches)}, not {optimize!r}")
    if reproducible:  # Neither a size nor the rank of an ellipsis may have a say.
        optimize, sizes = "greedy", {label: 2 for label in sizes if label >= 0}
    symbols = {label: get_symbol(number) for number, label in enumerate(sorted(sizes))}
    *terms, result = (frozenset(symbols[x] for x in own if x in symbols) for own in (*inputs, output))
    lengths = {symbol: max(sizes[label], 1) for label, symbol in symbols.items()}
    path = paths.get_path_fn(optimize)(terms, result, lengths, None)
    return _in_pairs(path, len(inputs))


def equations(whole: Equation, pairs: Pairs) -> list[Equation]:
    """That of each pair. Each keeps the indices that the result or a later pair needs."""
    waiting, found = dict(enumerate(whole.inputs)), []
    for number, pair in enumerate(pairs[:-1], len(whole.inputs)):
        first, second = map(waiting.pop, pair)
        wanted = set(whole.output).union(*waiting.values())
        waiting[number] = tuple(x for x in dict.fromkeys(first + second) if x in wanted)
        found.append(Equation((first, second), waiting[number]))
    return [*found, Equation(tuple(waiting[i] for i in (pairs or [(0,)])[-1]), whole.output)]


def _in_pairs(path: Sequence[Sequence[int]], count: int) -> Pairs:
    """A step of more than two is taken from left to right."""
    waiting = list(range(count))
    found: Pairs = []
    for step in path:
        if not step or len(set(step) & set(range(len(waiting)))) != len(step):
            raise ValueError(f"einsum: the path's step {step} does not fit {len(waiting)} operands")
        first, *others = (waiting[place] for place in sorted(step))
        waiting = [x for place, x in enumerate(waiting) if place not in step]
        for other in others:
            found.append((first, other))
            first = count + len(found) - 1
        waiting.append(first)
    if len(waiting) != 1:
        raise ValueError(f"einsum: the path leaves {len(waiting)} operands, where it should leave one")
    return found
