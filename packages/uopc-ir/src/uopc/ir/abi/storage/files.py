"""The one way in which uopc writes a file: whole or not at all.

The new contents go to a temporary file beside the old one, and a rename puts them in its place. So
an error, Ctrl-C or a crash leaves the old contents or the new, never a mixture.

- The file keeps its owner, group and permissions. Nobody can read the temporary who could not read
  the old file. A read-only file is refused.
- A symbolic link is followed, and stays. Another hard link keeps the old contents, as a backup made
  with `ln` should: to change both, the only copy would have to be overwritten.
- A pipe, a device or this process's own output has no contents to lose, and is simply written to.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterator
from typing import BinaryIO

TEMPORARY_PATTERN = r"\.uopc-[0-9a-f]{16}\.tmp"
_ACCESS_LIST = "system.posix_acl_access"


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], *, cached: bool = False) -> Iterator[BinaryIO]:
    """A file to write to, which becomes `path` when the block ends without an exception.

    By then it is on the disk, unless it is `cached`: a cache's entry is private, is never followed
    as a link, and may be lost to a power cut. An `OSError` names `path`.
    """
    target = os.fspath(path) if cached else os.path.realpath(path)
    folder = os.path.dirname(target) or "."
    temporary = os.path.join(folder, f".uopc-{os.urandom(8).hex()}.tmp")
    try:
        old = None if cached else _status(path)
        if old and (stream := _stream(path, old, target)):
            with stream:
                yield stream
            return
        if old and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        mode = 0o600 if old or cached else 0o666
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old:
                _copy_permissions(target, old, file.fileno())
            yield file
            if not cached:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, target)
        if not cached:
            _sync_folder(folder)
    except OSError as error:
        if error.errno is None or error.filename not in (None, temporary, target):
            raise  # It is about another file, which the block used.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def _status(file: str | os.PathLike[str] | int) -> os.stat_result | None:
    try:
        return os.stat(file)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EBADF):
            return None
        raise


def _stream(path: str | os.PathLike[str], old: os.stat_result, target: str) -> BinaryIO | None:
    """`path` opened for writing, if it is not a file that a rename can replace."""
    for descriptor in (1, 2):  # As `/dev/stdout` is, when the shell has sent it to a file.
        if (output := _status(descriptor)) and os.path.samestat(old, output):
            return open(descriptor, "wb", closefd=False)
    return None if stat.S_ISREG(old.st_mode) and os.path.exists(target) else open(path, "wb")


def _copy_permissions(target: str, old: os.stat_result, descriptor: int) -> None:
    # A user can give a file only to their own groups, and some file systems have no owners at all.
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    mode = stat.S_IMODE(old.st_mode)
    same_group = os.fstat(descriptor).st_gid == old.st_gid
    if not same_group:
        mode &= ~0o070 | (mode & 0o007) << 3  # This group gets no more than everyone had.
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.removexattr(descriptor, _ACCESS_LIST)  # What the folder gives to new files.
        if same_group:
            with contextlib.suppress(OSError):
                os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(target, _ACCESS_LIST))
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, mode)


def _sync_folder(folder: str) -> None:
    """Make the rename outlast a power cut, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
