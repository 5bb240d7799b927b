import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from numpy.lib.format import write_array

from gemmsmith import system
from gemmsmith.cli.multiply import parse_size

A, B = np.random.default_rng(0).integers(-9, 9, (2, 40, 40)).astype(np.float32)
KILLED = 3 if sys.platform == "win32" else -signal.SIGINT
LINE = "multiply a.npy b.npy -o c.npy"


@pytest.fixture(autouse=True)
def files(command):
    np.save("a.npy", A)
    np.save("b.npy", B)
    Path("c.npy").write_bytes(b"earlier")


def assert_untouched():
    assert Path("c.npy").read_bytes() == b"earlier"
    assert sorted(os.listdir()) == ["a.npy", "b.npy", "c.npy"]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_every_kind_of_npy_file(command, version, order, dtype):
    with open("a.npy", "wb") as file:
        write_array(file, A.astype(dtype, order=order), version)
    command(LINE)
    np.testing.assert_array_equal(np.load("c.npy"), A @ B, strict=True)


@pytest.mark.parametrize(("a", "b"), [(A[0], B[0]), (A[:0], B), (A[:, :0], B[:0])])
def test_results_with_no_axes_no_elements_or_no_terms(command, a, b):
    np.save("a.npy", a)
    np.save("b.npy", b)
    command(LINE)
    np.testing.assert_array_equal(np.load("c.npy"), a @ b, strict=True)


def test_options(command):
    np.save("bias.npy", A[0])
    command(f"{LINE} --transpose-b --alpha 2 --bias bias.npy --epilogue relu --out-dtype int8")
    expected = np.clip(2 * A @ B.T + A[0], 0, 127).astype(np.int8)
    np.testing.assert_array_equal(np.load("c.npy"), expected, strict=True)


@pytest.mark.needs("posix")
def test_the_output_may_be_an_input_and_keeps_its_links_and_mode(command):
    Path("link.npy").symlink_to("a.npy")
    Path("a.npy").chmod(0o640)
    command("multiply a.npy a.npy -o link.npy")
    np.testing.assert_array_equal(np.load("a.npy"), A @ A)
    assert Path("link.npy").is_symlink() and Path("a.npy").stat().st_mode & 0o777 == 0o640


def test_the_output_may_be_every_input(command):
    command("multiply a.npy a.npy --transpose-b --bias a.npy -o a.npy")
    np.testing.assert_array_equal(np.load("a.npy"), A @ A.T + A)
    assert_untouched()


@pytest.mark.needs("windows")
def test_an_output_that_is_mapped_is_refused_before_any_work(command, monkeypatch):
    monkeypatch.delattr("gemmsmith.large.out_of_core.multiply")
    mapped = np.memmap("c.npy", mode="r")
    assert "c.npy: Windows replaces no file that is open or mapped" in command(LINE, status=1).err
    assert mapped.tobytes() == b"earlier"
    assert_untouched()


def rewrite(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def archive(path):
    with path.open("wb") as file:
        np.savez(file, A)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (rewrite(lambda data: data[:-1]), "a.npy is truncated"),
        (rewrite(lambda data: data[:20]), "a.npy is truncated"),
        (rewrite(lambda data: b""), "not an .npy file"),
        (rewrite(lambda data: data.replace(b"(40,", b"((40")), "header"),
        (rewrite(lambda data: data.replace(b"(40,", b"(-4,")), "header"),
        (rewrite(lambda data: pickle.dumps(A)), "not an .npy file"),
        (archive, ".npz archive"),
        (lambda path: torch.save(torch.ones(2), path), "a.npy is a PyTorch file"),
        (lambda path: ZipFile(path, "w").writestr("a.csv", "1"), "not an .npy file"),
        (lambda path: np.save(path, A.astype(object)), "pickled"),
        (lambda path: np.save(path, A.astype(str)), "not numbers"),
        pytest.param(
            lambda path: np.save(path, A.astype(np.longdouble)),
            "not a type that gemmsmith",
            marks=pytest.mark.needs("linux"),  # Elsewhere it may be saved as float64.
        ),
        (lambda path: np.save(path, A[:, 1:]), "(40, 39) and (40, 40)"),
        (lambda path: np.save(path, A[0, 0]), "no dimensions"),
    ],
)
def test_bad_files(command, spoil, message):
    spoil(Path("a.npy"))
    error = command(LINE, status=1).err
    assert message in error and error.count("\n") == 1
    assert_untouched()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--memory lots", "such as 512MB"),
        ("--memory 512", "at least 32MB"),
        ("--precision quick", "precision must be one of"),
        ("--kernel fast", "no kernel 'fast'"),
        ("--out-dtype bfloat16", "no name for bfloat16"),
        ("-o nowhere/c.npy", "no folder nowhere"),
        ("-o c.csv", "c.csv names text, and only .npy is written"),
        ("-o c.NPZ", "only .npy is written"),
        ("-o .", "not a regular file"),
    ],
)
def test_bad_options(command, more, message):
    assert message in command(f"{LINE} {more}", status=1).err
    assert_untouched()


def test_an_input_is_known_by_its_name_and_an_output_may_have_a_name_of_no_format(command):
    np.savetxt("a.csv", A, delimiter=",")
    assert "by its name text" in command("multiply a.csv b.npy -o c.npy", status=1).err
    command("multiply a.npy b.npy -o c.tmp")
    np.testing.assert_array_equal(np.load("c.tmp"), A @ B)


def test_sizes():
    sizes = [parse_size(text) for text in ("512MB", "1.5 gb", "2GiB", "64M", "40000000")]
    assert sizes == [512 * 10**6, 15 * 10**8, 2**31, 64 * 10**6, 4 * 10**7]


@pytest.mark.needs("posix")
def test_no_room_for_the_result(command):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (A.nbytes // 2, limits[1]))
    try:
        error = command(LINE, status=1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "needs room" in error
    assert_untouched()


@pytest.mark.parametrize(
    "name",
    ["SIGINT", *system.current.endings, pytest.param("SIGKILL", marks=pytest.mark.needs("posix"))],
)
def test_a_signal_part_way_leaves_the_output_as_it_was(name):
    ending = signal.Signals[name]
    script = (
        "import signal\n"
        "from gemmsmith.cli import main\n"
        "from gemmsmith.large.out_of_core import Tiles\n"
        f"for name in {system.current.endings}:  # The tests may run under nohup.\n"
        "    signal.signal(signal.Signals[name], signal.SIG_DFL)\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"Tiles.store = lambda tiles: signal.raise_signal({int(ending)})\n"
        "main()"
    )
    ran = subprocess.run([sys.executable, "-c", script, *LINE.split()], capture_output=True)
    assert ran.returncode == (-ending if name == "SIGKILL" else 130) and not ran.stderr
    assert Path("c.npy").read_bytes() == b"earlier"
    if name != "SIGKILL":
        assert_untouched()


@pytest.mark.parametrize(("module", "status"), [("numpy", KILLED), ("llvmlite", 130)])
def test_ctrl_c_stops_it_though_an_import_swallows_the_exception(module, status):
    script = f"""
import contextlib, runpy, signal, sys

def interrupt(event, details):
    if event == "import" and details[0] == {module!r}:
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt)
runpy.run_module("gemmsmith", run_name="__main__")
"""
    ran = subprocess.run([sys.executable, "-c", script, *LINE.split()], capture_output=True)
    assert ran.returncode == status and not ran.stderr
    assert_untouched()
