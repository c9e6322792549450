"""Operators whose indices are data. A negative one counts from the end; one outside fails."""

from __future__ import annotations

import math
from typing import Literal

from uopc.onnx.limits import affordable
from uopc.onnx.operators.shapes import axis_of, counted
from uopc.onnx.registry import mover, operator
from uopc.tensor import Tensor

_Reduction = Literal["none", "add"]


def positions(size: int, axis: int, rank: int) -> Tensor:
    """The numbers below `size`, along one of `rank` axes."""
    shape = [size if each == axis else 1 for each in range(rank)]
    return Tensor.arange(size).reshape(shape)


def _from_front(index: Tensor, size: int) -> Tensor:
    return (index < 0).where(index + size, index)


@mover("Gather")
def _gather(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    return x[(*[slice(None)] * axis_of(axis, x.ndim), index)]


@mover("GatherElements")
def _gather_elements(x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_front(index, x.shape[axis_of(axis, x.ndim)]))


@mover("GatherND")
def _gather_nd(x: Tensor, index: Tensor, *, batch_dims: int = 0) -> Tensor:
    if not 0 <= batch_dims < index.ndim or x.shape[:batch_dims] != index.shape[:batch_dims]:
        raise ValueError(f"{x.shape} and {index.shape} do not share {batch_dims} batch axes")
    if not 0 < index.shape[-1] <= x.ndim - batch_dims:
        raise ValueError(f"the indices {index.shape} are not coordinates in {x.shape}")
    batch = [positions(x.shape[axis], axis, index.ndim - 1) for axis in range(batch_dims)]
    return x[(*batch, *index.unbind(-1))]


@operator("ScatterElements")
def _scatter_elements(
    x: Tensor, index: Tensor, updates: Tensor, *, axis: int = 0, reduction: _Reduction = "none"
) -> Tensor:
    if index.shape != updates.shape:
        raise ValueError(f"the indices {index.shape} do not match the updates {updates.shape}")
    index = _from_front(index, x.shape[axis_of(axis, x.ndim)])
    return (x.scatter if reduction == "none" else x.scatter_add)(axis, index, updates)


@operator("ScatterND")
def _scatter_nd(
    x: Tensor, index: Tensor, updates: Tensor, *, reduction: _Reduction = "none"
) -> Tensor:
    depth = index.shape[-1] if index.shape else -1
    if not 0 <= depth <= x.ndim or updates.shape != index.shape[:-1] + x.shape[depth:]:
        raise ValueError(f"{index.shape} does not place the updates {updates.shape} in {x.shape}")
    count, width = math.prod(x.shape[:depth]), math.prod(x.shape[depth:])
    # Looking the row's number up checks each coordinate against its own axis.
    rows = positions(count, 0, 1).reshape(x.shape[:depth])[index.unbind(-1)]
    updates = updates.reshape(math.prod(index.shape[:-1]), width)
    rows = rows.broadcast_to(index.shape[:-1]).reshape(updates.shape[0], 1).expand(updates.shape)
    flat = _scatter_elements(x.reshape(count, width), rows, updates, reduction=reduction)
    return flat.reshape(x.shape)


@mover("TensorScatter")
def _tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    axis = axis_of(axis, cache.ndim)
    places = positions(update.shape[axis], axis, cache.ndim)
    if starts is not None:
        places = places + starts.reshape(cache.shape[0], *[1] * (cache.ndim - 1))
    places = places % cache.shape[axis] if mode == "circular" else places
    return cache.scatter(axis, places.expand(update.shape), update)


@mover("OneHot")
def _one_hot(labels: Tensor, depth: float, values: Tensor, *, axis: int = -1) -> Tensor:
    counted("the shape of the values", values.shape, 1)
    axis, size = axis_of(axis, labels.ndim + 1), int(depth)
    column = _from_front(labels.long(), size).unsqueeze(axis)
    return column.eq(positions(size, axis, column.ndim)).where(values[1], values[0])


@mover("NonZero")
def _non_zero(x: Tensor) -> Tensor:
    return affordable(x).nonzero().T


@mover("Compress")
def _compress(x: Tensor, keep: Tensor, *, axis: int | None = None) -> Tensor:
    counted("the shape of the condition", keep.shape, 1)
    places = affordable(keep).nonzero().flatten()
    return (x.flatten() if axis is None else x).index_select(axis or 0, places)
