"""The cores that this process had before an OpenMP library bound its thread to one of them.

Under `OMP_PROC_BIND` and its like, importing PyTorch binds the importing thread to the first of
OpenMP's places. Every thread and compiler that it starts would inherit that. The places together
are still what the process was given.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uopc.runtime.cpu.native import ffi

VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
# GNU's, LLVM's and Intel's. A wheel may bring a copy with a suffix.
LIBRARY = re.compile(rb"/(?:.*/)?lib(?:gomp|omp|iomp5)(?:-\w+)?\.so[.\d]*$", re.MULTILINE)


def unbound_cores() -> set[int] | None:
    """The numbers of those cores, or None if OpenMP has not been asked to bind."""
    if sys.platform != "linux" or not any(map(os.environ.get, VARIABLES)):
        return None
    own = os.sched_getaffinity(0)
    cores = set(own)
    with _on_cores(own), contextlib.suppress(OSError):  # LLVM's binds the thread that first asks.
        for path in set(LIBRARY.findall(Path("/proc/self/maps").read_bytes())):
            with contextlib.suppress(OSError, AttributeError):  # Before OpenMP 4.5.
                places = _places(ffi.dlopen(os.fsdecode(path), os.RTLD_NOLOAD | os.RTLD_LAZY))
                if places[:1] == [own]:  # Any other choice of cores is the user's.
                    cores.update(*places)
    return cores


def unbound() -> contextlib.AbstractContextManager[None]:
    """A block in which this thread, and so each process that it starts, has all those cores."""
    return _on_cores(cores) if (cores := unbound_cores()) else contextlib.nullcontext()


def _places(library: Any) -> list[set[int]]:
    places = []
    for place in range(library.omp_get_num_places()):
        numbers = ffi.new("int[]", library.omp_get_place_num_procs(place))
        library.omp_get_place_proc_ids(place, numbers)
        places.append(set(numbers))
    return places


@contextlib.contextmanager
def _on_cores(cores: set[int]) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    try:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            os.sched_setaffinity(0, cores)
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, before)
