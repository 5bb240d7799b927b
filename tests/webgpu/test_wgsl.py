"""Each operation means in WGSL what it means in the IR, and the text is fit to read."""

import re

import numpy as np
import pytest
from epilogue.test_operations import pairs, ufuncs
from tracer.test_elementary import EXACT, arguments, assert_within, cubics_rounding, ulps

import gemmsmith as gs
from gemmsmith import backends, dtypes
from gemmsmith.epilogue import fuse
from gemmsmith.epilogue.operations import OPERATIONS
from gemmsmith.gpu.launch import Kernel, Launch
from gemmsmith.gpu.threads import block_id, from_lane, lane_id, sum_over_lanes, thread_id
from gemmsmith.problem import Place
from gemmsmith.tracer import constant, pointer_parameter
from gemmsmith.webgpu.device import Buffer
from gemmsmith.webgpu.launches import run_launch
from gemmsmith.webgpu.wgsl.listing import Listing

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
equal = np.testing.assert_array_equal


class Bare(Launch):
    def arguments(self):
        return {f"p{i}": Place(i) for i in range(30)}


def elementwise(function, *arrays):
    """The list that `function` gives for each element. All results lie in one buffer."""
    device, count = backends.named("webgpu").device, len(arrays[0])
    length, types = count + -count % 64, []

    def kernel(_):
        i, types[:] = block_id() * 64 + thread_id(), []
        loaded = [
            pointer_parameter(f"p{j}", dtypes.of(x.dtype))[i] for j, x in enumerate(arrays, 1)
        ]
        for j, value in enumerate(function(*loaded)):
            pointer_parameter("p0", value.dtype).shifted(16 * length * j)[i] = value
            types.append(value.dtype.numpy)

    # The key is new each time, since it cannot name `function`.
    key = np.random.default_rng().bytes(16)
    launch = Bare(None, Kernel(kernel, key, device.adapter.kernel_arch, 64), length // 64)
    with device.working():
        buffers = [Buffer(device, 16 * length * 100)]
        buffers += [device.upload(np.resize(x, length).view("u1")) for x in arrays]
        starts = dict.fromkeys(range(30), 0) | dict(enumerate(x.address for x in buffers))
        run_launch(device, launch, 0, starts, ())
        rows = device.download(buffers[0]).reshape(100, -1)
    return [row.view(dtype)[:count] for row, dtype in zip(rows, types, strict=False)]


def check(functions, total, *extras, tolerance=0):
    dtype, types = dtypes.of(total.dtype), [dtypes.of(x.dtype) for x in extras]
    fusions = [fuse(dtype, dtype, epilogue=f, extras=types) for f in functions]

    def apply(v, *xs):
        for x in fusions:
            yield x.epilogue.apply(v, xs, list(map(constant, x.scalars, x.epilogue.scalar_dtypes)))

    for function, result in zip(functions, elementwise(apply, total, *extras), strict=True):
        wanted, label = function(total, *extras), f"{getattr(function, 'label', function)}"
        if tolerance:
            np.testing.assert_allclose(result, wanted, tolerance, tolerance, err_msg=label)
        else:
            equal(result, wanted.astype(result.dtype), err_msg=label)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ufuncs_on_floats(dtype):
    sizes = [0, 0.1, 0.5, 1, 2.5, 3, 7.25, 40, np.inf, np.nan]
    x, y = pairs([*sizes, *(-size for size in sizes)], dtype)
    check(list(ufuncs("f")), x, y, tolerance=4 * np.finfo(dtype).eps)


def awkward_integers(dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    few = np.array([0, 1, 2, 3, 7, 8, 31, 32, 33, 63, 64, -1, -2, -7, 2**32 - 1, 2**32]).astype(
        dtype
    )
    drawn = rng.integers(info.min, info.max, 12, dtype) >> np.arange(12, dtype=dtype) * 3
    return np.concatenate([few, drawn, np.array([info.min, info.max], dtype)])


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
def test_ufuncs_on_integers(either, dtype):
    functions = [x for x in ufuncs("i", leave_out=["power"])]
    x, y = pairs(awkward_integers(dtype), dtype)
    check([f for f in functions if f(x, y).dtype.kind != "f"], x, y)


def test_ufuncs_on_booleans_and_complex_values():
    check(list(ufuncs("b", leave_out=["positive"])), *pairs([False, True], bool))
    x, y = pairs([1, -1, 0.5j, 1 + 2j, -0.3 + 0.7j, -2 - 1j, 0.25 - 1.5j], np.complex64)
    check(list(ufuncs("c")), x, y, tolerance=10 * np.finfo("f4").eps)


def test_conversions_have_the_bits_of_the_cpu(either):
    from support.elementwise import elementwise as on_cpu

    rng = np.random.default_rng(0)
    floats = np.float32([0, -0.0, np.inf, -np.inf, 2**31, -(2**31), 2**32, 2**63, -(2**63), 2**64])
    floats = np.append(floats, np.ldexp(rng.uniform(-1, 1, 500), rng.integers(-30, 70, 500)))
    integers = [x for x in dtypes.ALL if x.is_integer]
    narrow = [dtypes.float16, dtypes.bfloat16, dtypes.e4m3, dtypes.e5m2]
    for source, targets in [
        (np.float32(floats), integers + narrow),
        (np.float32([np.nan]), integers),
        (np.arange(0x7C01, dtype="u2").view("f2"), [dtypes.float32]),
        *((awkward_integers(x), [*integers, dtypes.float32]) for x in ("i1", "u4", "i8", "u8")),
        (np.int32([2**24 + 2**16 + 1, -(2**24) - 2**16 - 1, 2**31 - 1, -(2**31), 7]), narrow),
    ]:

        def convert(x, targets=targets):
            return [x.to(dtype) for dtype in targets]

        for found, wanted in zip(
            elementwise(convert, source), on_cpu(convert, source), strict=True
        ):
            equal(found.view("u1"), wanted.view("u1"), f"{source.dtype} to {found.dtype}")


def test_elementary_functions_are_as_accurate_as_on_a_cpu_with_no_fma(baseline):
    x = arguments(np.float32)[::3]
    x = x[abs(x) >= np.finfo("f4").tiny]
    results = elementwise(lambda v: [OPERATIONS[name].real(v) for name in EXACT], x)
    for (name, (exact, bound)), found in zip(EXACT.items(), results, strict=True):
        bound += cubics_rounding(x) if name == "gelu_tanh" else 0
        bound += np.clip(x, -40, 40).astype(float) ** 2 if name in ("erfc", "gelu") else 0
        assert_within(ulps(found, exact, x), bound + 1, x, np.full(len(x), name))


def test_the_compiler_cannot_regroup_floats():
    x, big = np.float32([1.3, np.inf]), 1.5 * 2**23
    rounded, nothing, times_zero = elementwise(lambda v: [v + big - big, v - v, v * 0], x)
    equal([rounded, nothing, times_zero], [[1, np.inf], [0, np.nan], [0, np.nan]])


def test_a_warp_is_32_threads_whatever_the_subgroups(baseline):
    x = np.arange(128, dtype="i4") ** 2
    total, mirrored = elementwise(lambda v: [sum_over_lanes(v), from_lane(v, 31 - lane_id())], x)
    equal(total, x.reshape(4, 32).sum(1).repeat(32))
    equal(mirrored, x.reshape(4, 32)[:, ::-1].ravel())


def test_a_copy_of_a_variable_is_kept_only_if_the_variable_changes():
    code = Listing()
    before, same = code.let("x"), code.let("y")
    with code.block("loop"):
        code.statement(f"z = {before} * {code.pure(f'{same} + 1')};", changes="z")
        code.statement("x = z;", changes="x")
    assert " ".join(code.text().split()) == "let v0 = x; loop { z = v0 * (y + 1); x = z; }"


def test_the_large_kernel_does_four_products_for_each_element_that_it_reads(either):
    a, b = (np.empty((4096, 4096), "f4") for _ in range(2))
    source = gs.plan(a, b, device="webgpu").source()
    module = source[source.rindex("struct Arguments") :]
    loop = re.search(r"^    for \(var steps.*?^    }", module, re.S | re.M)[0]
    assert "tiles: array<vec4<f32>" in module and "> a: array<vec4<f32>>" in module

    products = re.findall(r"^ +(sum_\d+) = fma\(vec4\(xs_\d\.\w\), ys_\d, \1\);$", loop, re.M)
    reads = len(re.findall(r"tiles\[", loop)) - len(re.findall(r"^ +tiles\[", loop, re.M))
    assert len(products) == loop.count("fma(") >= 4 * reads > 0

    # Only a step that reaches past K checks anything.
    whole = re.sub(r"^        } else {.*?^        }", "", loop, flags=re.S | re.M)
    assert whole.count("if (") == 1 and not re.search(r"select|min\(|masked", whole)
    assert max(map(len, module.splitlines())) <= 100
