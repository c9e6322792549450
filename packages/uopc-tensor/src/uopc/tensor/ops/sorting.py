"""A stable merge sort in which every element finds its own place, so that all work in parallel.

Short runs are ordered by counting. Two runs are merged by a binary search in the other run and a
scatter: n log² n work in log n rounds. `topk` first narrows a long row to a few times k candidates,
in one pass over it, and then keeps only the first k of each run as it goes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Final, Generic, NamedTuple, Self, TypeVar

from uopc.ir import Ops, Shape, UOp, dtypes
from uopc.ir.sizes import Size, capacity, hint
from uopc.tensor.ops.alignment import working
from uopc.tensor.ops.arguments import axis_in, axis_or_dim, integer
from uopc.tensor.ops.axes import (
    as_rows,
    confined,
    coordinates,
    from_rows,
    narrowed,
    padded,
    picked,
    position_dtype,
    positions,
)
from uopc.tensor.ops.base import TensorBase
from uopc.tensor.ops.reductions import argmax

_Tensor = TypeVar("_Tensor")

# Up to this length, comparing all pairs in vectors is faster than merging.
_MAX_COUNTED: Final = 256
# A run-time length may make a run this long or short before it takes a plan with other merges.
_MIN_RUN: Final = 8
_MAX_RUN: Final = 2 * _MAX_COUNTED
# Up to so many ranks are each looked for in a whole run.
_MAX_SOUGHT: Final = 64
# A row with no more than this many times the elements that are wanted is not worth narrowing.
_MAX_SURPLUS: Final = 4
# So many rows repay the kernels that narrow them, even if they are short enough to count.
_MANY_ROWS: Final = 256


class Sorted(NamedTuple, Generic[_Tensor]):
    """What `sort` and `topk` return: the values, and the i64 index that each came from."""

    values: _Tensor
    indices: _Tensor


def leading_count(rows: UOp, holds: Callable[[UOp], UOp], shape: Shape) -> UOp:
    """Binary searches, `shape[-1]` in each row: for how many elements a condition holds.

    It holds up to some point of the row, and nowhere after.
    """
    length = rows.shape[-1]
    count = UOp.const(0, position_dtype(length)).expand(shape)
    while capacity(length):
        # The answer lies between count and count + length, before this step and after it.
        half = (length + 1) // 2
        count = holds(picked(rows, count + (half - 1))).where(count + half, count)
        length //= 2
    return count


def _keys(x: UOp) -> UOp:
    """Integers in the order of the elements. All NaNs are equal and greatest; -0.0 equals 0.0."""
    if not x.dtype.is_float:
        return x.cast(dtypes.i32) if x.dtype.itemsize < 4 else x
    x = working(x)
    bits = x.bitcast(dtypes.i32 if x.dtype is dtypes.f32 else dtypes.i64)
    size = bits & bits.dtype.max
    return x.ne(x).where(bits.dtype.max, (bits < 0).where(-size, size))


def _ranks(runs: UOp) -> UOp:
    """How many elements of its run come before each."""
    *batch, length = runs.shape
    shape = (*batch, length, length)
    own = runs.reshape((*batch, length, 1)).expand(shape)
    other = runs.reshape((*batch, 1, length)).expand(shape)
    earlier = positions(shape, len(batch) + 1) < positions(shape, len(batch))
    return earlier.where(other <= own, other < own).cast(dtypes.i32).reduce(Ops.ADD, 1)


def _merged_ranks(runs: UOp) -> UOp:
    """The same, where both halves of each run are already in order."""
    *batch, length = runs.shape
    pairs = runs.reshape((*batch, 2, length // 2))
    second = positions(pairs.shape, len(batch)).ne(0)
    passed = leading_count(
        pairs.flip([len(batch)]),
        lambda other: second.where(other <= pairs, other < pairs),
        pairs.shape,
    )
    return (positions(pairs.shape, len(batch) + 1) + passed).reshape(runs.shape)


def _placed(values: UOp, ranks: UOp, k: Size) -> UOp:
    """The first `k` of each run, with every value at its rank."""
    last, length = len(values.shape) - 1, values.shape[-1]
    places = coordinates(confined(ranks, length), last)
    ordered = UOp(Ops.SCATTER, (values.const_like(0), values, *places))
    return narrowed(ordered, last, 0, k)


def _run_count(length: Size) -> int:
    """Into how many runs to divide a row. Any power of two would give the same result."""
    count = 1 << ((hint(length) - 1) // _MAX_COUNTED).bit_length()
    while length > count * _MAX_RUN:
        count *= 2
    while count > 1 and length < count * _MIN_RUN:
        count //= 2
    return count


def first_in_order(rows: UOp, k: Size, descending: bool) -> UOp:
    """The indices of the first `k` elements of each row, once it is sorted stably."""
    if k == 0:
        return UOp.const(0).expand((*rows.shape[:-1], 0))
    return _least(rows, k, lambda x: ~_keys(x) if descending else _keys(x))


def _least(rows: UOp, k: Size, key: Callable[[UOp], UOp] = _keys) -> UOp:
    """The same, in the order of integer keys."""
    *batch, length = rows.shape
    if k == 1:
        return argmax(~key(rows), (len(batch),)).cast(position_dtype(length))
    shortest = _MAX_COUNTED if hint(math.prod(batch)) < _MANY_ROWS else _MAX_SOUGHT
    if hint(length) > max(_MAX_SURPLUS * hint(k), shortest):
        # With groups of about √(length / k), both choices that remain are equally long.
        width = 1 << (hint(length) // max(hint(k), 1)).bit_length() // 2
        if k > 0 and length >= k * width:
            return _least_by_groups(rows, k, key, width)
    return _least_by_merging(key(rows), k)


def _least_by_groups(rows: UOp, k: Size, key: Callable[[UOp], UOp], width: int) -> UOp:
    """The k least lie in the k groups of neighbours whose own least come first.

    An element of any other group has one of each of those before it, also if they are equal.
    """
    *batch, length = rows.shape
    count = -(-length // width)
    groups = _lengthened(key(rows), count * width).reshape((*batch, count, width))
    chosen = _least(UOp(Ops.STAGE, (~(~groups).reduce(Ops.MAX, 1),)), k)
    chosen = picked(chosen, _least(chosen, k))  # In the row's own order, which settles ties.
    shape = (*batch, k, width)
    starts = UOp(Ops.STAGE, (chosen,)).cast(position_dtype(count * width)) * width
    places = starts.reshape((*batch, k, 1)).expand(shape) + positions(shape, len(batch) + 1)
    places = places.reshape((*batch, k * width))
    keys = key(picked(rows, places))
    keys = keys if count * width == length else (places < length).where(keys, keys.dtype.max)
    return picked(places, _least(UOp(Ops.STAGE, (keys,)), k)).cast(position_dtype(length))


def _least_by_merging(keys: UOp, k: Size) -> UOp:
    *batch, length = keys.shape
    count = _run_count(length)
    if count == 1 and hint(k) <= _MAX_SOUGHT:
        # Unlike a scatter, looking for each rank joins the kernel that counts them.
        shape = (*batch, k, length)
        ranks = _ranks(keys).reshape((*batch, 1, length)).expand(shape)
        is_it = ranks.eq(positions(shape, len(batch)).cast(ranks.dtype))
        return is_it.where(positions(shape, len(batch) + 1), 0).reduce(Ops.ADD, 1)
    width = -(-length // count)
    keys = _lengthened(keys, count * width)
    order = positions(keys.shape, len(batch)).reshape((*batch, count, width))
    keys = keys.reshape(order.shape)
    ranks = UOp(Ops.STAGE, (_ranks(keys),))
    while count > 1:
        kept = min(k, width) if isinstance(k, int) else width
        count, width = count // 2, 2 * kept
        keys, order = (
            _placed(x, ranks, kept).reshape((*batch, count, width)) for x in (keys, order)
        )
        ranks = UOp(Ops.STAGE, (_merged_ranks(keys),))
    return _placed(order, ranks, k).reshape((*batch, k))


def _lengthened(keys: UOp, length: Size) -> UOp:
    """Rows of that length, whose new elements come after all others."""
    margins: list[tuple[Size, Size]] = [(0, 0)] * (len(keys.shape) - 1)
    return padded(keys, [*margins, (0, length - keys.shape[-1])], keys.dtype.max)


def _argsort(x: UOp, axis: int, k: Size | None, descending: bool, name: str) -> UOp:
    axis = axis_in(name, axis, x.shape)
    rows = as_rows(x, axis)
    if k is not None and not int(not x.shape) <= k <= rows.shape[-1]:
        raise ValueError(f"{name}: cannot take {k} elements along axis {axis} of {x.shape}")
    order = first_in_order(rows, rows.shape[-1] if k is None else k, descending)
    return from_rows(order.cast(dtypes.i64), axis, x.shape)


def _in_order(x: UOp, order: UOp, axis: int) -> UOp:
    axis = axis_in("sort", axis, x.shape)
    return from_rows(picked(as_rows(x, axis), as_rows(order, axis)), axis, x.shape)


class Sorting(TensorBase):
    """Ordering along an axis. Equal elements keep their order, and NaN is the greatest."""

    __slots__ = ()

    def _sorted(self, name: str, axis: int, k: int | None, descending: bool) -> Sorted[Self]:
        axis = integer(name, axis)
        order = self._apply(_argsort, axis=axis, k=k, descending=bool(descending), name=name)
        return Sorted(self._apply(_in_order, order, axis=axis), order)

    @axis_or_dim
    def sort(self, axis: int = -1, descending: bool = False) -> Sorted[Self]:
        """`(values, indices)`: the elements in order along `axis`, and where each came from."""
        return self._sorted("sort", axis, None, descending)

    @axis_or_dim
    def argsort(self, axis: int = -1, descending: bool = False) -> Self:
        """The indices that `sort` returns."""
        return self._sorted("argsort", axis, None, descending).indices

    @axis_or_dim
    def topk(self, k: int, axis: int = -1, largest: bool = True) -> Sorted[Self]:
        """`(values, indices)` of the `k` largest elements along `axis`, or smallest, in order."""
        return self._sorted("topk", axis, integer("topk", k), largest)
