"""Subroutines whose arguments are matrices and outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import wraps
from typing import Any, NamedTuple, TypeVarTuple

from gemmsmith.tiles import Matrix, Output
from gemmsmith.tracer import Complex, subroutine

Args = TypeVarTuple("Args")


class _Node(NamedTuple):
    """Stands, in a flat list of arguments, for an object made of the parts that follow it."""

    kind: type
    parts: int


def routine(body: Callable[[*Args], None]) -> Callable[[*Args], None]:
    """`tracer.subroutine`, which also passes a `Matrix`, an `Output`, a `Complex` or a tuple."""

    @subroutine
    @wraps(body)
    def from_flat(*flat: Any) -> None:
        body(*_assemble(iter(flat)))

    @wraps(body)
    def call(*args: *Args) -> None:
        from_flat(*_flatten(args))

    return call


def _flatten(x: Any) -> Iterator[Any]:
    if isinstance(x, Matrix | Output):
        parts = tuple(getattr(x, field.name) for field in fields(x) if field.init)
    elif isinstance(x, Complex):
        parts = x.real, x.imag
    elif isinstance(x, tuple):
        parts = x
    else:
        yield x
        return
    yield _Node(type(x), len(parts))
    for part in parts:
        yield from _flatten(part)


def _assemble(flat: Iterator[Any]) -> Any:
    head = next(flat)
    if not isinstance(head, _Node):
        return head
    parts = [_assemble(flat) for _ in range(head.parts)]
    return tuple(parts) if head.kind is tuple else head.kind(*parts)
