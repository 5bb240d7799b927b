"""Windows 10 and later, for x64."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
import sys
import time
from collections.abc import Hashable, Iterator
from contextlib import suppress
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import IO

from gemmsmith.system import windows_access
from gemmsmith.system.interface import Mapping, System

assert sys.platform == "win32"

# Handles of our own, since those of `ctypes.windll` share their prototypes with other libraries.
kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
kernel32.CreateThread.restype = kernel32.CreateFileW.restype = c_void_p
_PROCESS = c_void_p(-1)

_PROCESSOR = struct.Struct("=Q I 4x B 3x I I 4x")
"""Of a SYSTEM_LOGICAL_PROCESSOR_INFORMATION: mask, relation, and a cache's level, size and type."""
_RELATION_CACHE, _UNIFIED, _DATA = 2, 0, 2
_AMX_TILES = 3 << 17
_CPU_RATE_CONTROL, _ENABLED, _HARD_CAP, _MIN_MAX_RATE = 15, 1, 4, 16
_SPANS_GROUPS = 20348
"""From this build on, a process's threads run in every group of 64 processors unasked."""

_REGION = struct.Struct("=Q Q 8x Q 4x I I 4x")
"""Of a MEMORY_BASIC_INFORMATION: address, the view's base, size, protection and type."""
_MEM_MAPPED, _PAGE_READWRITE, _PAGE_EXECUTE_READWRITE = 0x40000, 0x04, 0x40
_SHARE_ALL, _OPEN_EXISTING, _INVALID = 7, 3, 2**64 - 1
_IN_USE = 5, 32, 1224
"""Access denied, a sharing violation, and a file with a mapping."""
_RETRIES = 0.01, 0.03, 0.1, 0.3


