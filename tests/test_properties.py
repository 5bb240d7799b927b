"""Seeded random products through every family, with every array against a guard page."""

import itertools
import zlib
from typing import NamedTuple

import numpy as np
import pytest
from support.devices import DEVICES, families, serves
from support.guard import SIDES, guarded
from support.operands import DTYPES, LAYOUTS, random_values
from support.reference import assert_within, check_product, error_bound, reference

import gemmsmith as gs

SIZES = (1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 24, 31, 33, 40, 63, 64, 65, 72, 97, 129, 136)
DEPTHS = (0, *SIZES, 255, 257, 264, 520)
BATCHES = [((), ())] * 4 + [((3,), (3,)), ((2,), ()), ((), (3,)), ((2, 1), (3,)), ((2, 2), (2, 1))]
COMMON_TYPES = ("float32", "float16", "bfloat16", "int8", "float64")
TARGETS = [(device, kernel) for device in DEVICES for kernel in (None, *families(device))]
# Hopper's family needs sm_90. The rest are the same kernels on both GPUs.
TARGETS = [(d, k) for d, k in TARGETS if k is None or (d == "sim:sm_90") == (k == "hopper")]
TARGETS.remove(("cpu", "logical"))


class Product(NamedTuple):
    a: np.ndarray
    b: np.ndarray
    out: np.ndarray | None
    keywords: dict


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def placed(rng, values, is_tidy):
    layout = pick(rng, LAYOUTS[:2] if is_tidy else LAYOUTS)
    return guarded(values, pick(rng, SIDES), layout)


def draw(rng, types):
    """Half of the products are of the tidy kind that fast paths ask for."""
    is_tidy = rng.random() < 0.5
    m, n, k = pick(rng, SIZES), pick(rng, SIZES), pick(rng, DEPTHS)
    if rng.random() < 0.15:
        m, n, k = m % 9 + 1, n % 9 + 1, k + 4096
    if is_tidy:
        n, k = n + -n % 8, k + -k % 16
    left = pick(rng, types)
    right = pick(rng, types) if rng.random() < 0.2 else left
    batch_a, batch_b = pick(rng, BATCHES)
    shape_a = (k,) if rng.random() < 0.07 else (*batch_a, m, k)
    shape_b = (k,) if rng.random() < 0.07 else (*batch_b, k, n)
    a = placed(rng, random_values(rng, shape_a, left), is_tidy)
    b = placed(rng, random_values(rng, shape_b, right), is_tidy)

    keywords = {"reproducible": rng.random() < 0.1}
    if left == right == "float32":
        keywords["precision"] = pick(rng, ("strict", "strict", "tf32", "tf32x3", "flex32"))
    if left == right == "int8" and rng.random() < 0.5:
        keywords["dtype"] = "int32"
    result = gs.plan(a, b, kernel="naive", **keywords)._prepared.result
    out = np.ones(result.shape, result.dtype.numpy)
    return Product(a, b, placed(rng, out, is_tidy) if rng.random() < 0.7 else None, keywords)


def served(device, kernel, types, count):
    """`count` random products that the family accepts, the same ones on every run."""
    rng = np.random.default_rng(zlib.crc32(repr((device, kernel, types)).encode()))
    drawn = (draw(rng, types) for _ in range(2000))
    forced = (x._replace(keywords=dict(x.keywords, device=device, kernel=kernel)) for x in drawn)
    accepted = (x for x in forced if serves(x.a, x.b, x.out, **x.keywords) or not kernel)
    products = list(itertools.islice(accepted, count))
    assert len(products) == count, f"{kernel} on {device} refuses nearly everything"
    return products


@pytest.mark.parametrize("types", [DTYPES, COMMON_TYPES], ids=["any", "common"])
@pytest.mark.parametrize(("device", "kernel"), TARGETS)
def test_products_agree_with_a_wider_reference(device, kernel, types):
    for a, b, out, keywords in served(device, kernel, types, 8 if device == "cpu" else 2):
        result, plan = check_product(a, b, out, **keywords)
        assert kernel in (None, plan.kernel)
        assert out is None or result is out


def test_booleans_that_stop_early_agree_too():
    for a, b, out, keywords in served("cpu", "logical", ("bool",), 8):
        check_product(a, b, out, **keywords)


@pytest.mark.parametrize(("device", "kernel"), TARGETS)
def test_fused_terms_agree_with_a_wider_reference(device, kernel):
    rng, checked = np.random.default_rng(5), 0
    for a, b, _, keywords in served(device, kernel, ("float32", "float16"), 12):
        keywords.pop("precision", None)
        product = reference(a, b)
        dtype, shape = np.result_type(a, b), product.shape
        out, gate = (placed(rng, random_values(rng, shape, dtype), True) for _ in range(2))
        bias = placed(rng, random_values(rng, shape[-1:], dtype), False)
        terms = {"alpha": 0.5, "beta": -2.0, "bias": bias, "extras": (gate,)}
        terms["epilogue"] = lambda v, g: gs.math.maximum(v, 0) * g
        if not serves(a, b, out, **terms, **keywords):
            continue
        previous, bias, gate = (x.astype(np.float64) for x in (out, bias, gate))
        plan = gs.plan(a, b, out, **terms, **keywords)
        bound = error_bound(a, b) + 2.0**-21 * (abs(previous) + abs(bias))
        expected = np.maximum(0.5 * product - 2 * previous + bias, 0) * gate
        assert_within(plan(a, b, out), np.asarray(expected), bound * abs(gate))
        if (checked := checked + 1) == (3 if device == "cpu" else 1):
            return
    pytest.fail(f"{kernel} on {device} refuses these epilogues")
