"""The weights file: safetensors, laid out so that C can check it without parsing JSON.

Its header starts with a fixed prefix that holds a digest of the names, dtypes and shapes. Eight
hexadecimal digits follow, the CRC-32 of everything after them, and then a digit that is 1 if C has
saved the file. Tensors lie in the order given.
"""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Mapping
from typing import Final, NamedTuple

from uopc.tensor import arrays
from uopc.tensor.values import Value

_OPENING: Final = b'{"__metadata__":{"uopc.export":"1",'
_UNSAVED: Final = b'","saved":"0'
_LENGTH_BYTES: Final = 8
_DIGITS: Final = 8


class WeightsFile(NamedTuple):
    """The file's bytes are the `header`, which starts with `prefix`, and then the `data`."""

    prefix: bytes
    header: bytes
    data: list[bytes]

    @property
    def saved_at(self) -> int:
        """The position of the digit that tells who wrote the file."""
        return len(self.prefix) + _DIGITS + len(_UNSAVED) - 1


def encode(weights: Mapping[str, Value]) -> WeightsFile:
    entries, end = {}, 0
    for name, value in weights.items():
        kind = value.kind
        span = [end, end := end + kind.nbytes]
        entries[name] = {
            "dtype": kind.dtype.name.upper(),
            "shape": kind.shape,
            "data_offsets": span,
        }
    listing = json.dumps(entries, separators=(",", ":")).encode()
    layout = hashlib.sha256(listing).hexdigest()[:32]
    opening = _OPENING + f'"layout":"{layout}","crc32":"'.encode()
    rest = _UNSAVED + b'"}' + b"," * bool(entries) + listing[1:]
    rest += b" " * (-(len(opening) + _DIGITS + len(rest)) % 8)
    prefix = (len(opening) + _DIGITS + len(rest)).to_bytes(_LENGTH_BYTES, "little") + opening
    data = [arrays.fetch(value).tobytes() for value in weights.values()]
    crc = 0
    for part in (rest, *data):
        crc = zlib.crc32(part, crc)
    return WeightsFile(prefix, prefix + b"%08x" % crc + rest, data)


def is_exported(start: bytes) -> bool:
    """Whether a file that starts with these bytes is one of these, as an export wrote it."""
    return start.startswith(_OPENING, _LENGTH_BYTES) and _UNSAVED in start
