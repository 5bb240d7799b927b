"""The meaning of matmul's keywords, and what it refuses."""

import subprocess
import sys
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose, assert_array_equal
from support.devices import on_every_device

import gemmsmith as gs
from gemmsmith import api, arrays
from gemmsmith.planning import calls

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def counting(*shape, dtype=np.float64):
    return (np.arange(np.prod(shape)) % 7 - 3).reshape(shape).astype(dtype)


def result_type(a, b, **keywords):
    return gs.plan(np.ones((2, 2), a), np.ones((2, 2), b), **keywords).precision.acc.memory


def test_result_types_are_numpys():
    types = [*"?bhiqBHIQefdFD", BF16]
    for a in types:
        for b in types:
            assert result_type(a, b) == (np.ones((1, 1), a) @ np.ones((1, 1), b)).dtype, (a, b)


@pytest.mark.parametrize(
    ("a", "b", "keywords", "expected"),
    [
        (E4M3, E5M2, {}, "float32"),
        (E4M3, E4M3, {}, "float32"),
        (E4M3, "f2", {}, "float16"),
        (BF16, E5M2, {}, "bfloat16"),
        (BF16, BF16, {"dtype": BF16}, "bfloat16"),
        ("i1", "i1", {"alpha": 0.5}, "float32"),
        ("i1", "i1", {"alpha": 2}, "int8"),
        ("i1", "i1", {"bias": np.ones(2)}, "float64"),
        ("i4", "i4", {"epilogue": "gelu"}, "float32"),
        ("f2", "f2", {"bias": np.ones(2, "f4")}, "float16"),
        ("f8", "f8", {"out_dtype": "int8"}, "int8"),
    ],
)
def test_other_result_types(a, b, keywords, expected):
    assert result_type(a, b, **keywords) == expected


def test_dtype_casts_operands_and_out_dtype_does_not():
    a, b = np.float32([[1024.5, -1024]]), np.float32([[1], [1]])
    assert gs.matmul(a, b, dtype="float16") == 0
    assert gs.matmul(a, b, out_dtype="float16") == 0.5


def test_booleans_count_with_a_numeric_dtype():
    ones = np.ones(300, bool)
    assert gs.matmul(ones, ones, dtype="int32") == 300
    assert gs.matmul(ones, ones, dtype="float32") == 300


@on_every_device
def test_a_scaled_integer_sum_is_exact(device):
    a = np.full((2, 8), -32768, np.int16)
    result = gs.matmul(a, a.T, alpha=0.5, device=device)
    assert_array_equal(result, np.full((2, 2), 2**32, "f4"), strict=True)


def test_out_dtype_rounds_to_even_and_saturates():
    a, one = np.float32([[0.5], [1.5], [2.5], [1e9], [-1e9]]), np.float32([1])
    assert gs.matmul(a, one, out_dtype="int8").tolist() == [0, 2, 2, 127, -128]
    assert gs.matmul(a, one, out_dtype=E4M3).tolist() == [0.5, 1.5, 2.5, 448, -448]


def test_numbers_change_from_call_to_call():
    a = counting(3, 3)
    for alpha in (2, 3, 1, 2.0, 0.5, np.float32(4), 0.0, -0.0, True, 1j):
        result, expected = gs.matmul(a, a, alpha=alpha), alpha * (a @ a)
        assert_array_equal(result, expected, strict=True)
        if alpha == 0:
            assert_array_equal(np.signbit(result), np.signbit(expected))
    for beta in (1.0, 0.0, 2.0, 0, 3):
        out = np.full((3, 3), 1.0 if beta else np.nan)
        assert_array_equal(gs.matmul(a, a, out, beta=beta), a @ a + beta)


def test_a_function_sees_what_it_closes_over_now():
    a, state = counting(3, 3), {}

    def epilogue(v):
        return v * state["scale"] if state["scales"] else v + state["scale"]

    plan = None
    for state["scale"], state["scales"] in ((2.0, True), (3.0, True), (3.0, False), (4.0, True)):
        plan = plan or gs.plan(a, a, epilogue=epilogue)
        assert_array_equal(gs.matmul(a, a, epilogue=epilogue), epilogue(a @ a))
        assert_array_equal(plan(a, a), epilogue(a @ a))


