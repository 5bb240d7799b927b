"""The `pipelined` family's results, on the simulator, which also raises at any hazard."""

import itertools

import numpy as np
import pytest
from support.operands import laid_out, random_array, random_values
from support.reference import assert_product, assert_within, check_product, reference

import gemmsmith as gs
from gemmsmith import dtypes
from gemmsmith.cuda.parts.staging import Staging
from gemmsmith.cuda.parts.tiles import NO_SWIZZLE
from gemmsmith.cuda.ptx import trace_kernel

TABLE = ("256x128x3", "128x128x4", "128x64x3", "64x64x3")
LEAN = ("128x128x3", "128x64x3", "64x64x3")
TWO_STAGES = ("128x128x2", "128x64x2", "64x64x2")
# The operands' type, the mode, the architecture, and the tilings that it has there.
KINDS = {
    "tf32": ("float32", "tf32", 80, TABLE),
    "tf32 on sm_90": ("float32", "tf32", 90, (TABLE[0], *LEAN)),
    "tf32x3": ("float32", "tf32x3", 80, LEAN[1:]),
    "flex32": ("float32", "flex32", 80, TWO_STAGES),
    "float16": ("float16", "strict", 90, TABLE),
    "bfloat16": ("bfloat16", "strict", 80, TABLE),
    "turing": ("float16", "strict", 75, TWO_STAGES),
    "int8": ("int8", "strict", 80, TABLE),
    "uint8": ("uint8", "strict", 89, LEAN),
    "e4m3": ("e4m3", "strict", 89, LEAN[1:]),
    "e5m2": ("e5m2", "strict", 90, LEAN[1:]),
}
TRANSPOSITIONS = list(itertools.product(("row", "col"), repeat=2))


@pytest.fixture
def rng():
    return np.random.default_rng(4)


def multiply(a, b, kind, tiling=None, **keywords):
    """Check every element of a product that the family must have computed."""
    dtype, mode, arch, _ = KINDS[kind]
    keywords = {"precision": mode, "device": f"sim:sm_{arch}"} | keywords
    keywords["kernel"] = f"pipelined/{tiling}" if tiling else "pipelined"
    if "int" in dtype:
        keywords["dtype"] = "int32"
    if dtype in ("e4m3", "e5m2"):
        plan = gs.plan(a, b, **keywords)
        result, magnitude = plan(a, b), reference(abs(a), abs(b))
        assert_within(result, reference(a, b), 2.0**-11 * magnitude)
    else:
        result, plan = check_product(a, b, **keywords)
    assert plan.kernel == "pipelined"
    return result, plan


def operands(rng, kind, shape, layouts=("row", "row")):
    m, n, k = shape
    dtype = KINDS[kind][0]
    return random_array(rng, (m, k), dtype, layouts[0]), random_array(
        rng, (k, n), dtype, layouts[1]
    )


def depth(kind):
    return 32 if kind in ("flex32", "turing") else 128 // dtypes.of(KINDS[kind][0]).itemsize


def every_configuration():
    """Each type meets every tiling and every transposition, and TF32 each pair of them."""
    for kind, (*_, tilings) in KINDS.items():
        for i, tiling in enumerate(tilings):
            for j, layouts in enumerate(TRANSPOSITIONS):
                if kind == "tf32" or (i + j) % len(tilings) == 0:
                    yield pytest.param(kind, tiling, layouts, id="-".join((kind, tiling, *layouts)))


@pytest.mark.parametrize(("kind", "tiling", "layouts"), list(every_configuration()))
def test_a_whole_tile_and_a_ragged_one_have_no_bank_conflict(rng, kind, tiling, layouts):
    rows, columns, stages = map(int, tiling.split("x"))
    shape = (rows + 16, columns, (stages + 1) * depth(kind) + 16)
    _, plan = multiply(*operands(rng, kind, shape, layouts), kind, tiling)
    assert plan.report.bank_conflicts == 0
    if kind not in ("flex32", "turing"):
        copies = [line for line in plan.report.lines if line.opcode.startswith("cp.async.cg")]
        assert {line.text.startswith("@") for line in copies} == {True, False}, "both loops ran"


