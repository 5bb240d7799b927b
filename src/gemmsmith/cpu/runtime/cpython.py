"""The C interfaces of CPython and NumPy, for native code that handles their objects."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gemmsmith.dtypes import int64, uint8
from gemmsmith.tracer import Pointer, Type, Value, Variable, constant, native, when

T = TypeVar("T")

HEADER = object.__basicsize__
TYPE = HEADER - 8
DATA, RANK, SHAPE, STRIDES, BASE, DTYPE, FLAGS = (HEADER + 8 * i for i in range(7))
"""Where NumPy's ABI puts the fields of an array."""
DTYPE_CODES = HEADER + 8
"""A word of a dtype that holds its kind, its letter and its byte order, and then its number."""
FASTCALL, KEYWORDS = 0x80, 0x2

_NUMPY_FUNCTIONS = {
    "PyArray_Return": ("_ARRAY_API", 76),
    "PyArray_NewFromDescr": ("_ARRAY_API", 94),
    "PyArray_SetBaseObject": ("_ARRAY_API", 282),
    "PyUFunc_getfperr": ("_UFUNC_API", 28),
    "PyUFunc_ReplaceLoopBySignature": ("_UFUNC_API", 30),
    "PyUFunc_GiveFloatingpointErrors": ("_UFUNC_API", 46),
}
_in_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def numpy_function(name: str) -> int:
    """The address of a function of NumPy's C API."""
    table, index = _NUMPY_FUNCTIONS[name]
    capsule = getattr(np._core._multiarray_umath, table)  # type: ignore[attr-defined]
    return _in_capsule(capsule, None)[index]


def immortal(thing: T) -> T:
    """What native code points to must outlast even the interpreter's shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def method(name: str, address: int, flags: int) -> Callable[[object], Callable[..., Any]]:
    """Makes builtin functions of native code, each with its own `self`."""
    text = immortal(ctypes.create_string_buffer(name.encode()))
    definition = immortal((ctypes.c_int64 * 4)(ctypes.addressof(text), address, flags, 0))
    return lambda bound_to: _new_function(ctypes.addressof(definition), bound_to, None)


def call(function: str | Value, *arguments: Value | Pointer | int) -> Value:
    """Call a C function, by name or address, for the word that it returns."""
    passed = [constant(x, int64) if isinstance(x, int) else x for x in arguments]
    if isinstance(function, str):
        return native(function, *passed, result=Type(int64))
    return native("call", Pointer.at(function, uint8), *passed, result=Type(int64))


def word(address: Value, offset: Value | int) -> Value:
    return Pointer.at(address + offset, int64).load()


def consumed(reference: Value, use: Callable[[Value], Value]) -> Value:
    """What `use` makes of a new reference, which is then dropped. A 0 is passed on."""
    result = Variable(0)
    with when(reference != 0):
        result.value = use(reference)
        call("Py_DecRef", reference)
    return result.value
