"""Global memory is the host's own, reached only within the regions that a launch permits."""

from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from .errors import Fault, Kind

# Types that move so many bytes at once. NumPy copies complex numbers bit for bit.
CARRIERS: dict[int, np.dtype] = {
    size: np.dtype("c16" if size == 16 else f"u{size}") for size in (1, 2, 4, 8, 16)
}


class Region(NamedTuple):
    """Host memory that a kernel may use. The caller vouches that it is mapped."""

    address: int
    nbytes: int
    writable: bool = True
    initialised: bool = True


class Loaded(NamedTuple):
    """Rows of bytes, and the bits of them that come from memory never written, if any do."""

    data: np.ndarray
    doubt: np.ndarray | None = None


def as_bytes(items: np.ndarray) -> np.ndarray:
    return items.view(np.uint8).reshape(len(items), items.itemsize)


def as_items(rows: np.ndarray) -> np.ndarray:
    return rows.view(CARRIERS[rows.shape[1]])[:, 0]


def check_alignment(threads: np.ndarray, addresses: np.ndarray, size: int, space: str) -> None:
    if size > 1 and np.bitwise_or.reduce(addresses) % size:
        first = (addresses % size != 0).argmax()
        message = f"the {space} address {addresses[first]:#x} is not a multiple of {size}"
        raise Fault(Kind.MISALIGNED, message, threads[first])


class _Mapping:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.start, self.end = region.address, region.address + region.nbytes
        self.base = self.start - self.start % 16
        interface = {
            "version": 3,
            "typestr": "|u1",
            "shape": (self.end + -self.end % 16 - self.base,),
            "data": (self.base, not region.writable),
        }
        memory = np.asarray(SimpleNamespace(__array_interface__=interface))
        self.items = {size: memory.view(carrier) for size, carrier in CARRIERS.items()}
        # A log, not a flag for each byte: the region may be far larger than what is touched.
        self.stores: list[tuple[np.ndarray, int]] = []
        self._written = np.array([-1])

    def unwritten(self, addresses: np.ndarray, size: int) -> np.ndarray:
        if self.stores:
            logged = [(starts[:, None] + np.arange(n)).ravel() for starts, n in self.stores]
            self._written, self.stores = np.unique(np.concatenate([self._written, *logged])), []
        wanted = addresses[:, None] + np.arange(size)
        return self._written[np.searchsorted(self._written, wanted, side="right") - 1] != wanted


class GlobalMemory:
    def __init__(self, regions: Iterable[Region]) -> None:
        # Where regions overlap, as an output may with an input, the initialised one counts.
        ordered = sorted(regions, key=lambda region: not region.initialised)
        self._mappings = [_Mapping(region) for region in ordered if region.nbytes > 0]
        self._writable = [mapping for mapping in self._mappings if mapping.region.writable]

    def load(self, threads: np.ndarray, addresses: np.ndarray, size: int) -> Loaded:
        items = np.empty(len(addresses), CARRIERS[size])
        doubt = None
        for mapping, part in self._locate(threads, addresses, size, self._mappings):
            items[part] = mapping.items[size][(addresses[part] - mapping.base) // size]
            if not mapping.region.initialised:
                doubt = np.zeros((len(items), size), np.uint8) if doubt is None else doubt
                doubt[part] = mapping.unwritten(addresses[part], size) * np.uint8(255)
        data = as_bytes(items)
        return Loaded(data & ~doubt, doubt) if doubt is not None and doubt.any() else Loaded(data)

    def store(self, threads: np.ndarray, addresses: np.ndarray, data: np.ndarray) -> None:
        size, items = data.shape[1], as_items(data)
        for mapping, part in list(self._locate(threads, addresses, size, self._writable)):
            mapping.items[size][(addresses[part] - mapping.base) // size] = items[part]
            if not mapping.region.initialised:
                mapping.stores.append((addresses[part], size))

    def _locate(
        self, threads: np.ndarray, addresses: np.ndarray, size: int, mappings: list[_Mapping]
    ) -> Iterator[tuple[_Mapping, np.ndarray | slice]]:
        if not len(addresses):
            return
        check_alignment(threads, addresses, size, "global")
        low, high = int(addresses.min()), int(addresses.max()) + size
        for mapping in mappings:
            if mapping.start <= low and high <= mapping.end:
                yield mapping, slice(None)
                return
        left = np.ones(len(addresses), bool)
        for mapping in mappings:
            inside = left & (addresses >= mapping.start) & (addresses <= mapping.end - size)
            left &= ~inside
            if inside.any():
                yield mapping, inside
        if left.any():
            first = left.argmax()
            message = self._describe(int(addresses[first]), size)
            raise Fault(Kind.OUT_OF_BOUNDS, message, threads[first])

    def _describe(self, address: int, size: int) -> str:
        access = f"{size} bytes at the global address {address % 2**64:#x}"
        if not self._mappings:
            return f"{access}, but the launch was given no memory"
        near = min(self._mappings, key=lambda m: max(m.start - address, address + size - m.end))
        if near.start <= address <= near.end - size:
            return f"{access} are read-only"
        return f"{access}: offset {address - near.start} in an array of {near.region.nbytes} bytes"
