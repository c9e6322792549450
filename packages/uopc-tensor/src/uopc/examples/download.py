"""Fetching a known file into the cache: verified before it is kept, and again when it is reused."""

from __future__ import annotations

import gzip
import hashlib
import sys
import urllib.request
import zlib
from http.client import HTTPException
from pathlib import Path

from uopc.ir.abi.storage import make_cache_folder, replacing
from uopc.tensor.context.config import cache_folder

_TIMEOUT_SECONDS = 30


def download(url: str, name: str, sha256: str) -> Path:
    """The cached file `name`, fetched if need be. `sha256` is of its contents without any gzip."""
    path = Path(cache_folder(), "data", name)
    if path.is_file() and _digest(path.read_bytes()) == sha256:
        return path
    make_cache_folder(path.parent)
    print(f"downloading {url}", file=sys.stderr)
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            data = response.read()
    except (OSError, HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise OSError(f"cannot download {url} ({reason}); try again, or use --data") from None
    if _digest(data) != sha256:
        raise ValueError(f"{url} gave the wrong contents; try again, or use --data")
    with replacing(path) as file:
        file.write(data)
    return path


def _digest(data: bytes) -> str | None:
    try:
        contents = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
        return hashlib.sha256(contents).hexdigest()
    except (OSError, EOFError, zlib.error):
        return None
