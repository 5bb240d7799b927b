"""Dask arrays and large memory maps give what arrays in memory give."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback
from support.contractions import operands_of

import gemmsmith as gs
from gemmsmith.large import out_of_core

SIZES = {"a": 9, "b": 20, "c": 12, "d": 7}
CASES = [
    ("abc,cbd->da", "float32", {}),
    ("abc,cbd->da", "float32", {"reproducible": True}),
    ("abc,cd,db->a", "float16", {}),
    ("abc,cd,db->a", "float32", {"reproducible": True}),
    ("bbc->", "float32", {}),
    ("abc,abc->", "int8", {"out_dtype": "int8"}),
    ("abc,bc->a", "int64", {"out_dtype": "float64"}),
]
every_case = pytest.mark.parametrize(("subscripts", "dtype", "keywords"), CASES, ids=str)


def case(subscripts, dtype, keywords):
    operands = [abs(x) for x in operands_of(np.random.default_rng(3), subscripts, SIZES, dtype)]
    return operands, gs.einsum(subscripts, *operands, **keywords)


def mapped(path, x):
    np.save(path, x)
    return np.load(path, mmap_mode="r+")


@every_case
def test_dask_arrays_stay_lazy(subscripts, dtype, keywords):
    (first, *others), expected = case(subscripts, dtype, keywords)
    with Callback(start=lambda graph: pytest.fail("it was computed")):
        lazy = gs.einsum(subscripts, da.from_array(first, chunks=5), *others, **keywords)
    assert lazy.dtype == expected.dtype and lazy.shape == expected.shape
    np.testing.assert_array_equal(lazy.compute(scheduler="sync"), expected, strict=True)


def test_tensordot_and_broadcasting_of_dask_arrays():
    (a, b), _ = case(*CASES[0])
    x, y = da.from_array(a, chunks=5), da.from_array(b, chunks=7)
    np.testing.assert_array_equal(gs.tensordot(x, y, 1), np.tensordot(a, b, 1))
    found = gs.einsum("abc,cbd", x[:, :1], y)
    np.testing.assert_array_equal(found, np.einsum("abc,cbd", a[:, :1], b))


@every_case
def test_memory_maps_are_cut_into_tiles(subscripts, dtype, keywords, tmp_path, monkeypatch):
    operands, expected = case(subscripts, dtype, keywords)
    monkeypatch.setattr(out_of_core, "DEFAULT_MEMORY", 2000)
    files = [mapped(tmp_path / f"{i}.npy", x) for i, x in enumerate(operands)]
    np.testing.assert_array_equal(gs.einsum(subscripts, *files, **keywords), expected, strict=True)


def test_a_file_may_be_its_own_out_and_memory_stays_bounded(tmp_path, monkeypatch):
    x, w = operands_of(np.random.default_rng(4), "abc,bd", dict(a=256, b=16, c=512, d=16))
    expected, file = np.einsum("abc,bd->adc", x, w, optimize=True), mapped(tmp_path / "x.npy", x)
    monkeypatch.setattr(out_of_core, "DEFAULT_MEMORY", 1 << 20)
    gs.einsum("abc,bd->adc", file, w, out=np.load(tmp_path / "x.npy", mmap_mode="r+"))
    np.testing.assert_array_equal(file, expected)

    gs.einsum("abc,bd,adc->", file, w, file)
    tracemalloc.start()
    gs.einsum("abc,bd,adc->", file, w, file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
