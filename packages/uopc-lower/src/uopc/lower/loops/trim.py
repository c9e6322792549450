"""Stop the loops of a masked softmax where the mask hides everything that is left.

Beyond some column, a mask such as `j <= i`, or `j < length` for a length that is read from memory,
makes every score in a block of rows -inf. Such a score never wins the maximum, and its weight is an
exact zero that adds to no sum and multiplies nothing. So each nest stops at that column, and only
what others will read of the rest is filled in.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Final

from uopc.ir import Ops, UOp, sink
from uopc.ir.analysis import Linear, memory_root
from uopc.ir.sizes import Size, lowest
from uopc.lower.loops.gates import FALSE, TRUE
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
from uopc.lower.loops.nests import LoopNest
from uopc.lower.loops.rebind import rebind, rebound
from uopc.lower.passes import Sources

# Shorter rows lose more to the extra loops than they gain.
_MIN_COLUMNS: Final = 128
# A run-time limit is computed for each row of a block in turn, if it has no more rows than these.
_MAX_LIMITS: Final = 64
_HIDDEN: Final = -math.inf

# For some nodes, their value in the hidden columns: -inf, or the weight 0.
_Hidden = dict[UOp, float]


def trim(nests: Sequence[LoopNest], multiple: int) -> list[LoopNest]:
    """The nests of one block of rows, stopping at a column that is a multiple of `multiple`."""
    for position, nest in enumerate(nests):
        if not nest.axes or extent(nest.axes[-1]) < _MIN_COLUMNS or not _scores(nest):
            continue
        columns = length_of(nest.axes[-1])
        # The gradient's transposed scores are hidden at the start, which a mirror makes the end.
        for seen in filter(None, (nests, _mirrored(nests, columns))):
            if (visible := _visible(seen[position])) is None:
                continue
            steps = greatest((visible + (multiple - 1)) // multiple, ZERO + 1)
            if columns % multiple != 0:
                stop = least(steps * multiple, ZERO + columns)
            else:
                stop = least(steps, ZERO + columns // multiple) * multiple
            if (stop - columns).low < 0 and _rows_agree(seen):
                return _trimmed(seen, columns, visible, stop)
    return list(nests)


def _scores(nest: LoopNest) -> list[UOp]:
    """The choices in a nest of which one may be -inf."""
    if not any(_is(node, _HIDDEN) for node in nest.nodes):
        return []
    return [node for node in nest.nodes if node.op is Ops.WHERE and node.dtype.is_float]


def _visible(nest: LoopNest) -> Linear | None:
    """The column from which all of a nest's masked scores are -inf."""
    for value in _scores(nest):
        found = {x: _edge(x, nest, nest.axes[-1]) for x in value.src[0].toposort()}
        edges = {mask: edge for mask, edge in found.items() if edge is not None}
        # One comparison may hide the rest, as in `a & b`, or it may take all, as in `a | b`.
        for masks in [*[[mask] for mask in edges], list(edges)] if edges else ():
            known = {mask: edges[mask][1] for mask in masks}
            if _is(rebound(value, known), _HIDDEN):
                return functools.reduce(greatest, [edges[mask][0] for mask in masks])
    return None


def _known(nest: LoopNest, column: UOp, visible: Linear) -> dict[UOp, UOp]:
    """The value of each comparison that has only one in the hidden columns."""
    edges = {mask: edge for mask in nest.nodes if (edge := _edge(mask, nest, column))}
    return {mask: value for mask, (edge, value) in edges.items() if _reaches(visible, edge)}


def _reaches(visible: Linear, edge: Linear) -> bool:
    """Whether `visible`, which may be a maximum of several edges, is at least `edge`."""
    pending = [visible]
    for form in pending:
        if (form - edge).low >= 0:
            return True
        pending += map(Linear.of, form.node().src if form.node().op is Ops.MAX else ())
    return False


def _edge(mask: UOp, nest: LoopNest, column: UOp) -> tuple[Linear, UOp] | None:
    """For a comparison: a column from which it has one value in the block, and that value."""
    if mask.op is not Ops.CMPLT or not mask.src[0].dtype.is_int:
        return None
    sides = _data_apart(mask, column)
    left, right = [None if _is_data(side) else as_index(side) for side in sides]
    if left and not right:
        right = _limit(sides[1], left, nest, column)
    elif right and not left:
        left = _limit(sides[0], right, nest, column)
    if not left or not right:
        return None
    form = left - right
    factor = form.terms.get(column, 0)
    if factor not in (1, -1) or not form.fits():
        return None
    edge = (form - Linear.of(column) * factor) * -factor + (factor == -1)
    if any(column in counters_in(term) for term in edge.terms):
        return None
    inner = Linear(INDEX, {t: k for t, k in edge.terms.items() if counters_in(t) & nest.loops})
    return edge - inner + inner.high, TRUE if factor == -1 else FALSE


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


