"""Each family for quantised weights, element by element against the decoded weights in float64."""

from dataclasses import replace
from functools import cache

import ml_dtypes
import numpy as np
import pytest
import torch
from support.emulated import multiply_on_neon, needs_qemu
from support.guard import guarded, guarded_bytes
from support.machines import ALDER_LAKE, has_byte_dots
from support.operands import laid_out
from support.reference import assert_within

import gemmsmith as gs
from gemmsmith.cpu import target
from gemmsmith.cpu.backend import Cpu
from gemmsmith.cpu.kernels.packed.multipliers import ByteDot
from gemmsmith.cpu.kernels.quant import byte_dots, records
from gemmsmith.dtypes import int8, int32, uint8
from gemmsmith.quant.formats import NAMES

FAMILIES = ("skinny", "packed", "int8")
SERVED = [(f, k) for f in NAMES for k in FAMILIES if k != "int8" or f not in ("fp8", "nf4")]


@cache
def weight(format, shape=(37, 512)):
    """Its last byte is next to a guard page."""
    rng = np.random.default_rng(1)
    q = gs.quantize(rng.standard_normal(shape) * rng.uniform(0.1, 3, shape[-1]), format)
    data = guarded_bytes(q.nbytes, "end")
    data[:] = q._data
    return gs.Quantized(q._format, shape, data)


@cache
def reordered(format):
    rng = np.random.default_rng(1)
    arrays = gs.quantize(rng.standard_normal((37, 512)), format, group_size=64).to_arrays()
    return gs.Quantized.from_arrays(format, **arrays, g_idx=rng.permutation(512) // 64)


def activations(*shape, dtype=np.float32):
    return np.random.default_rng(2).standard_normal(shape).astype(dtype)


def multiply(x, q, kernel, **keywords):
    if kernel == "int8" and not has_byte_dots():
        pytest.skip("this CPU has no 8-bit dot products")
    precision = "int8" if kernel == "int8" else "strict"
    plan = gs.plan(x, q, kernel=kernel, precision=precision, **keywords)
    assert plan.kernel == kernel
    return plan(x, q, keywords.get("out"))


def rounded_to_bytes(x, format, machine):
    """As documented, in float64: the bytes times their steps, and how far a tie may move each."""
    runs = np.pad(x.astype(float), [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 32)])
    sets = runs.reshape(*x.shape[:-1], -1, 4, 4, 2)
    if records.needs_four_steps(format, machine or target.host()):
        unit = (
            np.maximum(abs(sets).max(axis=(-4, -3, -2, -1), keepdims=True), 2.0**-126) / 31 / 2**14
        )
        pairs = abs(sets).sum(axis=-1, keepdims=True)
        least = np.maximum(
            pairs.sum(axis=-3, keepdims=True) / 248, pairs.max(axis=-3, keepdims=True) / 126
        )
        steps = [np.maximum(np.ceil(least / unit - slack), 1) * unit for slack in (0, 0.01)]
    else:
        steps = [np.maximum(abs(sets).max(axis=(-3, -2, -1), keepdims=True) / 127, 2.0**-126)]
    ways = [np.rint(sets / step + nudge) * step for step in steps for nudge in (-4e-5, 4e-5)]
    return (y.reshape(runs.shape)[..., : x.shape[-1]] for y in (ways[0], np.ptp(ways, axis=0)))


def check(result, x, q, kernel, eps=2.0**-23, machine=None, order=slice(None)):
    """The int8 family is held to the same bound, on activations rounded as documented."""
    x = x[..., order]
    x, doubt = rounded_to_bytes(x, q._format, machine) if kernel == "int8" else (x.astype(float), 0)
    w = q.dequantize()[..., order].astype(float).swapaxes(-1, -2)
    assert_within(result, x @ w, (32 * eps * abs(x) + doubt) @ abs(w))


@pytest.mark.parametrize(("format", "kernel"), SERVED)
def test_every_format(format, kernel):
    q, x = weight(format), guarded(activations(7, 512), "end")
    out = guarded(np.full((7, 37), np.nan, np.float32), "end")
    check(multiply(x, q.T, kernel, out=out), x, q, kernel)


