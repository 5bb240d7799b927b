import ctypes
import re

import numpy as np
import pytest
from support.elementwise import elementwise, machines
from support.guard import guarded

from gemmsmith import dtypes, tracer
from gemmsmith.cpu.codegen import jit
from gemmsmith.cpu.target import NAMED
from gemmsmith.dtypes import float32, int64
from gemmsmith.tracer import iota, loop, parameter, pointer_parameter

on_each_machine = pytest.mark.parametrize("machine", machines(), ids=lambda x: x.name)
AWKWARD = [
    0.0,
    0.3,
    0.5,
    1.5,
    2.5,
    2.7,
    2.0**23 - 0.5,
    2.0**31,
    2.0**52 - 0.5,
    1e30,
    np.inf,
    np.nan,
]


def awkward(dtype):
    return np.array([*AWKWARD, *(-x for x in AWKWARD)], dtype)


@on_each_machine
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounding(machine, dtype):
    x, names = awkward(dtype), ("floor", "ceil", "trunc", "rint")
    results = elementwise(lambda v: [getattr(tracer, f)(v) for f in names], x, machine=machine)
    for name, result in zip(names, results, strict=True):
        expected = getattr(np, name)(x)
        np.testing.assert_array_equal(result, expected)
        np.testing.assert_array_equal(np.signbit(result), np.signbit(expected))


@on_each_machine
def test_extremes_keep_a_nan_from_either_side(machine):
    x, y = (grid.ravel() for grid in np.meshgrid(awkward("float32"), awkward("float32")))
    least, greatest = elementwise(
        lambda u, v: [tracer.minimum(u, v), tracer.maximum(u, v)], x, y, machine=machine
    )
    np.testing.assert_array_equal(least, np.minimum(x, y))
    np.testing.assert_array_equal(greatest, np.maximum(x, y))


def masked_copy(dtype, lanes):
    """Copies those of the first `count` elements whose index is not a multiple of `skipped`."""
    source, destination = (pointer_parameter(name, dtype) for name in ("from", "to"))
    count, skipped = parameter("count", int64), parameter("skipped", int64)
    with loop(0, count, lanes) as i:
        index = i + iota(lanes, i)
        values = (source + i).load(lanes, mask=index < count)
        (destination + i).store(values, mask=(index < count) & (index & skipped != skipped))


@on_each_machine
@pytest.mark.parametrize(
    ("dtype", "lanes"),
    [("uint8", 72), ("uint8", 3), ("float16", 16), ("float32", 8), ("int64", 3), ("int32", 1)],
)
def test_masked_lanes_are_not_touched(machine, dtype, lanes):
    code = jit.Code(jit.object_file(lambda: masked_copy(dtypes.of(dtype), lanes), machine), machine)
    copy = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(code.address)
    for count in range(1, 2 * lanes + 2):
        for skipped in (2, 11, 1023):
            source = guarded(np.arange(1, count + 1).astype(dtype), "end")
            destination = guarded(np.zeros(count, dtype), "end")
            copy(source.ctypes.data, destination.ctypes.data, count, skipped)
            is_copied = np.arange(count) & skipped != skipped
            np.testing.assert_array_equal(destination, source * is_copied)


@pytest.mark.parametrize("target", NAMED.values(), ids=NAMED)
def test_no_library_is_called(target):
    def everything():
        memory, count = pointer_parameter("memory", float32), parameter("count", int64)
        with loop(count) as i:
            memory[i] = 0
        for dtype in dtypes.ALL:
            x = (memory.cast(dtype) + count).load(2).to(dtypes.float64)
            y = tracer.fma(tracer.floor(x), tracer.rint(x), tracer.sqrt(tracer.trunc(x)))
            (memory.cast(dtype) + 2 * count).store(y.to(dtype))
            memory.cast(dtype)[count] = tracer.ceil(x[0]).to(dtype)

    assert not re.search(r"^\t(callq?|blr?)\t", jit.assembly(everything, target), re.MULTILINE)


@pytest.mark.parametrize("lanes", [1, 2, 4])
def test_halves_made_of_bytes_compile_for_arm(lanes):
    def body():
        data = pointer_parameter("data", dtypes.uint8)
        swap = [i ^ 1 for i in range(2 * lanes)]
        x = data.load(2 * lanes)[swap].view(dtypes.float16).to(float32)
        data.store((x * x).to(dtypes.float16).view(dtypes.uint8)[swap])

    assert len(re.findall("fcvt", jit.assembly(body, NAMED["neon"]))) == 2
