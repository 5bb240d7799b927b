import dataclasses
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.devices import on_every_device
from support.operands import DTYPES
from support.reference import check_product

import gemmsmith as gs
from gemmsmith import Levels, Precision, dtypes
from gemmsmith.precision import exact_over, holds

FLOAT32 = Levels("float32", "float32", "float32")


@pytest.mark.parametrize(
    ("memory", "registers"),
    [
        ("float16 float16 float16", "float16 float16 float32"),
        ("bfloat16 bfloat16 float32", "bfloat16 bfloat16 float32"),
        ("e4m3 e5m2 float32", "e4m3 e5m2 float32"),
        ("e4m3 float16 float16", "float16 float16 float32"),
        ("float16 bfloat16 float32", "float32 float32 float32"),
        ("float32 float32 float16", "float32 float32 float32"),
        ("float32 float64 float64", "float64 float64 float64"),
        ("complex64 float32 complex64", "complex64 complex64 complex64"),
        ("int8 int8 int8", "int8 int8 int32"),
        ("uint8 int8 int32", "uint8 int8 int32"),
        ("int16 int16 int64", "int16 int16 int64"),
        ("int32 int32 int32", "int32 int32 int32"),
        ("uint64 uint64 uint64", "uint64 uint64 uint64"),
        ("bool bool bool", "bool bool bool"),
    ],
)
def test_from_memory_follows_the_table(memory, registers):
    precision = Precision.from_memory(*memory.split())
    levels = (precision.lhs, precision.rhs, precision.acc)
    assert [x.memory for x in levels] == memory.split()
    assert [x.register for x in levels] == registers.split()


def test_it_is_a_frozen_value():
    precision = Precision.uniform(np.float32)
    assert (
        precision == Precision(FLOAT32, FLOAT32, FLOAT32) == pickle.loads(pickle.dumps(precision))
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        precision.lhs = FLOAT32


def test_staged_as_memory():
    half = Levels("float32", "float16", "float16")
    staged = Precision(half, half, Levels("float16", "float32", "float32")).staged_as_memory()
    assert staged.lhs == staged.rhs == Levels("float32", "float32", "float16")
    assert staged.acc == Levels("float16", "float16", "float32")


@pytest.mark.parametrize(
    ("operand", "acc", "message"),
    [
        ("float64 float64 float64", "float64 float64 float32", "narrower"),
        ("bfloat16 bfloat16 bfloat16", "float16 float16 float16", "narrower"),
        ("float32 float32 float32", "int32 int32 int32", "cannot be summed"),
        ("float32 float32 float32", "float32 float16 float32", "lose bits"),
        ("e4m3 e4m3 e4m3", "e4m3 e4m3 e4m3", "nothing accumulates"),
        ("tf32 tf32 tf32", "float32 float32 float32", "no array holds"),
    ],
)
def test_it_is_validated(operand, acc, message):
    with pytest.raises(ValueError, match=message):
        Precision(Levels(*operand.split()), Levels(*operand.split()), Levels(*acc.split()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("narrow", [x for x in DTYPES if dtypes.of(x).bits <= 16 and x != "bool"])
def test_holds_agrees_with_every_value(narrow):
    narrow = dtypes.of(narrow)
    values = np.arange(2**narrow.bits).astype(f"u{narrow.itemsize}").view(narrow.numpy)
    values = values.astype(np.float64)
    values = values[~np.isnan(values)]
    for wide in map(dtypes.of, DTYPES):
        survives = (values.astype(wide.numpy).astype(np.complex128) == values).all()
        assert holds(wide, narrow) == survives, wide


def test_an_integer_accumulator_widens_only_when_it_could_overflow():
    precision = Precision.from_memory("int8", "int8", "float32")
    assert exact_over(2**17 - 1, precision).acc.register == "int32"
    assert exact_over(2**17, precision).acc.register == "int64"


@on_every_device
@pytest.mark.parametrize(
    ("memory", "rounded", "value", "expected"),
    [
        ("float32", "tf32", 1 + 2**-10 + 2**-12, 1 + 2**-10),
        ("float32", "float16", 70000, np.inf),
        ("float64", "float32", 1 + 2**-30, 1),
    ],
)
def test_a_precision_is_an_order(device, memory, rounded, value, expected):
    operand = Levels(memory, rounded, rounded)
    precision = Precision(operand, operand, Levels(memory, memory, "float32"))
    a, b = np.full((16, 16), value, memory), np.ones((16, 16), memory)
    plan = gs.plan(a, b, precision=precision, device=device)
    assert plan.precision.lhs.register == rounded
    assert_array_equal(plan(a, b), np.full((16, 16), 16 * expected, memory), strict=True)


def test_a_precision_gives_the_result_its_type():
    a = np.int8([[100, 100]])
    assert gs.matmul(a, a.T, precision=Precision.from_memory("i1", "i1", "i4")) == 20000
    assert gs.matmul(a, a.T, precision=Precision.from_memory("i1", "i1", "i1")) == a @ a.T
    half = np.ones((2, 2), ml_dtypes.bfloat16)
    assert (
        gs.matmul(half, half, precision=Precision.from_memory(*["bfloat16"] * 3)).dtype
        == half.dtype
    )


def test_a_precision_must_describe_the_arrays():
    with pytest.raises(TypeError, match=r"lhs\.memory is float32, but a holds float64"):
        gs.matmul(np.eye(2), np.eye(2), precision=Precision.uniform("float32"))


@pytest.mark.parametrize("mode", ["tf32", "tf32x3", "flex32", "int8", "fast"])
def test_a_mode_that_gains_nothing_stays_strict_and_says_so(mode):
    a = np.float32([[1024.5]])
    plan = gs.plan(a, a, precision=mode)
    assert plan.precision == Precision.uniform("float32")
    assert f"strict ({mode} is permitted" in str(plan)
    assert plan(a, np.float32([[1]])) == 1024.5


@pytest.mark.parametrize("mode", ["tf32", "tf32x3", "flex32"])
def test_a_mode_is_used_on_tensor_cores(mode):
    a = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    _, plan = check_product(a, a, precision=mode, device="sim:sm_80", kernel="pipelined")
    assert plan.precision.lhs.register == ("float16" if mode == "flex32" else "tf32")
