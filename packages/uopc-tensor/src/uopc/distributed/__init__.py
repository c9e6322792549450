"""Data-parallel training on MPI. Without `mpiexec` there is one rank, and nothing changes."""

from uopc.distributed.averaging import average, average_gradients
from uopc.distributed.replicas import broadcast, rank, shard, world_size

__all__ = ["average", "average_gradients", "broadcast", "rank", "shard", "world_size"]
