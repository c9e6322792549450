"""Named tensors in safetensors files, through that library.

The format has no checksum, so files written here carry a JSON record under the metadata key "uopc",
with a version and a SHA-256 of the contents. Files without the record load as they are.
"""

from __future__ import annotations

import hashlib
import importlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from uopc.ir import DType, dtypes
from uopc.nn.atomic import write_atomically
from uopc.tensor import Tensor

VERSION: Final = 1

# Each dtype's name in a file, and its name for the library, which is NumPy's too but for bf16.
_NAMES: Final[dict[DType, tuple[str, str]]] = {
    dtypes.bool: ("BOOL", "bool"),
    dtypes.i8: ("I8", "int8"),
    dtypes.u8: ("U8", "uint8"),
    dtypes.i16: ("I16", "int16"),
    dtypes.u16: ("U16", "uint16"),
    dtypes.i32: ("I32", "int32"),
    dtypes.u32: ("U32", "uint32"),
    dtypes.i64: ("I64", "int64"),
    dtypes.u64: ("U64", "uint64"),
    dtypes.f16: ("F16", "float16"),
    dtypes.bf16: ("BF16", "bfloat16"),
    dtypes.f32: ("F32", "float32"),
    dtypes.f64: ("F64", "float64"),
}
_DTYPES: Final = {stored: dtype for dtype, (stored, _) in _NAMES.items()}


def save(tensors: Mapping[str, Tensor], path: str | os.PathLike[str]) -> None:
    """Write named tensors, such as a `state_dict`, to a safetensors file, atomically."""
    write(path, tensors, {})


def load(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The tensors of a safetensors file, by name. A damaged file raises `ValueError`."""
    return read(path)[0]


def write(
    path: str | os.PathLike[str], tensors: Mapping[str, Tensor], fields: Mapping[str, Any]
) -> None:
    """`save`, with more `fields` for the record."""
    library = _library()
    if not isinstance(tensors, Mapping):
        raise TypeError(f"save: expected tensors by name, got a {type(tensors).__name__}")
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise TypeError(
                f"save: expected tensors by name, got {name!r}: {type(tensor).__name__}"
            )
        if name == "__metadata__":
            raise ValueError("save: safetensors reserves the name __metadata__")
    Tensor.realize_all(*tensors.values())
    entries, specs = {}, {}
    for name, tensor in tensors.items():
        stored, known_as = _NAMES[tensor.dtype]
        data, shape = _encode(tensor), list(tensor.shape)
        entries[name] = {"dtype": stored, "shape": shape, "data": data}  # Keeps the address valid.
        specs[name] = library.TensorSpec(
            dtype=known_as, shape=shape, data_ptr=data.ctypes.data, data_len=data.nbytes
        )
    record = json.loads(json.dumps({"version": VERSION, **fields}))
    record["sha256"] = _digest(record, entries)
    write_atomically(path, library.serialize(specs, {"uopc": json.dumps(record)}))


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of a file and its verified record, which is empty if uopc did not write it."""
    library, data = _library(), Path(path).read_bytes()
    try:
        entries = dict(library.deserialize(data))
        # The library gives metadata only for a path, whose file may have been replaced by now.
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        record = dict(json.loads((header.get("__metadata__") or {}).get("uopc", "{}")))
    except (library.SafetensorError, ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file ({error})") from None
    if record:
        if isinstance(version := record.get("version"), int) and version > VERSION:
            raise ValueError(f"{path} has format version {version}; upgrade uopc to read it")
        if record.pop("sha256", None) != _digest(record, entries):
            raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    for name, entry in entries.items():
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{path}: {name} has dtype {entry['dtype']}, which uopc lacks")
    return {name: _decode(entries[name]) for name in sorted(entries)}, record


def _library() -> Any:
    try:
        library = importlib.import_module("safetensors")
    except ImportError:
        library = None
    if not hasattr(library, "TensorSpec"):
        raise ImportError("saving and loading need a library: pip install 'safetensors>=0.8'")
    return library


def _digest(record: Mapping[str, Any], entries: Mapping[str, Mapping[str, Any]]) -> str:
    names = sorted(entries)
    layout = [[name, entries[name]["dtype"], entries[name]["shape"]] for name in names]
    digest = hashlib.sha256(json.dumps([record, layout], sort_keys=True).encode())
    for name in names:
        digest.update(entries[name]["data"])
    return digest.hexdigest()


def _encode(tensor: Tensor) -> NDArray[np.uint8]:
    array = tensor.numpy().ravel()
    if tensor.dtype is dtypes.bf16:  # NumPy got it as f32, whose upper halves are its bits.
        array = (array.view(np.uint32) >> 16).astype(np.uint16)
    return array.view(np.uint8)


def _decode(entry: Mapping[str, Any]) -> Tensor:
    dtype = _DTYPES[entry["dtype"]]
    array: NDArray[Any]
    if dtype is dtypes.bf16:
        array = (np.frombuffer(entry["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        array = np.frombuffer(entry["data"], _NAMES[dtype][1])
    return Tensor(array.reshape(entry["shape"]), dtype)
