"""How a replay's results can be differentiated: each is one operation on the call's inputs.

A result depends on the very parameters that it would without `jit`. Whatever else it reads is a
constant to it, so that gets no gradient, and does not expire the result by being assigned.
"""

from __future__ import annotations

from typing import Any

from uopc.ir import UOp, sink
from uopc.tensor.graph import Graph, build
from uopc.tensor.history import watch
from uopc.tensor.values import (
    CONSTANT,
    DERIVED,
    KEY,
    Operation,
    Value,
    operation_on_used,
    pick,
)


class Histories:
    """The operations that lead to a graph's roots, for those that can still be differentiated."""

    def __init__(self, graph: Graph) -> None:
        order = graph.order
        self._numbers = [value for value in order if not value.kind.device]
        # For each operation: the slots of its operands, those that it is derived from, its roots.
        self._groups: list[tuple[Operation, list[int], frozenset[int], list[int]]] = []
        wanted = [at for at in graph.roots if order[at].role == DERIVED and not order[at].expired]
        if not wanted:
            return
        origins = {
            at: frozenset([slot] if order[at].role else []) for slot, at in enumerate(graph.inputs)
        }
        for at, (value, entry) in enumerate(zip(order, graph.entries, strict=True)):
            if at not in origins:
                sources = entry[1:] if value.role == DERIVED else ()
                origins[at] = frozenset().union(*[origins[source] for source in sources])
        groups: dict[frozenset[int], list[int]] = {}
        for at in wanted:
            groups.setdefault(origins[at], []).append(at)

        kinds = [value.kind for value in (*[order[at] for at in graph.inputs], *self._numbers)]
        params = [UOp.param(slot, kind.dtype, kind.shape) for slot, kind in enumerate(kinds)]
        detached = {at for at, value in enumerate(order) if value.role != DERIVED}
        count = len(graph.inputs)
        nodes = build(tuple(graph.entries), params[:count], params[count:], detached)
        for tracked, members in groups.items():
            body, device = sink(*[nodes[at] for at in members]), order[members[0]].kind.device
            operation, slots = operation_on_used("jit", body, device)
            roots = [graph.roots.index(at) for at in members]
            self._groups.append((operation, slots, tracked, roots))

    def __bool__(self) -> bool:
        return bool(self._groups)

    def of_call(self, inputs: list[Value], numbers: list[Any]) -> dict[int, Value]:
        """For each root that has a history in this call, a lazy value with that history."""
        recorded = zip(self._numbers, numbers, strict=True)
        operands = inputs + [Value(KEY, CONSTANT, n) if v.kind is KEY else v for v, n in recorded]
        found = {}
        for operation, slots, tracked, roots in self._groups:
            sources = [
                operands[slot].alias()
                if operands[slot].role and slot not in tracked
                else operands[slot]
                for slot in slots
            ]
            # An operand that the result ignores would still get a gradient, of zeros.
            sources += [operands[slot] for slot in tracked.difference(slots)]
            watch(whole := Value(operation.kind, DERIVED, None, operation, tuple(sources)))
            if not whole.expired:
                for index, root in enumerate(roots):
                    found[root] = Value(
                        operation.kinds[index], DERIVED, None, pick(index), (whole,)
                    )
        return found
