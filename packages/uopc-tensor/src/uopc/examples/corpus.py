"""Text to train on. The same words give the same characters, however an editor saved them."""

from __future__ import annotations

import codecs
import re
import unicodedata
from pathlib import Path
from typing import Final

from uopc.examples.download import download

URL: Final = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
)
SHA256: Final = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"

# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_MARKED: Final = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")


def fetch() -> Path:
    """Tiny Shakespeare, compiled by Andrej Karpathy, in the cache."""
    return download(URL, "tinyshakespeare.txt", SHA256)


def normalize(text: str) -> str:
    """`text` with LF line ends, composed accents and no byte-order marks."""
    return unicodedata.normalize("NFC", re.sub("\r+\n|\r", "\n", text.replace("\ufeff", "")))


def read_text(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """The normalized text of a file, and the encoding that it was read in."""
    data = path.read_bytes()
    encoding = encoding or _detect(data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}; try utf-8, utf-16 or cp1252") from None
    except UnicodeDecodeError as error:
        line = normalize(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        problem = f"byte {data[error.start]:#04x} on line {line} is not {encoding}"
        raise ValueError(f"{path}: {problem}; if it is text, name its --encoding") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes; if it is plain text, name its --encoding")
    return normalize(text), encoding


def _detect(data: bytes) -> str:
    for encoding in _MARKED:
        if data.startswith(codecs.encode("\ufeff", encoding)):
            return encoding
    # In UTF-16, spaces and Latin letters leave a zero in every other byte.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > 8 * min(even, odd) + len(data) // 32:
        return "utf-16-be" if even > odd else "utf-16-le"
    # Western text from Windows has a few high bytes, which do not form UTF-8 sequences.
    valid = data.decode("utf-8", "ignore")
    return "cp1252" if valid.isascii() and len(data) * 0.8 < len(valid) < len(data) else "utf-8"
