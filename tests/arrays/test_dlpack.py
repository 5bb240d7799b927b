import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import gemmsmith as gs

A = np.arange(12.0).reshape(3, 4)


class Exporter:
    """An array that speaks DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldExporter(Exporter):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class Standard(Exporter):
    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=lambda x: Standard(np.from_dlpack(x)))


@pytest.mark.parametrize("wrap", [Exporter, OldExporter])
def test_any_strides(wrap):
    for a, b in ((A, A.T), (A[::-1, 1::2], A[:2, ::-1]), (A[0], A[1]), (A[:0], A.T)):
        assert_array_equal(gs.matmul(wrap(a), wrap(b)), a @ b, strict=True)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "bool", "complex64"])
def test_types(name):
    eye = torch.eye(2).to(getattr(torch, name))
    plan = gs.plan(Exporter(eye), Exporter(eye))
    assert plan.precision.lhs.memory == name
    assert_array_equal(plan(Exporter(eye), Exporter(eye)), np.eye(2))


def test_the_result_is_of_the_operands_library():
    for a, b in ((Standard(A), A.T), (A, Standard(A.T))):
        result = gs.matmul(a, b)
        assert type(result) is Standard
        assert_array_equal(result.array, A @ A.T)


def test_out_is_written_in_place_and_may_overlap():
    x = A[:, :3].copy()
    out, expected = Exporter(x), x @ x
    assert gs.matmul(out, out, out) is out
    assert_array_equal(x, expected)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        gs.matmul(A, A.T, out)


def test_borrowed_memory_is_given_back():
    a = A.copy()
    before = sys.getrefcount(a)
    gs.matmul(Exporter(a), Exporter(a.T))
    assert sys.getrefcount(a) == before


def test_other_devices_are_refused():
    class OnMetal(Exporter):
        def __dlpack_device__(self):
            return 8, 0

    with pytest.raises(ValueError, match="device type 8"):
        gs.matmul(OnMetal(A), A.T)


def test_an_array_that_opts_out_of_ufuncs_is_still_multiplied():
    class Aloof(Exporter):
        __array_ufunc__ = None

    out = np.empty((3, 3))
    assert_array_equal(gs.matmul(Aloof(A), Aloof(A.T), alpha=2), 2 * A @ A.T)
    gs.matmul(A, A.T, Aloof(out))
    assert_array_equal(out, A @ A.T)