@pytest.mark.parametrize(("format", "kernel"), [*(("int4", x) for x in FAMILIES), ("int8", "int8")])
def test_reordered_groups(format, kernel):
    q, x = reordered(format), guarded(activations(7, 512), "end")
    check(
        multiply(x, q.T, kernel),
        x,
        q,
        kernel,
        order=np.argsort(q.to_arrays()["g_idx"], kind="stable"),
    )


@pytest.mark.parametrize("kernel", FAMILIES)
def test_damaged_places_of_reordered_columns_stay_inside(kernel):
    q, data = reordered("int4"), guarded_bytes(reordered("int4").nbytes, "end")
    data[:] = 0x3C  # Each scale is 1.06, and each place 15420.
    q = gs.Quantized(q._format, q.shape, data)
    assert multiply(activations(7, 512), q.T, kernel).shape == (7, 37)
    assert (q.dequantize() == (3 - 60) * np.float32(1.05859375)).all()


@pytest.mark.parametrize("kernel", ["skinny", "int8"])
@pytest.mark.parametrize("format", ["q4_0", "q8_0", "q6_k"])
def test_one_row(format, kernel):
    q, x = weight(format), activations(512)
    check(multiply(x, q.T, kernel), x, q, kernel)


@pytest.mark.parametrize("kernel", FAMILIES)
def test_any_sizes_with_a_scale_for_each_row(kernel):
    for m, n, k in [(36, 1, 1), (36, 17, 33), (97, 100, 300), (36, 8, 9001), (400, 600, 77)]:
        q, x = weight("int8", (n, k)), guarded(activations(m, k), "end")
        check(multiply(x, q.T, kernel), x, q, kernel)


@pytest.mark.parametrize("n", [128, 129, 333, 2100])
def test_few_rows_read_many_panels_at_once(n):
    q, x = weight("q8_0", (n, 96)), activations(7, 96)
    out = guarded(np.full((7, n), np.nan, np.float32), "end")
    check(multiply(x, q.T, "int8", out=out), x, q, "int8")


@pytest.mark.parametrize("kernel", FAMILIES)
def test_experts_strided_narrow_activations_and_an_epilogue(kernel):
    q = weight("q4_0", (3, 21, 64))
    x = laid_out(activations(2, 3, 8, 64, dtype=ml_dtypes.bfloat16), "step2")
    plain, bias = multiply(x, q.T, kernel, out_dtype="float32"), activations(21)
    check(plain, x, q, kernel)
    fused = multiply(x, q.T, kernel, bias=bias, epilogue="relu")
    np.testing.assert_array_equal(fused, np.maximum(plain + bias, 0).astype(x.dtype), strict=True)


@pytest.mark.parametrize("kernel", FAMILIES)
def test_the_weight_on_the_left(kernel):
    q, x = weight("q4_0"), activations(7, 512)
    check(multiply(q, x.T, kernel).T, x, q, kernel)


@pytest.mark.parametrize("kernel", FAMILIES)
def test_threads_change_no_bit(kernel):
    q, x = weight("q4_0", (700, 2048)), activations(250, 2048)
    before, results = gs.get_num_threads(), []
    try:
        for threads in (1, 7):
            gs.set_num_threads(threads)
            results.append(multiply(x, q.T, kernel))
    finally:
        gs.set_num_threads(before)
    check(results[0], x, q, kernel)
    assert np.array_equal(*results)


@pytest.mark.parametrize(("format", "kernel"), [*(("q4_0", x) for x in FAMILIES), ("q8_0", "int8")])
def test_huge_zero_and_nan_activations(format, kernel):
    q, x = weight(format), activations(7, 512)
    x[0], x[1], x[2, 5], x[3, 9], x[4, 500] = x[0] * 1e30, 0, 1e9, np.nan, np.inf
    result = multiply(x, q.T, kernel)
    check(result[:2], x[:2], q, kernel)
    if kernel != "int8":  # An outlier that meets a weight of zero leaves no trace.
        check(result[2], x[2], q, kernel)
    assert np.isnan(result[3]).all() and not np.isfinite(result[4]).any()


