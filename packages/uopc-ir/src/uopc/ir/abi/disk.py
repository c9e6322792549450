"""A bounded store of files that any number of processes can share.

An entry is its data followed by a checksum of its name and data. It appears by a rename, so nobody
sees half of one. A damaged entry is a miss, and a folder that cannot be written stores nothing.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from pathlib import Path

from uopc.ir.abi.files import replacing

LIMIT_BYTES = 512 << 20
FILE_OVERHEAD = 4096  # A small file still takes a block.
SWEEPS_PER_LIMIT = 32  # A sweep lists every file, so it happens once per this share of the limit.
CHECKSUM_BYTES = 32


def cache_root(folder: str | None) -> str:
    """The cache folder: the given one, or by default the user's."""
    if folder is None:
        folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "uopc")
    return os.path.expanduser(folder)


def digest(*parts: str) -> str:
    """A name that stands for these strings."""
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()[:32]


def entry_for(name: str) -> str:
    """The name under which a device keeps what it is asked to `remember`."""
    if not re.fullmatch("[0-9a-f]{32,128}", name):
        raise ValueError(f"a cache entry's name must be 32 to 128 hexadecimal digits, not {name!r}")
    return f"{name}.data"


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


class DiskCache:
    """Bytes by name, where a name starts with a `digest`. The least recently used go first.

    Nothing outside the subfolder `section` is ever read or removed.
    """

    def __init__(self, folder: str | None, section: str, limit: int = LIMIT_BYTES) -> None:
        self.folder = Path(os.path.abspath(cache_root(folder)), section)
        self.limit = limit

    def get(self, name: str) -> bytes | None:
        path = self.folder / name
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        data = entry[:-CHECKSUM_BYTES]
        if entry[-CHECKSUM_BYTES:] != _checksum(name, data):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return data

    def put(self, name: str, data: bytes) -> None:
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(self.folder / name, cached=True) as file:
                file.writelines([data, _checksum(name, data)])
            # The name serves as a die, so that short-lived processes need no shared counter.
            if int(name[:16], 16) % (self.limit // SWEEPS_PER_LIMIT) < len(data) + FILE_OVERHEAD:
                self._sweep()

    def _sweep(self) -> None:
        files = []
        for path in self.folder.iterdir():
            with contextlib.suppress(OSError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size + FILE_OVERHEAD, path))
        room = self.limit * 3 // 4  # The rest is for what arrives before the next sweep.
        for _, size, path in sorted(files, reverse=True):
            room -= size
            if room < 0:
                with contextlib.suppress(OSError):
                    path.unlink()
