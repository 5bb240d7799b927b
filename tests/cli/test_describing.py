"""The commands that only describe: explain, info and cache."""

import json
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from support.standin import driver  # noqa: F401

from gemmsmith import cache


def test_the_version(command):
    assert command("--version").out == f"gemmsmith {metadata.version('gemmsmith')}\n"


def test_explain_needs_no_memory_for_its_operands(command):
    text = command("explain 1000000 --dtype float64").out
    assert "(M 1000000, N 1000000, K 1000000)" in text and re.search(r"kernel +packed", text)
    assert "not naive" in text


def test_explain_a_gpu_that_is_not_there(command):
    line = "explain 256x256x64 --device A100 --precision tf32 --kernel pipelined"
    text = command(f"{line} --ptxas --counts --banks --source").out
    for pattern in (
        r"waves +\d\.\d\d on 108 SMs",
        r"shared memory +[\d,]+ of 166,912 bytes",
        r"registers +\d+, 0 bytes spilled",
        r"bank conflicts +0\n",
        r"phase 0( +\d+){32}",
        r"\.target sm_80",
    ):
        assert re.search(pattern, text), pattern


def test_info_lists_each_gpu_or_why_it_is_of_no_use(command, driver):  # noqa: F811
    facts = json.loads(command("info --json -").out)
    assert "sm_90" in facts["cuda:0"] and "too old" in facts["cuda:3"]


def test_cache(command, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(Path("kernels").absolute()))
    cache.store("key", b"code")
    assert "1 entries" in command("cache").out
    command("cache --clear")
    assert cache.load("key") is None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain 2x3", "not a shape"),
        ("explain 8 --device Z80", "Z80"),
        ("explain 8 --banks", "for GPUs"),
        ("explain 99999999999", "too large"),
        ("explain 8 --dtype text", "not a type"),
        ("explain 8 --dtype text", "bfloat16, float32"),  # No array holds tf32.
        ("explain 8 --layout col", "one for each operand"),
        ("explain 8 --device T4 --kernel hopper", "cannot serve"),
        ("bench 9999999", "memory"),
        ("bench missing.csv", "missing.csv"),
        ("bench 8 --peers mkl", "no peer 'mkl'"),
        ("bench 8 --device sim:sm_80", "cannot be timed"),
        ("bench 8 --json nowhere/x.json", "no folder"),
        ("check --kernel fast", "no kernel family 'fast'"),
        ("check --device tpu", "unknown device"),
        ("tune 8 --device cpu", "real GPU"),
    ],
)
def test_bad_input_gets_one_line(command, line, message):
    error = command(line, status=1).err
    assert message in error and error.count("\n") == 1


def test_it_runs_as_a_module():
    ran = subprocess.run(
        [sys.executable, "-m", "gemmsmith", "info"], capture_output=True, text=True
    )
    assert ran.returncode == 0 and "threads" in ran.stdout
