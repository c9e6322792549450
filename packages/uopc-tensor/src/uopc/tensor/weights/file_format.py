"""Named values in safetensors files, which `nn.save`, checkpoints and `export` all write.

A file is the length of a JSON header in 8 bytes, that header, and the elements. The safetensors
library checks a header and lists its tensors. It would copy the elements, so those pass straight
between the file and their buffers here.

The format has no checksum, so the metadata key "uopc" holds a JSON record with one. It lies at a
fixed place and covers every later byte, so that exported C (`export/templates/reading.c`) can
check it and write it too. A file without the record loads as it is.
"""

from __future__ import annotations

import hashlib
import importlib
import json
import math
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from io import BufferedReader
from itertools import chain
from typing import Any, Final

import numpy as np

from uopc.ir import dtypes
from uopc.ir.abi import HostBuffer
from uopc.tensor.lazy import arrays
from uopc.tensor.lazy.values import Kind, Value, kind_of

VERSION: Final = 2
MAX_HEADER_BYTES: Final = 100_000_000  # The safetensors library's limit.
MAX_NESTING: Final = 256
MAX_AXES: Final = 64  # NumPy's limit.

# How a record starts, and so how a header does. The checksum's hexadecimal digits come next.
SIGNATURE: Final = f'{{"version":{VERSION},"crc32":"'
OPENING: Final = '{"__metadata__":{"uopc":' + json.dumps(SIGNATURE)[:-1]
# Exports of version 1 have the same checksum after another opening.
OLD_EXPORT: Final = rb'\{"__metadata__":\{"uopc\.export":"1","layout":"\w{32}","crc32":"'
_CHECKSUM: Final = re.compile(
    b"(?:%b|%b)(.{8})" % (re.escape(OPENING.encode()), OLD_EXPORT), re.DOTALL
)
_LENGTH_BYTES: Final = 8
_DIGITS: Final = 8

# A file names each dtype as uopc does, in capitals.
_DTYPES: Final = {dtype.name.upper(): dtype for dtype in arrays.STORED_AS}
_ALTERED: Final = "is damaged, or another program has changed it: it does not match its checksum"
_BAD_SHAPE: Final = f"an impossible shape, or more than {MAX_AXES} axes"
_TOO_DEEP: Final = f"has a header that nests deeper than the limit of {MAX_NESTING} levels"


def in_file_order(values: Mapping[str, Value]) -> list[str]:
    """The widest elements come first, so that all are aligned for a program that maps the file."""
    return sorted(values, key=lambda name: (-values[name].kind.dtype.itemsize, name))


def header_for(values: Mapping[str, Value], fields: Mapping[str, Any]) -> bytes:
    """All that comes before the elements, with zeros for a checksum and `fields` in the record."""
    if "__metadata__" in values:
        raise ValueError("safetensors reserves the name __metadata__; rename that tensor")
    record = {"version": VERSION, "crc32": "0" * _DIGITS, **fields}
    if is_too_deep(record):
        raise ValueError(f"what is saved nests deeper than the limit of {MAX_NESTING} levels")
    entries: dict[str, Any] = {"__metadata__": {"uopc": json.dumps(record, separators=(",", ":"))}}
    end = 0
    for name in in_file_order(values):
        kind = values[name].kind
        if not _is_within_limits(shape := tuple(map(int, kind.shape))):
            raise ValueError(f"{name} cannot be saved: it has {_BAD_SHAPE}")
        entries[name] = {
            "dtype": kind.dtype.name.upper(),
            "shape": shape,
            "data_offsets": [end, end := end + int(kind.nbytes)],
        }
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"the names and the info pass the limit of {MAX_HEADER_BYTES:,} bytes")
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def encode(values: Mapping[str, Value], fields: Mapping[str, Any]) -> Iterator[bytes | memoryview]:
    """A file of computed values, piece by piece. What cannot be stored is refused at the call."""
    header, ordered = header_for(values, fields), [values[x] for x in in_file_order(values)]
    digits = _LENGTH_BYTES + len(OPENING)
    rest = header[digits + _DIGITS :]
    crc = zlib.crc32(rest)
    for value in ordered:
        crc = zlib.crc32(elements(value), crc)
    return chain([header[:digits] + b"%08x" % crc + rest], map(elements, ordered))


def elements(value: Value) -> memoryview:
    """The bytes of a computed value. Only those on another device are copied."""
    if isinstance(value.data, HostBuffer):
        return value.data.view()
    return arrays.fetch(value).reshape(-1).view(np.uint8).data


