"""The flag `--explain`, which several commands have."""

from __future__ import annotations

from argparse import ArgumentParser
from pathlib import Path

from uopc import distributed
from uopc.tensor.debug.explain import require_writable


def add_explain_flag(parser: ArgumentParser, subject: str) -> None:
    meaning = f"write a web page on the kernels of {subject}"
    parser.add_argument("--explain", type=Path, metavar="FILE", help=meaning)


def require_page(page: Path | None, *others: Path | None) -> None:
    """Refuse, before any work, a page that cannot be written or would replace one of `others`."""
    if page is None:
        return
    if distributed.world_size() > 1:
        raise ValueError("--explain describes one process; run it without mpiexec")
    if page.resolve() in [other.resolve() for other in others if other is not None]:
        raise ValueError(f"--explain would replace {page}, which the run needs; name another file")
    require_writable(page)
