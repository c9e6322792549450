"""Ordering along an axis, and searching in what is ordered. Equal elements keep their order."""

from __future__ import annotations

import math
from typing import Any

from uopc.ir import Ops, UOp, dtypes
from uopc.ir.sizes import Size
from uopc.pytorch.operators.registry import Call, Operand, axis_of, cast, filled, operator, widened
from uopc.tensor.ops.alignment import rearranged
from uopc.tensor.ops.axes import as_rows, checked_index, confined, from_rows, picked, reduced
from uopc.tensor.ops.scans import scan
from uopc.tensor.ops.sorting import first_in_order, leading_count


@operator("topk")
def topk(call: Call, x: UOp, k: Size, dim: int, largest: bool, _: bool = True) -> list[UOp]:
    rows = as_rows(x, axis_of(x, dim))
    order = first_in_order(rows, k if x.shape else 1, largest)
    found = picked(rows, order), order.cast(dtypes.i64)
    return [from_rows(each, axis_of(x, dim), x.shape) for each in found]


@operator("sort")
def sort(call: Call, x: UOp, *arguments: Any) -> list[UOp]:
    """One overload asks first whether the sort must be stable. It always is."""
    dim, descending = arguments[-2:]
    return topk(call, x, x.shape[dim] if x.shape else 1, dim, descending)


def _ranked(call: Call, rows: UOp, rank: Operand) -> list[UOp]:
    """The element that each row would have at `rank` if it were sorted, and its index."""
    order = first_in_order(rows, rows.shape[-1], descending=False)
    at = picked(order, filled(rank, order.dtype, (*rows.shape[:-1], 1)))
    return [rearranged(x, call.shape) for x in (picked(rows, at), at.cast(dtypes.i64))]


@operator("kthvalue")
def kthvalue(call: Call, x: UOp, k: Size, dim: int, _: bool) -> list[UOp]:
    return _ranked(call, as_rows(x, axis_of(x, dim)), k - 1)


def _median(call: Call, x: UOp, dim: int | None, skips_nan: bool) -> Any:
    """The lower of two middles. NaN is sorted last."""
    rows = x.reshape((math.prod(x.shape),)) if dim is None else as_rows(x, axis_of(x, dim))
    if 0 in rows.shape:
        return filled(math.nan if x.dtype.is_float else x.dtype.min, x.dtype, call.shape)
    count = reduced(rows.eq(rows).cast(dtypes.i64), Ops.ADD, (len(rows.shape) - 1,))
    middle = (count - 1).maximum(0) // 2
    found = _ranked(
        call, rows, middle if skips_nan else count.eq(rows.shape[-1]).where(middle, count)
    )
    return found[0] if dim is None else found


operator("median")(lambda call, x, dim=None, _=False: _median(call, x, dim, skips_nan=False))
operator("nanmedian")(lambda call, x, dim=None, _=False: _median(call, x, dim, skips_nan=True))


@operator("searchsorted")
def searchsorted(
    call: Call, rows: UOp, x: Operand, _: bool, right: bool, side: Any = None, order: Any = None
) -> UOp:
    if order is not None:
        rows = picked(rows, checked_index("searchsorted", order, rows.shape[-1], wraps=False))
    shape = call.shape if len(rows.shape) > 1 else (math.prod(call.shape),)
    dtype = call.promoted()
    wanted = cast(x, dtype).reshape(shape)

    def is_before(element: UOp) -> UOp:
        return ~(element > wanted) if right or side == "right" else ~(element >= wanted)

    return leading_count(rows.cast(dtype), is_before, shape).reshape(call.shape).cast(call.dtype)


operator("bucketize")(lambda call, x, edges, *rest: searchsorted(call, edges, x, *rest))


@operator("repeat_interleave.Tensor")
def repeat_interleave(call: Call, counts: UOp, _: Size | None) -> UOp:
    """Each index as often as it is counted. The length is known if the caller has named it."""
    counts = counts.cast(dtypes.i64)
    counts = counts.check(counts >= 0, "repeat_interleave: a count is negative")
    is_whole = counts.reduce(Ops.ADD, 1).eq(call.shape[0])
    ends = scan(counts, Ops.ADD).check(is_whole, "repeat_interleave: output_size is not the total")
    places = UOp.arange(call.shape[0], dtypes.i64)
    return leading_count(ends, lambda end: end <= places, call.shape).cast(call.dtype)


@operator("histc")
def histc(call: Call, x: UOp, bins: Size, low: Operand, high: Operand) -> UOp:
    """Equal limits stand for the least and the greatest element."""
    x = widened(x).reshape((math.prod(x.shape),))
    first, last = cast(low, x.dtype), cast(high, x.dtype)
    if 0 not in x.shape:
        is_open = first.eq(last)
        first = is_open.where(-(-x).reduce(Ops.MAX, 1), first)
        last = is_open.where(x.reduce(Ops.MAX, 1), last)
    margin = first.eq(last).cast(x.dtype)
    first, last = first - margin, last + margin
    is_range = (first < last) & (first > -math.inf) & (last < math.inf)
    first = first.check(is_range, "histc: the range must be finite and ascending")
    start, stop = first.expand(x.shape), last.expand(x.shape)
    at = confined(((x - start) * bins / (stop - start)).cast(dtypes.i64), bins)
    counted = ((x >= start) & (x <= stop)).cast(dtypes.i64)
    return UOp(Ops.SCATTER, (filled(0, dtypes.i64, (bins,)), counted, at), Ops.ADD).cast(call.dtype)
