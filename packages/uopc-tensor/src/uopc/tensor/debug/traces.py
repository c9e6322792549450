"""The `profile` setting: each run and its kernels, as events in the Chrome trace format.

The file is valid JSON after every run, so a process that is killed still leaves a profile.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, Final

from uopc.tensor.plans.runs import Run

_END: Final = b"\n]\n"
_IMPORTED: Final = time.time()
_STARTED: Final[set[str]] = set()  # The files that this process, or its parent, has begun.


@contextmanager
def opened(path: str) -> Iterator[BinaryIO]:
    """The trace file. One from before this process is emptied. The ranks of a job share one."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
        if not os.path.isfile(path):
            raise ValueError(f"profile: {path} is not a regular file")
        fcntl.flock(file, fcntl.LOCK_EX)
        if path not in _STARTED:
            if os.fstat(file.fileno()).st_mtime < _IMPORTED:
                file.truncate(0)
            _STARTED.add(path)
        fcntl.flock(file, fcntl.LOCK_UN)
        yield file


def append(file: BinaryIO, run: Run, started: float, took: float, seconds: Sequence[float]) -> None:
    """Add a run. A device reports only how long its kernels took, so they are laid end to end."""
    events = []
    if made := run.compilation:
        # A profile is passed around, and a Python number may be a weight or data.
        reason = re.sub(r"the number \S+ became \S+,", "a number changed,", made.reason)
        events.append(_event(made.how, "compile", made.started, made.seconds, reason=reason))
    kernels = run.program.kernels
    name = f"{len(kernels)} kernel{'s' * (len(kernels) != 1)}"
    took = max(took, sum(seconds))
    events.append(_event(name, "plan", started, took, arena_bytes=run.program.arena_bytes))
    for number, (kernel, own) in enumerate(zip(kernels, seconds, strict=True)):
        details = {"number": number, "flops": kernel.flops, "bytes": kernel.bytes_moved}
        events.append(_event(kernel.name, "kernel", started, own, **details))
        started += own
    text = ",\n".join(map(json.dumps, events)).encode()
    fcntl.flock(file, fcntl.LOCK_EX)  # Closing the file releases it.
    end = file.seek(max(file.seek(0, os.SEEK_END) - len(_END), 0))
    if end and file.read() == _END:
        file.seek(end)
        file.write(b",\n" + text + _END)
    else:
        file.truncate(file.seek(0))
        file.write(b"[\n" + text + _END)


def _event(name: str, kind: str, started: float, seconds: float, **details: Any) -> dict[str, Any]:
    # Rounding both ends keeps neighbours from overlapping.
    begin, end = round(started * 1e9), round((started + seconds) * 1e9)
    times = {"ph": "X", "ts": begin / 1e3, "dur": (end - begin) / 1e3}
    thread = {"pid": os.getpid(), "tid": threading.get_native_id()}
    return {"name": name, "cat": kind, **times, **thread, "args": details}
