"""Bulk copies by the TMA unit, plain and by tensor map.

Data moves when the copy is issued. The clocks make sure that nobody could have told.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..errors import Fault, Invalid, Kind
from ..floats import FORMATS
from ..global_memory import Loaded, check_alignment
from ..instruction import Address, Array, Instruction, Role, Step
from ..lanes import Lanes
from ..mbarriers import MBarrier
from ..ordering import Queue
from ..parser import split_operands
from ..tensor_maps import Tiling, decode, swizzled
from ..wave import Wave
from . import spaces
from .table import INSTRUCTIONS, defines

_SPACES = ("global", "shared::cta", "shared::cluster")


class _Issuer(NamedTuple):
    """The thread that issues one copy."""

    wave: Wave
    thread: int

    def value(self, slot: int) -> int:
        values = self.wave.registers.values[slot]
        return int(values[self.thread % len(values)])

    def address(self, address: Address) -> int:
        values = self.wave.registers.values[address.slot]
        return int(address.of(values[[self.thread % len(values)]])[0])

    def each(self, addresses: Array) -> Array:
        return np.full(len(addresses), self.thread)

    def known(self) -> Array:
        return self.wave.clocks.release(np.array([self.thread // 32]))[0]

    def chunks(self, start: int, nbytes: int, swizzle: int, align: int, *, remote: bool) -> Array:
        """Where the 16-byte chunks of a copy lie in the wave's shared memory."""
        start &= 0xFFFFFFFF
        check_alignment(np.array([self.thread]), np.array([start]), align, "shared")
        addresses = swizzled(start + np.arange(0, nbytes, 16), swizzle)
        return self.wave.shared.locate(self.each(addresses), addresses, 16, cluster=remote)

    def read(self, chunks: Array, agent: int) -> Loaded:
        """Chunks of its own block's shared memory, which must outlive the copy."""
        wave, thread = self
        value = wave.shared.read_async(thread, self.known(), chunks, agent)
        wave.shared.visits[wave.threads.block[thread], agent] = wave.clocks.now
        return value

    def mbarrier(self, offset: int) -> MBarrier:
        return self.wave.mbarriers.find(offset, self.thread, np.array([self.thread // 32]))


class _Span(NamedTuple):
    """The global side of one copy, element by element in the order of shared memory."""

    addresses: Array
    inside: Array
    item_size: int
    tiling: Tiling | None = None

    @property
    def nbytes(self) -> int:
        return len(self.addresses) * self.item_size

    def chunks(self, issuer: _Issuer, start: int, *, remote: bool = False) -> Array:
        swizzle, align = (self.tiling.swizzle, 128) if self.tiling else (0, 16)
        return issuer.chunks(start, self.nbytes, swizzle, align, remote=remote)

    def load(self, issuer: _Issuer) -> Loaded:
        addresses, size = self.addresses[self.inside], self.item_size
        data, doubt = spaces.load(issuer.wave, "global", issuer.each(addresses), addresses, size)
        if self.tiling and self.tiling.rounds_to_tf32:
            data = FORMATS["tf32"].encode(FORMATS["f32"].decode(data)).view(np.uint8)
        nan_fill = bool(self.tiling and self.tiling.nan_fill)
        return Loaded(self._fill(data, nan_fill), None if doubt is None else self._fill(doubt))

    def _fill(self, rows: Array, nan: bool = False) -> Array:
        if len(rows) == len(self.inside):
            return rows.reshape(-1, 16)
        box = np.full((len(self.inside), self.item_size), 255 * nan, np.uint8)
        box[self.inside] = rows
        return box.reshape(-1, 16)

    def store(self, issuer: _Issuer, value: Loaded) -> None:
        def inside(chunks: Array) -> Array:
            return chunks.reshape(-1, self.item_size)[self.inside]

        addresses = self.addresses[self.inside]
        value = Loaded(inside(value.data), None if value.doubt is None else inside(value.doubt))
        spaces.store(issuer.wave, "global", issuer.each(addresses), addresses, value)


_Finder = Callable[[_Issuer], _Span]


def _plain_operand(ins: Instruction, text: str, size: str) -> tuple[_Finder, list[int]]:
    address, size_slot = ins.address(text), ins.source(size, "u32")

    def find(issuer: _Issuer) -> _Span:
        nbytes = issuer.value(size_slot)
        if nbytes % 16 or not 0 < nbytes <= issuer.wave.shared.nbytes:
            kind = Kind.MISALIGNED if nbytes % 16 else Kind.OUT_OF_BOUNDS
            message = f"a bulk copy of {nbytes} bytes: it needs a multiple of 16 that fits"
            raise Fault(kind, message, issuer.thread)
        addresses = issuer.address(address) + np.arange(0, nbytes, 16)
        return _Span(addresses, np.ones(len(addresses), bool), 16)

    return find, [address.slot, size_slot]


def _read_tensor_map(issuer: _Issuer, address: int, rank: int) -> Tiling:
    wave, thread = issuer
    space, addresses = spaces.resolve("generic", address + np.arange(0, 128, 16))
    threads = issuer.each(addresses)
    check_alignment(threads, addresses[:1], 64, "tensor map's")
    if space == "param":
        blob = spaces.parameter_bytes(wave, threads, addresses, 16)
    else:
        blob = wave.memory.load(threads, addresses, 16).data
    tiling = decode(blob.tobytes())
    if tiling is None or len(tiling.dims) != rank:
        raise Fault(Kind.ILLEGAL, f"the operand is not a tensor map of rank {rank}", thread)
    if tiling.box_bytes > wave.shared.nbytes:
        message = f"a box of {tiling.box_bytes} bytes, in {wave.shared.nbytes} of shared memory"
        raise Fault(Kind.OUT_OF_BOUNDS, message, thread)
    if tiling.swizzle not in (0, tiling.box[0] * tiling.item_size):
        message = "a box whose rows are narrower than its swizzle is not simulated"
        raise Fault(Kind.ILLEGAL, message, thread)
    return tiling


def _tensor_operand(ins: Instruction, text: str, *, stores: bool) -> tuple[_Finder, list[int]]:
    rank = int(ins.need("1d", "2d", "3d", "4d", "5d")[0])
    ins.take("tile")
    parts = split_operands(text[1:-1]) if text[0] + text[-1] == "[]" else []
    if len(parts) != 2:
        raise Invalid(f"expected [map, {{coordinates}}], not {text[:60]!r}")
    address, slots = ins.address(f"[{parts[0]}]"), ins.sources(parts[1], "s32", rank)

    def find(issuer: _Issuer) -> _Span:
        tiling = _read_tensor_map(issuer, issuer.address(address), rank)
        corner = [(issuer.value(slot) ^ 2**31) - 2**31 for slot in slots]
        if corner[0] * tiling.item_size % 16:
            message = f"the box starts at column {corner[0]}, which is not on a 16-byte boundary"
            raise Fault(Kind.MISALIGNED, message, issuer.thread)
        if stores and min(corner) < 0:
            raise Fault(Kind.ILLEGAL, f"a tensor store cannot start at {corner}", issuer.thread)
        return _Span(*tiling.elements(corner), tiling.item_size, tiling)

    return find, [address.slot, *slots]


def _deliver(issuer: _Issuer, chunks: Array, signal: int, value: Loaded, ranks: int | None) -> None:
    """Write to one block, or at the same offsets in each block of `ranks`, and tell each."""
    wave, thread = issuer
    pitch, blocks = wave.shared.pitch, wave.threads.geometry.cluster_size
    home = int(chunks[0]) // pitch
    targets = [home]
    if ranks is not None:
        if not 0 < ranks < 1 << blocks:
            message = f"the multicast mask {ranks:#b} does not suit a cluster of {blocks}"
            raise Fault(Kind.OUT_OF_BOUNDS, message, thread)
        targets = [home - home % blocks + rank for rank in range(blocks) if ranks >> rank & 1]
    elif signal // pitch != home:
        raise Fault(Kind.ILLEGAL, "the mbarrier must be in the block that is written", thread)
    known = issuer.known()
    for block in targets:
        barrier = issuer.mbarrier(block * pitch + signal % pitch)
        wave.shared.write_async(
            thread, known, chunks + (block - home) * pitch, barrier.agent, value
        )
        wave.shared.visits[block, barrier.agent] = wave.clocks.now
        clock = np.zeros_like(known)
        clock[barrier.agent] = wave.clocks.now
        barrier.signal(thread, clock, nbytes=-value.data.size)
    wave.scheduler.progress()


def _for_each_thread(ins: Instruction, copy: Callable[[_Issuer], None], reads: list[int]) -> Step:
    def run(wave: Wave, lanes: Lanes, *_: Array) -> None:
        for thread in lanes.threads.tolist():
            wave.tick()
            copy(_Issuer(wave, thread))

    return ins.step(Role.EFFECT, run, reads)


def _copy_out(ins: Instruction, tensor: bool) -> Step:
    ins.need("bulk_group")
    target, source_text, *size = ins.operands(3 - tensor)
    source = ins.address(source_text)
    if tensor:
        find, reads = _tensor_operand(ins, target, stores=True)
    else:
        find, reads = _plain_operand(ins, target, size[0])

    def copy(issuer: _Issuer) -> None:
        span = find(issuer)
        chunks = span.chunks(issuer, issuer.address(source))
        agent = int(issuer.wave.clocks.agent(Queue.BULK_STORE, issuer.thread // 32))
        span.store(issuer, issuer.read(chunks, agent))

    return _for_each_thread(ins, copy, [source.slot, *reads])


def _copy_in(ins: Instruction, tensor: bool, *, remote: bool, from_shared: bool) -> Step:
    ins.need("mbarrier::complete_tx::bytes")
    multicast = remote and not from_shared and bool(ins.take("multicast::cluster"))
    texts = ins.operands(4 - tensor + multicast)
    mask = [ins.source(texts.pop(), "b16")] if multicast else []
    target, signal = ins.address(texts[0]), ins.address(texts[-1])
    if tensor:
        find, reads = _tensor_operand(ins, texts[1], stores=False)
    else:
        find, reads = _plain_operand(ins, texts[1], texts[2])

    def copy(issuer: _Issuer) -> None:
        span = find(issuer)
        chunks = span.chunks(issuer, issuer.address(target), remote=remote)
        where = np.array([issuer.address(signal)])
        offset = int(issuer.wave.shared.locate(issuer.each(where), where, 8, cluster=remote)[0])
        if from_shared:
            source = span.chunks(issuer, int(span.addresses[0]))
            value = issuer.read(source, issuer.mbarrier(offset).agent)
        else:
            value = span.load(issuer)
        _deliver(issuer, chunks, offset, value, issuer.value(mask[0]) if mask else None)

    return _for_each_thread(ins, copy, [target.slot, signal.slot, *mask, *reads])


@defines(INSTRUCTIONS, "cp.async.bulk", "cp.async.bulk.tensor")
def _bulk_copy(ins: Instruction) -> Step:
    ins.since(90)
    ins.needs.async_proxy = True
    tensor = ins.name.endswith("tensor")
    spaces.take_cache_hints(ins)
    target, source = ins.need(*_SPACES), ins.need(*_SPACES)
    if (target, source) == ("global", "shared::cta"):
        return _copy_out(ins, tensor)
    remote, from_shared = target == "shared::cluster", source == "shared::cta"
    if (target != "global" and source == "global") or (remote and from_shared and not tensor):
        return _copy_in(ins, tensor, remote=remote, from_shared=from_shared)
    raise ins.unknown()
