"""macOS, as far as it goes without a Mac: its answers are played back, and its code compiled."""

import errno
import struct
from pathlib import Path

import numpy as np
import pytest
from support.programs import python

import gemmsmith as gs
from gemmsmith import system
from gemmsmith.cpu.kernels.packed import multipliers
from gemmsmith.cpu.target import NEON_MATRIX, Target
from gemmsmith.hosts import verdicts

pytestmark = pytest.mark.needs("posix")
SUPPORT = Path(__file__).parents[1] / "support"

M1_PRO = {
    "hw.optional.arm64": 1,
    "hw.optional.arm.FEAT_LSE": 1,
    "hw.optional.arm.FEAT_DotProd": 1,
    "hw.optional.arm.FEAT_I8MM": 0,
    "hw.memsize": 16 << 30,
    "hw.l2cachesize": 4 << 20,
    "hw.nperflevels": 2,
    "hw.perflevel0.name": b"Performance\0",
    "hw.perflevel0.logicalcpu": 8,
    "hw.perflevel0.l1dcachesize": 128 << 10,
    "hw.perflevel0.l2cachesize": 12 << 20,
    "hw.perflevel0.cpusperl2": 4,
    "hw.perflevel1.name": b"Efficiency\0",
    "hw.perflevel1.logicalcpu": 2,
}


class Libc:
    def __init__(self, values, regions=()):
        self.values, self.regions = values, regions

    def sysctlbyname(self, name, buffer, size, new, new_size):
        if (value := self.values.get(name.decode())) is None:
            return -1
        if isinstance(value, int):
            value = value.to_bytes(8 if value >> 31 else 4, "little")
        buffer.raw, size[0] = value.ljust(len(buffer), b"?"), len(value)
        return 0

    def proc_pidinfo(self, process, flavour, address, buffer, size):
        assert (flavour, size) == (8, 1272)
        for start, length, protection, mode, inode in self.regions:
            if start + length > address.value:
                fields = {0: protection, 60: mode, 80: start, 88: length, 96: 7, 104: inode}
                for offset, value in fields.items():
                    struct.pack_into("<Q", buffer, offset, value)
                return size
        return 0


def mac(values=M1_PRO, regions=()):
    from gemmsmith.system.macos import MacOS

    return MacOS(Libc(values, regions))


def test_it_describes_the_performance_cores():
    m1 = mac()
    assert (m1.usable_cores(), m1.physical_memory(), m1.has_matrix_unit) == (8, 16 << 30, True)
    assert m1.cache_sizes() == {1: 128 << 10, 2: 3 << 20, 3: 0}
    assert [name for name, x in m1.arm_features().items() if x] == ["neon", "lse", "dotprod"]
    assert mac(M1_PRO | {"hw.perflevel1.name": b"Performance\0"}).usable_cores() == 10


def test_an_older_system_has_no_levels():
    intel = mac({"hw.l1dcachesize": 32 << 10, "hw.l2cachesize": 256 << 10})
    assert intel.cache_sizes() == {1: 32 << 10, 2: 256 << 10, 3: 0}
    assert intel.usable_cores() >= 1 and not intel.has_matrix_unit


def test_files_and_shared_memory_are_listed():
    regions = [(100, 10, 1, 1, 42), (200, 10, 3, 2, 0), (300, 10, 3, 4, 42), (400, 10, 3, 5, 0)]
    assert mac(regions=regions).mappings() == [
        (100, 110, None, (7, 42), False),
        (300, 310, None, (7, 42), True),
        (400, 410, None, None, True),
    ]
    with pytest.raises(OSError):
        mac().mappings()


def test_only_a_full_disk_refuses_a_reservation(tmp_path, monkeypatch):
    def refuse(file, command, request):
        assert (command, struct.unpack("=Iiqqq", request)) == (42, (4, 3, 0, 5000, 0))
        raise OSError(cause, "refused")

    monkeypatch.setattr("fcntl.fcntl", refuse)
    with open(tmp_path / "file", "w+b") as file:
        cause = errno.ENOSPC
        with pytest.raises(OSError, match="refused"):
            mac().reserve(file, 5000)
        cause = errno.ENOTSUP
        mac().reserve(file, 5000)
    assert (tmp_path / "file").stat().st_size == 5000


@pytest.mark.parametrize(
    ("dtype", "shape", "is_ours"),
    [
        ("f4", (1, 8, 4096, 4096), False),
        ("f8", (1, 4096, 4096, 4096), False),
        ("f4", (5000, 4, 4, 4), True),
        ("f2", (1, 512, 512, 512), True),
        ("i8", (1, 512, 512, 512), True),
    ],
)
def test_large_floats_are_left_to_accelerate(monkeypatch, dtype, shape, is_ours):
    sizes = verdicts.Sizes(np.dtype(dtype).num, *shape)
    for has_unit, expected in (False, True), (True, is_ours):
        monkeypatch.setattr(system.current, "has_matrix_unit", has_unit)
        assert verdicts.is_favoured(sizes, True, False, False, False) == expected
        assert verdicts.beats_torch(sizes, dtype in ("f4", "f8"), False, True) == expected


def test_apples_cores_keep_to_their_faster_instructions():
    x = np.ones((2, 2), "i1")
    m4, precision = (
        Target("arm64-apple-darwin", "apple-m4", NEON_MATRIX.features),
        gs.plan(x, x).precision,
    )
    assert type(multipliers.choose(precision, m4, False)) is multipliers.ByteDot
    assert type(multipliers.choose(precision, NEON_MATRIX, False)) is multipliers.SquareDot


@pytest.mark.emulated
def test_every_kernel_and_the_pool_compile():
    done = python(SUPPORT / "as_macos.py", "compile")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.needs("linux")
def test_its_objects_load_and_run_on_linux():
    done = python(SUPPORT / "as_macos.py", "run")
    assert done.returncode == 0, done.stdout + done.stderr
