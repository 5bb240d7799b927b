"""Every form of the fragment writer, and of the reader, on the simulator."""

import itertools

import numpy as np
import pytest
from support.ptxas import assemble, sass

from gemmsmith import language as gl
from gemmsmith.cuda.parts.layouts import ACCUMULATOR, FragmentLayout, a_layout, b_layout
from gemmsmith.cuda.parts.tiles import NO_SWIZZLE, Swizzle

SIDE = 64
CORNER = (32, 32)
FRAGMENTS = {
    "accumulator": ACCUMULATOR,
    "accumulators": ACCUMULATOR.tiled(16, 32),
    "one matrix": FragmentLayout(ACCUMULATOR.lane_steps, ACCUMULATOR.element_steps[:1]),
    **{f"A{8 * size}": a_layout(size) for size in (1, 2, 4)},
    **{f"B{8 * size}": b_layout(size) for size in (1, 2, 4)},
}
STORAGE = {
    "dense": (NO_SWIZZLE, SIDE),
    "swizzled": (Swizzle.for_lines(64), SIDE),
    "strided": (NO_SWIZZLE, SIDE + 16),
    "odd stride": (NO_SWIZZLE, SIDE + 1),
}


@gl.kernel(threads=32)
def round_trip(values, image, back, *, layout, column_major, swizzle, stride):
    """Write a fragment into a zeroed tile. Copy out the tile, and the fragment read back."""
    memory = gl.shared_memory(image.dtype, SIDE * stride)
    tile = gl.SharedTile(memory, (SIDE, SIDE), column_major, swizzle, stride)
    words, first = SIDE * stride * image.dtype.itemsize // 4, gl.lane_id() * layout.elements
    with gl.loop(gl.lane_id(), words, 32) as i:
        memory.cast(gl.uint32)[i] = 0
    gl.barrier()
    # The row is known only when the kernel runs, and the column while it is traced.
    corner = (gl.block_id() + CORNER[0], CORNER[1])
    gl.write_fragment(tile, layout, (values + first).load(layout.elements), corner)
    gl.barrier()
    (back + first).store(gl.read_fragment(tile, layout, corner))
    with gl.loop(gl.lane_id(), words, 32) as i:
        image.cast(gl.uint32)[i] = memory.cast(gl.uint32)[i]


def run(name, dtype, column_major, storage, arch):
    """Check a round trip, and return the instructions that wrote the fragment."""
    layout, (swizzle, stride) = FRAGMENTS[name], STORAGE[storage]
    rng = np.random.default_rng(0)
    values = rng.uniform(1, 120, (32, layout.elements)).astype(np.float32)
    image, back = np.zeros((SIDE, stride), dtype.numpy), np.zeros(values.shape, dtype.numpy)
    form = {"layout": layout, "column_major": column_major, "swizzle": swizzle, "stride": stride}
    report = round_trip.launch(values, image, back, blocks=1, device=f"sim:{arch}", **form)

    expected, per_chunk = np.zeros_like(image), 16 // dtype.itemsize
    for lane, element in np.ndindex(values.shape):
        place = np.add(layout.place(lane, element), CORNER)
        line, along = place[::-1] if column_major else place
        along ^= per_chunk * (line // 2 % 4) if storage == "swizzled" else 0
        expected[line, along] = values[lane, element]
    np.testing.assert_array_equal(image, expected)
    np.testing.assert_array_equal(back, values.astype(dtype.numpy))
    stores = [line for line in report.lines if line.opcode.startswith(("st.shared", "stmatrix"))]
    return [line.opcode for line in stores[1:]]


@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize("name", FRAGMENTS)
def test_every_form_round_trips(name, column_major):
    types = [
        (gl.float16, "sm_90"),
        (gl.bfloat16, "sm_80"),
        (gl.float32, "sm_90"),
        (gl.int8, "sm_90"),
    ]
    for (dtype, arch), storage in itertools.product(types, STORAGE):
        if storage in ("dense", "swizzled") or dtype is gl.float16:
            run(name, dtype, column_major, storage, arch)


def stmatrix(form):
    return f"stmatrix.sync.aligned.m8n8.{form}.shared.b16"


@pytest.mark.parametrize(
    ("name", "dtype", "column_major", "arch", "expected"),
    [
        ("one matrix", gl.float16, False, "sm_90", [stmatrix("x1")]),
        ("one matrix", gl.float16, True, "sm_90", [stmatrix("x1.trans")]),
        ("accumulator", gl.bfloat16, False, "sm_90", [stmatrix("x2")]),
        ("accumulator", gl.float16, True, "sm_90", [stmatrix("x2.trans")]),
        ("accumulators", gl.float16, False, "sm_90", [stmatrix("x4")] * 2),
        ("A16", gl.float16, True, "sm_90", [stmatrix("x4.trans")]),
        ("B16", gl.float16, False, "sm_90", [stmatrix("x2.trans")]),
        ("B16", gl.float16, True, "sm_90", [stmatrix("x2")]),
        ("accumulator", gl.float16, False, "sm_80", ["st.shared.b32"] * 2),
        ("accumulator", gl.float16, True, "sm_80", ["st.shared.b16"] * 4),
        ("accumulator", gl.float32, False, "sm_90", ["st.shared.v2.b32"] * 2),
        ("accumulator", gl.float32, True, "sm_90", ["st.shared.b32"] * 4),
        ("B8", gl.int8, True, "sm_90", ["st.shared.b32"] * 2),
    ],
)
def test_the_method_follows_from_the_fragment_and_the_tile(
    name, dtype, column_major, arch, expected
):
    assert run(name, dtype, column_major, "swizzled", arch) == expected


def test_ptxas_accepts_every_matrix_form():
    x = np.zeros(8, np.float16)
    for name, column_major in itertools.product(("one matrix", "B16", "A16"), (False, True)):
        form = {"column_major": column_major, "swizzle": NO_SWIZZLE, "stride": SIDE}
        ptx = round_trip.ptx(x, x, x, arch="sm_90", layout=FRAGMENTS[name], **form)
        assert "STSM" in sass(assemble(ptx, 90))


@pytest.mark.parametrize(
    ("corner", "lanes", "message"),
    [((8, 0), 4, "cannot be at"), ((0, 64), 4, "cannot be at"), ((0, 0), 8, "has 4 elements")],
)
def test_a_fragment_that_does_not_fit_is_refused(corner, lanes, message):
    @gl.kernel(threads=32)
    def misplaced(x):
        tile = gl.SharedTile(gl.shared_memory(x.dtype, SIDE * SIDE), (SIDE, SIDE))
        gl.write_fragment(tile, ACCUMULATOR, x.load(lanes), corner)

    with pytest.raises(gl.TraceError, match=message):
        misplaced.ptx(np.zeros(8, np.float32))
