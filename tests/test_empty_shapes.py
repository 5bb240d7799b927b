"""An array with no elements costs nothing, however long its other axes are."""

import pickle

import dask.array as da
import numpy as np
import pytest

import gemmsmith as gs

LONG = 2**45


@pytest.mark.parametrize("shape", [(LONG, 0), (0, LONG), (LONG, 3, 0), (0, LONG, 3)])
def test_weights(shape):
    w = np.empty(shape, np.float32)
    assert np.asarray(pickle.loads(pickle.dumps(gs.pack(w).T))).shape == w.mT.shape
    with pytest.raises(ValueError, match="is not empty"):
        gs.quantize(w, "int8")


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ((LONG, 0), (0, 0), (LONG, 0)),
        ((0, 0), (0, LONG), (0, LONG)),
        ((0, LONG), (LONG, 0), (0, 0)),
        ((LONG, 0, 3), (3, 4), (LONG, 0, 4)),
    ],
)
def test_products(left, right, result, dtype):
    a, b = np.empty(left, dtype), np.empty(right, dtype)
    for device in ("cpu", "sim:sm_90"):
        assert gs.plan(a, b, alpha=0.5, device=device)(a, b).shape == result
    assert gs.matmul(a, gs.pack(b)).shape == result
    assert gs.matmul(da.from_array(a, chunks=-1), b).shape == result
