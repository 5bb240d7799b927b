"""What gemmsmith asks of a system, with the answer of POSIX or else a safe one."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import signal
import stat
from collections.abc import Callable, Hashable, Iterable
from typing import IO, Any, NamedTuple


class Mapping(NamedTuple):
    """A span of addresses that shows a file."""

    start: int
    end: int
    origin: int | None
    """The address that the file's first byte would have, if the system tells."""
    file: Hashable | None
    """None may be any file."""
    writes_through: bool


class System:
    math_libraries: tuple[str, ...] = ()
    """How the name of a C library that every Python process has loaded starts."""
    cuda_library = "libcuda.so.1"
    libc: Any = None
    """All the symbols of the process, on a system whose own objects are ELF."""
    has_matrix_unit = False
    """Whether the system's own BLAS uses hardware that our kernels cannot."""
    endings: tuple[str, ...] = ("SIGTERM", "SIGHUP")
    """The signals, besides Ctrl-C's, that ask a command to end."""
    draft_mode = 0o700
    """Of the folder in which a file is written before it gets its name and permissions."""

    # The CPU

    def processor(self) -> str:
        """The model and features of the first core, or nothing if the system does not list them."""
        return ""

    def arm_features(self) -> dict[str, bool]:
        """In LLVM's spelling. LLVM's own list of them is incomplete."""
        return {}

    def cache_sizes(self) -> dict[int, int]:
        """The bytes of data at each level that is known. An L2 is divided among its cores."""
        return {}

    def permits_tiles(self) -> bool:
        """Ask leave to use AMX."""
        return False

    def usable_cores(self) -> int:
        """How many threads can run at once at full speed, within any quota."""
        return max(1, min([self._cores(), *map(math.ceil, self._quotas())]))

    def _cores(self) -> int:
        return os.cpu_count() or 1

    def _quotas(self) -> Iterable[float]:
        return ()

    # Threads and processes

    def start_threads(self, name: str, function: int, arguments: dict[int, int]) -> None:
        """Call a C function in a new thread for each argument, as far as the system allows.

        Arguments are keyed by the threads' numbers, which count on from the caller's 0. They are
        the system's own threads, since gevent and eventlet turn Python's into coroutines.
        """
        create, prepare = ctypes.CDLL(None).pthread_create, self._preparation(name)
        thread = ctypes.c_void_p()
        for argument in map(ctypes.c_void_p, arguments.values()):
            if create(ctypes.byref(thread), None, ctypes.c_void_p(function), argument):
                return
            prepare(thread)

    def _preparation(self, name: str) -> Callable[[ctypes.c_void_p], None]:
        return lambda thread: None

    def can_share_openmp(self) -> bool:
        """Whether a library's OpenMP threads can be found, and are known to be alive."""
        return False

    def at_fork(self, **handlers: Callable[[], object]) -> None:
        """As `os.register_at_fork`."""
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(**handlers)

    def cause_of_exit(self, status: int) -> str:
        return (status < 0 and signal.strsignal(-status)) or f"exit status {status}"

    # Memory

    def physical_memory(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def private_memory(self, size: int) -> mmap.mmap:
        """Zeroed pages that a forked child does not share."""
        try:
            return self._anonymous(size)
        except OSError as error:
            raise MemoryError(f"cannot map {size:,} bytes of workspace: {error.strerror}") from None

    def prefer_huge_pages(self, address: int, size: int) -> None:
        """Advice about memory that another library has just allocated."""

    def _anonymous(self, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def mappings(self) -> list[Mapping]:
        """At least every mapping of each file that some mapping writes through to."""
        raise OSError("this system does not list its mappings")

    def release(self, memory: mmap.mmap, address: int, start: int, stop: int) -> None:
        """Hand back pages of a file that is mapped at `address`. What was written is kept."""
        memory.madvise(mmap.MADV_DONTNEED, start, stop - start)

    # Files

    def script_path(self, script: str) -> str:
        """The `__file__` that `python SCRIPT` gives it."""
        return os.path.join(os.getcwd(), script)

    def script_folder(self, script: str) -> str:
        """Where `python SCRIPT` looks first for modules."""
        return "" if script == "-" else os.path.dirname(os.path.realpath(script))

    def is_private(self, folder: os.PathLike[str]) -> bool:
        """Whether only this user and the administrator can put a file there."""
        status = os.stat(folder)
        return status.st_uid == os.geteuid() and not status.st_mode & 0o022

    def make_private(self, folder: os.PathLike[str]) -> None:
        """Create such a folder."""
        os.mkdir(folder, 0o700)

    def copy_permissions(self, source: os.PathLike[str], path: os.PathLike[str]) -> None:
        os.chmod(path, stat.S_IMODE(os.stat(source).st_mode))

    def nameless_file(self, folder: str | None) -> IO[bytes]:
        """One that is gone once it is closed and unmapped."""
        import tempfile  # It is slow to import, and seldom needed.

        return tempfile.TemporaryFile(dir=folder)

    def reserve(self, file: IO[bytes], nbytes: int) -> None:
        """Claim the disk's blocks now: a store to a mapping that finds none kills the process."""
        file.truncate(nbytes)
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, nbytes)

    def sync(self, file: IO[bytes]) -> None:
        """Wait until a power cut could not lose what was written."""
        os.fsync(file.fileno())

    def replace(self, draft: os.PathLike[str], path: os.PathLike[str]) -> None:
        """Give a file another's name, in one step."""
        os.replace(draft, path)

    def require_replaceable(self, path: os.PathLike[str]) -> None:
        """Raise now if `replace` would, because the file is in use."""

    def let_go(self, memory: mmap.mmap) -> None:
        """Make a mapping no bar to moving or removing its file. It must not be used again."""
