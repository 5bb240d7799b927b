"""Arrays of libraries that gemmsmith does not know."""

import dask.array as da
import numpy as np
import pint
import pytest
import scipy.sparse
import xarray
from numpy.testing import assert_array_equal

import gemmsmith as gs

A = np.arange(4.0).reshape(2, 2)


@pytest.mark.parametrize("kind", ["csr_matrix", "coo_array", "dok_array"])
def test_sparse_arrays_are_refused_by_name(kind):
    sparse = getattr(scipy.sparse, kind)(A)
    for call in (
        lambda: gs.matmul(sparse, A),
        lambda: gs.matmul(A, A, bias=sparse),
        lambda: gs.plan(A, sparse),
        lambda: gs.grouped_matmul(sparse, A[None], [2]),
        lambda: gs.pack(sparse),
        lambda: gs.quantize(sparse, "int8"),
    ):
        with pytest.raises(TypeError, match=f"sparse arrays are not supported, and a {kind}"):
            call()


def test_a_quantity_keeps_its_units():
    metres = pint.Quantity(A, "m")
    for result in (gs.matmul(metres, metres), gs.plan(metres, metres)(metres, metres)):
        assert_array_equal(result.m_as("m**2"), A @ A)
    with pytest.raises(TypeError, match="convert it to a Dask array"):
        gs.matmul(pint.Quantity(da.from_array(A), "m"), A)


def test_a_data_array_in_memory_answers_as_it_does_to_numpy():
    labelled = xarray.DataArray(A)
    for matmul in (np.matmul, gs.matmul):
        with pytest.raises(NotImplementedError, match=r"use xarray\.apply_ufunc"):
            matmul(labelled, labelled)