@pytest.mark.parametrize("layouts", [("row", "row"), ("col", "col")])
@pytest.mark.parametrize("kind", ["tf32", "float16", "int8"])
def test_without_the_swizzle_every_fragment_load_conflicts(monkeypatch, rng, kind, layouts):
    monkeypatch.setattr(Staging, "swizzle", NO_SWIZZLE)
    monkeypatch.setattr("gemmsmith.cuda.simulated.compile_kernel", trace_kernel)
    a, b = operands(rng, kind, (64, 64, depth(kind)), layouts)
    lines = multiply(a, b, kind, "64x64x3")[1].report.lines
    last_mma = max(i for i, line in enumerate(lines) if line.opcode.startswith("mma"))
    loads = [x for x in lines[:last_mma] if x.opcode.startswith(("ld.shared", "ldmatrix"))]
    assert loads and all(line.bank_conflicts for line in loads)


def test_row_major_tf32_is_built_from_wide_accesses_alone(rng):
    _, plan = multiply(*operands(rng, "tf32", (64, 64, 32)), "tf32", "64x64x3")
    moves = (
        "ld.shared",
        "ld.global",
        "ldmatrix",
        "st.",
        "stmatrix",
        "cp.async.ca",
        "cp.async.cg",
        "mma",
    )
    assert {opcode for opcode in plan.report.instructions if opcode.startswith(moves)} == {
        "cp.async.cg.shared.global",
        "ld.shared.v2.b32",
        "ld.shared.v4.b32",
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32",
        "st.global.v4.b32",
    }


@pytest.mark.parametrize("kind", ["tf32", "float16", "flex32", "turing", "int8"])
def test_k_shorter_than_the_ring(rng, kind):
    for k in (0, 16, depth(kind), depth(kind) + 16, 2 * depth(kind), 3 * depth(kind)):
        multiply(*operands(rng, kind, (64, 64, k)), kind, KINDS[kind][3][-1])


def test_an_empty_k_in_a_batch_that_is_copied(rng):
    a, b = random_array(rng, (2, 8, 0), "float16", "swapped"), np.ones((2, 0, 8), np.float16)
    multiply(a, b, "float16")


@pytest.mark.parametrize("kind", KINDS)
def test_odd_sizes_stay_on_tensor_cores(rng, kind):
    for shape, layouts in (((67, 35, 131), ("row", "row")), ((34, 66, 70), ("col", "col"))):
        multiply(*operands(rng, kind, shape, layouts), kind, KINDS[kind][3][-1])


@pytest.mark.parametrize("kind", ["tf32", "float16", "flex32", "int8"])
def test_a_slice_may_end_inside_a_chunk(rng, kind):
    """The rows are aligned, so chunks are whole, but what follows the slice is not zero."""
    a, b = operands(rng, kind, (80, 80, 160), ("row", "col" if kind == "int8" else "row"))
    if kind != "int8":
        a[:, 131:] = b[131:] = b[:, 67:] = np.nan
    multiply(a[:69, :131], b[:131, :67], kind, KINDS[kind][3][-1])


@pytest.mark.parametrize(
    "layout", ["padded", "step2", "reversed", "offset", "unaligned", "swapped"]
)
def test_any_strides(rng, layout):
    a, b = operands(rng, "tf32", (40, 36, 44), (layout, layout))
    multiply(a, b, "tf32", "64x64x3")


def test_misaligned_rows_take_narrow_copies_or_an_aligned_copy(rng):
    a, b = operands(rng, "float16", (64, 64, 66))
    in_place, narrow = multiply(a, b, "float16", "64x64x3")
    copied, aligned = multiply(a, b, "float16", "64x64x3-copied")
    assert "cp.async.ca" in narrow.source() and "gemmsmith_copy" not in narrow.source()
    assert "cp.async.ca" not in aligned.source() and "gemmsmith_copy" in aligned.source()
    np.testing.assert_array_equal(in_place, copied)


