"""A bounded store of files that any number of processes can share.

An entry is its data followed by a checksum of its name and data. It appears by a rename, so nobody
sees half of one. A damaged entry is a miss, and a folder that cannot be written stores nothing.

Entries are code, and a checksum does not show who wrote one. So an entry is read only if no other
user but root could have written it, or put it where it is.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NoReturn

from uopc.ir.abi.storage.files import TEMPORARY_PATTERN, replacing

LIMIT_BYTES = 512 << 20
FILE_OVERHEAD = 4096  # A small file still takes a block.
SWEEPS_PER_LIMIT = 32  # A sweep lists every file, so it happens once per this part of the limit.
CHECKSUM_BYTES = 32
NAME_PATTERN = "[0-9a-f]{32,128}"
_SECTION = re.compile(r"[a-z][a-z0-9-]*-v[0-9]+")
_ENTRY = re.compile(rf"{NAME_PATTERN}(\.\w+)?|{TEMPORARY_PATTERN}")


def cache_root(folder: str | None) -> str:
    """The cache folder: the given one, or by default the user's."""
    if folder is None:
        folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "uopc")
    return os.path.expanduser(folder)


def make_cache_folder(folder: Path) -> None:
    """Make a subfolder of the cache, and the cache, as private ones if they are new."""
    for each in (folder.parent, folder):
        each.mkdir(mode=0o700, parents=True, exist_ok=True)


def cache_entries(root: Path) -> dict[str, list[Path]]:
    """The files of each section. The folder may be shared, so only their names tell them."""
    sections = [path for path in sorted(root.iterdir()) if _SECTION.fullmatch(path.name)]
    return {
        section.name: [path for path in section.glob("*") if _ENTRY.fullmatch(path.name)]
        for section in sections
    }


def digest(*parts: str) -> str:
    """A name that stands for these strings."""
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()[:32]


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


def _is_trusted(status: os.stat_result, writers: int = stat.S_IWGRP | stat.S_IWOTH) -> bool:
    """Whether a file is this user's or root's, and has none of the permissions `writers`."""
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & writers


def _is_trusted_root(status: os.stat_result) -> bool:
    """A sticky folder lets nobody move the section, and many systems give each user a group."""
    writers = stat.S_IWOTH | (stat.S_IWGRP if status.st_gid != os.getegid() else 0)
    return _is_trusted(status, 0 if status.st_mode & stat.S_ISVTX else writers)


def _refuse(folder: Path) -> NoReturn:
    message = (
        f"kernels are not cached, since another user can write to {str(folder)!r}; "
        "set UOPC_CACHE to a folder of your own"
    )
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    raise PermissionError(message)


class DiskCache:
    """Bytes by name, where a name starts with a `digest`. The least recently used go first.

    Nothing outside the subfolder `section`, named like `cpu-v1`, is ever read or removed.
    """

    def __init__(self, folder: str | None, section: str, limit: int = LIMIT_BYTES) -> None:
        self.folder = Path(os.path.abspath(cache_root(folder)), section)
        self.limit = limit

    def get(self, name: str) -> bytes | None:
        try:
            # What is checked is what is open, so nothing can be exchanged in between.
            with (
                self._section() as section,
                open(name, "rb", opener=partial(os.open, dir_fd=section)) as file,
            ):
                if not _is_trusted(os.fstat(file.fileno())):
                    return None
                entry = file.read()
                with contextlib.suppress(OSError):
                    os.utime(file.fileno())
        except OSError:
            return None
        data = entry[:-CHECKSUM_BYTES]
        return data if entry[-CHECKSUM_BYTES:] == _checksum(name, data) else None

    def put(self, name: str, data: bytes) -> None:
        with contextlib.suppress(OSError):
            make_cache_folder(self.folder)
            with self._section(), replacing(self.folder / name, cached=True) as file:
                file.writelines([data, _checksum(name, data)])
            # The name serves as a die, so that short-lived processes need no shared counter.
            if int(name[:16], 16) % (self.limit // SWEEPS_PER_LIMIT) < len(data) + FILE_OVERHEAD:
                self._sweep()

    def is_private(self) -> bool:
        """Whether the section exists, and no other user can write to it."""
        with contextlib.suppress(OSError), self._section():
            return True
        return False

    @contextlib.contextmanager
    def _section(self) -> Iterator[int]:
        """The section's descriptor. If others can write to it, a warning and `PermissionError`."""
        root = self.folder.parent
        if not _is_trusted_root(root.stat()):
            _refuse(root)
        if not _is_trusted(self.folder.lstat(), writers=0):  # It may be another user's link.
            _refuse(self.folder)
        descriptor = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if not _is_trusted(os.fstat(descriptor)):
                _refuse(self.folder)
            yield descriptor
        finally:
            os.close(descriptor)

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
