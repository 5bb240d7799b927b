import inspect

import numpy as np
import pytest
from support.standin import driver  # noqa: F401

import gemmsmith as gs
from gemmsmith import language as gl


@gl.kernel(threads=64)
def scale(x, factor, n, *, masked=True):
    i = gl.block_id() * 64 + gl.thread_id()
    with gl.when(i < n if masked else True):
        x[i] = x[i] * factor


@pytest.mark.parametrize("device", ["sim:sm_75", "cuda"])
def test_arrays_change_in_place(device, request):
    if device == "cuda":
        request.getfixturevalue("driver")
    x = np.arange(100, dtype="f4")
    scale.launch(x, 0.5, 100, blocks=2, device=device)
    np.testing.assert_array_equal(x, np.arange(100) / 2)


def test_a_gpu_takes_empty_arrays_and_drops_no_store_to_a_read_only_one(driver):  # noqa: F811
    scale.launch(np.empty(0, "f4"), 2.0, 0, blocks=1, device="cuda")
    x = np.frombuffer(np.ones(4, "f4").tobytes(), "f4")
    scale.launch(x, 2.0, 0, blocks=1, device="cuda")
    with pytest.raises(ValueError, match="read-only"):
        scale.launch(x, 2.0, 4, blocks=1, device="cuda")


def test_numpy_numbers_keep_their_types():
    x = np.ones(3)
    scale.launch(x, np.float64(0.1), np.int64(3), blocks=1, device="sim:sm_80")
    assert (x == 0.1).all()


def test_the_simulator_names_a_missing_bounds_check():
    with pytest.raises(gs.sim.Hazard, match="bounds") as caught:
        scale.launch(np.ones(100, "f4"), 2.0, 100, blocks=2, device="sim:sm_80", masked=False)
    source, first = inspect.getsourcelines(scale.function)
    where = f"{__file__}:{first + len(source) - 1}: x[i] = x[i] * factor"
    assert str(caught.value).endswith(f"\nline {caught.value.line} is from {where}")


def test_both_sides_of_a_race_are_named_even_in_a_helper():
    def mirrored(tile):
        return tile[63 - gl.thread_id()]

    @gl.kernel(threads=64)
    def reverse(x):
        tile = gl.shared_memory(gl.int32, 64)
        with gl.loop(2):
            tile[gl.thread_id()] = x[gl.thread_id()]
            x[gl.thread_id()] = mirrored(tile)

    with pytest.raises(gs.sim.Hazard, match="race") as caught:
        reverse.launch(np.arange(64, dtype="i4"), blocks=1, device="sim:sm_80")
    _, read, written = str(caught.value).split("\n")
    assert read.endswith("return tile[63 - gl.thread_id()]")
    assert written.endswith("tile[gl.thread_id()] = x[gl.thread_id()]")


@pytest.mark.parametrize(
    ("x", "keywords", "message"),
    [
        (np.ones(8, "f4")[::2], {}, "contiguous copy"),
        (np.ones(4, ">f4"), {}, "plain values"),
        (np.ones(4, "f4"), {"blocks": 0}, "from 1 to"),
        (np.ones(4, "f4"), {"device": "cpu"}, "one thread on the CPU, not 64"),
        (np.ones(4, "f4"), {"device": "gpu"}, "unknown device"),
        (np.ones(4, "f8"), {}, r"convert one of them with \.to"),
        (np.array(["a"]), {}, "is not a type|cannot"),
    ],
)
def test_bad_launches_are_refused(x, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        scale.launch(x, 2.0, 4, **({"blocks": 1, "device": "sim:sm_80"} | keywords))


def test_names_stay_names_in_the_ptx():
    @gl.kernel(threads=1)
    def größe(out):
        total = gl.Variable(0, name="x; trap")
        with gl.loop(3, name="a:\nb") as i:
            total.value += i
        out[0] = total.value

    out = np.zeros(1, "i4")
    größe.launch(out, blocks=1, device="sim:sm_80")
    assert out[0] == 3


def test_constants_that_are_equal_but_not_the_same_get_their_own_kernels():
    @gl.kernel(threads=1)
    def fill(x, *, value):
        x[0] = gl.constant(value, gl.float32)

    x = np.ones(1, "f4")
    for value in (0.0, -0.0):
        fill.launch(x, value=value, blocks=1, device="sim:sm_80")
        assert np.signbit(x[0]) == np.signbit(value)
