"""What to multiply: one case, and the shapes, sweeps and CSV files that name several."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from gemmsmith import dtypes
from gemmsmith.dtypes import DType

LAYOUTS = ("row", "col", "step2", "offset", "reversed")
PRECISIONS = ("strict", "tf32", "tf32x3", "flex32", "int8", "fast")
EPILOGUES = ("", "bias", "bias+relu", "bias+gelu")
MOST_BYTES = 2**60
SWEEPS = ("squares", "rows")

# Powers of two, their neighbours and sizes between, where families and tiles hand over.
SQUARES = (8, 12, 16, 24, 31, 32, 48, 63, 64, 65, 96, 127, 128, 129, 160, 192, 255, 256, 257)
SQUARES_LARGE = (320, 384, 511, 512, 513, 640, 768, 1001, 1024, 1025, 1536, 2047, 2048)
ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 17, 20, 24, 32, 33, 40, 48, 64, 65, 80, 96, 128)


@dataclass(frozen=True, kw_only=True)
class Case:
    """`batch` products of an (m, k) and a (k, n) matrix."""

    group: str = ""
    name: str = ""
    dtype: DType = dtypes.float32
    batch: int = 1
    m: int
    n: int
    k: int
    a_layout: str = "row"
    b_layout: str = "row"
    precision: str = "strict"
    epilogue: str = ""
    weights: str = ""
    """The format that `b` is quantised to, if any."""
    density: float | None = None
    """The share of booleans that are true."""
    target: float | None = None
    """The wanted ratio of the best peer's time to ours."""

    def __post_init__(self) -> None:
        for size in ("batch", "m", "n", "k"):
            if getattr(self, size) < 1:
                raise ValueError(f"{size} is {getattr(self, size)}, and must be at least 1")
        choices = {"a_layout": LAYOUTS, "b_layout": LAYOUTS}
        for field, known in (choices | {"precision": PRECISIONS, "epilogue": EPILOGUES}).items():
            if getattr(self, field) not in known:
                listed = ", ".join(filter(None, known))
                raise ValueError(f"{field} is {getattr(self, field)!r}; use one of {listed}")
        if self.density is not None and (self.dtype is not dtypes.bool_ or self.density > 1):
            raise ValueError("density is the share of true booleans: it needs bool, and at most 1")
        if self.dtype is dtypes.tf32:
            raise ValueError("tf32 is a precision, not a dtype; give it with the dtype float32")
        if self.weights and (self.batch > 1 or not self.dtype.is_float):
            raise ValueError("quantised weights need a float dtype and a batch of 1")
        if self.traffic >= MOST_BYTES:
            raise ValueError(f"{self.shape} is too large: its arrays must total under 2^60 bytes")
        if self.epilogue and not self.dtype.is_float:
            raise ValueError(f"the epilogue {self.epilogue} needs a float dtype, not {self.dtype}")

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return (self.batch,) if self.batch > 1 else ()

    @property
    def shape(self) -> str:
        return "x".join(map(str, [*self.batch_shape, self.m, self.n, self.k]))

    @property
    def label(self) -> str:
        return self.name or self.shape

    @property
    def types(self) -> str:
        name = self.dtype.name if self.precision == "strict" else self.precision
        if self.precision == "fast":  # The other modes each imply a type.
            name = f"{self.dtype.name} fast"
        return f"{name} x {self.weights}" if self.weights else name

    @property
    def result(self) -> DType:
        """The result's type: what the peers give, which for 8-bit operands is wider."""
        if self.dtype.itemsize == 1 and self.dtype is not dtypes.bool_:
            return dtypes.bfloat16 if self.dtype.is_float else dtypes.int32
        return self.dtype

    @property
    def activation(self) -> str | None:
        return self.epilogue.partition("+")[2] or None

    @property
    def keywords(self) -> dict[str, Any]:
        """What `gs.matmul` is told, apart from arrays."""
        keywords: dict[str, Any] = {}
        if self.dtype in dtypes.NARROW_FLOATS:
            keywords["out_dtype"] = self.result.name
        elif self.result is not self.dtype:
            keywords["dtype"] = self.result.name
        if self.precision != "strict":
            keywords["precision"] = self.precision
        if self.activation:
            keywords["epilogue"] = self.activation
        return keywords

    @property
    def operations(self) -> int:
        """Real multiplications and additions."""
        return (8 if self.dtype.is_complex else 2) * self.batch * self.m * self.n * self.k

    @property
    def traffic(self) -> int:
        """The bytes of both operands and the result."""
        operands = (self.m + self.n) * self.k * self.dtype.itemsize
        return self.batch * (operands + self.m * self.n * self.result.itemsize)

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"name": self.label, "dtype": self.dtype.name}


