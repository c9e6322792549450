"""Data-parallel training on MPI. Without `mpiexec` there is one rank, and nothing changes."""

from uopc.distributed.averaging import average, average_gradients
from uopc.distributed.replicas import broadcast, rank, shard, world_size
from uopc.tensor.ranks import watch_for_failure

__all__ = ["average", "average_gradients", "broadcast", "rank", "shard", "world_size"]

watch_for_failure()
