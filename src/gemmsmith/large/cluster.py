"""Multiplying files on a running Dask cluster, whose workers read them at the same paths."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from distributed import Client, as_completed, futures_of

from gemmsmith.large import lazy, mappings
from gemmsmith.large.blocks import Block, is_array
from gemmsmith.planning.options import OUT, Options

BLOCKS_IN_BUDGET = 8  # A task holds four blocks, and copies of them are on their way.
CONNECT_SECONDS = 10


@dataclass(frozen=True)
class FileArray:
    """A mapped array that is sent as its place in a file, and not as its values."""

    path: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    @staticmethod
    def of(array: Block) -> FileArray:
        owner = mappings.root(array)
        offset = owner.offset + array.ctypes.data - owner.ctypes.data
        return FileArray(os.fspath(owner.filename), offset, array.shape, array.strides, array.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, place: Any) -> Block:
        try:
            file = np.memmap(self.path, np.uint8, "r")
        except OSError as error:
            raise OSError(
                f"a worker cannot read {self.path} ({error.strerror}): put the operands on a file "
                "system that every worker has at the same path"
            ) from None
        tile = np.ndarray(self.shape, self.dtype, file, self.offset, self.strides)[place]
        block = mappings.buffer_for(tile)
        mappings.copy(block, tile)
        return block


def multiply(
    address: str,
    options: Options,
    values: Sequence[Any],
    epilogue: Any,
    memory: int,
    advance: Callable[[float], None],
) -> None:
    """Fill `out` here, block by block, as the cluster finishes them."""
    out = values[OUT]
    # Sums may be 8 bytes wide where the arrays are narrower.
    itemsize = max(8, *(x.itemsize for x in values if is_array(x)))
    elements = memory // BLOCKS_IN_BUDGET // itemsize
    inputs = [None if i == OUT else _from_file(x, elements) for i, x in enumerate(values)]
    result = lazy.multiply(options, inputs, epilogue)
    places = dict(
        zip(np.ndindex(result.numblocks), da.core.slices_from_chunks(result.chunks), strict=True)
    )
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OSError(f"no Dask scheduler answers at {address} ({error})") from None
    with client:
        if not client.nthreads():
            raise OSError(f"the Dask scheduler at {address} has no workers; start some")
        # Nothing else refers to a future, so the cluster drops each block once it is stored.
        for future in as_completed(futures_of(client.persist(result)), loop=client.loop):
            key: Any = future.key
            target = out[(*places[key[1:]], ...)]
            mappings.copy(np.atleast_1d(target), np.atleast_1d(future.result()))
            future.release()
            advance(1 / len(places))


def _from_file(array: Any, elements: int) -> Any:
    if not is_array(array) or not array.size:
        return array
    # Every axis is cut at multiples of one power of two, so that the operands' cuts agree.
    side = 1 << math.isqrt(elements).bit_length() - 1
    chunks, room = list(array.shape), elements
    for axis in sorted(
        range(array.ndim), key=lambda axis: (axis < array.ndim - 2, array.shape[axis])
    ):
        chunks[axis] = min(array.shape[axis], side if axis >= array.ndim - 2 else max(room, 1))
        room //= chunks[axis]
    meta = np.empty((0,) * array.ndim, array.dtype.newbyteorder("="))
    return da.from_array(FileArray.of(array), tuple(chunks), name=False, meta=meta)