@on_every_device
def test_out_may_overlap_anything(device):
    b, c = counting(4, 4), counting(4, 4)[::-1].copy()
    cases = [
        lambda x: ((x, b), {}),
        lambda x: ((x.T, x[::-1]), {}),
        lambda x: ((b, c), {"bias": x}),
        lambda x: ((b, c), {"bias": x[0]}),
        lambda x: ((x, c), {"alpha": x.T, "beta": 2.0}),
        lambda x: ((b, c), {"epilogue": lambda v, g: v * g, "extras": (x.T,)}),
    ]
    for case in cases:
        out, twin = counting(4, 4) + 1, counting(4, 4) + 1
        operands, keywords = case(twin)
        expected = gs.matmul(*operands, twin.copy(), **keywords)
        operands, keywords = case(out)
        assert_array_equal(gs.matmul(*operands, out, device=device, **keywords), expected)


def test_interleaved_arrays_are_not_copied(monkeypatch):
    x, b = counting(4, 8), counting(4, 4)
    expected = x[:, :4] @ b
    monkeypatch.setattr(arrays.NUMPY, "copy", lambda array: pytest.fail("an operand was copied"))
    assert_array_equal(gs.matmul(x[:, :4], b, x[:, 4:]), expected)


def test_lists_scalars_and_forms_of_out():
    assert_array_equal(gs.matmul([[1, 2]], ((3,), (4,)), bias=[1]), [[12]], strict=True)
    v, out = counting(3), np.empty(())
    assert type(gs.matmul(v, v)) is np.float64
    assert type(gs.matmul(v, v, out=...)) is np.ndarray
    assert gs.matmul(v, v, out=(out,)) is out
    assert out == 14


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_subok():
    m = np.matrix(counting(2, 2))
    assert type(gs.matmul(m, np.eye(2))) is np.matrix
    assert gs.matmul(m, np.ones(2)).shape == np.matmul(m, np.ones(2)).shape
    assert type(gs.matmul(m, m, subok=False)) is np.ndarray
    assert gs.matmul(m, np.eye(2), out=m) is m


def test_no_floating_point_warning():
    with np.errstate(all="raise"):
        assert np.isnan(gs.matmul([1e308, 0.0], [1e308, np.inf]))


class Overrider:
    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        return ufunc.__name__, keywords


def test_what_is_handed_to_numpy():
    third = np.array([[Fraction(1, 3)]])
    masked = np.ma.array(np.eye(2), mask=np.eye(2))
    for a in (third, np.eye(2, dtype=np.longdouble), masked, Overrider()):
        assert gs.plan(a, a).kernel == "numpy"
    assert gs.matmul(third, third)[0, 0] == Fraction(1, 9)
    assert type(gs.matmul(masked, masked)) is np.ma.MaskedArray
    assert gs.matmul([[1]], [[1]], dtype=object).dtype == object
    assert gs.matmul(np.eye(2), Overrider(), order="C") == ("matmul", {"order": "C"})
    with pytest.raises(TypeError, match="has no bias"):
        gs.matmul(third, third, bias=1)


