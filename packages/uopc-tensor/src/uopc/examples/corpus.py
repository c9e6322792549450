"""Text to train on. The same words give the same characters, however an editor saved them."""

from __future__ import annotations

import codecs
import hashlib
import re
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Final

import numpy as np
from numpy.typing import NDArray

from uopc.examples.download import download
from uopc.tensor import Tensor, dtypes
from uopc.tensor.devices.registry import device_name
from uopc.tensor.lazy import arrays
from uopc.tensor.lazy.values import kind_of

URL: Final = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
)
SHA256: Final = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"

_PIECE_BYTES: Final = 1 << 16  # Whole, a text could take four bytes for each of its characters.


def fetch() -> Path:
    """Tiny Shakespeare, compiled by Andrej Karpathy, in the cache."""
    return download(URL, "tinyshakespeare.txt", SHA256)


def normalize(text: str) -> str:
    """`text` with LF line ends, composed accents and no byte-order marks."""
    text = text.replace("\ufeff", "")
    if "\r" in text:
        text = re.sub(r"(?<!\r)\r++\n", "\n", text).replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


class Text:
    """The normalized text of a file: its `length`, its sorted `alphabet` and its `sha256`."""

    def __init__(self, path: Path, encoding: str) -> None:
        try:
            "".encode(encoding)
        except (LookupError, UnicodeError):
            problem = f"unknown encoding {encoding!r}; try --encoding utf-8, utf-16 or cp1252"
            raise ValueError(problem) from None
        self._path, self._data, self.encoding, self.length = path, path.read_bytes(), encoding, 0
        self._occurs, digest = np.zeros(sys.maxunicode + 1, bool), hashlib.sha256()
        for piece in self._pieces():
            self._occurs[_code_points(piece)] = True
            if self._occurs[0]:
                raise ValueError(
                    f"{path} holds NUL bytes; if it is plain text, name its --encoding"
                )
            digest.update(piece.encode())
            self.length += len(piece)
        self.alphabet = "".join(map(chr, np.flatnonzero(self._occurs)))
        self.sha256 = digest.hexdigest()

    def tokens(self) -> Tensor:
        """Each character's place in the alphabet, in the narrowest type that holds it."""
        narrowest = (dtypes.u8, dtypes.u16, dtypes.i32)
        dtype = next(each for each in narrowest if len(self.alphabet) - 1 <= each.max)
        places = np.zeros(len(self._occurs), arrays.STORED_AS[dtype])
        places[self._occurs] = np.arange(len(self.alphabet))
        with arrays.filling(kind_of(dtype, (self.length,), device_name(None))) as (value, room):
            elements, end = np.frombuffer(room, places.dtype), 0
            for piece in self._pieces():
                elements[end : (end := end + len(piece))] = places[_code_points(piece)]
        return Tensor._of(value)

    def _pieces(self) -> Iterator[str]:
        """What the next piece could change is held back: returns, and a letter with its accents."""
        held = ""
        for decoded in self._decoded():
            text = held + decoded.replace("\ufeff", "")
            body = text.rstrip("\r")
            returns, body = text[len(body) :], normalize(body)
            places = reversed(range(len(body)))
            end = next((at for at in places if not unicodedata.combining(body[at])), 0)
            yield body[:end]
            held = body[end:] + returns
            if len(held) > _PIECE_BYTES:
                limit = f"over {_PIECE_BYTES:,} accents or carriage returns in a row"
                raise ValueError(f"{self._path} has {limit}, which is the limit")
        yield normalize(held)

    def _decoded(self) -> Iterator[str]:
        data, line = self._data, 1
        parts = (data[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES))
        try:
            for decoded in codecs.iterdecode(parts, self.encoding):
                line += decoded.count("\n")
                yield decoded
        except UnicodeDecodeError as error:
            line += str(error.object[: error.start], self.encoding, "replace").count("\n")
            problem = f"byte {error.object[error.start]:#04x} on line {line} is not {self.encoding}"
            raise ValueError(
                f"{self._path}: {problem}; if it is text, name its --encoding"
            ) from None
        except UnicodeError as error:
            raise ValueError(f"{self._path}: {error}; name its --encoding exactly") from None


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
