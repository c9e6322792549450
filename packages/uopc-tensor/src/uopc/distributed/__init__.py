"""Data-parallel training on MPI. Without `mpiexec` there is one rank, and nothing changes."""

from uopc.distributed.averaging import average, average_gradients
from uopc.distributed.ranks import watch_for_failure
from uopc.distributed.registration import MpiRanks
from uopc.distributed.replicas import broadcast, rank, shard, world_size
from uopc.tensor.context import hooks

__all__ = ["average", "average_gradients", "broadcast", "rank", "shard", "world_size"]

hooks.ranks = MpiRanks()
watch_for_failure()
