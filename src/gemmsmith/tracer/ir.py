"""The typed IR: operations in structured blocks. Back ends lower this and nothing else.

Operands of one operation have one type, unless noted. Narrow floats (float8, float16, bfloat16,
TF32) are only moved, selected and converted: arithmetic is on float32, float64 and integers.

| Opcode | Operands | Attributes | Meaning |
|---|---|---|---|
| parameter | | name | See `Function.parameters` |
| constant | | value | A number for every lane, or a tuple. Narrow floats give their bits |
| add sub mul | x y | | Integers wrap |
| div rem | x y | | Integers are taken as unsigned. `rem` is for integers alone |
| and or xor shl shr | x y | | `shr` is arithmetic for signed types |
| min max | x y | | A NaN in either gives NaN |
| eq ne lt le gt ge | x y | | Gives bool. Of these, only `ne` holds for a NaN |
| neg abs not sqrt floor ceil trunc rint | x | | |
| fma | x y z | | `x * y + z` on floats, rounded once where the hardware can |
| select | mask x y | | The mask has as many lanes as x |
| convert | x | | See `conversions.py` |
| bitcast | x | | Keeps the total size, little-endian. Also address to and from integer |
| vector | scalars | | One for each lane |
| splat | scalar | | |
| extract | x | lane | |
| shuffle | x y | lanes | Picks from the lanes of x followed by those of y |
| offset | address bytes | | `bytes` is int64 for a global address and int32 for a shared one |
| load | address [mask] | offset align hint | Masked lanes are zero, and are not read |
| store | address x [mask] | offset align hint | A mask is one bool, or one for each lane |
| stack | | size align | The address of scratch bytes that last as long as the function |
| variable | | name | Its `type` is that of what it holds |
| read | variable | | |
| write | variable x | | |
| loop | start stop step | unroll | `blocks[0]` runs while start < stop. The op is the index |
| while | | | `blocks[0]` ends in `test`, and `blocks[1]` is the body |
| test | condition | | Leaves the `while` if false |
| if | condition | | `blocks` are the two branches |
| call | arguments | function | Runs another `Function` |
| address | | function | Another `Function`'s, as int64 |
| return | x | | The last operation of a function that has a result |
| native | any | name pure | An LLVM intrinsic or a PTX instruction |

A kernel of blocks of threads has these too. A warp is 32 threads.

| Opcode | Operands | Meaning |
|---|---|---|
| thread_id block_id block_count | | int32 |
| shared | | The address of the block's memory, whose size is the function's `shared_bytes` |
| barrier | | Waits for the whole block |
| exchange_xor exchange_index | word lane | The word of lane `own ^ lane`, or `lane`, of the warp |
| await_previous | | Waits for the previous kernel, if this one may have started early |
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gemmsmith.dtypes import DType, uint32, uint64

Space = Literal["global", "shared"]


class Type(NamedTuple):
    """A scalar, a vector, or (with a `space`) an address."""

    dtype: DType
    lanes: int = 1
    space: Space | None = None

    def __str__(self) -> str:
        if self.space:
            return f"{self.space} address"
        return self.dtype.name if self.lanes == 1 else f"{self.dtype.name}x{self.lanes}"


GLOBAL = Type(uint64, space="global")
SHARED = Type(uint32, space="shared")
VOID = Type(uint32, lanes=0)
_EFFECTS = {"store", "write", "loop", "while", "test", "if", "call", "return"}
_EFFECTS |= {"barrier", "exchange_xor", "exchange_index", "await_previous"}


@dataclass(eq=False, slots=True)
class Op:
    opcode: str
    type: Type
    args: tuple[Op, ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)
    blocks: tuple[list[Op], ...] = ()
    in_scope: bool = True
    """False once the block that holds it has been traced."""
    origin: str = ""
    """The Python line that made it, in a user's kernel."""

    @property
    def has_effect(self) -> bool:
        """Whether it must run even if nothing uses its result."""
        if self.opcode == "native":
            return not self.attrs["pure"]
        return self.opcode in _EFFECTS


@dataclass(eq=False)
class Function:
    """A traced kernel. It returns nothing: results go to memory."""

    name: str
    parameters: list[Op] = field(default_factory=list)
    body: list[Op] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    """What a back end notes while tracing, such as the shared memory in use."""


def walk(block: list[Op]) -> Iterator[Op]:
    """Every operation of a block and of the blocks inside it, in order."""
    for op in block:
        yield op
        for inner in op.blocks:
            yield from walk(inner)


def remove_dead(block: list[Op], used: set[Op]) -> None:
    """Drop operations that have no effect and whose results nothing uses."""
    kept = []
    for op in reversed(block):
        if op.has_effect or op in used:
            for inner in reversed(op.blocks):
                remove_dead(inner, used)
            used.update(op.args)
            kept.append(op)
    block[:] = reversed(kept)
