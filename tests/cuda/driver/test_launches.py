"""The real driver layer, end to end, through cuda-bindings and the stand-in driver."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.operands import LAYOUTS, random_array
from support.reference import check_product

import gemmsmith as gs
from gemmsmith.cuda.driver import DeviceArray, launches, open_device
from gemmsmith.cuda.driver.launches import Launcher


def whole_numbers(*shapes, dtype="f4"):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]


class Product:
    """Operands on a GPU, and the executable whose schedule's name passes `wanted`."""

    def __init__(self, shape, dtype, wanted, device="cuda:0"):
        m, n, k = shape
        a, b = whole_numbers((m, k), (k, n), dtype=dtype)
        self.expected = a @ b
        self.arrays = [DeviceArray.upload(x, device) for x in (a, b, np.zeros_like(self.expected))]
        names = gs.plan(*self.arrays)._prepared.executable.alternatives()
        self.executable = gs.plan(
            *self.arrays, kernel=next(filter(wanted, names))
        )._prepared.executable

    def run(self, stream=0):
        self.executable.run([x.address for x in self.arrays], (), stream)

    def check_and_clear(self):
        np.testing.assert_array_equal(self.arrays[2].to_host(), self.expected)
        self.arrays[2].buffer.fill(0)


def split_product():
    return Product((2, 8, 512), "f4", lambda name: "skinny" in name and "split" in name)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_host_arrays_go_there_and_back(driver, layout):
    rng = np.random.default_rng(0)
    a, b, out = (random_array(rng, s, "float32", layout) for s in ((5, 6), (6, 7), (5, 7)))
    check_product(a, b, out, device="cuda", kernel="naive")
    assert driver.launches and not driver.thread.contexts


@pytest.mark.parametrize("pitch", [8, 2**18])
def test_a_strided_host_result_keeps_its_gaps(driver, pitch):
    a, b, whole = whole_numbers((4, pitch), (3, 2), (4, pitch))
    expected = whole.copy()
    expected[::-1, 1:4:2] = a[:, :3] @ b + 2 * whole[::-1, 1:4:2]
    driver.memory = sum(x.nbytes for x in driver.allocations.values()) + 2**20
    gs.matmul(a[:, :3], b, whole[::-1, 1:4:2], beta=2, device="cuda", kernel="naive")
    np.testing.assert_array_equal(whole, expected)


def test_calls_leave_no_memory_behind(driver):
    a, b = whole_numbers((4, 4), (4, 4))
    gc.collect()
    before = set(driver.allocations)
    gs.matmul(a, b, device="cuda", kernel="small")
    assert set(driver.allocations) == before


def test_device_arrays_never_wait_and_scalars_change(driver):
    a, b, bias = whole_numbers((5, 4), (4, 3), 3, dtype="c8")
    x, y, z = map(DeviceArray.upload, (a, b, bias))
    plan = gs.plan(x, y, alpha=1j, bias=z)
    plan(x, y)
    assert 0 not in driver.waits
    driver.reset()
    result = plan(x, y, alpha=2 - 3j)
    assert not driver.waits and len(driver.launches) == 1
    np.testing.assert_array_equal(result.to_host(), (2 - 3j) * (a @ b) + bias)


def test_each_gpu_uses_its_own_context_and_restores_the_callers(driver):
    products = [
        Product((20, 16, 32), "f2", lambda x: "pipelined" in x, f"cuda:{i}") for i in (1, 2)
    ]
    with open_device("cuda:1").current():
        assert open_device("cuda").ordinal == 1
        for ordinal, product in enumerate(products, 1):
            product.run()
            product.check_and_clear()
            assert driver.launches[-1].ordinal == ordinal and driver.ordinal() == 1


def test_hopper_gets_its_cluster_shared_memory_and_tensor_maps(driver, monkeypatch):
    monkeypatch.setattr(launches, "KEPT_TENSOR_MAPS", 2)
    product = Product((256, 128, 64), "f2", lambda name: "hopper" in name)
    plan = gs.plan(*product.arrays)._prepared.executable
    clustered = (
        gs.plan(*product.arrays, kernel=name)._prepared.executable for name in plan.alternatives()
    )
    product.executable = next(x for x in clustered if x.schedule.launches[-1].kernel.cluster > 1)
    product.run()
    product.check_and_clear()
    launched = driver.launches[-1]
    assert launched.cluster == 2 and launched.overlaps and launched.shared_bytes > 48 * 1024

    driver.reset()
    product.run()
    assert driver.calls["cuTensorMapEncodeTiled"] == 0
    others = [DeviceArray.empty((256, 128), "f2") for _ in range(2)]
    for out in (*others, product.arrays[2]):
        product.arrays[2] = out
        product.run()
        product.check_and_clear()
    assert driver.calls["cuTensorMapEncodeTiled"] == 3


def test_each_stream_keeps_a_workspace_of_its_own(driver):
    product, streams = split_product(), [driver.new_stream(), driver.new_stream()]
    for stream in streams:
        product.run(stream)
    driver.reset()
    for stream in streams:
        product.run(stream)
        assert driver.launches[-1].stream == stream
        product.check_and_clear()
    assert driver.calls["cuMemAllocFromPoolAsync"] == 0
    assert len({open_device().workspaces[stream].address for stream in streams}) == 2

    product.run(launches.PER_THREAD_STREAM)
    assert driver.calls["cuMemAllocFromPoolAsync"] == driver.calls["cuMemFreeAsync"] == 1


def test_a_first_call_can_be_captured_and_is_checked_later(driver):
    product, stream, device = split_product(), driver.new_stream(), open_device()
    device.verdicts.clear()
    replay = driver.capture(stream, lambda: product.run(stream))
    assert not (driver.launches or device.verdicts or stream in device.workspaces)
    for _ in range(2):
        replay()
        product.check_and_clear()
    product.run(stream)
    assert set(device.verdicts) == {x.kernel for x in product.executable.schedule.launches}


def test_a_check_does_not_disturb_another_streams_capture(driver):
    product = split_product()
    open_device().verdicts.clear()
    product.run()
    open_device().verdicts.clear()
    product = split_product()
    driver.capture(driver.new_stream(), product.run)
    product.check_and_clear()
    assert set(open_device().verdicts.values()) == {"passed"}


def test_threads_share_a_launcher(driver):
    product = split_product()
    launch = Launcher(open_device(), product.executable.schedule).launch
    (a, b, _), expected = product.arrays, product.expected

    def multiply(scale):
        x = DeviceArray.upload(a.to_host() * np.float32(scale))
        out = DeviceArray.empty(expected.shape, "f4")
        launch([x.address, b.address, out.address], (), 0)
        np.testing.assert_array_equal(out.to_host(), scale * expected)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(multiply, range(12)))


def test_group_sizes_stay_on_the_device(driver):
    x, weights = whole_numbers((9, 8), (3, 8, 4))
    arrays = [DeviceArray.upload(v) for v in (x, weights, np.array([2, 0, 7], np.int32))]
    gs.grouped_matmul(*arrays)
    driver.reset()
    result = gs.grouped_matmul(*arrays)
    assert not driver.waits and len(driver.launches) == 1
    np.testing.assert_array_equal(result.to_host(), [*x[:2] @ weights[0], *x[2:] @ weights[2]])
