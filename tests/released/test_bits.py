"""With `reproducible=True`, results have the bits that each release gave.

A release's bits.json is what `support/products.py` printed with that release on the path.
"""

import json

import pytest
from support.products import checksums

from gemmsmith.cpu.target import host


@pytest.mark.parametrize("device", ["cpu", "sim:sm_80"])
def test_reproducible_products_keep_their_bits(release, device):
    if device == "cpu" and not host().has_fma:
        pytest.skip("without fused multiply-add, each product is rounded")
    expected = json.loads((release / "bits.json").read_text())[device]
    assert expected and checksums(len(expected), device) == expected