class Windows(System):
    math_libraries = ("ucrtbase",)
    cuda_library = "nvcuda.dll"
    endings = ("SIGTERM", "SIGBREAK")
    draft_mode = 0o777  # 0o700 would give its files an access list that a move does not undo.

    def cache_sizes(self) -> dict[int, int]:
        entries, size = ctypes.create_string_buffer(1 << 16), c_uint32(1 << 16)
        if not kernel32.GetLogicalProcessorInformation(entries, byref(size)):
            return {}
        sizes, sharers = {}, {}
        for mask, relation, level, nbytes, kind in _PROCESSOR.iter_unpack(entries[: size.value]):
            if relation == _RELATION_CACHE and kind in (_UNIFIED, _DATA) and mask & 1:
                sizes[level], sharers[level] = nbytes, mask.bit_count()
        if 1 in sharers and 2 in sharers:  # The threads that share an L1 are one core.
            sizes[2] //= max(1, sharers[2] // sharers[1])
        return sizes

    def permits_tiles(self) -> bool:
        """Windows 11 makes room for them when a thread first uses them."""
        enabled = kernel32.GetEnabledXStateFeatures
        return enabled() & _AMX_TILES == _AMX_TILES

    def _cores(self) -> int:
        return _restricted_cores() or sum(_groups())

    def _quotas(self) -> Iterator[float]:
        """That of the process's job, as in a container. It is in parts of 10,000 of the machine."""
        limit = (c_uint32 * 2)()
        if kernel32.QueryInformationJobObject(None, _CPU_RATE_CONTROL, limit, 8, None):
            flags, rate = limit
            if flags & _ENABLED and flags & (_HARD_CAP | _MIN_MAX_RATE):
                yield (rate if flags & _HARD_CAP else rate >> 16) * sum(_groups()) / 10_000

    def start_threads(self, name: str, function: int, arguments: dict[int, int]) -> None:
        groups = _groups()
        spreads = len(groups) > 1 and sys.getwindowsversion().build < _SPANS_GROUPS
        homes = [group for group, size in enumerate(groups) for _ in range(size)]
        for number, argument in arguments.items():
            started = None, c_size_t(0), c_void_p(function), c_void_p(argument), 0, None
            if not (thread := c_void_p(kernel32.CreateThread(*started))):
                return
            with suppress(AttributeError):  # Server 2016 lacks it.
                kernel32.SetThreadDescription(thread, name)
            if spreads and not _restricted_cores():
                group = homes[number % len(homes)]
                affinity = (c_uint64 * 2)((1 << groups[group]) - 1, group)
                kernel32.SetThreadGroupAffinity(thread, affinity, None)
            kernel32.CloseHandle(thread)

    def cause_of_exit(self, status: int) -> str:
        """A crash leaves the code of its exception."""
        code = status & 0xFFFF_FFFF
        return f"exception {code:#x}" if code >> 31 else f"exit status {status}"

    def physical_memory(self) -> int:
        status = (c_uint64 * 8)(64)  # A MEMORYSTATUSEX, which starts with its own size
        if not kernel32.GlobalMemoryStatusEx(status):
            raise ctypes.WinError(ctypes.get_last_error())
        return status[1]

    def _anonymous(self, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size)

    def mappings(self) -> list[Mapping]:
        """Windows does not tell which part of its file a view shows."""
        found, address, region = [], 0, ctypes.create_string_buffer(_REGION.size)
        file_at = cache(_file_at)
        while kernel32.VirtualQuery(c_void_p(address), region, c_size_t(_REGION.size)):
            start, base, size, protection, kind = _REGION.unpack(region)
            address = start + size
            if kind == _MEM_MAPPED:
                writes = bool(protection & (_PAGE_READWRITE | _PAGE_EXECUTE_READWRITE))
                found.append(Mapping(start, address, None, file_at(base), writes))
        return found

    def release(self, memory: mmap.mmap, address: int, start: int, stop: int) -> None:
        """Unlocking pages that are not locked takes them out of the working set."""
        kernel32.VirtualUnlock(c_void_p(address + start), c_size_t(min(stop, len(memory)) - start))

    def script_path(self, script: str) -> str:
        return os.path.abspath(script)

    def script_folder(self, script: str) -> str:
        return os.path.dirname(os.path.abspath(script))

    def is_private(self, folder: os.PathLike[str]) -> bool:
        return windows_access.is_private(os.fspath(folder))

    def make_private(self, folder: os.PathLike[str]) -> None:
        windows_access.make_private(os.fspath(folder))

    def copy_permissions(self, source: os.PathLike[str], path: os.PathLike[str]) -> None:
        with suppress(OSError):  # Not every file system has access lists.
            windows_access.copy_list(os.fspath(source), os.fspath(path))

    def nameless_file(self, folder: str | None) -> IO[bytes]:
        """In a folder whose access list refuses it, `tempfile` would try other names for hours."""
        if folder is None:
            return super().nameless_file(folder)
        path = os.path.join(folder, f".gemmsmith-{os.urandom(8).hex()}")
        return open(path, "x+b", opener=lambda name, flags: os.open(name, flags | os.O_TEMPORARY))

    def reserve(self, file: IO[bytes], nbytes: int) -> None:
        """A file has blocks for all of its length. One that is mapped cannot be truncated."""
        if os.fstat(file.fileno()).st_size < nbytes:
            file.seek(nbytes - 1)
            file.write(b"\0")
            file.flush()

    def replace(self, draft: os.PathLike[str], path: os.PathLike[str]) -> None:
        """Virus scanners and indexers hold a new file for a moment."""
        for pause in (*_RETRIES, None):
            try:
                return os.replace(draft, path)
            except OSError as error:
                if error.winerror not in _IN_USE:
                    raise
            if pause:
                time.sleep(pause)
        raise PermissionError(
            f"cannot write {path}: Windows replaces no file that is open or mapped, here or in "
            "another program; close it and drop the arrays that map it, or choose another name"
        )

    def require_replaceable(self, path: os.PathLike[str]) -> None:
        if os.path.isfile(path):
            self.replace(path, path)

    def let_go(self, memory: mmap.mmap) -> None:
        memory.close()


def _groups() -> list[int]:
    """How many processors each has."""
    count = kernel32.GetActiveProcessorGroupCount() & 0xFFFF
    return [kernel32.GetActiveProcessorCount(group) for group in range(count)]


def _restricted_cores() -> int:
    """How many the process is confined to, or 0."""
    own, whole = c_size_t(), c_size_t()
    kernel32.GetProcessAffinityMask(_PROCESS, byref(own), byref(whole))
    return own.value.bit_count() if own.value != whole.value else 0


def _file_at(address: int) -> Hashable | None:
    """What identifies the file of a view, under any of its names."""
    name = ctypes.create_unicode_buffer(1 << 15)
    if not kernel32.K32GetMappedFileNameW(_PROCESS, c_void_p(address), name, len(name)):
        return None
    path = name.value if name.value.startswith("\\??\\") else r"\\?\GLOBALROOT" + name.value
    file = c_void_p(kernel32.CreateFileW(path, 0, _SHARE_ALL, None, _OPEN_EXISTING, 0, None))
    if file.value == _INVALID:
        return None
    facts = (c_uint32 * 13)()  # A BY_HANDLE_FILE_INFORMATION
    kernel32.GetFileInformationByHandle(file, facts)
    kernel32.CloseHandle(file)
    volume, index = facts[7], facts[11] << 32 | facts[12]
    return (volume, index) if index else None
