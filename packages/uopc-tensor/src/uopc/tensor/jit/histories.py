"""How a replay's results can be differentiated: each is one operation on the call's inputs.

A result depends on the very parameters that it would without `jit`, and on the other results and
the newly assigned parameters that it was computed from. Whatever else it reads is a constant to it,
so that gets no gradient, and does not expire the result by being assigned.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from uopc.ir import Ops, UOp, dtypes, sink
from uopc.ir.sizes import Dim
from uopc.tensor.lazy.graph import Entries, Graph
from uopc.tensor.lazy.history import watch
from uopc.tensor.lazy.recipes import composed, kind_at, resized_operation
from uopc.tensor.lazy.values import (
    CONSTANT,
    DERIVED,
    Operation,
    Value,
    pick,
)


class Histories:
    """The operations that lead to a graph's roots, for those that can still be differentiated.

    Their operands are numbered: the graph's inputs, then its numbers, and then its roots. The
    `sourceless` roots, such as the gradient of a sum, lead to no parameter and so never expire.
    """

    def __init__(self, graph: Graph) -> None:
        order = graph.order
        self._inputs = len(graph.inputs)
        self._numbers = [value.kind for value in order if not value.kind.device]
        # For each operation: the slots of its operands, those that it is derived from, its roots.
        self._groups: list[tuple[Operation, tuple[int, ...], frozenset[int], list[int]]] = []
        self.sourceless: set[int] = set()
        live = {
            at: k for k, at in enumerate(graph.roots) if order[at].role and not order[at].expired
        }
        if not any(order[at].role == DERIVED for at in live):
            return
        numbers = [at for at, value in enumerate(order) if not value.kind.device]
        slots = {at: slot for slot, at in enumerate(graph.inputs + numbers)}
        slots |= {at: len(slots) + root for at, root in live.items()}
        origins: list[frozenset[int]] = []
        groups: dict[frozenset[int], list[int]] = {}
        for at, (value, entry) in enumerate(zip(order, graph.entries, strict=True)):
            tracked = entry[1:] if value.role == DERIVED and type(entry) is tuple else ()
            origin = frozenset[int]().union(*[origins[source] for source in tracked])
            if at in live and tracked:
                groups.setdefault(origin, []).append(at)
            origins.append(frozenset([slots[at]] if value.role else []) if at in slots else origin)
        self.sourceless = {live[at] for at in groups.pop(frozenset(), ())}
        derived = frozenset([at for at, value in enumerate(order) if value.role == DERIVED])
        shared = (tuple(graph.entries), tuple(slots.items()), derived)
        device = order[graph.roots[0]].kind.device
        for origin, members in groups.items():
            operation, used = composed("jit", _results, *shared, tuple(members), device=device)
            self._groups.append((operation, used, origin, [live[at] for at in members]))

    def at(self, lengths: Mapping[Dim, int], conditions: tuple[Dim, ...]) -> Histories:
        """Those of a symbolic graph, when its lengths are these."""
        sized = copy.copy(self)
        sized._groups = [
            (resized_operation(x[0], lengths, conditions), *x[1:]) for x in self._groups
        ]
        return sized

    def __bool__(self) -> bool:
        return bool(self._groups)

    def attach(self, roots: list[Value], inputs: list[Value], numbers: list[Any]) -> None:
        """Give the new values of the roots their histories in this call. They start as expired."""
        recorded = zip(self._numbers, numbers, strict=True)
        operands = inputs[: self._inputs] + [Value(kind, CONSTANT, n) for kind, n in recorded]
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


def _results(
    entries: Entries,
    operands: tuple[tuple[int, int], ...],
    derived: frozenset[int],
    members: tuple[int, ...],
) -> UOp:
    """A SINK of the `members`, from the `operands`: entries, each with the slot of its PARAM."""
    slots, needed = dict(operands), set(members)
    for at in reversed(range(len(entries))):
        if at in members or (at in needed and at not in slots):
            needed.update(entries[at][1:])
    nodes: dict[int, UOp] = {}

    def computed(at: int) -> UOp:
        step, *sources = entries[at]
        node: UOp = step.apply([nodes[source] for source in sources])
        return node if at in derived or node.dtype is dtypes.void else UOp(Ops.DETACH, (node,))

    for at in sorted(needed):
        kind = kind_at(entries, at)
        nodes[at] = UOp.param(slots[at], kind.dtype, kind.shape) if at in slots else computed(at)
    return sink(*map(computed, members))
