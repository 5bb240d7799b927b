"""cp.async, ldmatrix and stmatrix, and the groups in which asynchronous work is waited for."""

import numpy as np

from ..errors import Fault, Kind
from ..global_memory import Loaded, check_alignment
from ..instruction import Array, Instruction, Role, Step
from ..lanes import Lanes
from ..ordering import Groups, Queue
from ..registers import Twinned
from ..report import sectors
from ..wave import Wave
from . import spaces
from .memory import from_registers, to_registers
from .table import INSTRUCTIONS, defines


def _load_prefixes(
    wave: Wave, threads: Array, addresses: Array, counts: Array, size: int
) -> Loaded:
    """The first `counts` bytes at each address, then zeros. Nothing past them is touched."""
    used = counts > 0
    wave.tally.loads[wave.step.index] += sectors(threads[used], addresses[used])
    check_alignment(threads[used], addresses[used], size, "global")
    data, doubt = np.zeros((2, len(threads), size), np.uint8)
    whole = counts == size
    data[whole], unsure = wave.memory.load(threads[whole], addresses[whole], size)
    if unsure is not None:
        doubt[whole] = unsure
    if (partial := used & ~whole).any():
        rows, columns = np.nonzero(partial[:, None] & (np.arange(size) < counts[:, None]))
        tail, unsure = wave.memory.load(threads[rows], addresses[rows] + columns, 1)
        data[rows, columns] = tail[:, 0]
        if unsure is not None:
            doubt[rows, columns] = unsure[:, 0]
    return Loaded(data, doubt)


@defines(INSTRUCTIONS, "cp.async")
def _copy_async(ins: Instruction) -> Step:
    ins.since(80)
    sizes = (16,) if ins.need("ca", "cg") == "cg" else (4, 8, 16)
    ins.need(*spaces.SHARED)
    ins.need("global")
    spaces.take_cache_hints(ins)
    target_text, source_text, size_text, count_text = ins.operands(3, 4)
    target, source = ins.address(target_text), ins.address(source_text)
    size = ins.constant(size_text, sizes)
    ins.writes_shared(size)
    count = ins.slots.value(count_text or size_text, "u32", ins.scope)
    if ins.slots.bits[count] != 1:  # a predicate says to ignore the source
        ins.source(count_text or size_text, "u32")

    def run(wave: Wave, lanes: Lanes, to: Array, from_: Array, counts: Array) -> None:
        threads, addresses = lanes.threads, source.of(lanes.pick(from_))
        counts = lanes.pick(~counts * size if counts.dtype == bool else counts)
        if (counts == size).all():
            value = spaces.load(wave, "global", threads, addresses, size)
        elif counts.max() > size:
            message = f"a copy of {size} bytes has a source size of {counts.max()}"
            raise Fault(Kind.ILLEGAL, message, threads[counts.argmax()])
        else:
            value = _load_prefixes(wave, threads, addresses, counts, size)
        offsets = spaces.locate_shared(wave, "shared", threads, target.of(lanes.pick(to)), size)
        wave.shared.write(threads, offsets, value, queue=Queue.CP_ASYNC)

    return ins.step(Role.EFFECT, run, [target.slot, source.slot, count])


def _queue(ins: Instruction) -> Queue:
    if "bulk" not in ins.name:
        ins.since(80)
        return Queue.CP_ASYNC
    ins.since(90)
    ins.needs.async_proxy = True
    return Queue.BULK_STORE


@defines(INSTRUCTIONS, "cp.async.commit_group", "cp.async.bulk.commit_group")
def _commit(ins: Instruction) -> Step:
    queue = _queue(ins)
    ins.operands(0)
    return ins.step(Role.EFFECT, lambda wave, lanes: wave.commit(queue, lanes))


@defines(INSTRUCTIONS, "cp.async.wait_group", "cp.async.wait_all", "cp.async.bulk.wait_group")
def _wait(ins: Instruction) -> Step:
    queue, everything = _queue(ins), ins.name.endswith("all")
    if queue is Queue.BULK_STORE:
        ins.take("read")
    texts = ins.operands(0 if everything else 1)
    pending = 0 if everything else ins.constant(texts[0], range(Groups.DEPTH))

    def run(wave: Wave, lanes: Lanes) -> None:
        if everything:
            wave.commit(queue, lanes)
        entries = lanes.warps, wave.clocks.agent(queue, lanes.warps)
        known = wave.clocks.of_lane
        known[entries] = np.maximum(known[entries], wave.groups[queue].finished(lanes, pending))

    return ins.step(Role.EFFECT, run)


@defines(INSTRUCTIONS, "ldmatrix.sync.aligned", "stmatrix.sync.aligned")
def _move_matrices(ins: Instruction) -> Step:
    """Lanes 8i to 8i + 7 give the rows of matrix i. Lane 4r + c holds row r's c-th pair."""
    loads = ins.name.startswith("ld")
    ins.since(75 if loads else 90)
    ins.need_all("m8n8", "b16")
    count, transposed = int(ins.need("x1", "x2", "x4")[1]), ins.take("trans")
    ins.take(*spaces.SHARED)  # a generic address has the shared one in its low half
    vector, where = ins.operands(2)[:: 1 if loads else -1]
    address = ins.address(where)
    slots = (ins.targets if loads else ins.sources)(vector, "b32", count)

    def rows(wave: Wave, lanes: Lanes, base: Array) -> tuple[Array, Array]:
        lanes.require_whole_warps()
        threads, bases = (
            x.reshape(-1, 32)[:, : 8 * count].ravel() for x in (lanes.threads, lanes.pick(base))
        )
        return threads, spaces.locate_shared(wave, "shared", threads, address.of(bases), 16)

    def load(wave: Wave, lanes: Lanes, base: Array) -> Twinned:
        def fragments(data: Array) -> Array:
            matrices = data.view(np.uint16).reshape(-1, count, 8, 8)
            matrices = matrices.transpose((1, 0, 3, 2) if transposed else (1, 0, 2, 3))
            return lanes.spread(matrices.copy().reshape(count, -1).view(np.uint32))

        threads, offsets = rows(wave, lanes, base)
        return to_registers(wave.shared.read(threads, offsets, 16, whole_warp=True), fragments)

    def store(wave: Wave, lanes: Lanes, base: Array, *_: Array) -> None:
        def in_rows(values: list[Array]) -> Array:
            matrices = lanes.stack(values).view(np.uint16).reshape(count, -1, 8, 8)
            matrices = matrices.transpose((1, 0, 3, 2) if transposed else (1, 0, 2, 3))
            return matrices.copy().reshape(-1, 8).view(np.uint8)

        threads, offsets = rows(wave, lanes, base)
        wave.shared.write(threads, offsets, from_registers(wave, slots, in_rows), whole_warp=True)

    if loads:
        return ins.step(Role.EFFECT, load, [address.slot], slots, together=32)
    return ins.step(Role.EFFECT, store, [address.slot, *slots], together=32, payload=count)
