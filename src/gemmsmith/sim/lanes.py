"""A set of threads that run an instruction together."""

import numpy as np

from gemmsmith.forks import cached_property

from .errors import Fault, Kind


class Lanes:
    def __init__(self, mask: np.ndarray) -> None:
        self.mask = mask
        self.count = int(np.count_nonzero(mask))
        self.full = self.count == len(mask)

    def __bool__(self) -> bool:
        return self.count > 0

    @cached_property
    def threads(self) -> np.ndarray:
        return self.mask.nonzero()[0]

    @cached_property
    def warp_mask(self) -> np.ndarray:
        return np.packbits(self.mask).view(np.uint32) != 0

    @cached_property
    def warps(self) -> np.ndarray:
        return self.warp_mask.nonzero()[0]

    def where(self, predicate: np.ndarray) -> "Lanes":
        chosen = Lanes(self.mask & predicate)
        return self if chosen.count == self.count else chosen

    def pick(self, value: np.ndarray) -> np.ndarray:
        """A slot's values in these lanes."""
        if len(value) == 1:
            return value.repeat(self.count)
        return value if self.full else value[self.threads]

    def stack(self, values: tuple[np.ndarray, ...] | list[np.ndarray]) -> np.ndarray:
        """Several slots' values in these lanes, a row for each."""
        rows = np.empty((len(values), len(self.mask)), values[0].dtype)
        for index, value in enumerate(values):
            rows[index] = value
        return rows if self.full else rows.take(self.threads, axis=1)

    def spread(self, rows: np.ndarray) -> np.ndarray:
        """The reverse of `stack`, with zeros in the other lanes."""
        if self.full:
            return np.ascontiguousarray(rows)
        wide = np.zeros((len(rows), len(self.mask)), rows.dtype)
        wide[:, self.threads] = rows
        return wide

    def require_whole_warps(self) -> None:
        if self.count != 32 * len(self.warps):
            absent = self.warp_mask.repeat(32) & ~self.mask
            message = "all 32 threads of a warp must run this instruction together"
            raise Fault(Kind.DIVERGENT_BARRIER, message, absent.argmax())
