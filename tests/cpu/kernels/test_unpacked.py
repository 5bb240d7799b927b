"""The skinny, small and split-K families, on shapes that reach each of their paths."""

import ml_dtypes
import numpy as np
import pytest
from support.emulated import multiply_on_neon, needs_qemu
from support.guard import SIDES, guarded
from support.operands import DTYPES, LAYOUTS, random_array, random_values
from support.reference import assert_product, check_product

import gemmsmith as gs
from gemmsmith.cpu import target

# Name: family, (*batch, m, n, k), and the layouts of a and b.
PATHS = {
    "dots-one-row": ("skinny", (1, 203, 4500), "row", "col"),
    "dots-many-tiles": ("skinny", (11, 150, 2501), "row", "col"),
    "dots-transposed": ("skinny", (301, 2, 600), "row", "row"),
    "sweeps": ("skinny", (3, 2101, 531), "row", "row"),
    "strips-streaming": ("skinny", (17, 1232, 531), "row", "row"),
    "strips-batched": ("skinny", (2, 3, 25, 41, 19), "col", "col"),
    "strips-tall": ("skinny", (1003, 37, 300), "row", "row"),
    "small-batched": ("small", (5, 70, 7, 5, 3), "row", "col"),
    "small-tall": ("small", (2, 5003, 11, 6), "row", "row"),
    "small-wide": ("small", (3, 1001, 4), "col", "row"),
    "split-strips": ("split_k", (2, 13, 21, 9001), "col", "row"),
    "split-dots": ("split_k", (3, 41, 7001), "row", "col"),
    "split-sweeps": ("split_k", (1, 601, 1000), "row", "row"),
}
ONE_OF_EACH = ("dots-many-tiles", "sweeps", "strips-batched", "small-batched", "split-strips")


def operands(path, rng, dtype="float32", layouts=None):
    kernel, (*batch, m, n, k), *usual = PATHS[path]
    shapes = zip(((m, k), (k, n)), layouts or usual, strict=True)
    return kernel, *(random_array(rng, (*batch, *shape), dtype, layout) for shape, layout in shapes)


def check_guarded(path, rng, dtype, layouts=None, out_layout="row", **keywords):
    kernel, a, b = operands(path, rng, dtype)
    left, right = layouts or PATHS[path][2:]
    like = np.zeros((*a.shape[:-1], b.shape[-1]), keywords.get("dtype", dtype))
    for side in SIDES:
        arrays = guarded(a, side, left), guarded(b, side, right), guarded(like, side, out_layout)
        check_product(*arrays, kernel=kernel, **keywords)


@pytest.mark.parametrize("path", ["dots-one-row", "sweeps", "strips-streaming"])
def test_each_skinny_kernel_is_reached(path, rng):
    family, a, b = operands(path, rng)
    (launch,) = gs.plan(a, b, kernel=family)._prepared.executable.schedule.launches
    assert launch.kernel.__name__ == path.split("-")[0]


@pytest.mark.parametrize("path", PATHS)
def test_nothing_past_an_array_is_touched(path, rng):
    check_guarded(path, rng, "float32")


