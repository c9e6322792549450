"""Running sums and products, in work linear in the length.

A row is cut into blocks. Each block is scanned by a masked reduction, the blocks' totals are
scanned in the same way, and each block then gets the total of those before it.
"""

from __future__ import annotations

from typing import Final, Self

from uopc.ir import Number, Ops, UOp
from uopc.ir.sizes import capacity, lowest
from uopc.tensor.ops.alignment import total_dtype, wide_dtype
from uopc.tensor.ops.arguments import axis_in, axis_or_dim, integer
from uopc.tensor.ops.axes import as_rows, from_rows, narrowed, padded, positions
from uopc.tensor.ops.base import TensorBase

# Work per element grows with this, and the number of kernels falls with its logarithm.
_BLOCK: Final = 16


def _neutral(rows: UOp, op: Ops) -> Number:
    return rows.dtype.min if op is Ops.MAX else int(op is Ops.MUL)


def _scan_block(rows: UOp, op: Ops) -> UOp:
    *batch, length = rows.shape
    shape = (*batch, length, length)
    later = positions(shape[-2:], 0) < positions(shape[-2:], 1)
    copies = rows.reshape((*batch, 1, length)).expand(shape)
    return later.expand(shape).where(_neutral(rows, op), copies).reduce(op, 1)


def scan(rows: UOp, op: Ops) -> UOp:
    """Each element combined, by ADD, MUL or MAX, with all those before it along the last axis."""
    *batch, length = rows.shape
    if capacity(length) <= 2 * _BLOCK:
        return _scan_block(rows, op)
    last, count, neutral = len(batch), -(-length // _BLOCK), _neutral(rows, op)
    unpadded = [(0, 0)] * last
    blocks = padded(rows, [*unpadded, (0, count * _BLOCK - length)], neutral)
    blocks = blocks.reshape((*batch, count, _BLOCK))
    # The last block's total is not needed, but there may be no block to leave out.
    totals = narrowed(blocks, last, 0, count - 1 if lowest(count) > 0 else count).reduce(op, 1)
    before = padded(scan(totals, op), [*unpadded, (1, 0)], neutral)
    before = narrowed(before, last, 0, count).reshape((*batch, count, 1))
    scanned = before.expand(blocks.shape).apply(op, _scan_block(blocks, op))
    return narrowed(scanned.reshape((*batch, count * _BLOCK)), last, 0, length)


def _cumulative(x: UOp, axis: int, op: Ops) -> UOp:
    axis = axis_in("cumsum" if op is Ops.ADD else "cumprod", axis, x.shape)
    rows = scan(as_rows(x.cast(wide_dtype(x.dtype)), axis), op)
    return from_rows(rows, axis, x.shape).cast(total_dtype(x.dtype))


class Scans(TensorBase):
    """Running totals. As in `sum`, integers and bools give an i64."""

    __slots__ = ()

    @axis_or_dim
    def cumsum(self, axis: int = -1) -> Self:
        """Element i is the sum of elements 0 to i along `axis`."""
        return self._apply(_cumulative, axis=integer("cumsum", axis), op=Ops.ADD)

    @axis_or_dim
    def cumprod(self, axis: int = -1) -> Self:
        """Element i is the product of elements 0 to i along `axis`."""
        return self._apply(_cumulative, axis=integer("cumprod", axis), op=Ops.MUL)
