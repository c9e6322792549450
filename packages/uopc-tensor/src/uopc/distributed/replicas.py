"""Which rank this is, its part of a batch, and giving all ranks the same model."""

from __future__ import annotations

from typing import Any, TypeVar

from uopc.distributed.ranks import place, world
from uopc.nn import named_tensors
from uopc.tensor import Tensor
from uopc.tensor.lazy import arrays
from uopc.tensor.updates import is_tracing

_Batch = TypeVar("_Batch")


def rank() -> int:
    """This process's number in the job, from 0."""
    return place()[0]


def world_size() -> int:
    """How many ranks the job has."""
    return place()[1]


def shard(batch: _Batch) -> _Batch:
    """This rank's part of a tensor, an array or a list, along the first axis.

    The parts must be equal, since only then is the mean of the ranks' means the batch's mean.
    """
    rows: Any = batch
    each, rest = divmod(len(rows), world_size())
    if rest:
        raise ValueError(f"shard: a batch of {len(rows)} cannot be shared by {world_size()} ranks")
    part: _Batch = rows[rank() * each : (rank() + 1) * each]
    return part


def broadcast(*objects: object) -> None:
    """Give every tensor in these models, optimizers or lists the elements that it has on rank 0."""
    if is_tracing():
        raise RuntimeError("broadcast: call it once before training, not in a jitted function")
    tensors = list(named_tensors(objects).values())
    if not tensors:
        raise ValueError("broadcast: found no tensors; give it a model, or a list of tensors")
    if (job := world()) is None:
        return
    Tensor.realize_all(*tensors)
    job.meet(f"broadcast {[(tensor.dtype.name, tensor.shape) for tensor in tensors]}")
    for tensor in tensors:
        elements = arrays.fetch(tensor._value)
        job.broadcast(elements)
        tensor.assign(Tensor._of(arrays.store(elements, tensor.dtype, tensor.device)))
