"""Numbers every register, constant and special register of a kernel: each gets one slot.

At run time a slot holds an array of unsigned integers (booleans for a predicate), with one element
for each thread, or with one element in all when every thread has the same value.
"""

import re
import struct

import numpy as np

from .errors import Invalid
from .parser import BITS, Kernel, Scope

STORAGE: dict[int, np.dtype] = {
    bits: np.dtype(bool if bits == 1 else f"u{bits // 8}") for bits in (1, 8, 16, 32, 64)
}
SHARED_START = 1024  # the hardware keeps the first KiB, which also makes a null address fault

# A register starts as NaN in the floating types, so that an unset one shows in the result.
_UNSET = {bits: np.array([0x7FFB7FFB7FFB7FFB % 2**bits], dtype) for bits, dtype in STORAGE.items()}
_SPECIAL = re.compile(
    r"%(n?(tid|ctaid|clusterid)|cluster_n?ctaid)\.[xyz]"
    r"|%(laneid|warpid|cluster_n?ctarank|dynamic_smem_size|lanemask_(eq|lt|le|gt|ge))"
)
_INTEGER = re.compile(r"([-+]?)\s*(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|\d{1,22})U?", re.A)
_FLOAT_BITS = re.compile(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})")
_DECIMAL = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?", re.A)


def integer(text: str) -> int:
    """The value of an integer literal."""
    if text == "WARP_SZ":
        return 32
    match = _INTEGER.fullmatch(text)
    if not match or re.fullmatch(r"0\d*[89]\d*", match[2]):
        raise Invalid(f"{text[:60]!r} is neither a declared name nor an integer")
    octal = match[2].isdigit() and match[2][0] == "0"
    return int(match[1] + match[2], 8 if octal else 0)


def _literal_bits(text: str, type_: str) -> int:
    bits = BITS[type_]
    if match := _FLOAT_BITS.fullmatch(text):
        if bits == 4 * len(text[2:]):
            return int(text[2:], 16)
        (value,) = struct.unpack(">f" if match[1] else ">d", bytes.fromhex(text[2:]))
    elif _DECIMAL.fullmatch(text):
        value = float(text)
    else:
        whole = integer(text)
        if type_[0] == "f":
            raise Invalid(f".{type_} needs a floating constant, not {text}")
        return int(whole != 0) if bits == 1 else whole % 2**bits
    if type_ not in ("f32", "f64"):
        raise Invalid(f"{text} cannot be a constant of type .{type_}")
    with np.errstate(over="ignore"):
        return int(np.array(value, f"f{bits // 8}").view(STORAGE[bits]))


class Slots:
    def __init__(self, kernel: Kernel) -> None:
        self.initial: list[np.ndarray] = []
        self.bits: list[int] = []
        self.specials: dict[str, int] = {}
        self._known: dict[tuple[Scope | str, str], int] = {}
        self._unsupported = kernel.unsupported
        self.symbols = {parameter.name: parameter.offset for parameter in kernel.parameters}
        # Dynamic shared memory follows the static, and every extern array names its start.
        end = SHARED_START
        for variable in sorted(kernel.shared, key=lambda v: (v.extern, -v.align * v.extern)):
            end += -end % variable.align
            self.symbols[variable.name] = end
            end += 0 if variable.extern else variable.size
        self.static_shared_bytes = end - SHARED_START

    def new(self, bits: int, value: int | None = None) -> int:
        self.initial.append(_UNSET[bits] if value is None else np.array([value], STORAGE[bits]))
        self.bits.append(bits)
        return len(self.bits) - 1

    def register(self, name: str, scope: Scope | None) -> int | None:
        """The slot of a declared register."""
        while scope:
            if (slot := self._known.get((scope, name))) is not None:
                return slot
            if bits := scope.register_bits(name):
                slot = self._known[scope, name] = self.new(bits)
                return slot
            scope = scope.parent
        return None

    def value(self, text: str, type_: str, scope: Scope) -> int:
        """The slot of anything that can be read."""
        slot = self.register(text, scope)
        if slot is None:
            slot = self._known.get((type_, text))
        if slot is None:
            slot = self._known[type_, text] = self._constant(text, type_)
        return slot

    def _constant(self, text: str, type_: str) -> int:
        if _SPECIAL.fullmatch(text):
            if text not in self.specials:
                self.specials[text] = self.new(32)
            return self.specials[text]
        name, plus, offset = text.partition("+")
        if name.strip() in self.symbols:
            address = self.symbols[name.strip()] + (integer(offset.strip()) if plus else 0)
            return self.new(BITS[type_], address % 2 ** BITS[type_])
        if what := self._unsupported.get(name.strip()):
            remedy = "pass its values to the kernel as an argument"
            raise Invalid(f"{name.strip()} is {what}, which is not supported; {remedy}")
        return self.new(BITS[type_], _literal_bits(text, type_))