COLUMNS = [field.name for field in fields(Case)]


def from_shape(text: str, **settings: Any) -> Case:
    """The case for `MxNxK`, `BATCHxMxNxK`, or one number for a square."""
    parts = re.split(r"\s*[xX×]\s*", text.strip())
    if len(parts) not in (1, 3, 4) or not all(part.isdecimal() for part in parts):
        raise ValueError(f"{text!r} is not a shape; write MxNxK, BATCHxMxNxK or one size")
    sizes = [int(part) for part in parts] * (3 if len(parts) == 1 else 1)
    *batch, m, n, k = sizes
    return Case(batch=math.prod(batch), m=m, n=n, k=k, **settings)


def sweep(name: str, **settings: Any) -> list[Case]:
    """Square products from 8 to 2048, or 1 to 128 rows times a square of 4096."""
    base = Case(group=name, m=4096, n=4096, k=4096, **settings)
    if name == "squares":
        return [replace(base, m=size, n=size, k=size) for size in SQUARES + SQUARES_LARGE]
    if name == "rows":
        return [replace(base, m=rows) for rows in ROWS]
    raise ValueError(f"there is no sweep called {name!r}; use {' or '.join(SWEEPS)}")


def select(cases: Sequence[Case], patterns: Iterable[str]) -> list[Case]:
    """The cases whose group or name matches a pattern. With no pattern, all of them."""
    kept: set[Case] = set()
    for pattern in patterns:
        found = {c for c in cases if any(fnmatchcase(n, pattern) for n in (c.group, c.label))}
        if not found:
            names = dict.fromkeys([c.group for c in cases if c.group] + [c.label for c in cases])
            raise ValueError(f"no group or case matches {pattern!r}; there are {', '.join(names)}")
        kept |= found
    return [case for case in cases if case in kept or not kept]


def read_csv(path: Path) -> list[Case]:
    """The cases of a file whose header names fields of `Case`. It needs m, n and k alone."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from None
    delimiter = max(",;\t", key=next(filter(str.strip, lines), "").count)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        stripped = ([cell.strip() for cell in row] for row in reader)
        rows = (row for row in stripped if any(row))
        header = _header(next(rows, []))
        cases = [_case(header, row) for row in rows]
    except (ValueError, TypeError, csv.Error) as error:
        raise ValueError(f"{path}, line {max(reader.line_num, 1)}: {error}") from None
    if not cases:
        raise ValueError(f"{path} has a header but no cases")
    return cases


def _header(row: list[str]) -> list[str]:
    header = [re.sub(r"[ -]", "_", cell.lower()) for cell in row]
    if not {"m", "n", "k"} <= set(header):
        raise ValueError(
            "the file must begin with a header that has the columns m, n and k, separated by "
            f"commas, semicolons or tabs, and it begins with {' '.join(row).strip()[:40]!r}; "
            "remove any title or sep= line"
        )
    for column in filter(None, header):
        if column not in COLUMNS and (meant := get_close_matches(column, COLUMNS, n=1)):
            raise ValueError(f"unknown column {column!r}; is it {meant[0]!r}?")
        if header.count(column) > 1:
            raise ValueError(f"the column {column!r} appears twice")
    return header


def _case(header: list[str], row: list[str]) -> Case:
    cells = dict(zip(header, row, strict=False))
    if cells.pop("", "") or any(row[len(header) :]):
        raise ValueError(
            "a value lies in a column that has no header; if a comma has split a number, "
            "write it as 1024 or 1.5"
        )
    if row[0].lower() == "total":
        raise ValueError("a row of totals is not a case; remove it")
    values = {column: _value(column, cells[column]) for column in COLUMNS if cells.get(column)}
    if missing := [size for size in "mnk" if size not in values]:
        raise ValueError(f"there is no value for {missing[0]}")
    return Case(**values)


def _value(column: str, text: str) -> Any:
    if column in ("batch", "m", "n", "k"):
        if not text.removesuffix(".0").isdecimal():
            raise ValueError(f"{column} is {text!r}; write a whole number in digits alone")
        return int(text.removesuffix(".0"))
    if column in ("target", "density"):
        if not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d\d?)?", text):
            raise ValueError(f"{column} is {text!r}; write it with a decimal point, as in 0.95")
        return float(text)
    if column == "dtype":
        return dtypes.of(text.lower())
    if column in ("group", "name"):
        return " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", text).split())
    return text.lower()
