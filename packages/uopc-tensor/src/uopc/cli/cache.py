"""`uopc cache`: what the cache folder holds, and removing what was compiled.

The folder may be shared with other things, so only files named as cache entries are ever removed.
"""

from __future__ import annotations

import contextlib
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path

from uopc.ir.abi.storage import cache_entries
from uopc.tensor.context.config import cache_folder

SUMMARY = "Show the cache of compiled kernels, or clear it."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=("show", "clear"),
        default="show",
        help="clear removes what was compiled, and keeps downloads (default: show)",
    )


def run(arguments: Namespace) -> None:
    if arguments.action == "clear":
        files = {path: size for part in sections().values() for path, size in part.items()}
        for path in files:
            path.unlink(missing_ok=True)
        print(f"removed {amount(files)} from {cache_folder()}")
        return
    print(cache_folder())
    parts = {f"{name} (compiled)": files for name, files in sections().items()}
    parts["data (downloads)"] = _sizes(Path(cache_folder(), "data").glob("*"))
    lines = [f"  {name:<24}{amount(files)}" for name, files in parts.items() if files]
    print("\n".join(lines) or "  empty")


def sections() -> dict[str, dict[Path, int]]:
    """The entries of each device's part of the cache, with their sizes."""
    folder = Path(cache_folder())
    entries = cache_entries(folder) if folder.exists() else {}
    return {name: _sizes(paths) for name, paths in entries.items()}


def amount(files: dict[Path, int]) -> str:
    return f"{len(files):,} file{'s' * (len(files) != 1)}, {sum(files.values()) / 2**20:.1f} MiB"


def _sizes(paths: Iterable[Path]) -> dict[Path, int]:
    sizes = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # Another process may be sweeping.
            if path.is_file():
                sizes[path] = path.stat().st_size
    return sizes
