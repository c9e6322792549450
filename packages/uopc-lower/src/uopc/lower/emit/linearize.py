"""Put the nodes of a loop program in order. Each goes in the outermost loop that its inputs allow.

Within a body, prefetches come first, memory is read before any effect that the read does not wait
for, and the stores that nothing waits for come last. So an update in place reads all its old values
first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final, NamedTuple

from uopc.ir import Ops, UOp
from uopc.ir.analysis import memory_root, open_ranges

EFFECTS: Final = frozenset({Ops.STORE, Ops.END, Ops.BARRIER, Ops.PREFETCH})


class Order(NamedTuple):
    """The nodes outside every loop, and for each END those inside it.

    A node `needs` its sources, and an END what its loop uses from outside.
    """

    top: list[UOp]
    bodies: dict[UOp, list[UOp]]
    needs: dict[UOp, Sequence[UOp]]


def _is_hint(node: UOp) -> bool:
    while node.op is Ops.END:
        node = node.src[0]
    return node.op is Ops.PREFETCH


def linearize(program: UOp, sources: Callable[[UOp], Sequence[UOp]]) -> Order:
    """The order of a program in which each END closes one RANGE, or of a CALL's body.

    `sources` gives the nodes that a node's code is made from. No others are listed, nor any RANGE.
    """
    scopes = open_ranges(program)
    written = {memory_root(node) for node in scopes if node.op is Ops.STORE}
    bodies: dict[UOp, list[UOp]] = {}
    needs: dict[UOp, Sequence[UOp]] = {}

    def walk(roots: Iterable[UOp], loop: UOp | None, outside: dict[UOp, None]) -> list[UOp]:
        order: list[UOp] = []
        seen: set[UOp] = set()
        stack: list[tuple[Any, Iterator[UOp]]] = []
        parent, pending = None, iter(roots)
        while True:
            for node in pending:
                if node.op is Ops.RANGE or (loop is not None and loop not in scopes[node]):
                    outside[node] = None
                elif node not in seen:
                    seen.add(node)
                    if node not in needs:
                        needs[node] = sources(node)
                    stack.append((parent, pending))
                    parent, pending = node, iter(needs[node])
                    break
            else:
                if parent is None:
                    return order
                order.append(parent)
                parent, pending = stack.pop()

    def body(root: UOp, loop: UOp | None, outside: dict[UOp, None]) -> list[UOp]:
        order = walk([root], loop, outside)
        effects = [node for node in order if node.op in EFFECTS]
        reads = [node for node in order if node.op is Ops.LOAD and memory_root(node) in written]
        hints = list(filter(_is_hint, effects))
        if not (reads or hints) and effects in ([], order[-1:]):
            return [node for node in order if node.op is not Ops.SINK]
        waits: dict[UOp, int] = {}  # For each node, a bit for each effect that it waits for.
        awaited = 0
        for position, node in enumerate(order):
            earlier = 0
            for source in needs[node]:
                earlier |= waits.get(source, 0)
            awaited |= 0 if node.op is Ops.SINK else earlier
            waits[node] = earlier | 1 << position if node.op in EFFECTS else earlier
        last = [x for at, x in enumerate(order) if x.op is Ops.STORE and not awaited >> at & 1]
        reads.sort(key=lambda node: waits[node].bit_count())
        deferred = set(last)
        others = [node for node in order if node.op is not Ops.SINK and node not in deferred]
        return walk([*hints, *reads, *others, *last], loop, {})

    for node in scopes:
        if node.op is Ops.END:
            effect, loop = node.src
            outside = dict.fromkeys(loop.src)
            bodies[node] = body(effect, loop, outside)
            needs[node] = list(outside)
    return Order(body(program, None, {}), bodies, needs)