def read(path: str | os.PathLike[str], device: str) -> tuple[dict[str, Value], dict[str, Any]]:
    """The values of a file, and its verified record, which is empty if uopc did not write it."""
    while True:
        with open(path, "rb") as file:
            try:
                kinds, record = _listing(path, device)
                # Another process may have replaced the file since it was opened here.
                if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                    return _checked_values(file, kinds, record), record
            except ValueError as error:
                raise ValueError(f"{path} {error}") from None


def _listing(path: str | os.PathLike[str], device: str) -> tuple[dict[str, Kind], dict[str, Any]]:
    """The kind of each tensor, in the order in which they follow one another, and the record."""
    try:
        library = importlib.import_module("safetensors")
    except ImportError:
        raise ImportError("loading needs a library: pip install 'safetensors>=0.8'") from None
    if not os.path.isfile(path):
        raise ValueError("is not a regular file; copy it to one")
    try:
        with library.safe_open(path, "numpy", backend="pread") as listed:
            metadata = listed.metadata() or {}
            parts = {name: listed.get_slice(name) for name in listed.offset_keys()}
            types = {name: (x.get_dtype(), tuple(x.get_shape())) for name, x in parts.items()}
    except library.SafetensorError as error:
        limit = f"; the limit is {MAX_HEADER_BYTES:,} bytes" * ("too large" in str(error))
        raise _damaged(f"{error}{limit}") from None
    for name, (dtype, shape) in types.items():
        if dtype not in _DTYPES:
            raise ValueError(f"cannot be read: {name} has dtype {dtype}, which uopc lacks")
        if not _is_within_limits(shape):
            raise _damaged(f"{name} has {_BAD_SHAPE}")
    kinds = {name: kind_of(_DTYPES[dtype], shape, device) for name, (dtype, shape) in types.items()}
    return kinds, _record(metadata)


def _checked_values(
    file: BufferedReader, kinds: Mapping[str, Kind], record: dict[str, Any]
) -> dict[str, Value]:
    text = file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little"))
    checksum = _CHECKSUM.match(text)
    crc, values = zlib.crc32(text[checksum.end() :] if checksum else b""), {}
    for name, kind in kinds.items():
        values[name], crc = _take(file, kind, crc)
    values = dict(sorted(values.items()))
    if checksum and checksum[1] != b"%08x" % crc:
        raise ValueError(_ALTERED)
    if record and not checksum and record.pop("sha256", None) != _old_digest(record, values):
        raise ValueError(_ALTERED)
    return values


def _damaged(cause: object) -> ValueError:
    return ValueError(f"is damaged, or is not a safetensors file ({cause})")


def is_too_deep(tree: object, limit: int = MAX_NESTING) -> bool:
    """Whether JSON's lists and objects nest in more levels than the limit."""
    level: list[Any] = [tree]
    for _ in range(limit + 1):
        containers = {id(x): x for x in level if isinstance(x, dict | list | tuple)}.values()
        if not containers:
            return False
        level = [item for x in containers for item in (x.values() if isinstance(x, dict) else x)]
    return True


def _record(metadata: Mapping[str, str]) -> dict[str, Any]:
    if "uopc" not in metadata and any(text.startswith(SIGNATURE) for text in metadata.values()):
        raise ValueError(_ALTERED)  # The damage is in the key itself.
    try:
        record = json.loads(metadata.get("uopc", "{}"))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError as error:
        raise _damaged(error) from None
    if is_too_deep(record):
        raise ValueError(_TOO_DEEP)
    if not isinstance(record, dict):
        raise _damaged("its record is not a JSON object")
    if isinstance(version := record.get("version"), int) and version > VERSION:
        raise ValueError(f"has format version {version}; upgrade uopc to read it")
    return record


def _is_within_limits(shape: tuple[int, ...]) -> bool:
    """NumPy multiplies the other sizes of an empty array too, and by up to 8 bytes an element."""
    return len(shape) <= MAX_AXES and math.prod(filter(None, shape)) <= sys.maxsize // 8


def _take(file: BufferedReader, kind: Kind, crc: int) -> tuple[Value, int]:
    """The next value in the file, and the checksum so far."""
    with arrays.filling(kind) as (value, view):
        if file.readinto(view) != kind.nbytes:
            raise _damaged("it ends too early")
        crc = zlib.crc32(view, crc)
        if kind.dtype is dtypes.bool:  # Kernels rely on its being 0 or 1, also to stay in bounds.
            np.minimum(flags := np.frombuffer(view, np.uint8), 1, out=flags)
    return value, crc


def _old_digest(record: Mapping[str, Any], values: Mapping[str, Value]) -> str:
    """The checksum of version 1, given the values in the order of their names."""
    layout = [[name, x.kind.dtype.name.upper(), x.kind.shape] for name, x in values.items()]
    digest = hashlib.sha256(json.dumps([record, layout], sort_keys=True).encode())
    for value in values.values():
        digest.update(elements(value))
    return digest.hexdigest()
