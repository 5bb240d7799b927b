import itertools

import numpy as np
import pytest
from support.operands import LAYOUTS, random_array

import gemmsmith as gs
from gemmsmith import dtypes, sim
from gemmsmith.cuda.gpus import NAMED
from gemmsmith.cuda.ptx import compile_kernel
from gemmsmith.gpu.kernels import copy
from gemmsmith.problem import A, B
from gemmsmith.schedule.rewrites.copy import Wanted, copy_of


def copied(a, b, operand, **options):
    """The copy as an array of the operand's shape, the workspace, and the simulator's report."""
    problem = gs.plan(a, b, device="sim:sm_90", kernel="naive")._prepared.problem
    side = problem if operand == A else problem.transposed()
    shape = (*side.batch, side.m, side.k)
    step, layout = copy_of(side.a, shape, side.precision.lhs, Wanted(**options))
    (launch,) = copy.schedule(step, NAMED["H100"]).launches
    source, layout = (a, layout) if operand == A else (b, layout.transposed())
    workspace = np.full(layout.place.buffer.nbytes, 0xFF, np.uint8)
    program = compile_kernel(launch.kernel)
    values = {**launch.arguments(), "a": source, "out": workspace}
    args = [values[name] for name, _ in program.parameters]
    report = sim.launch(program.text, args, grid=launch.blocks, block=copy.THREADS)
    strides = (*layout.batch_strides, layout.row_stride, layout.column_stride)
    return np.ndarray(source.shape, layout.dtype.numpy, workspace, 0, strides), workspace, report


@pytest.mark.parametrize(
    ("layout", "dtype"),
    list(zip(LAYOUTS, itertools.cycle(["float16", "int8", "complex128", "float32", "bool"]))),
)
@pytest.mark.parametrize("k_contiguous", [True, False])
def test_any_layout_becomes_contiguous(layout, dtype, k_contiguous):
    b = random_array(np.random.default_rng(0), (36, 21), dtype, layout)
    result, _, _ = copied(np.ones((2, 36), dtype), b, B, k_contiguous=k_contiguous)
    np.testing.assert_array_equal(result, b)
    inner, outer = result.strides[:: 1 if k_contiguous else -1]
    assert inner == b.itemsize and outer % 16 == 0


def test_rows_are_padded_with_zeros():
    a = np.ones((4, 5), "f4")
    _, workspace, _ = copied(a, a.T, A)
    np.testing.assert_array_equal(workspace.view("f4").reshape(4, 8), [[1] * 5 + [0] * 3] * 4)


def test_a_repeated_matrix_is_copied_once():
    distinct = random_array(np.random.default_rng(0), (3, 1, 8, 8), "float32")
    a = np.broadcast_to(distinct, (3, 4, 8, 8))
    result, workspace, _ = copied(a, np.ones((3, 4, 8, 2), "f4"), A)
    np.testing.assert_array_equal(result, a)
    assert workspace.nbytes == distinct.nbytes


@pytest.mark.parametrize(("dtype", "expected"), [(dtypes.tf32, 1025), (dtypes.float16, 1024)])
def test_values_are_rounded(dtype, expected):
    a = np.full((3, 3), 1024.5, "f4")
    result, _, _ = copied(a, a, B, dtype=dtype)
    np.testing.assert_array_equal(result, np.full((3, 3), expected, dtype.numpy), strict=True)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_a_transpose_touches_each_sector_once(dtype):
    memory = np.zeros(128 * 128 * 4 + 128, np.uint8)
    b = np.ndarray((128, 128), dtype, memory, -memory.ctypes.data % 128)
    _, workspace, report = copied(b, b, B)
    assert report.load_sectors == b.nbytes // 32
    # A workspace that starts inside a sector makes each piece of 64 bytes touch three.
    assert report.store_sectors == b.nbytes // 64 * (3 if workspace.ctypes.data % 32 else 2)
