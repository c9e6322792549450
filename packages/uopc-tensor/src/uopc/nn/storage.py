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

from uopc.ir import dtypes
from uopc.nn.atomic import write_atomically
from uopc.tensor import Tensor, arrays
from uopc.tensor.devices import device_name

VERSION: Final = 1

# A file names each dtype as uopc does, in capitals.
_DTYPES: Final = {dtype.name.upper(): dtype for dtype in arrays.STORED_AS}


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
        array, shape = arrays.fetch(tensor._computed()), list(tensor.shape)
        stored, data = tensor.dtype.name.upper(), array.ravel().view(np.uint8)
        known_as = "bfloat16" if tensor.dtype is dtypes.bf16 else array.dtype.name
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


def _decode(entry: Mapping[str, Any]) -> Tensor:
    dtype = _DTYPES[entry["dtype"]]
    array = np.frombuffer(entry["data"], arrays.STORED_AS[dtype]).reshape(entry["shape"])
    return Tensor._of(arrays.store(array, dtype, device_name(None)))
