"""The order in which the interpreter runs the nodes of one scope.

A node that closes ranges gets a `Nest`: what runs inside its loops, and what it needs from outside
them. A nest does not depend on where it stands, so inner ones are worked out first.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Final, NamedTuple

from uopc.ir.analysis.scopes import closed_ranges, open_ranges
from uopc.ir.errors import UOpError
from uopc.ir.node import UOp
from uopc.ir.ops import AxisType, Ops

_EFFECTS: Final = frozenset({Ops.STORE, Ops.END})


class Nest(NamedTuple):
    """Loops, outermost first. `bodies[k]` runs in each pass of `ranges[k]`, before inner loops."""

    ranges: list[UOp]
    bodies: list[list[UOp]]
    inputs: list[UOp]


class Order:
    """`nodes` are those outside every loop, in order; `nests` has the rest."""

    def __init__(self, root: UOp) -> None:
        self._scopes = open_ranges(root)
        if self._scopes[root]:
            idx = min(loop.arg.idx for loop in self._scopes[root])
            raise UOpError(f"interpret: the range with idx={idx} is never closed; add an END")
        self._position = {node: position for position, node in enumerate(self._scopes)}
        self.nests: dict[UOp, Nest] = {}
        for node, around in self._scopes.items():
            if ranges := closed_ranges(node):
                self.nests[node] = self._nest(node, ranges)
            elif node.op is Ops.BARRIER and any(r.arg.kind is AxisType.LOCAL for r in around):
                raise UOpError("interpret: LOCAL ranges run in turn, so cannot meet at a BARRIER")
        self.nodes = self._loads_first(list(self._walk([root], None, set())))

    def needs(self, node: UOp) -> Sequence[UOp]:
        """What must have run before `node`, in the body that holds it or further out."""
        if node in self.nests:
            return self.nests[node].inputs
        if node.op is Ops.DETACH:
            return node.src[:1]
        return () if node.op is Ops.RANGE else node.src[node.op is Ops.CALL :]

    def _walk(self, roots: Iterable[UOp], within: set[UOp] | None, seen: set[UOp]) -> Iterator[UOp]:
        """The unseen nodes that `roots` need, sources first, without leaving `within`."""
        stack: list[tuple[UOp | None, Iterator[UOp]]] = [(None, iter(roots))]
        while stack:
            for node in stack[-1][1]:
                if node not in seen and (within is None or node in within):
                    seen.add(node)
                    stack.append((node, iter(self.needs(node))))
                    break
            else:
                if (done := stack.pop()[0]) is not None:
                    yield done

    def _nest(self, closer: UOp, ranges: list[UOp]) -> Nest:
        depths = {loop: depth for depth, loop in enumerate(ranges)}
        for loop in ranges:
            if any(depths.get(other, -1) > depths[loop] for other in self._scopes[loop]):
                raise UOpError(f"interpret: the range with idx={loop.arg.idx} needs an inner one")
        bodies: list[list[UOp]] = [[] for _ in ranges]
        inputs: list[UOp] = []
        pending = [closer.src[0], *(source for loop in ranges for source in loop.src)]
        seen = set(ranges)
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen.add(node)
            depth = max((depths.get(loop, -1) for loop in self._scopes[node]), default=-1)
            if depth < 0 or node.op is Ops.RANGE:
                inputs.append(node)
            else:
                bodies[depth].append(node)
                pending += self.needs(node)
        for nodes in (inputs, *bodies):
            nodes.sort(key=self._position.__getitem__)
        return Nest(ranges, [self._loads_first(body) for body in bodies], inputs)

    def _loads_first(self, body: list[UOp]) -> list[UOp]:
        """Reorder a body so that memory is read before every effect that the read does not need."""
        if not any(node.op in _EFFECTS for node in body):
            return body
        effects: dict[UOp, int] = {}  # For each node, one bit for each effect that it waits for.
        reads, bit = [], 1
        for node in body:
            effects[node] = 0
            for source in self.needs(node):
                effects[node] |= effects.get(source, 0)
            if node.op in _EFFECTS:
                effects[node] |= bit
                bit <<= 1
            elif node.addrspace is None and any(x.addrspace for x in self.needs(node)):
                reads.append(node)
        reads.sort(key=lambda node: effects[node].bit_count())
        return list(self._walk([*reads, *body], set(body), set()))