@pytest.mark.parametrize("format", ["q8_0", "q5_1", "q6_k"])
def test_extreme_bytes_do_not_saturate(format):
    w = np.ones((37, 512)) * np.where(np.arange(37) % 2, 1, -1)[:, None]
    w[:, ::16] *= -1
    q, x = gs.quantize(w, format), np.ones((7, 512), np.float32) * np.float32([1, -1] * 4)[:7, None]
    if format == "q8_0":
        blocks = q.to_arrays()["weight"]
        q = gs.Quantized.from_arrays(format, np.where(blocks == 129, np.uint8(128), blocks))
    check(multiply(x, q.T, "int8"), x, q, "int8")


def test_no_activations_overflow_the_worst_weights_for_them():
    """Each row meets the greatest codes of its own signs, of the opposite, and of one sign."""
    rng = np.random.default_rng(3)
    x = rng.choice([-1, 1], (300, 64)) * rng.random((300, 64)) ** rng.choice(
        [0, 0.1, 1, 8], (300, 1)
    )
    x[:100] = abs(x[:100]) * (rng.random((100, 64)) < rng.random((100, 1)))
    x[::3, 32:] *= 10.0 ** rng.uniform(-7, -3, (100, 1))  # Steps of a few units.
    x, signs = x.astype(np.float32), np.concatenate([x, -x, np.ones((1, 64)), -np.ones((1, 64))])
    q = gs.Quantized.from_arrays("int8", np.where(signs > 0, 127, -128).astype(np.int8), 1.0)
    check(multiply(x, q.T, "int8"), x, q, "int8")


@pytest.mark.parametrize("format", ["q4_0", "int8"])
def test_rounding_stays_within_its_bound_at_any_magnitude(format):
    x = activations(9, 64) ** 3 * np.float32(10.0 ** np.linspace(-34, 34, 9))[:, None]
    q = gs.quantize(np.eye(64), format)
    errors = abs(multiply(x, q.T, "int8") / q.dequantize()[0, 0] - x.astype(float))
    if records.needs_four_steps(q._format, target.host()):
        bounds = abs(x).reshape(9, 2, 4, 4, 2).max(axis=(2, 4), keepdims=True) / 62
        errors = (errors - 2e-6 * abs(x).max(axis=1, keepdims=True)).reshape(9, 2, 4, 4, 2)
    else:
        bounds, errors = (
            abs(x).reshape(9, 2, 32).max(2, keepdims=True) / 253.9,
            errors.reshape(9, 2, 32),
        )
    assert (errors <= bounds).all()


@pytest.mark.needs("avx2")
@pytest.mark.parametrize("format", ["q8_0", "q2_k", "iq4_nl", "tq1_0"])
def test_avx2(format):
    q, x = weight(format), activations(7, 512)
    with target.forced("avx2"):
        check(multiply(x, q.T, "int8"), x, q, "int8")


@pytest.mark.needs("avx2")
@pytest.mark.parametrize("format", ["q8_0", "q4_k"])
def test_vnni_with_its_instruction_spelled_out(format, monkeypatch):
    def multiply_add(self, a, b, sums):
        products = a.view(int8).to(int32) * b.view(uint8).to(int32)
        return sum((products[i::4] for i in range(4)), sums)

    monkeypatch.setattr(ByteDot, "multiply_add", multiply_add)
    for module in (records, byte_dots):
        monkeypatch.setattr(module, "has_vnni", lambda _: True)
    q, x = weight(format), activations(7, 512)
    with target.forced(replace(target.AVX2, cpu="haswell")):  # No other kernel has this target.
        check(multiply(x, q.T, "int8"), x, q, "int8")


@pytest.mark.parametrize("kernel", ["skinny", "packed"])
def test_float64_activations_keep_their_precision(kernel):
    q, x = weight("nf4"), activations(7, 512, dtype=float)
    exact = gs.quantize(np.sign(q.dequantize()), "nf4")
    check(multiply(x, exact.T, kernel), x, exact, kernel, eps=2.0**-52)


def test_dtype_rounds_the_weights_too():
    q, x = weight("q4_0"), activations(7, 512, dtype=np.float16)
    result = gs.matmul(x, q.T, dtype="float16", out_dtype="float32")
    w = q.dequantize().astype(np.float16).astype(float).T
    assert_within(result, x @ w, 2.0**-18 * (abs(x) @ abs(w)))


