"""The span of columns outside which a condition holds for all rows of a block.

Comparisons of positions, such as `j <= i` or `j < length`, give it as a formula. For any other
condition, such as a mask that is data, each block finds it at run time.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Final

from uopc.ir import Ops, UOp, dtypes
from uopc.ir.analysis import Linear
from uopc.lower.loops.hiding import Block
from uopc.lower.loops.indices import (
    INDEX,
    ZERO,
    as_index,
    counters_in,
    extent,
    greatest,
    least,
    length_of,
)
from uopc.lower.loops.nests import Span
from uopc.lower.loops.rebind import rebind

# A run-time limit is computed for each row of a block in turn, if it has no more rows than these.
_MAX_LIMITS: Final = 64


def hull(a: Span | None, b: Span | None) -> Span | None:
    """A span that has the columns of both. None has no columns."""
    return a or b if not (a and b) else Span(least(a.start, b.start), greatest(a.stop, b.stop))


def _common(a: Span | None, b: Span | None) -> Span | None:
    return a and b and Span(greatest(a.start, b.start), least(a.stop, b.stop))


def by_formula(condition: UOp, block: Block) -> tuple[Span | None, bool]:
    """The columns in which a condition may be false, and whether only a scan could find fewer."""
    everywhere, unread = Span(ZERO, ZERO + length_of(block.column)), list[UOp]()

    @functools.cache
    def may_be(node: UOp, value: bool) -> Span | None:
        op, src = node.op, node.src
        if op is Ops.CONST:
            return everywhere if node.arg == value else None
        if op is Ops.WHERE:
            yes = _common(may_be(src[0], True), may_be(src[1], value))
            return hull(yes, _common(may_be(src[0], False), may_be(src[2], value)))
        if op in (Ops.AND, Ops.MUL, Ops.OR, Ops.ADD, Ops.MAX):
            needs_both = value == (op in (Ops.AND, Ops.MUL))
            return (_common if needs_both else hull)(may_be(src[0], value), may_be(src[1], value))
        if op in (Ops.XOR, Ops.CMPNE) and src[0].dtype is dtypes.bool and src[1].op is Ops.CONST:
            return may_be(src[0], value != src[1].arg)
        if (edge := _edge(node, value, block)) is None:
            unread.append(node)
            return everywhere
        at, ends = edge
        return everywhere._replace(stop=at) if ends else everywhere._replace(start=at)

    return may_be(condition, False), bool(unread) and block.column in counters_in(condition)


def by_scan(condition: UOp, block: Block) -> Span:
    """The same from probes, which test the condition for every element of the block."""
    column, length = block.column, length_of(block.column)
    one = UOp.const(1, dtypes.i32)
    shown = block.greatest(condition.where(0, one), list(block.loops - {column})).ne(0)
    from_end, stop = (
        block.greatest(shown.where(place.cast(dtypes.i32), 0), [column]).cast(INDEX)
        for place in ((ZERO + length - Linear.of(column)).node(), column + 1)
    )
    return Span(ZERO + length - Linear.of(from_end), Linear.of(stop))


def _edge(mask: UOp, value: bool, block: Block) -> tuple[Linear, bool] | None:
    """The column where a comparison ceases to have a value in any row, or else begins to."""
    if mask.op is not Ops.CMPLT or not mask.src[0].dtype.is_int:
        return None
    column = block.column
    sides = _data_apart(mask, column)
    left, right = [None if _is_data(side) else as_index(side) for side in sides]
    if left and not right:
        right = _limit(sides[1], left, block, highest=value)
    elif right and not left:
        left = _limit(sides[0], right, block, highest=not value)
    if not left or not right:
        return None
    form = left - right
    factor = form.terms.get(column, 0)
    if factor not in (1, -1) or not form.fits():
        return None
    edge = (form - Linear.of(column) * factor) * -factor + (factor == -1)
    if any(column in counters_in(term) for term in edge.terms):
        return None
    inner = Linear(INDEX, {t: k for t, k in edge.terms.items() if counters_in(t) & block.loops})
    ends = value == (factor == 1)
    if (row := block.row) is not None and inner.terms == {row: 1} and ends:
        return edge - inner + Linear.of(row.src[0]) - 1, ends  # The last block may be short.
    return edge - inner + (inner.high if ends else inner.low), ends


def _data_apart(mask: UOp, column: UOp) -> Sequence[UOp]:
    """The sides of a comparison, with the data on one and the column on the other."""
    left, right = map(as_index, mask.src)
    if not left or not right or not _is_data(mask):
        return mask.src
    gap = left - right
    data = Linear(INDEX, {term: k for term, k in gap.terms.items() if _is_data(term)})
    sides = (gap - data, data * -1) if gap.terms.get(column) == 1 else (data, data - gap)
    return [side.node() for side in sides] if all(side.fits() for side in sides) else mask.src


def _is_data(integer: UOp) -> bool:
    return any(node.op in (Ops.LOAD, Ops.PARAM) for node in integer.toposort())


def _limit(limit: UOp, index: Linear, block: Block, *, highest: bool) -> Linear | None:
    """The block's highest or lowest value of an integer to which a rising `index` is compared."""
    nodes, rows = limit.toposort(), counters_in(limit) & block.loops
    if (
        index.terms.get(block.column) != 1
        or limit.dtype.max > INDEX.max
        or block.column in rows
        or any(extent(row) > _MAX_LIMITS for row in rows)
    ):
        return None
    for row in rows:
        last = Linear.of(row.src[0]) - 1  # The last block of a run-time length has fewer rows.
        places = [least(ZERO + at, last).node() for at in range(extent(row))]
        each = [rebind(nodes, {row: at})[limit] for at in places]
        limit = functools.reduce(UOp.maximum if highest else UOp.minimum, dict.fromkeys(each))
    # Beyond these bounds it compares alike, and within them no sum of indices wraps around.
    return least(Linear.of(limit.cast(INDEX).maximum(index.low - 1)), ZERO + (index.high + 1))