def test_reversed_and_repeated_rows_are_used_in_place(rng):
    a, b = operands(rng, "float16", (64, 64, 320))
    _, plan = multiply(a[::-1], np.broadcast_to(b[:1], b.shape), "float16", "64x64x3")
    assert "gemmsmith_copy" not in plan.source()


@pytest.mark.parametrize("kind", ["tf32", "tf32 on sm_90", "float16", "turing", "int8"])
def test_a_batch_of_small_matrices_takes_one_warp_each(rng, kind):
    dtype = KINDS[kind][0]
    a, b = random_array(rng, (5, 32, 80), dtype, "col"), random_array(rng, (5, 80, 24), dtype)
    assert multiply(a, b, kind, "32x32x2")[1].report.bank_conflicts == 0


def test_batches_broadcast(rng):
    a, b = random_values(rng, (2, 1, 70, 40), "float32"), random_values(rng, (3, 40, 36), "float32")
    multiply(a, b, "tf32")


def test_the_last_group_of_tile_rows_may_be_short(rng):
    multiply(*operands(rng, "float16", (10 * 64 + 8, 72, 16)), "float16", "64x64x3")


@pytest.mark.parametrize(("left", "right"), [("int8", "uint8"), ("e4m3", "e5m2")])
def test_8_bit_types_mix(rng, left, right):
    a, b = random_array(rng, (40, 96), left), random_array(rng, (96, 40), right, "col")
    multiply(a, b, left, device="sim:sm_89")


@pytest.mark.parametrize("layout", ["row", "col", "padded", "step2", "unaligned"])
def test_any_result_layout(rng, layout):
    a, b = operands(rng, "float16", (70, 40, 32))
    multiply(a, b, "float16", out=laid_out(np.zeros((70, 40), np.float16), layout))


@pytest.mark.parametrize("out_dtype", ["float32", "float64", "bfloat16", "e4m3"])
def test_any_result_type(rng, out_dtype):
    multiply(*operands(rng, "float16", (70, 40, 32)), "float16", out_dtype=out_dtype)


def test_half_results_leave_in_whole_sectors(rng):
    a, b = operands(rng, "float16", (64, 64, 64))
    out = laid_out(np.zeros((64, 64), "f2"), "row")  # NumPy's own arrays may start mid-sector.
    result, plan = multiply(a, b, "float16", "64x64x3", out=out)
    assert plan.report.store_sectors == result.nbytes // 32
    assert any(opcode.startswith("stmatrix") for opcode in plan.report.instructions)