def test_a_reproducible_row_does_not_depend_on_the_others():
    q, x = weight("q4_k"), activations(80, 512)
    whole = gs.matmul(x, q.T, reproducible=True, precision="int8")
    assert np.array_equal(gs.matmul(x[5], q.T, reproducible=True, precision="int8"), whole[5])


def test_groups_of_rows_meet_their_experts():
    q, x = weight("q4_0", (3, 21, 64)), activations(8, 64)
    result = gs.grouped_matmul(x, q.T, [7, 0, 1])
    check(result[:7], x[:7], q[0], "skinny")
    check(result[7:], x[7:], q[2], "skinny")


def test_the_result_is_of_the_activations_library():
    q, x = weight("q4_0"), activations(7, 512)
    assert torch.equal(gs.matmul(torch.tensor(x), q.T), torch.tensor(gs.matmul(x, q.T)))


def test_the_choice_of_family():
    def chosen(m, format="q4_0", **keywords):
        return gs.plan(activations(m, 512), weight(format).T, **keywords)

    assert (chosen(1).kernel, chosen(512).kernel) == ("skinny", "packed")
    assert (chosen(1, precision="int8").precision.lhs.stage == "int8") == has_byte_dots()
    assert "gains nothing" in str(chosen(1, "nf4", precision="int8"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, q: gs.matmul(x[:, :37], q), r"summed along K, as in matmul\(x, q\.T\)"),
        (lambda x, q: gs.matmul(x[:, :32], q.T), "mismatch"),
        (lambda x, q: gs.matmul(x.astype(int), q.T), "real floats"),
        (lambda x, q: gs.matmul(x, q.T, dtype="complex64"), "real floats"),
        (lambda x, q: gs.matmul(x, q.T, dtype="int32", casting="unsafe"), "real floats"),
        (lambda x, q: gs.matmul(x, q.T, kernel="int8"), "needs precision='int8'"),
        (lambda x, q: gs.matmul(x, q.T, kernel="small"), "use one of skinny, packed, int8"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(activations(7, 512), weight("q4_0"))


@pytest.mark.needs("x86")
@pytest.mark.parametrize(("format", "kernel"), [("nf4", "skinny"), ("q5_k", "packed")])
def test_sse2(format, kernel):
    q, x = weight(format), activations(7, 512)
    with target.forced("sse2"):
        check(multiply(x, q.T, kernel), x, q, kernel)


@needs_qemu
@pytest.mark.parametrize(
    ("format", "kernel"),
    [
        *((x, "int8") for x in ("q4_0", "q8_0", "q2_k", "iq4_xs", "mxfp4", "tq1_0")),
        ("nf4", "skinny"),
        ("q4_k", "packed"),
    ],
)
def test_neon(format, kernel, tmp_path):
    q, x = weight(format), activations(7, 512)
    result = multiply_on_neon(x, q.T, tmp_path, kernel=kernel, precision="int8")
    check(result, x, q, kernel, machine=target.NEON)


@pytest.mark.parametrize(
    ("format", "kernel", "without", "instruction"),
    [
        ("q8_0", "int8", "", "vpdpbusd"),
        ("q8_0", "int8", "+avx512vnni", "vpmaddubsw"),
        ("nf4", "skinny", "", "vperm"),
    ],
)
def test_avx512_compiles_to_its_instructions(format, kernel, without, instruction):
    features = tuple(feature for feature in target.AVX512.features if feature != without)
    machine = target.Target(target.AVX512.triple, target.AVX512.cpu, features)
    problem = gs.plan(activations(512), weight(format).T, precision="int8")._prepared.problem
    lines = Cpu(machine).prepare(problem, kernel).source().splitlines()
    assert any(instruction in line and "zmm" in line for line in lines)


@pytest.mark.needs("x86")
@pytest.mark.parametrize("rows", [1, 100])
def test_vnni_without_avx512_has_its_own_encoding(rows):
    problem = gs.plan(activations(rows, 512), weight("q4_0").T, precision="int8")._prepared.problem
    source = Cpu(ALDER_LAKE).prepare(problem, "int8").source()
    assert source.count("{vex}\tvpdpbusd") == source.count("vpdpbusd") > 0
