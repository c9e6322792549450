"""Files: how one is written, whole or not at all, and the disk cache that processes share."""

from uopc.ir.abi.storage.disk import DiskCache, cache_root, digest, entry_for, make_cache_folder
from uopc.ir.abi.storage.files import TEMPORARY_PATTERN, replacing

__all__ = [
    "TEMPORARY_PATTERN",
    "DiskCache",
    "cache_root",
    "digest",
    "entry_for",
    "make_cache_folder",
    "replacing",
]
