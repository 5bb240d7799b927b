"""A program written against a release keeps working."""

import inspect
import json
from importlib import import_module
from inspect import Parameter

import pytest
import typer.main

import gemmsmith as gs
from gemmsmith.cli import app

MODULES = "math", "language", "sim", "torch"


def find(name):
    first, _, rest = name.partition(".")
    if first in MODULES:
        return getattr(import_module(f"gemmsmith.{first}"), rest)
    return getattr(getattr(gs, first), rest) if rest else getattr(gs, first)


def described(function):
    """As surface.json lists parameters: name, kind, and whether it has no default."""
    parameters = inspect.signature(function).parameters.values()
    return [(x.name, x.kind.name, x.default is Parameter.empty) for x in parameters]


def breaks(released, function):
    """How a call that fitted the `released` parameters could fail, or mean something else."""
    now = list(inspect.signature(function).parameters.values())
    by_place = [x for x in now if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    by_name = {x.name: x for x in now if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}
    always_given = set()
    for place, (name, kind, is_required) in enumerate(released):
        if kind.startswith("VAR_"):
            if kind not in (x.kind.name for x in now):
                yield f"{name} takes no more arguments"
            continue
        found = by_place[place] if kind != "KEYWORD_ONLY" and place < len(by_place) else None
        if kind != "KEYWORD_ONLY" and found is None:
            yield f"{name} cannot be given by position"
        if kind != "POSITIONAL_ONLY":
            if name not in by_name:
                yield f"{name} cannot be given by name"
            elif found not in (None, by_name[name]):
                yield f"{name} has moved"
            found = by_name.get(name)
        if is_required and found:
            always_given.add(found.name)
    for x in (*by_place, *by_name.values()):
        if x.default is x.empty and x.name not in always_given:
            yield f"{x.name} has become required"


def test_every_name_takes_the_arguments_that_it_took(release):
    names = json.loads((release / "surface.json").read_text())["names"]
    found = {name: find(name) for name in names}
    faults = [
        f"{name}: {fault}"
        for name, parameters in names.items()
        if parameters is not None
        for fault in breaks(parameters, found[name])
    ]
    assert found and not faults


def test_every_command_has_its_flags(release):
    flags = json.loads((release / "surface.json").read_text())["flags"]
    commands = typer.main.get_command(app).commands
    assert flags
    for name, released in flags.items():
        now = {flag for x in commands[name].params for flag in (*x.opts, *x.secondary_opts)}
        assert not set(released) - now, name


@pytest.mark.parametrize(
    ("changed", "fault"),
    [
        (lambda x, /, b, c=0, *, d=0: 0, None),
        (lambda a, b=0, c=0, d=0, *, e=0: 0, None),
        (lambda a, /, c=0, b=0, *, d=0: 0, "b has moved"),
        (lambda a, b, /, c=0, *, d=0: 0, "b cannot be given by name"),
        (lambda a, /, b, *, c=0, d=0: 0, "c cannot be given by position"),
        (lambda a, /, b, c, *, d=0: 0, "c has become required"),
        (lambda a, /, b, c=0, *, d=0, e: 0, "e has become required"),
        (lambda a, /, b, c=0: 0, "d cannot be given by name"),
    ],
)
def test_a_break_is_told_from_an_addition(changed, fault):
    released = described(lambda a, /, b, c=0, *, d=0: 0)
    assert next(breaks(released, changed), None) == fault
