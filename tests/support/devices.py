"""The devices that need no hardware, and the kernel families of each."""

import pytest

import gemmsmith as gs
from gemmsmith import backends
from gemmsmith.problem import Unsupported
from gemmsmith.schedule.choice import schedules_of

DEVICES = ("cpu", "sim:sm_80", "sim:sm_90")


def families(device):
    """The names of the device's families for plain arrays."""
    return [family.name for family in backends.like(device).families]


def serves(a, b, out=None, **keywords):
    """Whether the family that `keywords` force accepts this product."""
    try:
        gs.plan(a, b, out, **keywords)
    except Unsupported:
        return False
    return True


def every_family(device, a, b, out=None, **keywords):
    """matmul's keywords for each family that accepts this product. There is always one."""
    forced = [dict(keywords, device=device, kernel=name) for name in families(device)]
    accepted = [keywords for keywords in forced if serves(a, b, out, **keywords)]
    assert accepted, f"no family on {device} serves this product"
    return accepted


on_every_device = pytest.mark.parametrize("device", DEVICES)


def offers(family, problem, gpu):
    """Every schedule of one family, on a GPU that need not exist."""
    backend = backends.named("sim:sm_80")
    backend.machine = gpu
    return schedules_of(backend.family_named(family), problem, backend)
