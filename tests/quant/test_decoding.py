"""The decoder as a GPU's thread uses it: one row, at positions known only at run time."""

import numpy as np
import pytest
from support.elementwise import elementwise

import gemmsmith as gs
from gemmsmith.dtypes import uint8
from gemmsmith.quant import Panel, decode, parse
from gemmsmith.tracer import Pointer

N, K = 19, 512


@pytest.mark.parametrize("format", ["q5_k", "q6_k", "int4"])
def test_runs_of_adjacent_weights(format):
    q = gs.quantize(np.random.default_rng(0).standard_normal((N, K)), format)
    rows, ks = (grid.ravel() for grid in np.mgrid[:N, :K:8].astype(np.int32))

    def run(address, row, k):
        panel = Panel.of(parse(repr(q._format)), Pointer.at(address, uint8), K, row)
        return list(decode(panel, k))

    results = elementwise(run, np.full(len(ks), q.storage.address), rows, ks, lanes=1)
    assert np.array_equal(np.transpose(results).reshape(N, K), q.dequantize())
