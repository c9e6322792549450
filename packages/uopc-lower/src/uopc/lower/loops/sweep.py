"""Pass the rows of a matrix through the cache even if some nests sum down its columns.

The gradient of attention multiplies each head's scores by one matrix from the right, and by others
from the left. So those nests share only whole heads. A sweep gives them the rows of the scores to
share as well: a sum down the columns becomes a running total, to which each row adds its term.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from uopc.ir import AxisType, Ops, ReduceArg, UOp, sink
from uopc.ir.analysis import Linear, memory_root
from uopc.ir.sizes import exact_quotient, hint
from uopc.lower.graph.orders import MIN_SWEPT_ROWS
from uopc.lower.loops.indices import ZERO, counter, counters_in, length_of
from uopc.lower.loops.nests import LoopNest, RowKernel
from uopc.lower.loops.rebind import rebind, rebound
from uopc.lower.passes import Sources, free_slots


class Total(NamedTuple):
    """Scratch memory for a sum over all rows, with the nests that run before and after those."""

    memory: UOp
    clearing: LoopNest
    epilogue: LoopNest


def sweep(kernel: RowKernel, idx: int) -> tuple[RowKernel, list[Total]]:
    """The kernel with one more loop over rows, numbered `idx`, if a sum runs down its columns."""
    summing = [nest for nest in kernel.nests if _sums_columns(nest)]
    if not summing:
        return kernel, []
    count = math.prod(map(length_of, summing[0].reductions[0].src[1:]))
    row = counter(count, idx, AxisType.REDUCE)
    slots = free_slots(node for nest in kernel.nests for node in nest.nodes)
    nests, totals = [], []
    for nest in kernel.nests:
        if nest in summing:
            nest, total = _running(nest, row, slots)
            totals.append(total)
            if any(memory_root(x) is not total.memory for x in _in_scratch(total.epilogue)):
                return kernel, []
        if (one := _one_row(nest, row)) is None:
            return kernel, []
        nests.append(one)
    return replace(kernel, rows=(*kernel.rows, row), nests=tuple(nests)), totals


def _in_scratch(nest: LoopNest) -> list[UOp]:
    return [access for access in nest.accesses if memory_root(access).op is Ops.ALLOC]


def _sums_columns(nest: LoopNest) -> bool:
    """Whether it is a contraction over the many rows of a matrix in scratch memory."""
    if len(nest.reductions) != 1 or not nest.contractions or not nest.contractions[0].is_sum:
        return False
    summed = nest.reductions[0].src[1:]
    for access in _in_scratch(nest):
        steps = Linear.of(access.src[0].src[1]).terms
        is_outermost = (
            steps.get(summed[0], 0) * length_of(summed[0]) == access.src[0].src[0].shape[0]
        )
        if is_outermost and not steps.keys().isdisjoint(nest.axes):
            return hint(math.prod(map(length_of, summed))) >= MIN_SWEPT_ROWS
    return False


def _running(nest: LoopNest, row: UOp, slots: Iterator[int]) -> tuple[LoopNest, Total]:
    """A nest that adds each term of a sum to its total, and has the summed axes first."""
    (reduction,), place = nest.reductions, ZERO
    for axis in nest.axes:
        place = place * length_of(axis) + Linear.of(axis)
    memory = UOp.alloc(next(slots), reduction.dtype, math.prod(map(length_of, nest.axes)))
    cell, carried = memory.index(place.node()), memory.after(row).index(place.node())
    adding = sink(carried.store(carried.load() + reduction.src[0]))
    clearing = LoopNest(nest.axes, sink(cell.store(0)))
    epilogue = LoopNest(nest.axes, nest.body.substitute({reduction: cell.load()}))
    return LoopNest((*reduction.src[1:], *nest.axes), adding), Total(memory, clearing, epilogue)


def _one_row(nest: LoopNest, row: UOp) -> LoopNest | None:
    """The nest for one step of its leading axes, if that uses just this row of scratch memory."""
    count, axes, positions = length_of(row), list(nest.axes), {}
    left, rest = count, Linear.of(row)
    while left != 1 and axes:
        axis = axes.pop(0)
        if (inner := exact_quotient(left, length_of(axis))) is not None:
            positions[axis], rest, left = (rest // inner).node(), rest % inner, inner
        elif (inner := exact_quotient(length_of(axis), left)) is not None:
            axes.insert(0, counter(inner, *axis.arg))
            positions[axis], left = (rest * inner + Linear.of(axes[0])).node(), 1
        else:
            return None
    strays = []

    def within_row(node: UOp, src: Sources) -> UOp | None:
        if node.op is not Ops.INDEX or src[0].op is not Ops.ALLOC:
            return None
        width = exact_quotient(src[0].shape[0], count)
        index = Linear.of(src[1]).joined() - Linear.of(row) * (0 if width is None else width)
        if width is None or row in counters_in(index.node()) or not index.low >= 0:
            strays.append(node)
            return None
        strays.extend([node] * ((index - width).high >= 0))
        return UOp.alloc(src[0].arg.slot, src[0].dtype, width).index(index.node())

    body = rebind(nest.nodes, positions, rule=within_row)[nest.body]
    is_parallel = all(axis.arg.kind is AxisType.LOOP for axis in axes)
    return LoopNest(tuple(axes), body) if left == 1 and is_parallel and not strays else None


def summed_by_block(nest: LoopNest, rows: Sequence[UOp]) -> LoopNest:
    """A nest that adds to a total, with the `rows` of a block summed before it does so.

    Any other nest stays as it is.
    """
    address, value = nest.body.src[0].src[:2]
    if address.src[0].op is not Ops.AFTER:
        return nest
    cell, term = memory_root(address).index(address.src[1]), value.src[1]
    for row in rows:
        summed = counter(row.src[0], row.arg.idx, AxisType.REDUCE)
        term = UOp(Ops.REDUCE, (rebound(term, {row: summed}), summed), ReduceArg(Ops.ADD, 0))
    return LoopNest(nest.axes[len(rows) :], sink(cell.store(cell.load() + term)), nest.spans)
