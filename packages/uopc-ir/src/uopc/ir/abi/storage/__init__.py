"""Files: how one is written, whole or not at all, and the disk cache that processes share."""

from uopc.ir.abi.storage.disk import DiskCache, cache_entries, cache_root, digest, make_cache_folder
from uopc.ir.abi.storage.files import replacing

__all__ = ["DiskCache", "cache_entries", "cache_root", "digest", "make_cache_folder", "replacing"]
