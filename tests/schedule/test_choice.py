from types import SimpleNamespace

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cpu.backend import Cpu
from gemmsmith.problem import Unsupported
from gemmsmith.schedule import Family, Schedule
from gemmsmith.schedule.choice import choose


def family(name, *estimates, objection=None):
    def schedules(problem, machine):
        if not estimates:
            raise Unsupported("it cannot")
        return [Schedule.of(SimpleNamespace(problem=problem), x, str(x)) for x in estimates]

    return Family(name, schedules, objection=lambda problem, machine: objection)


def chosen(*families, kernel=None):
    backend = Cpu()
    backend.families_for = lambda problem: families
    schedule, reasons = choose(gs.plan(*np.ones((2, 4, 4)))._prepared.problem, backend, kernel)
    return schedule.name, reasons


def test_the_least_estimate_wins_among_those_that_do_not_object():
    families = family("a", 6, 4), family("b", 5, 2), family("c", 1, objection="no"), family("d")
    reasons = {"a": "estimated to take 2.00 times as long", "c": "no", "d": "it cannot"}
    assert chosen(*families) == ("b/2", reasons)


def test_one_that_objects_serves_if_it_is_named_or_no_other_can():
    objecting = family("c", 3, 7, objection="no")
    assert chosen(family("d"), objecting) == ("c/3", {"d": "it cannot"})
    assert chosen(family("a", 1), objecting, kernel="c/7")[0] == "c/7"


def test_every_refusal_is_given_when_none_serves():
    with pytest.raises(Unsupported, match="d: it cannot; e: it cannot"):
        chosen(family("d"), family("e"))
