"""Linux."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import takewhile

from gemmsmith.system.interface import Mapping, System

HUGE_PAGE = 2 << 20

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_FEATURES = {
    "neon": (_AT_HWCAP, 1),
    "lse": (_AT_HWCAP, 8),
    "dotprod": (_AT_HWCAP, 20),
    "i8mm": (_AT_HWCAP2, 13),
    "bf16": (_AT_HWCAP2, 14),
}
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
_FORKED_WITHOUT_EXEC = 0x40
_MAPPING = rb"(?m)^(\w+)-(\w+) (....) (\w+) (\S+ \d+)"
_WRITTEN_FILE = rb"w.s \w+ (\S+ \d+)"


class Linux(System):
    math_libraries = ("libm.so", "libm-2.", "ld-musl")

    def __init__(self, root: str | os.PathLike[str] = "/") -> None:
        self._root, self.libc = root, ctypes.CDLL(None, use_errno=True)

    def processor(self) -> str:
        lasting = ("vendor_id", "cpu family", "model", "stepping", "flags", "Features", "CPU ")
        try:
            with open(os.path.join(self._root, "proc/cpuinfo"), errors="replace") as lines:
                return "".join(x for x in takewhile(str.strip, lines) if x.startswith(lasting))
        except OSError:
            return ""

    def arm_features(self) -> dict[str, bool]:
        entry = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", self.libc))
        return {name: bool(entry(key) >> bit & 1) for name, (key, bit) in _ARM_FEATURES.items()}

    def cache_sizes(self) -> dict[int, int]:
        """Of a fast core. Where cores differ, the fast ones come first or last."""
        ends = (f"sys/devices/system/cpu/cpu{x}" for x in (0, super()._cores() - 1))
        core = max(ends, key=lambda x: int(self._read(f"{x}/cpu_capacity") or 0))
        sizes, sharers = {}, {}
        for index in range(8):
            folder = f"{core}/cache/index{index}"
            kind, level, size, cpus = (
                self._read(f"{folder}/{name}").strip()
                for name in ("type", "level", "size", "shared_cpu_map")
            )
            with suppress(ValueError):
                if kind != "Instruction":
                    sizes[int(level)] = int(size.removesuffix("K")) << 10
                    sharers[int(level)] = int(cpus.replace(",", ""), 16).bit_count()
        if sharers.get(1) and sharers.get(2):  # The threads that share an L1 are one core.
            sizes[2] //= max(1, sharers[2] // sharers[1])
        return sizes

    def permits_tiles(self) -> bool:
        arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
        return self.libc.syscall(arch_prctl, request_permission, tile_data) == 0

    def _cores(self) -> int:
        return len(_allowed_cores())

    def _quotas(self) -> Iterator[float]:
        """The CPU quota of the process's control group and of each above it, in cores."""
        for line in self._read("proc/self/cgroup").splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            mount = "sys/fs/cgroup/cpu" if controllers else "sys/fs/cgroup"
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            parts = group.rstrip("/").split("/")
            for depth in range(len(parts)):
                folder = mount + "/".join(parts[: depth + 1])
                fields = " ".join(self._read(f"{folder}/{name}") for name in names).split()
                if len(fields) == 2 and all(map(str.isdigit, fields)):
                    yield int(fields[0]) / int(fields[1])

    def _preparation(self, name: str) -> Callable[[ctypes.c_void_p], None]:
        libc, cores = self.libc, sum(1 << core for core in _allowed_cores())
        words = [cores >> shift for shift in range(0, cores.bit_length(), 64)]
        mask = (ctypes.c_uint64 * len(words))(*words)

        def prepare(thread: ctypes.c_void_p) -> None:
            # It has inherited the caller's mask, which may be pinned.
            libc.pthread_setaffinity_np(thread, ctypes.c_size_t(ctypes.sizeof(mask)), mask)
            libc.pthread_setname_np(thread, name.encode())

        return prepare

    def can_share_openmp(self) -> bool:
        """They do not survive a fork, even one before our import, and GNU's would be waited for."""
        after_name = self._read("proc/self/stat").rpartition(")")[2].split()
        return bool(after_name) and not int(after_name[6]) & _FORKED_WITHOUT_EXEC

    def prefer_huge_pages(self, address: int, size: int) -> None:
        skipped = -address % HUGE_PAGE
        if size - skipped >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            start, length = address + skipped, (size - skipped) // HUGE_PAGE * HUGE_PAGE
            self.libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)

    def _anonymous(self, size: int) -> mmap.mmap:
        """Large spans get huge pages if they can."""
        if size >= HUGE_PAGE // 4:
            size += -size % HUGE_PAGE
        memory = super()._anonymous(size)
        if size >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
        return memory

    def mappings(self) -> list[Mapping]:
        with open(os.path.join(self._root, "proc/self/maps"), "rb") as maps:
            listing = maps.read()
        files = set(re.findall(_WRITTEN_FILE, listing))
        return [
            Mapping(int(low, 16), int(high, 16), int(low, 16) - int(offset, 16), file, b"s" in mode)
            for low, high, mode, offset, file in (re.findall(_MAPPING, listing) if files else ())
            if file in files
        ]

    def _read(self, path: str) -> str:
        try:
            with open(os.path.join(self._root, path), "rb") as file:
                return os.fsdecode(file.read())
        except OSError:
            return ""


def _allowed_cores() -> set[int]:
    """The main thread's cores, as they were before OpenMP pinned it to its first place."""
    cores = os.sched_getaffinity(os.getpid())
    if any(name in os.environ for name in _BINDING_VARIABLES):
        import threadpoolctl

        runtimes = threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers
        bound = [places for each in runtimes if (places := list(_places(each.dynlib)))]
        return cores.union(*(place for places in bound if places[0] == cores for place in places))
    return cores


def _places(openmp: ctypes.CDLL) -> Iterator[set[int]]:
    for place in range(openmp.omp_get_num_places() if hasattr(openmp, "omp_get_num_places") else 0):
        cores = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, cores)
        yield set(cores)