def _limit(limit: UOp, index: Linear, nest: LoopNest, column: UOp) -> Linear | None:
    """The block's greatest value of a run-time integer, to which a rising `index` is compared."""
    nodes = limit.toposort()
    rows = counters_in(limit) & nest.loops
    if (
        index.terms.get(column) != 1
        or limit.dtype.max > INDEX.max
        or not rows <= set(nest.axes[:-1][:1])
        or any(extent(row) > _MAX_LIMITS for row in rows)
        or any(node.op in (Ops.ALLOC, Ops.REDUCE) for node in nodes)
    ):
        return None
    for row in rows:
        last = Linear.of(row.src[0]) - 1  # The last block of a run-time length has fewer rows.
        places = [least(ZERO + at, last).node() for at in range(extent(row))]
        each = [rebind(nodes, {row: at})[limit] for at in places]
        limit = functools.reduce(UOp.maximum, dict.fromkeys(each))
    # Beyond these bounds it compares alike, and within them no sum of indices wraps around.
    return least(Linear.of(limit.cast(INDEX).maximum(index.low - 1)), ZERO + (index.high + 1))


def _is(node: UOp, value: float) -> bool:
    return node.op is Ops.CONST and node.arg == value


def _trimmed(
    nests: Sequence[LoopNest], columns: Size, visible: Linear, stop: Linear
) -> list[LoopNest]:
    """Going forward finds what the hidden columns hold, and going back which of that is read."""
    scratch: _Hidden = {}
    plans = [_plan(nest, columns, visible, scratch) for nest in nests]
    read_in_full: set[UOp] = set()
    result: list[LoopNest] = []
    for nest, (axis, rest) in zip(reversed(nests), reversed(plans), strict=True):
        needed = [
            x for x in rest if memory_root(x).op is Ops.BUFFER or memory_root(x) in read_in_full
        ]
        filling = LoopNest(nest.axes, sink(*needed))
        if axis is None or filling.reductions:
            read_in_full.update(map(memory_root, _scratch_accesses(nest)))
            result.append(nest)
            continue
        across = [x for x in _scratch_accesses(nest) if _column_of(x, nest.axes) is not axis]
        loads = [x for x in _scratch_accesses(filling) + across if x.op is Ops.LOAD]
        read_in_full.update(map(memory_root, loads))
        result += [_resized(filling, axis, stop, ZERO + columns)] if needed else []
        result.append(_resized(nest, axis, ZERO, stop))
    return result[::-1]


def _plan(
    nest: LoopNest, columns: Size, visible: Linear, scratch: _Hidden
) -> tuple[UOp | None, list[UOp]]:
    """The axis on which a nest can stop early, and its stores in the hidden columns.

    What it leaves in the hidden columns of scratch memory is added to `scratch`.
    """
    axis = _column(nest, columns)
    if axis is None or len(nest.reductions) > 1:
        return None, []
    loads = [x for x in _scratch_accesses(nest) if x.op is Ops.LOAD]
    constants = {
        x: UOp.const(scratch[memory_root(x)], x.dtype)
        for x in loads
        if memory_root(x) in scratch and _column_of(x, nest.axes) is axis
    }
    rest = rebind(nest.nodes, constants | _known(nest, axis, visible))
    stores = [rest[store] for store in nest.body.src]
    # A mask that hides scores also zeroes their gradients.
    zeros = [rest[x] for x in nest.nodes if x.op is Ops.WHERE and _is(rest[x], 0)]
    hidden = _hidden_values(sink(*stores).toposort(), [*constants.values(), *zeros])
    if axis not in nest.axes:
        (reduction,) = nest.reductions
        neutral = {Ops.MAX: _HIDDEN, Ops.ADD: 0.0}.get(reduction.arg.op, math.nan)
        return axis if hidden.get(rest[reduction.src[0]]) == neutral else None, []
    for store in stores:
        if store.src[1] in hidden and _column_of(store, nest.axes) is axis:
            scratch[memory_root(store)] = hidden[store.src[1]]
    return axis, stores


def _scratch_accesses(nest: LoopNest) -> list[UOp]:
    return [access for access in nest.accesses if memory_root(access).op is Ops.ALLOC]


