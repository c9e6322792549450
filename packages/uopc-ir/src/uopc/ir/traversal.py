"""Walks over a graph: ordering it, rebuilding it, and writing it as a flat table.

None recurses, and each visits a node once. They are the inner loops of most passes. A stack holds
each waiting node above its unvisited sources: a pair for each would keep the cycle collector busy.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from uopc.ir.dtype import dtypes
from uopc.ir.ops import Ops

if TYPE_CHECKING:
    from uopc.ir.node import UOp

Row = tuple[Ops, tuple[int, ...], Any]

_CALL, _VOID, _OP = Ops.CALL, dtypes.void, operator.attrgetter("op")


def toposort(root: UOp, enter_calls: bool) -> list[UOp]:
    """The nodes under `root` as a depth-first walk leaves them, taking sources from the left.

    Pass after pass asks this of one program, so an effect keeps its last answer.
    """
    if root.dtype is not _VOID:
        return _walked(root, enter_calls)
    kept = root._order
    if kept is None or kept[0] not in (enter_calls, None):
        order = _walked(root, enter_calls)
        # With the root itself, that would be a cycle. Without a CALL, it answers both questions.
        kept = (enter_calls if _CALL in map(_OP, order) else None), order[:-1]
        object.__setattr__(root, "_order", kept)
    return [*kept[1], root]


def _walked(root: UOp, enter_calls: bool) -> list[UOp]:
    order: list[UOp] = []
    seen: set[UOp] = set()
    opaque = None if enter_calls else _CALL
    stack: list[Any] = []
    node, pending = root, iter(root.src[1:] if root.op is opaque else root.src)
    while True:
        for source in pending:
            if source not in seen:
                seen.add(source)
                if src := source.src:
                    stack.append(pending)
                    stack.append(node)
                    node, pending = source, iter(src[1:] if source.op is opaque else src)
                    break
                order.append(source)
        else:
            order.append(node)
            if not stack:
                return order
            node, pending = stack.pop(), stack.pop()


def substitute(
    root: UOp, replacements: Mapping[UOp, UOp], build: Callable[[Ops, Any, Any], UOp]
) -> UOp:
    """`root` rebuilt with `build`, without looking under a replaced node or into a CALL's body."""
    new = dict(replacements)
    if root in new or not new:
        return new.get(root, root)
    final = new.__getitem__
    stack: list[Any] = []
    node, pending = root, iter(root.src[1:] if root.op is _CALL else root.src)
    while True:
        for source in pending:
            if source not in new:
                if src := source.src:
                    stack.append(pending)
                    stack.append(node)
                    node, pending = source, iter(src[1:] if source.op is _CALL else src)
                    break
                new[source] = source
        else:
            op, old = node.op, node.src
            src = (old[0], *map(final, old[1:])) if op is _CALL else tuple(map(final, old))
            new[node] = result = node if src == old else build(op, src, node.arg)
            if not stack:
                return result
            node, pending = stack.pop(), stack.pop()


def rows(root: UOp) -> list[Row]:
    """A row for each node, ending with `root`, that names its sources by their row numbers."""
    numbers = {node: number for number, node in enumerate(toposort(root, True))}
    return [(node.op, tuple([numbers[x] for x in node.src]), node.arg) for node in numbers]
