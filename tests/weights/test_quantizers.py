"""Weights that are too small for a format's scales are never lost in silence."""

import warnings

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.quant.formats import NAMES

W = np.random.default_rng(0).standard_normal((2, 256))


@pytest.mark.parametrize("format", NAMES)
def test_each_magnitude_keeps_its_precision_or_warns(format):
    silent = {}
    for exponent in (*range(0, -30, -1), *range(-130, -155, -1), -300):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            q = gs.quantize(W * 2.0**exponent, format)
        if not caught:
            silent[exponent] = np.linalg.norm(q.dequantize().astype(float) * 2.0**-exponent - W)
    assert silent.keys() >= set(range(0, -11, -1))
    assert max(silent.values()) < 2 * silent[0]


def test_one_warning_counts_the_weights_and_passes_over_zeros():
    w = np.ones((3, 16, 64), np.float32)
    w[0, 0, :32], w[1, 2, 32:], w[2, 5], w[2, 6, 1:5] = 1e-7, -1e-7, 0, 1e-7
    with pytest.warns(RuntimeWarning, match="64 of 3072 weights are too small for q8_0") as caught:
        gs.quantize(w, "q8_0")
    assert [warning.filename for warning in caught] == [__file__]
