"""Reading and writing at indices that are data. One out of range fails when the plan runs."""

from __future__ import annotations

from typing import Self

from uopc.ir import DType, Ops, UOp, dtypes
from uopc.ir.sizes import Size
from uopc.tensor.ops.alignment import wide_dtype
from uopc.tensor.ops.arguments import (
    axis_in,
    axis_or_dim,
    element_type,
    fitted,
    integer,
    optional_integer,
)
from uopc.tensor.ops.axes import checked_index, confined, coordinates, moved, positions
from uopc.tensor.ops.base import Operand, TensorBase
from uopc.tensor.ops.selection import written


def _coordinates(name: str, x: UOp, index: UOp, axis: int) -> list[UOp]:
    axis = axis_in(name, axis, x.shape)
    larger = any(k != axis and m > n for k, (m, n) in enumerate(zip(index.shape, x.shape)))
    if not x.shape or len(index.shape) != len(x.shape) or larger:
        raise ValueError(
            f"{name}: the index {index.shape} does not suit {x.shape} along axis {axis}"
        )
    places = coordinates(checked_index(name, index, x.shape[axis], wraps=False), axis)
    return list(map(confined, places, x.shape))


def _gather(x: UOp, index: UOp, axis: int) -> UOp:
    return x.index(*_coordinates("gather", x, index, axis))


def _scatter(x: UOp, index: UOp, source: UOp, axis: int, adds: bool) -> UOp:
    name = "scatter_add" if adds else "scatter"
    places = _coordinates(name, x, index, axis)
    if len(source.shape) == len(index.shape):
        source = source.shrink([(0, min(m, n)) for m, n in zip(index.shape, source.shape)])
    values = written(name, source, x, index.shape)
    if not adds:
        return UOp(Ops.SCATTER, (x, values, *places))
    wide = wide_dtype(x.dtype) if x.dtype.is_float else x.dtype
    return UOp(Ops.SCATTER, (x.cast(wide), values.cast(wide), *places), Ops.ADD).cast(x.dtype)


def _index_select(x: UOp, index: UOp, axis: int) -> UOp:
    axis = axis_in("index_select", axis, x.shape)
    if not x.shape or len(index.shape) != 1:
        raise ValueError(
            f"index_select: needs a vector of indices into {x.shape}, got {index.shape}"
        )
    index = checked_index("index_select", index, x.shape[axis], wraps=False)
    return moved(moved(x, axis, 0).index(index), 0, axis)


def _embedding(index: UOp, table: UOp, padding_idx: int | None) -> UOp:
    if len(table.shape) != 2:
        raise ValueError(f"embedding: the weight must be (vocab, dim), got {table.shape}")
    index = checked_index("embedding", index, table.shape[0], wraps=False)
    # The casts are exact. They make the gradient of a frequent row add up in f32.
    rows = table.cast(wide_dtype(table.dtype) if table.dtype.is_float else table.dtype).index(index)
    if padding_idx is not None:
        if not -table.shape[0] <= padding_idx < table.shape[0]:
            raise IndexError(f"embedding: padding_idx {padding_idx} is no row of {table.shape}")
        row = padding_idx + table.shape[0] if padding_idx < 0 else padding_idx
        is_padding = index.eq(row).reshape((*index.shape, 1))
        rows = is_padding.expand(rows.shape).where(UOp(Ops.DETACH, (rows,)), rows)
    return rows.cast(table.dtype)


def marked(name: str, labels: UOp, classes: Size) -> UOp:
    """For each label, a new last axis that is true at the label alone."""
    shape = (*labels.shape, classes)
    place = positions(shape, len(labels.shape))
    labels = checked_index(name, labels, classes, wraps=False, what="a label").cast(place.dtype)
    return labels.reshape((*labels.shape, 1)).expand(shape).eq(place)


def _one_hot(labels: UOp, classes: Size, dtype: DType) -> UOp:
    if classes < 1:
        raise ValueError(f"one_hot: needs at least one class, got {classes}")
    return marked("one_hot", labels, classes).cast(dtype)


class Gathering(TensorBase):
    """Gathers and scatters. Unlike in `x[index]`, a negative index is out of range."""

    __slots__ = ()

    @axis_or_dim
    def gather(self, axis: int, index: Operand) -> Self:
        """For axis 1, `result[i, j, k] = self[i, index[i, j, k], k]`, in the shape of `index`."""
        return self._apply(_gather, index, axis=integer("gather", axis))

    @axis_or_dim
    def scatter(self, axis: int, index: Operand, src: Operand) -> Self:
        """A copy in which, for axis 1, `[i, index[i, j, k], k]` is `src[i, j, k]`; last wins."""
        source = fitted(src, self.dtype)
        return self._apply(_scatter, index, source, axis=integer("scatter", axis), adds=False)

    @axis_or_dim
    def scatter_add(self, axis: int, index: Operand, src: Operand) -> Self:
        """A copy in which, for axis 1, `src[i, j, k]` is added to `[i, index[i, j, k], k]`."""
        source = fitted(src, self.dtype)
        return self._apply(_scatter, index, source, axis=integer("scatter_add", axis), adds=True)

    @axis_or_dim
    def index_select(self, axis: int, index: Operand) -> Self:
        """The slices along `axis` that the vector `index` names."""
        return self._apply(_index_select, index, axis=integer("index_select", axis))

    def embedding(self, weight: Operand, padding_idx: int | None = None) -> Self:
        """The rows of `weight`, (vocab, dim), that these integers name: (..., dim).

        The row `padding_idx` gets no gradient.
        """
        padding_idx = optional_integer("embedding", padding_idx)
        return self._apply(_embedding, weight, padding_idx=padding_idx)

    def one_hot(self, n: int, dtype: DType = dtypes.i64) -> Self:
        """For each label in [0, n), a new last axis of `n` elements: 1 at the label, else 0."""
        classes, dtype = integer("one_hot", n), element_type("one_hot", dtype)
        return self._apply(_one_hot, classes=classes, dtype=dtype)
