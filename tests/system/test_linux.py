import os

import pytest

from gemmsmith.system.linux import Linux

pytestmark = pytest.mark.needs("linux")

V1 = "sys/fs/cgroup/cpu"
V2 = "sys/fs/cgroup"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {f"{V2}/cpu.max": "200000 100000\n"}, 2),
        ("0::/", {f"{V2}/cpu.max": "max 100000\n"}, 64),
        ("0::/", {f"{V2}/cpu.max": "10000 100000\n"}, 1),
        ("0::/", {f"{V2}/cpu.max": "9900000 100000\n"}, 64),
        ("0::/a/b", {f"{V2}/a/cpu.max": "250000 100000", f"{V2}/a/b/cpu.max": "800000 100000"}, 3),
        (
            "5:memory:/x\n4:cpu,cpuacct:/unmounted",
            {f"{V1}/cpu.cfs_quota_us": "400000\n", f"{V1}/cpu.cfs_period_us": "100000\n"},
            4,
        ),
        ("4:cpu:/", {f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "100000"}, 64),
        ("", {}, 64),
    ],
)
def test_the_tightest_quota_limits_a_large_host(groups, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert Linux(tmp_path).usable_cores() == cores


@pytest.mark.parametrize(("sharing_l2", "l2"), [("0,00000003", 2048), ("0,000000ff", 512)])
def test_an_l2_is_divided_among_its_cores_and_not_their_threads(sharing_l2, l2, tmp_path):
    caches = [
        ("Data", 1, "48K", 3),
        ("Instruction", 1, "32K", 3),
        ("Unified", 2, "2048K", sharing_l2),
    ]
    for index, values in enumerate([*caches, ("Unified", 3, "", "")]):
        folder = tmp_path / f"sys/devices/system/cpu/cpu0/cache/index{index}"
        folder.mkdir(parents=True)
        for name, value in zip(("type", "level", "size", "shared_cpu_map"), values, strict=True):
            (folder / name).write_text(f"{value}\n")
    assert Linux(tmp_path).cache_sizes() == {1: 48 << 10, 2: l2 << 10}


@pytest.mark.parametrize("fast", [0, 7])
def test_the_caches_are_a_fast_cores(fast, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    for core in range(8):
        capacity, size = (1024, "64K") if core == fast else (414, "32K")
        folder = tmp_path / f"sys/devices/system/cpu/cpu{core}/cache/index0"
        folder.mkdir(parents=True)
        files = {"type": "Data", "level": 1, "size": size, "shared_cpu_map": 1}
        for name, value in (files | {"../../cpu_capacity": capacity}).items():
            (folder / name).write_text(f"{value}\n")
    assert Linux(tmp_path).cache_sizes() == {1: 64 << 10}
