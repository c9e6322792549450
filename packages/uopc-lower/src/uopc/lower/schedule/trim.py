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
from typing import Final

from uopc.ir import AddrSpace, Ops, UOp, sink
from uopc.ir.linear import Linear
from uopc.ir.scopes import memory_root
from uopc.lower.indices import (
    FALSE,
    INDEX,
    TRUE,
    ZERO,
    as_index,
    counters_in,
    extent,
    greatest,
    index_const,
    least,
    rebind,
)
from uopc.lower.nests import LoopNest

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
        if not nest.axes or extent(nest.axes[-1]) < _MIN_COLUMNS:
            continue
        for store in nest.body.src:
            if (found := _masked(store, nest)) is not None:
                columns, (visible, known) = extent(nest.axes[-1]), found
                steps = greatest((visible + (multiple - 1)) // multiple, ZERO + 1)
                if columns % multiple:
                    stop = least(steps * multiple, ZERO + columns)
                else:
                    stop = least(steps, ZERO + columns // multiple) * multiple
                if stop.low < columns:
                    return [*nests[:position], *_trimmed(nests[position:], columns, stop, known)]
    return list(nests)


def _masked(store: UOp, nest: LoopNest) -> tuple[Linear, dict[UOp, UOp]] | None:
    """For masked scores: the column from which all are -inf, and the mask's value there."""
    value = store.src[1]
    if value.op is not Ops.WHERE or store.src[0].addrspace is AddrSpace.GLOBAL:
        return None
    edges = {x: edge for x in value.src[0].toposort() if (edge := _edge(x, nest)) is not None}
    # One comparison may hide the rest, as in `a & b`, or it may take all of them, as in `a | b`.
    for masks in [*[[mask] for mask in edges], list(edges)] if edges else ():
        known = {mask: edges[mask][1] for mask in masks}
        if _is(rebind(value.toposort(), known)[value], _HIDDEN):
            return functools.reduce(greatest, [edges[mask][0] for mask in masks]), known
    return None


def _edge(mask: UOp, nest: LoopNest) -> tuple[Linear, UOp] | None:
    """For a comparison: a column from which it has one value in the block, and that value."""
    column = nest.axes[-1]
    if mask.op is not Ops.CMPLT or not mask.src[0].dtype.is_int:
        return None
    left, right = map(as_index, mask.src)
    if left and not right:
        right = _limit(mask.src[1], left, nest)
    elif right and not left:
        left = _limit(mask.src[0], right, nest)
    if not left or not right:
        return None
    form = left - right
    factor = form.terms.get(column, 0)
    if abs(factor) != 1 or not form.fits():
        return None
    edge = (form - Linear.of(column) * factor) * -factor + (factor < 0)
    if any(column in counters_in(term) for term in edge.terms):
        return None
    inner = Linear(INDEX, {t: k for t, k in edge.terms.items() if counters_in(t) & set(nest.axes)})
    return edge - inner + inner.high, TRUE if factor < 0 else FALSE


def _limit(limit: UOp, index: Linear, nest: LoopNest) -> Linear | None:
    """The block's greatest value of a run-time integer, to which a rising `index` is compared."""
    column, nodes = nest.axes[-1], limit.toposort()
    rows = counters_in(limit) & set(nest.axes)
    if (
        index.terms.get(column) != 1
        or limit.dtype.max > INDEX.max
        or not rows <= set(nest.axes[:-1][:1])
        or any(extent(row) > _MAX_LIMITS for row in rows)
        or any(node.op in (Ops.ALLOC, Ops.REDUCE) for node in nodes)
    ):
        return None
    for row in rows:
        each = [rebind(nodes, {row: index_const(at)})[limit] for at in range(extent(row))]
        limit = functools.reduce(UOp.maximum, dict.fromkeys(each))
    # Beyond these bounds it compares alike, and within them no sum of indices wraps around.
    return least(Linear.of(limit.cast(INDEX).maximum(index.low - 1)), ZERO + (index.high + 1))


def _is(node: UOp, value: float) -> bool:
    return node.op is Ops.CONST and node.arg == value


def _trimmed(
    nests: Sequence[LoopNest], columns: int, stop: Linear, known: dict[UOp, UOp]
) -> list[LoopNest]:
    scratch: _Hidden = {}
    maxima: set[UOp] = set()
    read_in_full: set[UOp] = set()
    plans: list[tuple[LoopNest, UOp | None, list[UOp]]] = []
    for nest in nests:
        loads = [x for x in nest.accesses if x.op is Ops.LOAD and memory_root(x) in scratch]
        axis = nest.axes[-1] if nest is nests[0] else _column(nest, loads, columns)
        constants = {x: UOp.const(scratch[memory_root(x)], x.dtype) for x in loads}
        rest = rebind(nest.nodes, constants | (known if nest is nests[0] else {}))
        rest_stores = [rest.get(store, store) for store in nest.body.src]
        hidden = _hidden_values(sink(*rest_stores).toposort(), constants.values(), maxima)
        if axis in nest.axes:
            if any(node.op is Ops.REDUCE for store in rest_stores for node in store.toposort()):
                axis = None
            for store in rest_stores if axis is not None else ():
                if store.src[1] in hidden and _column_of(store, nest.axes) is axis:
                    scratch[memory_root(store)] = hidden[store.src[1]]
        elif axis is not None:
            (reduction,) = nest.reductions
            neutral = {Ops.MAX: _HIDDEN, Ops.ADD: 0.0}.get(reduction.arg.op)
            term = rest.get(reduction.src[0], reduction.src[0])
            if neutral is None or hidden.get(term) != neutral:
                axis = None
            elif reduction.src[0] in loads and reduction.arg.op is Ops.MAX:
                maxima |= {memory_root(x) for x in nest.body.src if x.src[1] is reduction}
            rest_stores = []
        read_in_full |= set() if axis is not None else set(map(memory_root, loads))
        plans.append((nest, axis, rest_stores))
    result = []
    for nest, axis, stores in plans:
        if axis is None:
            result.append(nest)
            continue
        result.append(_resized(nest, axis, ZERO, stop))
        stores = [x for x in stores if memory_root(x) not in scratch.keys() - read_in_full]
        if stores:
            result.append(_resized(LoopNest(nest.axes, sink(*stores)), axis, stop, ZERO + columns))
    return result


def _column_of(access: UOp, axes: Sequence[UOp]) -> UOp | None:
    """The column of a scratch access, if its only other index is the block's row."""
    form = Linear.of(access.src[0].src[1])
    along = [term for term, factor in form.terms.items() if factor == 1]
    if memory_root(access).op is not Ops.ALLOC or form.constant or len(along) != 1:
        return None
    (column,) = along
    others = form.terms.keys() - {column}
    is_row = others <= set(axes[:1]) and all(form.terms[x] >= extent(column) for x in others)
    return column if column.op is Ops.RANGE and is_row else None


def _column(nest: LoopNest, loads: list[UOp], columns: int) -> UOp | None:
    found = {_column_of(load, nest.axes) for load in loads}
    axis = found.pop() if len(found) == 1 and len(nest.reductions) <= 1 else None
    return axis if axis is not None and extent(axis) == columns else None


def _hidden_values(nodes: list[UOp], weights: Iterable[UOp], maxima: set[UOp]) -> _Hidden:
    hidden: _Hidden = {node: node.arg for node in (*weights, *nodes) if _is(node, _HIDDEN)}
    hidden |= {node: node.arg for node in weights}
    for node in nodes:
        op, src, kinds = node.op, node.src, [hidden.get(source) for source in node.src]
        if (
            op is Ops.ADD
            and kinds[0] == _HIDDEN
            and src[1].op is Ops.MUL
            and _is(src[1].src[1], -1)
        ):
            # If the maximum is -inf or NaN, so that this is NaN, the visible columns are NaN too.
            if src[1].src[0].op is Ops.LOAD and memory_root(src[1].src[0]) in maxima:
                hidden[node] = _HIDDEN
        elif (
            (op in (Ops.EXP, Ops.EXP2) and kinds[0] == _HIDDEN)
            or (op is Ops.WHERE and kinds[1] == 0 and _is(src[2], 0))
            or (op is Ops.MUL and 0 in kinds)
            or (op in (Ops.DIV, Ops.CAST) and kinds[0] == 0)
        ):
            hidden[node] = 0.0
    return hidden


def _resized(nest: LoopNest, axis: UOp, start: Linear, stop: Linear) -> LoopNest:
    """The nest with one of its axes running from `start` to `stop`."""
    part = axis.replace(src=((stop - start).node(),))
    body = rebind(nest.nodes, {axis: (start + Linear.of(part)).node()})[nest.body]
    return LoopNest(tuple([part if x is axis else x for x in nest.axes]), body)