@pytest.mark.parametrize("path", PATHS)
def test_threads_change_no_bit(path, rng):
    kernel, a, b = operands(path, rng)
    results = set()
    for threads in (1, 2, 7, 64):
        gs.set_num_threads(threads)
        results.add(gs.matmul(a, b, kernel=kernel).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type(dtype, rng):
    # Each type takes three of the five paths, so that each path meets every kind of type.
    for i in range(3):
        check_guarded(ONE_OF_EACH[(DTYPES.index(dtype) + 2 * i) % 5], rng, dtype)
    check_guarded("split-dots", rng, dtype)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_every_layout(layout, rng):
    for path in ("strips-batched", "small-batched", "split-dots"):
        check_guarded(path, rng, "float64", (layout, layout), out_layout=layout)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("kernel", ["skinny", "split_k"])
def test_pairwise_products_are_exact_at_the_extremes(kernel, dtype):
    info = np.iinfo(dtype)
    a = np.repeat(np.array([[info.min], [info.max]], dtype), 333, axis=1)
    check_product(a, np.tile(a, (25, 1)).T, dtype="int32", kernel=kernel)


@pytest.mark.parametrize("offset", [0, 1, 4, 15])
def test_where_b_starts_in_a_cache_line_changes_no_bit(offset, rng):
    kernel, a, b = operands("strips-streaming", rng)
    moved = random_array(rng, (b.size + offset,), "float32")[offset:].reshape(b.shape)
    moved[...] = b
    np.testing.assert_array_equal(*(gs.matmul(a, x, kernel=kernel) for x in (b, moved)))


@pytest.mark.parametrize("path", ONE_OF_EACH)
def test_the_epilogue_is_applied_once(path, rng):
    kernel, a, b = operands(path, rng)
    total = gs.matmul(a, b, kernel=kernel)
    bias, before = (random_values(rng, s, "float32") for s in (total.shape[-1:], total.shape))
    out = guarded(before, "end")
    gs.matmul(a, b, out, alpha=2.0, beta=-1.0, bias=guarded(bias, "end"), kernel=kernel)
    np.testing.assert_allclose(out, 2 * total - before + bias, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("path", PATHS)
def test_zero_times_infinity_is_nan_and_stays_in_its_column(path, rng):
    kernel, a, b = operands(path, rng)
    a[...], b[..., -1, -1] = 0, np.inf
    result = gs.matmul(a, b, kernel=kernel)
    assert np.isnan(result[..., -1]).all()
    assert not result[..., :-1].any()


@pytest.mark.parametrize(
    ("path", "dtype"),
    [
        *((path, "float32") for path in PATHS if not path.startswith("split")),
        ("dots-transposed", "complex64"),
        ("small-batched", "complex128"),
    ],
)
def test_reproducible_sums_have_the_bits_of_naive(path, dtype, rng):
    kernel, a, b = operands(path, rng, dtype)
    ours, naive = (gs.matmul(a, b, kernel=x, reproducible=True) for x in (kernel, "naive"))
    np.testing.assert_array_equal(ours, naive)


@pytest.mark.parametrize(
    ("kernel", "shape"),
    [("skinny", (11, 5000)), ("skinny", (45, 30)), ("split_k", (11, 9000)), ("small", (9, 7))],
)
def test_a_matrix_times_its_transpose_is_symmetric(kernel, shape, rng):
    x = random_array(rng, shape, "float32")
    result = gs.matmul(x, x.T, kernel=kernel)
    np.testing.assert_array_equal(result, result.T)


@pytest.mark.parametrize("kernel", ["skinny", "split_k"])
@pytest.mark.parametrize("columns", [1, 16])
def test_two_to_the_25_ones_add_up(kernel, columns):
    ones = np.broadcast_to(np.ones(columns, np.float32), (1 << 25, columns))
    assert (gs.matmul(ones[:, 0], ones, kernel=kernel) == 1 << 25).all()


def test_tiles_cover_any_number_of_rows(rng):
    gs.set_num_threads(5)
    a, b = random_array(rng, (270, 40), "float32"), random_array(rng, (40, 160), "float32")
    for m in range(1, 271):
        assert_product(gs.matmul(a[:m], b, kernel="skinny"), a[:m], b)


@pytest.mark.parametrize("name", ["sse2", "avx2"])
def test_lesser_instruction_sets(name, rng):
    if not target.runs_here(target.NAMED[name]) or target.host().name == name:
        pytest.skip(f"{name} is not a lesser instruction set here")
    with target.forced(name):
        for path, dtype in zip(ONE_OF_EACH, ("int8", "f2", "c8", "f4", "f8"), strict=True):
            check_guarded(path, rng, dtype)


@needs_qemu
@pytest.mark.parametrize("path", [*ONE_OF_EACH, "strips-streaming"])
def test_neon(path, rng, tmp_path):
    kernel, a, b = operands(path, rng)
    assert_product(multiply_on_neon(a, b, tmp_path, kernel=kernel, threads=3), a, b)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_every_float8_value_is_read_exactly(dtype):
    values = np.arange(256, dtype=np.uint8).view(dtype)[None]
    result = gs.matmul(np.ones((1, 1), dtype), values, kernel="skinny")
    np.testing.assert_array_equal(result, values.astype(np.float32))


@pytest.mark.parametrize("kernel", ["naive", "skinny", "small"])
def test_a_reproducible_sum_that_underflows_keeps_its_sign(kernel):
    tiny = np.full((3, 3), 1e-30, np.float32)
    result = gs.matmul(tiny, -tiny, kernel=kernel, reproducible=True)
    assert not result.any()
    assert (np.signbit(result) == target.host().has_fma).all()
