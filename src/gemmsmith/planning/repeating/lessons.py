"""One call as the fast path learns it: the Python path again, on symbols read from its arguments.

NumPy arrays are read through NumPy's ABI, and other objects through CPython's.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmsmith import arrays
from gemmsmith.arrays import Library, View
from gemmsmith.arrays.overlap import is_nested
from gemmsmith.cpu.backend import CpuExecutable
from gemmsmith.cpu.kernels.product import scalar_format
from gemmsmith.cpu.runtime.cpython import (
    BASE,
    DATA,
    DTYPE,
    DTYPE_CODES,
    FLAGS,
    HEADER,
    RANK,
    SHAPE,
    STRIDES,
    TYPE,
)
from gemmsmith.epilogue import Fusion
from gemmsmith.planning import preparation
from gemmsmith.planning.options import ALPHA, EXTRAS, OUT, Options
from gemmsmith.planning.preparation import Prepared
from gemmsmith.planning.ready_call import neighbours
from gemmsmith.planning.repeating.interpreter import BYTES_DATA, MOST_ORDER_WORDS, Order
from gemmsmith.planning.repeating.symbols import Instruction, Op, Record, Symbol, TooLarge, operand

_OWNS_DATA, _WRITEABLE, _WARNS_ON_WRITE = 0x4, 0x400, 1 << 31


class Lesson(NamedTuple):
    instructions: list[Instruction]
    order: Sequence[Any]
    """The words of its `Order`."""
    kept: list[Any]
    """The objects whose addresses it holds."""


class _Declined(Exception):
    """Calls that have come this far are left to Python."""


def lesson(arguments: Sequence[Any], prepared: Prepared, options: Options, epilogue: Any) -> Lesson:
    vector = (ctypes.c_int64 * len(arguments))(*map(id, arguments))
    record, kept = Record(ctypes.addressof(vector)), list[Any]()
    objects = [_word(record.arguments, 8 * i) for i in range(len(arguments))]
    try:
        values = arguments[:EXTRAS]
        views = tuple(_identify(x, value, kept) for x, value in zip(objects, values, strict=False))
        for x in objects[EXTRAS:]:
            int(x)
        kept += arguments[EXTRAS:]
        if (out := views[OUT]) and not (type(values[OUT]) is np.ndarray and is_nested(out)):
            raise _Declined
        described = options, values, prepared.libraries, views, epilogue
        traced = preparation.describe(*described, lambda *_: prepared.executable)
        order = _order(traced, objects, traced.fuser(values, epilogue), kept)
        for word in order:
            operand(word)  # Its arithmetic is recorded now.
    except (_Declined, TooLarge):
        order = [id(False)] + [0] * (len(Order._fields) - 1)
    return Lesson(record.instructions, order, kept)


def _word(address: Symbol, offset: int) -> Symbol:
    return address.derived(
        Op.LOAD, offset, ctypes.c_int64.from_address(address.value + offset).value
    )


def _identify(x: Symbol, value: Any, kept: list[Any]) -> View | None:
    """Check what an argument is, and give its view if it is an array."""
    kept.append(type(value))
    int(_word(x, TYPE))
    if type(value) is float:
        bool(_word(x, HEADER) & 2**63 - 1)  # A zero leaves its term out.
        return None
    if (library := arrays.library_of(value)) and library.summary:
        return _summarised(x, value, library)
    if type(value) is not np.ndarray:
        kept.append(value)
        int(x)
        return None
    int(_word(_word(x, DTYPE), DTYPE_CODES))
    axes = range(int(_word(x, RANK) & 0xFFFF))
    shape, strides = (tuple(_word(_word(x, at), 8 * i) for i in axes) for at in (SHAPE, STRIDES))
    symbols: dict[str, Any] = {"address": _word(x, DATA), "shape": shape, "strides": strides}
    return arrays.NUMPY.view(value)._replace(**symbols)


def _summarised(x: Symbol, value: Any, library: Library) -> View:
    assert library.summary is not None
    summary, view = library.summary(value), library.view(value)
    start = x.derived(Op.SUMMARY, id(library.summary), id(summary) + BYTES_DATA)
    kind, *words = (_word(start, offset) for offset in range(0, len(summary), 8))
    if not int(kind):
        raise _Declined
    symbols: dict[str, Any] = {"address": words[0]}
    if not view.encoding:
        rank = int(words[1])
        strides = (stride * view.dtype.itemsize for stride in words[2 + rank :])
        symbols |= {"shape": tuple(words[2 : 2 + rank]), "strides": tuple(strides)}
    return view._replace(**symbols)


def _order(traced: Prepared, objects: list[Symbol], fusion: Fusion, kept: list[Any]) -> list[Any]:
    executable, result, has_out = traced.executable, traced.result, traced.views[OUT] is not None
    if not isinstance(executable, CpuExecutable) or 0 in result.shape:
        raise _Declined
    if has_out:
        _check_out(traced, objects)
    planned, problem = executable.planned, traced.problem
    numbers = executable.numbers_of(problem)
    table, kernel = (planned.alone.table, planned.alone.alone) if planned.alone else (0, 0)

    views = (traced.views[position] or result for position in traced.positions)
    frame = [table, 0, 0, *_scalars(fusion, objects), *(view.address for view in views), 0]
    is_numpy = has_out or traced.library is arrays.NUMPY
    dtype = _numpy_dtype(traced, objects) if is_numpy else None
    maker, address = None if is_numpy else traced.library.maker(result), traced.library.address
    kept += planned, (run := planned.run), dtype, maker, address
    order = Order(
        answer=0,
        out=objects[OUT] if has_out else 0,
        dtype=id(dtype) if is_numpy else 0,
        maker=id(maker),
        address=id(address),
        itemsize=result.dtype.itemsize,
        rank=len(result.shape),
        kernel=kernel,
        ticket=planned.ticket.buffer_info()[0] if planned.is_short and not kernel else 0,
        run=id(run),
        products=problem.batch_count * problem.m * problem.n * problem.k,
        frame_words=len(frame),
        out_word=len(frame) - 1 - len(traced.positions) + OUT,
        shape_word=len(frame) + len(numbers),
    )
    words = [*order, *frame, *numbers, *result.shape, *result.strides]
    if len(words) > MOST_ORDER_WORDS:
        raise TooLarge
    return words


def _numpy_dtype(traced: Prepared, objects: list[Symbol]) -> np.dtype[Any]:
    like, dtype = _object(objects[traced.libraries.index(arrays.NUMPY)]), traced.result.dtype.numpy
    return np.dtype(like.dtype.type) if like.dtype == dtype else dtype  # long long stays long long


def _object(x: Symbol) -> Any:
    return ctypes.cast(x.value, ctypes.py_object).value


def _scalars(fusion: Fusion, objects: list[Symbol]) -> list[Any]:
    """Their words in the frame. Those of a float are read from the call's own."""
    words: list[Any] = []
    for dtype, scalar, source in zip(
        fusion.epilogue.scalar_dtypes, fusion.scalars, fusion.sources, strict=True
    ):
        parts = (scalar.real, scalar.imag) if dtype.is_complex else (scalar,)
        packed: list[Any] = memoryview(struct.pack(scalar_format(dtype), *parts)).cast("q").tolist()
        if type(_object(given := objects[ALPHA + source])) is float:
            if not dtype.real.is_float:
                raise _Declined
            packed[0] = _word(given, HEADER)
        words += packed
    return words


def _check_out(traced: Prepared, objects: list[Symbol]) -> None:
    """Python looks more closely at an `out` that may not simply be written."""
    out, flags = traced.result, _word(objects[OUT], FLAGS)
    if flags & (_WRITEABLE | _WARNS_ON_WRITE) != _WRITEABLE:
        raise _Declined
    is_owned = _is_owned(objects[OUT])
    for position, least, greatest, _ in neighbours(traced):
        view = traced.views[position]
        assert view is not None
        distance: Any = view.address - out.address
        is_near = (least - distance).maximum(distance - greatest) < 0
        is_numpy = traced.libraries[position] is arrays.NUMPY
        if is_near or not (is_owned or (is_numpy and _is_owned(objects[position]))):
            raise _Declined


def _is_owned(x: Symbol) -> bool:
    """Whether NumPy allocated an array's memory, which then is no mapping of a file."""
    if _word(x, FLAGS) & _OWNS_DATA:
        return True
    base = _word(x, BASE)
    is_array = bool(base) and _word(base, TYPE) == id(np.ndarray)
    return is_array and bool(_word(base, FLAGS) & _OWNS_DATA)
