"""How a replay's results can be differentiated: each is one operation on the call's inputs.

A result depends on the very parameters that it would without `jit`, and on the other results and
the newly assigned parameters that it was computed from. Whatever else it reads is a constant to it,
so that gets no gradient, and does not expire the result by being assigned.
"""

from __future__ import annotations

from typing import Any

from uopc.ir import Ops, UOp, dtypes, sink
from uopc.tensor.lazy.graph import Graph
from uopc.tensor.lazy.history import watch
from uopc.tensor.lazy.values import (
    CONSTANT,
    DERIVED,
    KEY,
    Operation,
    Value,
    operation_on_used,
    pick,
)


class Histories:
    """The operations that lead to a graph's roots, for those that can still be differentiated.

    Their operands are numbered: the graph's inputs, then its numbers, and then its roots. The
    `sourceless` roots, such as the gradient of a sum, lead to no parameter and so never expire.
    """

    def __init__(self, graph: Graph) -> None:
        order = graph.order
        self._numbers = [value for value in order if not value.kind.device]
        # For each operation: the slots of its operands, those that it is derived from, its roots.
        self._groups: list[tuple[Operation, list[int], frozenset[int], list[int]]] = []
        self.sourceless: set[int] = set()
        live = {
            at: k for k, at in enumerate(graph.roots) if order[at].role and not order[at].expired
        }
        if not any(order[at].role == DERIVED for at in live):
            return
        numbers = [at for at, value in enumerate(order) if not value.kind.device]
        slots = {at: slot for slot, at in enumerate(graph.inputs + numbers)}
        nodes: list[UOp] = []
        origins: list[frozenset[int]] = []
        groups: dict[frozenset[int], dict[int, UOp]] = {}
        for at, (value, entry) in enumerate(zip(order, graph.entries, strict=True)):
            slot = slots.get(at)
            if slot is None:
                node = entry[0].apply([nodes[source] for source in entry[1:]])
                tracked = entry[1:] if value.role == DERIVED else ()
                origin = frozenset[int]().union(*[origins[source] for source in tracked])
                if not tracked and node.dtype is not dtypes.void:
                    node = UOp(Ops.DETACH, (node,))
                if at in live and tracked:
                    groups.setdefault(origin, {})[live[at]] = node
            if at in live:
                slot = len(slots) + live[at]
            if slot is not None:
                node = UOp.param(slot, value.kind.dtype, value.kind.shape)
                origin = frozenset([slot] if value.role else [])
            nodes.append(node)
            origins.append(origin)
        device = order[graph.roots[0]].kind.device
        self.sourceless = set(groups.pop(frozenset(), ()))
        for origin, members in groups.items():
            operation, used = operation_on_used("jit", sink(*members.values()), device)
            self._groups.append((operation, used, origin, list(members)))

    def __bool__(self) -> bool:
        return bool(self._groups)

    def attach(self, roots: list[Value], inputs: list[Value], numbers: list[Any]) -> None:
        """Give the new values of the roots their histories in this call. They start as expired."""
        recorded = zip(self._numbers, numbers, strict=True)
        operands = inputs + [Value(KEY, CONSTANT, n) if v.kind is KEY else v for v, n in recorded]
        operands += roots
        for operation, slots, tracked, members in self._groups:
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
                for index, root in enumerate(members):
                    value = roots[root]
                    value.step, value.sources, value.expired = pick(index), (whole,), False
                    watch(value)
