"""The gradient of a large table from which few rows were gathered, kept as a list of those rows.

A list has the shape (1, rows, width + 2), and so one axis more than its table. Each row ends with
its index, as two floats. An index may repeat, and then its rows add up.
"""

from __future__ import annotations

import math
from typing import Final

from uopc.ir import HALVES, DType, Ops, UOp, dtypes, sink
from uopc.ir.sizes import Size, capacity, hint

# A smaller table stays in the cache, where writing all of it costs less than the list's kernels.
_MIN_ELEMENTS: Final = 1 << 18
# A table has at least this many rows for each that is listed.
_SPARSITY: Final = 4
_BASE: Final = 1 << 20  # An f32 holds both digits of an index exactly.


def as_list(gradient: UOp) -> UOp:
    """A gradient as a list, if it is a sum of few rows that are scattered into zeros."""
    if len(gradient.shape) != 2 or hint(gradient.shape[0] * gradient.shape[1]) < _MIN_ELEMENTS:
        return gradient
    (length, width), pending, parts = gradient.shape, [gradient], []
    wide = dtypes.f32 if gradient.dtype in HALVES else gradient.dtype
    while pending:
        term = pending.pop()
        if term.op is Ops.ADD or (term.op is Ops.CAST and term.src[0].dtype is wide):
            pending += reversed(term.src)
        elif _scatters_rows(term) and capacity(length) <= _BASE**2:
            count = math.prod(term.src[2].shape)
            index = term.src[2].cast(dtypes.i64).reshape((count, 1))
            digits = UOp(Ops.CAT, (index // _BASE, index % _BASE), 1).cast(wide)
            parts.append(UOp(Ops.CAT, (term.src[1].cast(wide).reshape((count, width)), digits), 1))
        else:
            return gradient
    rows = UOp(Ops.CAT, parts, 0) if len(parts) > 1 else parts[0]
    is_short = 0 < _SPARSITY * rows.shape[0] <= length
    return rows.reshape((1, *rows.shape)) if is_short else gradient


def _scatters_rows(term: UOp) -> bool:
    if term.op is not Ops.SCATTER or term.arg is not Ops.ADD or len(term.src) != 3:
        return False
    return term.src[0] is term.const_like(0)


def _taken_apart(listed: UOp) -> tuple[UOp, UOp]:
    """The indices of a list, and its rows."""
    _, count, width = listed.shape
    high, low, rows = (
        listed.shrink([(0, 1), (0, count), span])
        for span in ((width - 2, width - 1), (width - 1, width), (0, width - 2))
    )
    index = high.cast(dtypes.i64) * _BASE + low.cast(dtypes.i64)
    return index.reshape((count,)), rows.reshape((count, width - 2))


def whole(listed: UOp, length: Size, dtype: DType) -> UOp:
    """The gradient that a list stands for, of a table with `length` rows."""
    index, rows = _taken_apart(listed)
    zeros = UOp.const(0, rows.dtype).expand((length, rows.shape[1]))
    return UOp(Ops.SCATTER, (zeros, rows, index), Ops.ADD).cast(dtype)


def reached_rows(listed: UOp, table: UOp) -> UOp:
    """A SINK of the listed indices, the whole gradient's rows at those, and the table's."""
    index, rows = _taken_apart(listed)
    (count,), length = index.shape, table.shape[0]
    index = index.cast(dtypes.i32) if capacity(length) <= dtypes.i32.max else index
    index, places = UOp(Ops.STAGE, (index,)), UOp.arange(count, index.dtype)
    # Equal indices add up at the last of their places. A vector compares eight pairs at a time.
    if hint(count) ** 2 <= 8 * hint(length):
        pairs = (count, count)
        alike = index.reshape((count, 1)).expand(pairs).eq(index.expand(pairs))
        last = alike.where(places.expand(pairs), 0).reduce(Ops.MAX, 1)
    else:
        last = UOp(Ops.SCATTER, (UOp.const(0, index.dtype).expand((length,)), places, index))
        last = last.index(index)
    totals = UOp(Ops.SCATTER, (rows.const_like(0), rows, last), Ops.ADD).index(last)
    return sink(index, totals.cast(table.dtype), table.index(index))


def with_rows(table: UOp, index: UOp, rows: UOp) -> UOp:
    """A SINK of the table with new rows. Those are stored first, so that it may be overwritten."""
    return sink(UOp(Ops.SCATTER, (table, UOp(Ops.STAGE, (rows,)), index)))
