"""Follow an order of axes down through views, to see how it lies in the values beneath them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

from uopc.ir import ELEMENTWISE, Ops, UOp
from uopc.ir.sizes import Size, exact_quotient, hint
from uopc.lower.costs import is_long, size
from uopc.lower.graph.contraction import is_matmul_like, shaped_contraction

REGROUPINGS: Final = frozenset({Ops.RESHAPE, Ops.PERMUTE, Ops.EXPAND})
# A matrix of fewer rows passes through the cache whole.
MIN_SWEPT_ROWS: Final = 65


class Axis(NamedTuple):
    """A run of a node's elements, `step` apart in their flat order. A RESHAPE leaves it alone."""

    step: Size
    length: Size


def divides(a: Size, b: Size) -> bool:
    """Among the steps of one node's axes, this is a <= b."""
    return exact_quotient(b, a) is not None


def outermost_first(axes: Iterable[Axis]) -> list[Axis]:
    def compared(a: Axis, b: Axis) -> int:
        return 1 if divides(a.step, b.step) else -1

    return sorted(axes, key=functools.cmp_to_key(compared))


Order = tuple[Axis, ...]  # Axes that are longer than 1 and span a node, in the order wanted.


def long_axes(node: UOp) -> Order:
    return tuple([axis_at(node, at) for at, length in enumerate(node.shape) if is_long(length)])


def axis_at(node: UOp, at: int) -> Axis:
    return Axis(math.prod(node.shape[at + 1 :]), node.shape[at])


def lengths(order: Sequence[Axis]) -> list[Size]:
    return [axis.length for axis in order]


def parts_of(view: UOp, order: Order) -> list[Axis] | None:
    """The axes, cut where those of a PERMUTE or EXPAND meet, with their steps in its source.

    A part that is a broadcast has the step 0. None is for cuts that would be uneven.
    """
    parts = []
    for step, length in order:
        for at in range(len(view.shape)):
            own = axis_at(view, at)
            top, own_top = step * length, own.step * own.length
            if own.length == 1 or divides(top, own.step) or divides(own_top, step):
                continue
            low = own.step if divides(step, own.step) else step
            high = own_top if divides(own_top, top) else top
            cuts = [(own.step, low), (step, low), (low, high), (high, top), (high, own_top)]
            if not all(itertools.starmap(divides, cuts)):
                return None
            source = axis_at(view.src[0], view.arg[at] if view.op is Ops.PERMUTE else at)
            parts.append(Axis(low // own.step * source.step * is_long(source.length), high // low))
    return parts


def source_order(node: UOp, order: Order) -> Order | None:
    if node.op not in (Ops.PERMUTE, Ops.EXPAND):
        return order
    parts = parts_of(node, order)
    return None if parts is None else tuple([part for part in parts if part.step != 0])


def orders_under(root: UOp, order: Order) -> dict[UOp, Order | None]:
    """The matching order of each node beneath, down to sums and memory, where it has just one."""
    orders: dict[UOp, Order | None] = {root: order}
    pending = [root]
    while pending:
        node = pending.pop()
        if node.op in ELEMENTWISE or node.op in REGROUPINGS or node.op is Ops.DISTINCT:
            own = orders[node]
            inner = None if own is None else source_order(node, own)
            for source in node.src:
                if source not in orders or orders[source] not in (inner, None):
                    orders[source] = None if source in orders else inner
                    pending.append(source)
    return orders


class Sweep(NamedTuple):
    """A contraction as `batch` sums, each over `rows` rows of the BUFFERs in `matrices`."""

    batch: Size
    rows: Size
    matrices: list[UOp]


def as_sweep(node: UOp) -> Sweep | None:
    """A batched contraction as a sum down the columns of its operands: see `loops/sweep.py`."""
    found = shaped_contraction(node)
    if found is None or found.is_viewed or not is_matmul_like(node):
        return None
    kept = [at for at in found.kept if is_long(node.shape[at])]
    batch = list(itertools.takewhile(found.batch.__contains__, kept))
    summed = [at for at in found.summed if is_long(found.term.shape[at])]
    leading = [axis_at(found.term, at) for at in (*batch, *summed)]
    count, rows = math.prod(lengths(leading)), size(found.term) // size(node)
    if not batch or hint(rows) < MIN_SWEPT_ROWS:
        return None
    matrices = [
        memory
        for memory, inner in orders_under(found.term, tuple(leading)).items()
        if memory.op is Ops.BUFFER and _starts_with_rows(memory, inner or (), count)
    ]
    return Sweep(count // rows, rows, matrices)


def _starts_with_rows(memory: UOp, order: Order, count: Size) -> bool:
    """Whether the axes walk through `count` rows of it, one after another."""
    rest = size(memory)
    for step, length in order:
        if step * length != rest:
            return False
        if (rest := step) * count == size(memory):
            return True
    return False
