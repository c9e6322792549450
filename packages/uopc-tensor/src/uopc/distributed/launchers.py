"""What an MPI launcher's variables say of this process, before MPI is started.

A rank's child processes inherit those variables, but MPI would abort or hang in one of them. So a
rank writes its process id into the environment too, and later its place in the job.
"""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterable
from typing import Final

from uopc.ir.abi.storage import digest

# MPICH's and Slurm's launchers give PMI_SIZE and PMI_RANK, or with a port only PMI_ID. Open MPI's
# gives its own variable, and PMIX_RANK as any that speaks PMIx does.
_SIZE_VARIABLES: Final = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_RANK_VARIABLES: Final = ("PMI_RANK", "PMI_ID", "PMIX_RANK")
_CONNECTION_VARIABLES: Final = ("PMI_FD", "PMI_PORT", "PMIX_NAMESPACE")


def _first(variables: Iterable[str]) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)


def _claim_variable() -> str:
    """It is named for the launch, since a rank may start another job, or a process outside any."""
    names = (*_SIZE_VARIABLES, *_RANK_VARIABLES, *_CONNECTION_VARIABLES)
    return f"_UOPC_RANK_{digest(*[os.environ.get(name, '') for name in names])}"


def is_launched() -> bool:
    """Whether a launcher started this process or an ancestor, perhaps with other ranks."""
    size = _first(_SIZE_VARIABLES)
    return _first(_RANK_VARIABLES) is not None if size is None else size != "1"


def is_worker() -> bool:
    """Whether this process was started by a rank, and so is none."""
    if claim := os.environ.get(_claim_variable(), "").split():
        return claim[0] != str(os.getpid())
    if not is_launched():
        return False
    # The rank has not imported uopc.distributed.
    if (module := sys.modules.get("multiprocessing")) and module.parent_process():
        return True
    try:
        descriptor = os.environ.get("PMI_FD")  # A child is not given the launcher's socket.
        return descriptor is not None and not stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode)
    except (OSError, ValueError):
        return True


def claim_rank(*place: int) -> None:
    """Tell future children that this process is the rank, and its number and the job's size."""
    os.environ[_claim_variable()] = " ".join(map(str, (os.getpid(), *place)))


def inherited_place() -> tuple[int, int]:
    """In a worker, the number of the rank that started it, and the job's size."""
    if not (place := os.environ.get(_claim_variable(), "").split()[1:]):
        raise RuntimeError(
            "distributed: this process was started by a rank that had not joined its job; "
            "call distributed.rank() before starting workers"
        )
    return int(place[0]), int(place[1])


def require_same_job(size: int) -> None:
    """Refuse an MPI library that does not understand the launcher, and so sees each rank alone."""
    started, rank = _first(_SIZE_VARIABLES), _first(_RANK_VARIABLES)
    if started not in (None, str(size)) or (size == 1 and rank not in (None, "0")):
        raise RuntimeError(
            f"distributed: {started or 'several'} ranks were started, but MPI sees {size}; "
            "use the mpiexec of the MPI library that mpi4py loads"
        )