@pytest.mark.parametrize("kind", ["tf32", "float16"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_the_epilogue_sees_each_element_in_its_place(rng, kind, order):
    dtype, mode, arch, _ = KINDS[kind]
    a, b, bias, gate, out = (
        rng.integers(-3, 4, shape).astype(dtype)
        for shape in ((70, 24), (24, 72), (72,), (70, 1), (70, 72))
    )
    out = np.asarray(out, order=order)
    expected = np.maximum(2 * reference(a, b) - out + bias, 0) * gate
    terms = {"alpha": 2, "beta": -1, "bias": bias, "extras": (gate,)}
    where = {"precision": mode, "device": f"sim:sm_{arch}", "kernel": "pipelined"}
    gs.matmul(a, b, out, epilogue=lambda v, g: gs.math.maximum(v, 0) * g, **terms, **where)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    "types",
    [
        ("float32", "float16", "float16"),
        ("float32", "bfloat16", "bfloat16"),
        ("float32", "float32", "float16"),
        ("float32", "tf32", "tf32"),
        ("float32", "bfloat16", "tf32"),
        ("float64", "float32", "tf32"),
        ("e4m3", "e4m3", "float16"),
    ],
    ids="-".join,
)
def test_a_precision_object_decides_the_stage_and_the_registers(rng, types):
    levels = gs.Levels(*types)
    precision = gs.Precision(levels, levels, gs.Levels("float32", "float32", "float32"))
    a, b = random_array(rng, (64, 80), types[0]), random_array(rng, (80, 64), types[0])
    plan = gs.plan(a, b, precision=precision, device="sim:sm_89", kernel="pipelined")
    assert plan.precision == precision
    assert_product(plan(a, b), rounded(a, *types[1:]), rounded(b, *types[1:]))


def rounded(x, *types):
    for name in types:
        x = x.astype(dtypes.of(name).numpy)
        if name == "tf32":
            x = ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    return x.astype(np.float32)


@pytest.mark.parametrize("arch", [80, 90])
def test_tf32_rounds_to_nearest_and_keeps_nan_and_infinity(rng, arch):
    """The last special value is a tie, which sm_90 rounds to even and the others away from zero."""
    special = [0x7FFF_FFFF, 0xFFFF_FFFF, 0x7F80_0000, 0xFF80_0000, 0x7F7F_FFFF, 0x1801, 0x3F80_1000]
    bits = np.concatenate([special, rng.integers(0, 0x7F00_0000, 57)]).astype(np.uint32)
    a, one = bits.view(np.float32)[:, None], np.ones((1, 4), np.float32)
    result = gs.matmul(a, one, precision="tf32", device=f"sim:sm_{arch}", kernel="pipelined")
    expected = np.where(np.isnan(a), a, rounded(a, "tf32"))
    expected[len(special) - 1] = 1 if arch == 90 else 1 + 2**-10
    np.testing.assert_array_equal(result[:, :1], expected)


@pytest.mark.parametrize("arch", [80, 90])
def test_tf32x3_is_within_four_times_strict_float32s_error(rng, arch):
    a, b = operands(rng, "tf32x3", (64, 64, 1024))
    split, _ = multiply(a, b, "tf32x3", device=f"sim:sm_{arch}")
    strict = gs.matmul(a, b, device="cpu")
    errors = [np.linalg.norm(result - reference(a, b)) for result in (split, strict)]
    assert errors[0] <= 4 * errors[1]


@pytest.mark.parametrize("device", ["sim:sm_80", "sim:sm_90"])
def test_tf32x3_treats_infinities_and_huge_values_as_strict_float32_does(device):
    top = np.finfo(np.float32).max
    x = np.array([np.inf, -np.inf, np.nan, 0, 1, -1.0001, 0.9999, 1e-30, top, -top], np.float32)
    result = gs.matmul(x[:, None], x[None], precision="tf32x3", device=device, kernel="pipelined")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(result, x[:, None] * x, rtol=2**-20)


@pytest.mark.parametrize("kind", ["tf32", "tf32x3", "bfloat16"])
def test_a_matrix_times_its_transpose_is_exactly_symmetric(rng, kind):
    x = random_array(rng, (64, 96), KINDS[kind][0])
    result, _ = multiply(x, x.T, kind)
    np.testing.assert_array_equal(result, result.T)


@pytest.mark.parametrize("kind", ["tf32", "tf32x3", "flex32"])
def test_reproducible_bits_depend_on_neither_layout_nor_tiling(rng, kind):
    a, b = operands(rng, kind, (40, 40, 72))
    tilings = KINDS[kind][3]
    expected, _ = multiply(a, b, kind, tilings[-2], reproducible=True)
    for left, right, order in (("row", "col", "C"), ("col", "row", "F"), ("step2", "offset", "C")):
        x, y = laid_out(a, left), laid_out(b, right)
        result, _ = multiply(x, y, kind, reproducible=True, order=order)
        np.testing.assert_array_equal(result, expected)


def test_float8_sums_keep_float32s_precision_between_instructions():
    a = np.ones((16, 256), dtypes.e4m3.numpy)
    a[:, :32], a[:, 32:] = 448, 2.0**-5
    result = gs.matmul(a, np.ones_like(a).T, device="sim:sm_89", kernel="pipelined")
    np.testing.assert_array_equal(result, 32 * 448 + 7)
