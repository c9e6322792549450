"""Reading and writing at indices that are data. One out of range fails the run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from uopc.ir import Ops, UOp, dtypes
from uopc.ir.sizes import Size
from uopc.pytorch.operators.registry import (
    Call,
    Operand,
    Unsupported,
    axis_of,
    cast,
    filled,
    fitting,
    operator,
    widened,
)
from uopc.tensor.ops import pieces
from uopc.tensor.ops.alignment import rearranged
from uopc.tensor.ops.axes import checked_index, confined, coordinates, moved
from uopc.tensor.ops.scans import scan
from uopc.tensor.ops.selection import ARRAY, Key, Span, getitem, setitem

_Indices = Sequence[UOp | None]


def _at_least_1d(x: UOp) -> UOp:
    return x if x.shape else x.reshape((1,))


def _key(x: UOp, indices: _Indices) -> tuple[list[UOp], Key]:
    """The arrays of `x[indices]`, and its key."""
    arrays = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (dtypes.bool, dtypes.u8) for index in arrays.values()):
        raise Unsupported("the number of elements that a mask selects depends on its data")
    entries = tuple([ARRAY if axis in arrays else Span(0, n) for axis, n in enumerate(x.shape)])
    are_adjacent = max(arrays) - min(arrays) == len(arrays) - 1
    return list(arrays.values()), Key(entries, min(arrays) if are_adjacent else 0)


def _indexed(x: UOp, indices: _Indices) -> UOp:
    arrays, key = _key(x, indices)
    return getitem(x, *arrays, key=key)


operator("index.Tensor", "_unsafe_index")(lambda call, x, indices: _indexed(x, indices))


def _turns(mask: UOp) -> tuple[UOp, UOp]:
    """For each element, how many true ones come before it. And how many there are in all."""
    ones = mask.reshape((math.prod(mask.shape),)).cast(dtypes.i64)
    return (scan(ones, Ops.ADD) - ones).reshape(mask.shape), ones.reduce(Ops.ADD, 1)


def _put_where(x: UOp, first: int, mask: UOp, values: UOp, accumulates: bool) -> UOp:
    """`x[mask] = values`, for a mask of the axes from `first` on. No size depends on its count."""
    rest = len(x.shape) - first - len(mask.shape)
    values = values.reshape((1,) * (first + 1 + rest - len(values.shape)) + values.shape)
    turns, count = _turns(mask)
    if (rows := values.shape[first]) == 1:
        spread = values.shape[:first] + (1,) * len(mask.shape) + values.shape[first + 1 :]
        values = values.reshape(spread)
    else:
        turns = turns.check(count.eq(rows), "index_put: the values do not match the mask's count")
        at = [*[None] * first, confined(turns, rows)]
        values = _indexed(values, at) if rows != 0 else x
    values = filled(values, x.dtype, x.shape)
    mask = filled(mask.reshape(mask.shape + (1,) * rest), dtypes.bool, x.shape)
    return mask.where(x + values if accumulates else values, x)


@operator("masked_scatter")
def masked_scatter(call: Call, x: UOp, mask: UOp, source: UOp) -> UOp:
    x, mask = filled(x, x.dtype, call.shape), filled(mask, dtypes.bool, call.shape)
    (turns, count), size = _turns(mask), math.prod(source.shape)
    mask = mask.check(count <= size, "masked_scatter: the source has too few elements")
    return mask.where(source.reshape((size,)).index(confined(turns, size)) if size != 0 else x, x)


@operator("masked_scatter_backward")
def masked_scatter_backward(call: Call, grad: UOp, mask: UOp, _: Any) -> UOp:
    mask, size = filled(mask, dtypes.bool, grad.shape), math.prod(call.shape)
    places = mask.where(confined(_turns(mask)[0], size), size)  # The rest go to a spare element.
    written = UOp(Ops.SCATTER, (filled(0, grad.dtype, (size + 1,)), grad, places))
    return written.shrink([(0, size)]).reshape(call.shape)


@operator("index_put", "_unsafe_index_put")
def index_put(call: Call, x: UOp, indices: _Indices, values: UOp, accumulates: bool) -> UOp:
    *skipped, mask = indices
    if mask is not None and mask.dtype is dtypes.bool and all(k is None for k in skipped):
        return _put_where(x, len(skipped), mask, cast(values, x.dtype), accumulates)
    arrays, key = _key(x, indices)
    written = setitem(x, cast(values, x.dtype), *arrays, key=key)
    return written.replace(arg=Ops.ADD) if accumulates else written


def _along(name: str, x: UOp, dim: int, at: UOp, is_index_error: bool = True) -> _Indices:
    """The indices that take slices along one axis. A negative one is out of range.

    Which exception PyTorch raises then depends on the kernel that it chooses.
    """
    axis, kind = axis_of(x, dim), "index" if is_index_error else "value"
    at = checked_index(name, _at_least_1d(at), x.shape[axis], wraps=False, kind=kind)
    return [*[None] * axis, at]


@operator("index_select")
def index_select(call: Call, x: UOp, dim: int, at: UOp) -> UOp:
    x = _at_least_1d(x)
    indices = _along("index_select", x, dim, at, is_index_error=axis_of(x, dim) != 1)
    return rearranged(_indexed(x, indices), call.shape)


@operator("index_fill")
def index_fill(call: Call, x: UOp, dim: int, at: UOp, value: Operand) -> UOp:
    x, value = _at_least_1d(x), cast(fitting(value, x.dtype), x.dtype)
    indices = [*[None] * axis_of(x, dim), _at_least_1d(at)]
    return index_put(call, x, indices, value, False).reshape(call.shape)


@operator("index_copy")
def index_copy(call: Call, x: UOp, dim: int, at: UOp, source: UOp) -> UOp:
    x = _at_least_1d(x)
    return index_put(call, x, _along("index_copy", x, dim, at), source, False).reshape(call.shape)


@operator("index_add")
def index_add(call: Call, x: UOp, dim: int, at: UOp, source: UOp, alpha: Operand) -> UOp:
    x, source = widened(_at_least_1d(x)), widened(source)
    source = source if alpha == 1 else source * filled(alpha, x.dtype, source.shape)
    indices = _along("index_add", x, dim, at, is_index_error=axis_of(x, dim) == 0)
    return index_put(call, x, indices, source, True).reshape(call.shape)


@operator("embedding")
def embedding(call: Call, table: UOp, at: UOp, *_: Any) -> UOp:
    return table.index(checked_index("embedding", at, table.shape[0], wraps=False))


@operator("embedding_dense_backward")
def embedding_backward(
    call: Call, grad: UOp, at: UOp, rows: Size, padding: Size, by_frequency: bool
) -> UOp:
    def by_row(x: UOp, dtype: Any) -> UOp:
        return filled(x.reshape((*x.shape, 1)), dtype, grad.shape)

    grad, at = widened(grad), checked_index("embedding", at, rows, wraps=False)
    if by_frequency:
        ones = filled(1, grad.dtype, at.shape)
        counts = UOp(Ops.SCATTER, (filled(0, grad.dtype, (rows,)), ones, at), Ops.ADD)
        grad /= by_row(counts.index(at), grad.dtype)
    if padding >= 0:
        grad = by_row(at.eq(padding), dtypes.bool).where(0, grad)
    return UOp(Ops.SCATTER, (filled(0, grad.dtype, call.shape), grad, at), Ops.ADD)


def _places(name: str, x: UOp, dim: int, at: UOp) -> list[UOp]:
    axis = axis_of(x, dim)
    at = checked_index(name, _at_least_1d(at), x.shape[axis], wraps=False, kind="value")
    return list(map(confined, coordinates(at, axis), x.shape))


@operator("gather")
def gather(call: Call, x: UOp, dim: int, at: UOp, _: bool) -> UOp:
    if 0 in at.shape:
        return filled(0, x.dtype, call.shape)
    x = _at_least_1d(x)
    return x.index(*_places("gather", x, dim, at)).reshape(at.shape)


def _scattered(x: UOp, dim: int, at: UOp, source: Operand, op: Ops | None) -> UOp:
    if 0 in at.shape:
        return x
    base = _at_least_1d(x)
    places = _places("scatter", base, dim, at)
    shape = places[0].shape
    if isinstance(source, UOp) and source.shape:
        source = source.shrink([(0, size) for size in shape])
    return UOp(Ops.SCATTER, (base, filled(source, x.dtype, shape), *places), op).reshape(x.shape)


@operator("scatter")
def scatter(call: Call, x: UOp, dim: int, at: UOp, source: Operand, how: str | None = None) -> UOp:
    if how not in (None, "add"):
        raise Unsupported(f"a scatter cannot {how}")
    return _scattered(x, dim, at, source, Ops.ADD if how else None)


@operator("scatter_add")
def scatter_add(call: Call, x: UOp, dim: int, at: UOp, source: UOp) -> UOp:
    return _scattered(x, dim, at, source, Ops.ADD)


@operator("scatter_reduce")
def scatter_reduce(
    call: Call, x: UOp, dim: int, at: UOp, source: UOp, how: str, includes_self: bool
) -> UOp:
    if how not in ("sum", "mean"):
        raise Unsupported(f"a scatter cannot take the {how}")
    start = x if includes_self else _scattered(x, dim, at, 0, None)
    total = _scattered(widened(start), dim, at, source, Ops.ADD)
    if how == "sum":
        return total
    counts = _scattered(total.const_like(includes_self), dim, at, 1, Ops.ADD).maximum(1)
    return total / counts if x.dtype.is_float else total // counts


@operator("diagonal")
def diagonal(call: Call, x: UOp, offset: int, first: int, second: int) -> UOp:
    return pieces.diagonal(x, axis_of(x, first), axis_of(x, second), offset)


@operator("diagonal_scatter")
def diagonal_scatter(call: Call, x: UOp, part: UOp, offset: int, first: int, second: int) -> UOp:
    if 0 in part.shape:
        return x
    a, b, at = axis_of(x, first), axis_of(x, second), UOp.arange(part.shape[-1], dtypes.i64)
    indices = {a: at + max(-offset, 0), b: at + max(offset, 0)}
    arrays, key = _key(x, [indices.get(axis) for axis in range(len(x.shape))])
    return setitem(
        x, moved(cast(part, x.dtype), len(part.shape) - 1, key.arrays_at), *arrays, key=key
    )