EYE = np.eye(2)
REFUSED = [
    ({"a": np.array([["1", "2"]] * 2)}, TypeError, "not a type that gemmsmith multiplies"),
    ({"a": EYE.astype("m8[s]")}, TypeError, "not a type that gemmsmith multiplies"),
    ({"a": 2.0}, ValueError, "no dimensions"),
    ({"b": None}, ValueError, "no dimensions"),
    ({"b": np.array(2.0)}, ValueError, "no dimensions"),
    ({"b": [[1, 2], [3]]}, ValueError, "inhomogeneous"),
    ({"b": np.ones((2, 3))}, ValueError, r"non-broadcastable output operand with shape \(2, 2\)"),
    ({"b": EYE * 1j}, TypeError, "Cannot cast ufunc 'matmul' output from complex128 to float64"),
    ({"out": [[0, 0], [0, 0]]}, TypeError, "out must be an array"),
    ({"out": 3}, TypeError, "out must be an array"),
    ({"out": np.broadcast_to(np.zeros((2, 2)), (2, 2))}, ValueError, "read-only"),
    ({"out": as_strided(np.zeros(3), (2, 2), (8, 8))}, ValueError, "share memory"),
    ({"dtype": "int32"}, TypeError, "Cannot cast ufunc 'matmul' input 0"),
    ({"dtype": "float32", "casting": "safe"}, TypeError, "casting rule 'safe'"),
    ({"b": EYE.astype(">f8"), "casting": "no"}, TypeError, "input 1"),
    ({"dtype": "tf32"}, TypeError, "precision='tf32'"),
    ({"dtype": ">f8"}, TypeError, "not a byte order"),
    ({"dtype": "floot"}, TypeError, "floot"),
    ({"out_dtype": "float32"}, TypeError, "out holds float64"),
    ({"casting": "some"}, ValueError, "casting must be one of"),
    ({"order": "Z"}, ValueError, "order must be one of"),
    ({"precision": "quick"}, ValueError, "'strict', 'tf32'"),
    ({"precision": ["tf32"]}, TypeError, "precision must be one of"),
    ({"reproducible": "no"}, TypeError, "True or False"),
    ({"device": "gpu"}, ValueError, "unknown device"),
    ({"device": "sim:sm_12"}, ValueError, "sm_80"),
    ({"kernel": "numpy"}, ValueError, "no kernel 'numpy'"),
    ({"axes": [(0, 1), (0, 1)]}, ValueError, "all 3"),
    ({"axes": [(0, 1), (0, 2), (0, 1)]}, np.exceptions.AxisError, "out of bounds"),
    ({"bias": np.ones(3)}, ValueError, r"bias has shape \(3,\)"),
    ({"alpha": np.ones((2, 2, 2))}, ValueError, "does not broadcast"),
    ({"alpha": "2"}, TypeError, "not a type that gemmsmith multiplies"),
    ({"alpha": None}, TypeError, "alpha must be a number or an array"),
    ({"beta": EYE}, TypeError, "beta must be a number"),
    ({"beta": 1, "out": None}, ValueError, "`out` must be given"),
    ({"epilogue": "tanh"}, ValueError, "unknown epilogue"),
    ({"epilogue": ["relu"]}, TypeError, "a name or a function"),
    ({"epilogue": lambda v, g: v, "extras": EYE}, TypeError, r"extras=\(x,\)"),
]


@pytest.mark.parametrize(("changes", "error", "message"), REFUSED, ids=[x[2] for x in REFUSED])
def test_bad_input_is_refused_before_out_is_touched(changes, error, message):
    out = np.full((2, 2), 7.0)
    keywords = {"a": EYE, "b": EYE, "out": out} | changes
    with pytest.raises(error, match=message):
        gs.matmul(keywords.pop("a"), keywords.pop("b"), **keywords)
    assert_array_equal(out, 7)


def test_an_out_that_has_become_read_only_is_refused():
    out = np.empty((2, 2))
    plan = gs.plan(EYE, EYE, out)
    for multiply in (gs.matmul, plan):
        out.flags.writeable = True
        multiply(EYE, EYE, out)
        out.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            multiply(EYE, EYE, out)


def test_the_cache_of_calls_is_bounded(monkeypatch):
    monkeypatch.setattr(calls, "MAX_CALLS", 4)
    for k in range(1, 12):
        assert_allclose(gs.matmul(np.ones(k), np.ones(k), kernel="naive"), k)
    assert len(api._calls._calls) <= 4


def test_importing_loads_no_extra():
    extras = "{'torch', 'cuda', 'dask', 'matplotlib', 'typer', 'llvmlite', 'jax'}"
    script = f"import sys, gemmsmith as gs; gs.matmul; assert not {extras} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_public_name_exists():
    assert all(callable(getattr(gs, name)) for name in gs.__all__)
    assert not hasattr(gs, "matmull")


@pytest.mark.parametrize("name", ["language", "math", "sim"])
def test_a_public_module_lists_only_its_public_names(name):
    module = getattr(gs, name)
    assert dir(module) == sorted(module.__all__)
    assert all(hasattr(module, public) for public in module.__all__)
