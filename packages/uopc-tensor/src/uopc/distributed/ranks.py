"""This process as one rank of an MPI job: joining it, exchanging bytes, and ending it.

Before each exchange the ranks meet, and each says what it has come for. So ranks that are out of
step, or one that has failed or ended, give an error and not a hang or a wrong sum. A rank sleeps
while it waits there, where MPI itself would spin.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import math
import os
import signal
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, Final, NoReturn

import numpy as np
from numpy.typing import NDArray

from uopc.distributed import launchers
from uopc.tensor.devices.registry import default_threads, open_device
from uopc.tensor.random.counter import COUNTER, STATES

_ENDED, _FAILED = -1, -2  # What a rank says at a meeting, in place of its purpose's checksum.
_SPIN_SECONDS: Final = 0.002  # Sleeping would add too much to a shorter wait.
_NAP_FRACTION, _LONGEST_NAP = 0.05, 0.02  # Of the wait so far; in seconds.
_PATIENCE_SECONDS: Final = 2.0  # A failed rank waits this long for the others before it aborts.
_FLUSH_SECONDS: Final = 0.2  # A launcher that ends a job drops what it has not passed on yet.
_MAX_COUNT: Final = 1 << 30  # MPI counts elements in an int.
_NO_RANK: Final = (
    "distributed: this process was started by a rank, and is no rank itself; "
    "average and broadcast in the process that mpiexec started"
)


class World:
    """The job. This rank has spent `seconds_waiting` for others, and `seconds_moving` data."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._all = mpi, mpi.COMM_WORLD.Dup()  # The user's own messages stay apart.
        self.rank: int = self._all.Get_rank()
        self.size: int = self._all.Get_size()
        self.seconds_waiting = self.seconds_moving = 0.0
        self._process, self._over = os.getpid(), False
        self._pending: list[NDArray[Any]] = []  # MPI may still write to these.
        self._room = np.empty(0, np.uint8)
        self.host_lock = self._share_host(self._all.Split_type(mpi.COMM_TYPE_SHARED))
        atexit.register(self._leave)

    def _share_host(self, host: Any) -> int | None:
        """Take a share of the cores. Returns a descriptor of a file that the host's ranks share."""
        own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        others, allowed = host.allgather(own), open_device("cpu").target.threads
        bound = 0 < len(own) <= allowed  # Otherwise a quota sets the limit, for all of them.
        rivals = sum(bool(own & cores) for cores in others) if bound else len(others)
        default_threads["cpu"] = max(allowed // rivals, 1)
        with tempfile.NamedTemporaryFile(prefix="uopc-") as file:
            path, descriptor = host.bcast(file.name), None
            with contextlib.suppress(OSError):  # Ranks can have temporary folders of their own.
                descriptor = os.open(path, os.O_RDWR)
            host.Barrier()
        return descriptor

    def meet(self, purpose: str) -> None:
        """Wait for all ranks, which must have come for the same purpose."""
        if os.getpid() != self._process:
            raise RuntimeError(_NO_RANK)
        if self._over:
            raise RuntimeError("distributed: the job has ended")
        started, own = time.perf_counter(), zlib.crc32(purpose.encode())
        codes = self._gather(own, math.inf)
        self.seconds_waiting += time.perf_counter() - started
        if codes is not None and codes != [own] * self.size:
            self._over = True
            self._refuse(codes)

    def _refuse(self, codes: list[int]) -> NoReturn:
        """One rank tells what is wrong, and the others just end."""
        if _FAILED in codes or max(codes[: self.rank], default=_ENDED) != _ENDED:
            raise SystemExit(1)
        other = next(rank for rank, code in enumerate(codes) if code != codes[self.rank])
        if codes[other] == _ENDED:
            raise RuntimeError(f"distributed: rank {other} ended while rank {self.rank} needed it")
        raise RuntimeError(
            f"distributed: ranks {self.rank} and {other} are out of step; every rank must make the "
            "same calls, on tensors of the same shapes, with gradients for the same parameters"
        )

    def _gather(self, code: int, patience: float) -> list[int] | None:
        """Every rank's code. Their random states come along, so that one can save them all."""
        own = np.array([code, COUNTER.state - STATES // 2], np.int64)
        said = np.empty((self.size, 2), np.int64)
        self._pending += own, said
        request, started = self._all.Iallgather(own, said), time.perf_counter()
        while not request.Test():
            if (waited := time.perf_counter() - started) > patience:
                return None
            if waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(waited * _NAP_FRACTION, _LONGEST_NAP))
        del self._pending[-2:]
        codes, states = said.T.tolist()
        COUNTER.ahead = [(state - states[self.rank]) % STATES for state in states]
        return list(codes)

    def add(self, buffer: Any, dtype: np.dtype[Any]) -> None:
        """Replace a device buffer's elements with their sums. The ranks have just met."""
        started = time.perf_counter()
        if self._room.size < buffer.nbytes:
            self._room = np.empty(buffer.nbytes, np.uint8)
        array = self._room[: buffer.nbytes].view(dtype)
        buffer.read(array.data)
        for start in range(0, array.size, _MAX_COUNT):
            self._all.Allreduce(self._mpi.IN_PLACE, array[start : start + _MAX_COUNT])
        buffer.write(array.data)
        self.seconds_moving += time.perf_counter() - started

    def broadcast(self, array: NDArray[Any]) -> None:
        """Fill a contiguous array with rank 0's. The ranks have just met."""
        flat = array.reshape(-1).view(np.uint8)
        for start in range(0, flat.size, _MAX_COUNT):
            self._all.Bcast(flat[start : start + _MAX_COUNT])

    def fail(self, report: Callable[[str], object]) -> None:
        """End the job. Of the ranks that fail together the first calls `report`, with its name."""
        codes = None
        if is_live := self._is_live():
            self._over = True
            codes = self._gather(_FAILED, _PATIENCE_SECONDS)
        if codes is None or codes.index(_FAILED) == self.rank:
            report(f"rank {self.rank}")
        if is_live and codes is None:
            _flush()
            self._mpi.COMM_WORLD.Abort(1)

    def _is_live(self) -> bool:
        return not self._over and os.getpid() == self._process and not self._mpi.Is_finalized()

    def _leave(self) -> None:
        if self._is_live():
            self._over = True
            self._gather(_ENDED, math.inf)


_JOINED: Final[list[World | None]] = []
_JOINING: Final = threading.Lock()


def world() -> World | None:
    """The job, or None if this process is alone. The first call joins it, on every rank."""
    if not _JOINED:
        with _JOINING:
            _JOINED[:] = _JOINED or [_join()]
    return _JOINED[0]


def place() -> tuple[int, int]:
    """This rank's number and the job's size. A worker gets those of the rank that started it."""
    if not _JOINED and launchers.is_worker():
        return launchers.inherited_place()
    return (job.rank, job.size) if (job := world()) else (0, 1)


def joined() -> World | None:
    """The job, if this process has joined one. Unlike `world`, it never waits for other ranks."""
    return _JOINED[0] if _JOINED else None


def _join() -> World | None:
    if launchers.is_worker():
        if launchers.inherited_place()[1] == 1:
            return None
        raise RuntimeError(_NO_RANK)
    is_launched = launchers.is_launched()
    if not is_launched and "mpi4py.MPI" not in sys.modules:
        return None
    try:
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError):  # The second is for a missing MPI library.
        raise ImportError(
            "several ranks need mpi4py and an MPI library: pip install mpi4py mpich"
        ) from None
    size = mpi.COMM_WORLD.Get_size()
    launchers.require_same_job(size)
    if is_launched or size > 1:
        launchers.claim_rank(mpi.COMM_WORLD.Get_rank(), size)
    if size == 1:
        return None
    if not is_launched:
        sys.excepthook = partial(_uncaught, sys.excepthook)
    return World(mpi)


def watch_for_failure() -> None:
    """Under a launcher, let an uncaught exception end the job, even before this rank joins it."""
    if launchers.is_launched() and not launchers.is_worker():
        launchers.claim_rank()
        sys.excepthook = partial(_uncaught, sys.excepthook)


def _uncaught(show: Callable[..., object], *error: Any) -> None:
    def report(name: str) -> None:
        print(f"uopc: {name or 'a rank'} failed", file=sys.stderr)
        show(*error)

    report_failure(report)
    if not _JOINED and not launchers.is_worker():
        # MPICH heeds only a signal now, and the others would wait to join forever.
        _flush()
        signal.raise_signal(signal.SIGTERM)


def _flush() -> None:
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    time.sleep(_FLUSH_SECONDS)


def report_failure(report: Callable[[str], object]) -> None:
    """Call `report` with this rank's name, or with "" outside a job, and end the job."""
    if job := joined():
        job.fail(report)
    else:
        report("")
