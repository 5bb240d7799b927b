"""GGUF files, read and written by the `gguf` library."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gemmsmith import drafts, dtypes
from gemmsmith.quant.formats import GGUF
from gemmsmith.weights import places
from gemmsmith.weights.quantized import Quantized

_PLAIN = {
    "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64",
    "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64",
}  # fmt: skip
_ARCHITECTURE, _ALIGNMENT = "general.architecture", "general.alignment"


def _library() -> Any:
    try:
        import gguf
    except ImportError as error:
        raise ImportError("GGUF files need the gguf package: pip install gguf") from error
    return gguf


class GgufFile(Mapping[str, Any]):
    """The tensors of a GGUF file by name. Each is read when it is first asked for, and kept."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        gguf = _library()
        try:
            reader = gguf.GGUFReader(path)
            fields = [f for f in reader.fields.values() if not f.name.startswith("GGUF.")]
            self.metadata: dict[str, Any] = {field.name: field.contents() for field in fields}
        except (ValueError, IndexError, KeyError, OverflowError, TypeError) as error:
            raise ValueError(
                f"{self._path} is truncated, damaged or not a GGUF file ({error}): "
                "fetch it again, and compare its size with the original's"
            ) from error
        if reader.byte_order == "S":
            raise ValueError(f"{self._path} is big-endian: convert it with gguf-convert-endian")
        self._types = {field.name: field.types for field in fields}
        self._tensors = {tensor.name: tensor for tensor in reader.tensors}
        self._read: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._read:
            self._read[name] = self._convert(self._tensors[name])
        return self._read[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<GGUF file {self._path}: {len(self)} tensors>"

    def _convert(self, tensor: Any) -> Any:
        kind, data = tensor.tensor_type.name, np.asarray(tensor.data)
        for name, plain in _PLAIN.items():
            if kind == plain:
                return data.view(dtypes.of(name).numpy).copy()
        if kind.lower() not in GGUF:
            raise ValueError(
                f"tensor {tensor.name!r} is in format {kind}, which gemmsmith lacks; it has "
                f"{', '.join(GGUF)}. Expand it with gguf.dequantize"
            )
        if data.ndim in (2, 3):
            return Quantized.from_arrays(kind, data)
        rows = Quantized.from_arrays(kind, data.reshape(-1, data.shape[-1]))
        return rows.dequantize().reshape(*data.shape[:-1], -1)


def load_gguf(path: str | os.PathLike[str]) -> GgufFile:
    """A mapping from a file's tensor names to `Quantized` weights or NumPy arrays.

    Its `.metadata` is a dict. A tensor in a format that gemmsmith lacks raises only if asked for.
    """
    return GgufFile(path)


def save_gguf(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write weights in GGUF's formats, and plain arrays. The file is replaced only once whole.

    Metadata values are strings, numbers, booleans or lists of one of them. Integers are written
    as uint32 where they fit and floats as float32, unless they are NumPy's, which keep their types.
    If `tensors` came from `load_gguf`, its metadata is the default, and keeps its types.
    """
    gguf, loaded = _library(), tensors if isinstance(tensors, GgufFile) else None
    entries = dict(loaded.metadata if loaded is not None and metadata is None else metadata or {})
    with drafts.replacing(path) as partial:
        writer = gguf.GGUFWriter(partial, str(entries.pop(_ARCHITECTURE, "gemmsmith")))
        if _ALIGNMENT in entries:
            writer.add_custom_alignment(int(entries.pop(_ALIGNMENT)))
        for key, value in entries.items():
            is_as_loaded = loaded is not None and loaded.metadata.get(key) is value
            types = loaded._types.get(key) if loaded is not None and is_as_loaded else None
            _add_entry(writer, key, value, types)
        for name in tensors:
            if loaded is not None:  # As stored, so that formats which we lack pass through too.
                kind, data = loaded._tensors[name].tensor_type, loaded._tensors[name].data
            else:
                kind, data = _stored(name, tensors[name])
            writer.add_tensor(name, data, raw_dtype=kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _stored(name: str, tensor: Any) -> tuple[Any, np.ndarray]:
    kinds = _library().GGMLQuantizationType
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a string, not {name!r}")
    if isinstance(tensor, Quantized):
        if tensor.format not in GGUF:
            raise ValueError(
                f"tensor {name!r} is {tensor.format}, which GGUF cannot hold: quantise it to one "
                f"of {', '.join(GGUF)}, or save its .to_arrays() with safetensors or NumPy"
            )
        return kinds[tensor.format.upper()], places.to_numpy(tensor.to_arrays()["weight"])
    array = places.to_numpy(tensor)
    if array.dtype.name not in _PLAIN or not 1 <= array.ndim <= 4:
        raise TypeError(
            f"tensor {name!r} is {array.dtype} {array.shape}, but GGUF holds one to four axes of "
            + ", ".join(_PLAIN)
        )
    native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return kinds[_PLAIN[array.dtype.name]], native.view(np.uint8)


def _add_entry(writer: Any, key: str, value: Any, types: list[Any] | None) -> None:
    kinds = _library().GGUFValueType
    is_list = isinstance(value, list | tuple | np.ndarray)
    items = list(value) if is_list else [value]
    kind = types[-1] if types else kinds[_kind_name(key, items)]
    if not items:  # The library cannot write an empty list.
        return
    plain = [item.item() if isinstance(item, np.generic) else item for item in items]
    if is_list:
        writer.add_key_value(key, plain, kinds.ARRAY, sub_type=kind)
    else:
        writer.add_key_value(key, plain[0], kind)


def _kind_name(key: str, items: list[Any]) -> str:
    kinds = set(map(type, items))
    if kinds and all(issubclass(kind, str) for kind in kinds):
        return "STRING"
    if kinds == {int}:
        least, greatest = min(items), max(items)
        for dtype in (dtypes.uint32, dtypes.int32, dtypes.int64, dtypes.uint64):
            if dtype.bounds[0] <= least and greatest <= dtype.bounds[1]:
                return dtype.name.upper()
    elif kinds in ({float}, {int, float}):
        return "FLOAT32"
    elif len(kinds) == 1 and isinstance(items[0], bool | np.generic):
        name = np.dtype(kinds.pop()).name.upper()
        if name in _library().GGUFValueType.__members__:
            return name
    raise TypeError(
        f"metadata {key!r} must be a string, a number, a boolean, or a list of one of those that "
        f"is not empty; got {items[:3]!r}"
    )