def _rows_agree(nests: Sequence[LoopNest]) -> bool:
    """Whether all accesses along the rows of a scratch memory take them to be equally far apart."""
    pitches = {
        (memory_root(access), stride)
        for nest in nests
        for access in _scratch_accesses(nest)
        if _column_of(access, nest.axes) is not None
        for stride in nest.accesses[access].values()
        if stride != 1
    }
    return len(pitches) == len({memory for memory, _ in pitches})


def _mirrored(nests: Sequence[LoopNest], columns: Size) -> list[LoopNest] | None:
    """The nests with their columns in reverse, if only scratch memory is written along those."""
    result = []
    axes = [_column(nest, columns) for nest in nests]
    accesses = [(x, nest, axis) for nest, axis in zip(nests, axes) for x in _scratch_accesses(nest)]
    along = {
        x for x, nest, axis in accesses if axis is not None and _column_of(x, nest.axes) is axis
    }
    turned = set(map(memory_root, along))
    if any(x not in along and memory_root(x) in turned for x, _, _ in accesses):
        return None
    for nest, axis in zip(nests, axes, strict=True):
        if axis in nest.axes and not along.issuperset(nest.body.src):
            return None
        if axis is not None:
            kept = {x.src[0]: x.src[0] for x in nest.accesses if x in along}
            nest = _moved(nest, axis, axis, Linear.of(axis) * -1 + (columns - 1), kept)
        result.append(nest)
    return result


def _column_of(access: UOp, axes: Sequence[UOp]) -> UOp | None:
    """The column of a scratch access, if its only other index is the block's row."""
    form = Linear.of(access.src[0].src[1])
    along = [term for term, factor in form.terms.items() if factor == 1]
    if memory_root(access).op is not Ops.ALLOC or form.constant != 0 or len(along) != 1:
        return None
    (column,) = along
    others = form.terms.keys() - {column}
    is_row = others <= set(axes[:1]) and all(
        lowest(form.terms[x]) >= extent(column) for x in others
    )
    return column if column.op is Ops.RANGE and is_row else None


def _column(nest: LoopNest, columns: Size) -> UOp | None:
    """The one loop of that length along which a nest reads or writes scratch memory."""
    found = {_column_of(access, nest.axes) for access in _scratch_accesses(nest)}
    axes = [axis for axis in nest.loops if axis in found and length_of(axis) == columns]
    return axes[0] if len(axes) == 1 else None


def _hidden_values(nodes: list[UOp], weights: Iterable[UOp]) -> _Hidden:
    """The nodes that are -inf or the weight 0, given constants that are known to be either."""
    hidden: _Hidden = {node: node.arg for node in (*weights, *nodes) if _is(node, _HIDDEN)}
    hidden |= {node: node.arg for node in weights}
    for node in nodes:
        op, src, kinds = node.op, node.src, [hidden.get(source) for source in node.src]
        if op is Ops.ADD and kinds[0] == _HIDDEN and src[1].op is Ops.MUL:
            # This is NaN if the maximum is -inf or NaN, but then so is all the rest of its softmax.
            if _is(src[1].src[1], -1) and src[1].src[0].op is Ops.LOAD:
                hidden[node] = _HIDDEN
        elif op is Ops.WHERE:
            if 0 in kinds[1:] and all(_is(x, 0) or hidden.get(x) == 0 for x in src[1:]):
                hidden[node] = 0.0
        elif (
            (op in (Ops.EXP, Ops.EXP2) and kinds[0] == _HIDDEN)
            or (op is Ops.MUL and 0 in kinds)
            or (op in (Ops.DIV, Ops.CAST) and kinds[0] == 0)
        ):
            hidden[node] = 0.0
    return hidden


def _resized(nest: LoopNest, axis: UOp, start: Linear, stop: Linear) -> LoopNest:
    """The nest with one of its axes running from `start` to `stop`."""
    part = axis.replace(src=((stop - start).node(),))
    moved = _moved(nest, axis, part, start + Linear.of(part), {})
    return replace(moved, shortened={part: length_of(axis) - start.low})


def _moved(nest: LoopNest, axis: UOp, loop: UOp, at: Linear, kept: dict[UOp, UOp]) -> LoopNest:
    """The nest with `loop` in place of an axis, and `at` wherever that was used as an index."""

    def with_loop(node: UOp, src: Sources) -> UOp | None:
        if node.op is not Ops.REDUCE or axis not in node.src[1:]:
            return None
        return node.replace(src=(src[0], *[loop if x is axis else x for x in node.src[1:]]))

    body = rebind(nest.nodes, {**kept, axis: at.node()}, rule=with_loop)[nest.body]
    return LoopNest(tuple([loop if x is axis else x for x in nest.axes]), body)
