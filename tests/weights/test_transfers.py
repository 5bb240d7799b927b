"""Quantised weights on a GPU, with the stand-in for its driver."""

import copy

import numpy as np
from support.standin import driver

import gemmsmith as gs
from gemmsmith.cuda.driver import DeviceArray

__all__ = ["driver"]
rng = np.random.default_rng(0)


def test_a_weight_goes_to_a_gpu_and_back(driver):
    host = gs.quantize(rng.standard_normal((2, 300, 64)), "q4_1")
    q, wanted = host.to("cuda"), host.dequantize()
    assert (q.device, q.nbytes) == ("cuda:0", host.nbytes)
    for same in (q, q.to("cpu"), copy.deepcopy(q)):
        assert np.array_equal(same.dequantize(), wanted)
    assert np.array_equal(q[1][[299, 3, 3]], wanted[1, [299, 3, 3]])

    x = rng.standard_normal((1, 64), np.float32)
    result = gs.matmul(DeviceArray.upload(x), q[1].T).to_host()
    np.testing.assert_allclose(result, x @ wanted[1].T, atol=1e-4)


def test_a_weight_is_quantised_where_it_lives(driver):
    w = rng.standard_normal((5, 64), np.float32)
    q = gs.quantize(DeviceArray.upload(w), "nf4")
    assert q.device == "cuda:0"
    assert np.array_equal(q.dequantize(), gs.quantize(w, "nf4").dequantize())
