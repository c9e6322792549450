"""What an MPI job changes in the core: how plans are built, and checkpoints' random states."""

from __future__ import annotations

import contextlib
import fcntl
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from uopc.distributed.ranks import joined, world
from uopc.distributed.stages import Stages, sums_over_ranks
from uopc.ir import UOp
from uopc.tensor.context.hooks import Ranks
from uopc.tensor.random.counter import COUNTER, STATES


class MpiRanks(Ranks):
    """Until this process has joined a job, these are still the answers of one that is alone."""

    def staged(self, *arguments: Any) -> Stages:
        return Stages(*arguments)

    def are_summed(self, nodes: Iterable[UOp]) -> bool:
        return bool(sums_over_ranks(nodes))

    @contextlib.contextmanager
    def host_turn(self, *, alone: bool) -> Iterator[None]:
        if (job := joined()) is None or job.host_lock is None:
            yield
            return
        try:
            try:
                fcntl.flock(job.host_lock, fcntl.LOCK_EX | (0 if alone else fcntl.LOCK_NB))
            except BlockingIOError:
                fcntl.flock(job.host_lock, fcntl.LOCK_SH)
                fcntl.flock(job.host_lock, fcntl.LOCK_UN)
            yield
        finally:
            fcntl.flock(job.host_lock, fcntl.LOCK_UN)

    def random_record(self) -> dict[str, Any] | None:
        return {"writer": job.rank, "ahead": COUNTER.ahead} if (job := joined()) else None

    def restore_random(self, restore: Callable[[], None], record: Mapping[str, Any] | None) -> None:
        """Usually one rank writes for all, and each goes on as far from that rank as it was."""
        ahead = (record or {}).get("ahead") or COUNTER.ahead
        job = world() if ahead and any(ahead) else joined()
        own = COUNTER.state
        restore()
        if job is None:
            return
        if ahead is not None and job.rank < len(ahead):
            writer = 0 if record is None else record["writer"]
            COUNTER.state = (COUNTER.state + ahead[job.rank] - ahead[writer]) % STATES
            if len(ahead) == job.size:
                COUNTER.ahead = [(each - ahead[job.rank]) % STATES for each in ahead]
        elif record is not None and job.rank != record["writer"] and any(ahead or [True]):
            COUNTER.state = own  # The writer had not met this rank since it was seeded.
