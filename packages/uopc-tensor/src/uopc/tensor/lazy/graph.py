"""The structure of an expression: a key that leaves out which buffers and numbers it reads.

Two expressions with equal keys can run the same plan. A key holds no value and no buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from uopc.ir import Ops, UOp
from uopc.tensor.lazy.values import ASSIGN, LEAF, Kind, Value

# For each node: the kind of an input or of a number, or a step and the positions of its sources.
Entries = tuple[Any, ...]


class Graph:
    """The values that must be computed for some roots, each after its sources.

    `order` is the only place where this object refers to them. `roots` and `inputs` are positions
    in it. Callers hold `LOCK` while they add to a graph.
    """

    __slots__ = ("companions", "entries", "inputs", "numbers", "order", "positions", "roots")

    def __init__(self) -> None:
        self.order: list[Value] = []
        self.positions: dict[int, int] = {}
        self.entries: list[Any] = []
        self.roots: list[int] = []
        self.inputs: list[int] = []
        self.numbers: list[Any] = []
        self.companions: list[Callable[[], Any]] = []

    def add(self, roots: Iterable[Value], *, stop_at_parameters: bool = False) -> None:
        """Add roots. With `stop_at_parameters`, one that is yet to be initialized is an input."""
        order, positions, entries = self.order, self.positions, self.entries
        roots, position_of = list(roots), positions.__getitem__
        wanted = set(map(id, roots))
        stack: list[tuple[Value | None, Iterator[Value]]] = [(None, iter(roots))]
        while stack:
            value, pending = stack[-1]
            for source in pending:
                if (key := id(source)) in positions:
                    continue
                is_input = source.data is not None or source.step is None
                if source.role == LEAF and stop_at_parameters and source.step is not ASSIGN:
                    is_input = is_input or key not in wanted
                if not is_input:
                    stack.append((source, iter(source.sources)))
                    break
                if source.kind.device:
                    self.inputs.append(len(order))
                else:
                    self.numbers.append(source.data)
                positions[key] = len(order)
                order.append(source)
                entries.append(source.kind)
            else:
                stack.pop()
                if value is not None:
                    entries.append((value.step, *map(position_of, map(id, value.sources))))
                    positions[id(value)] = len(order)
                    order.append(value)
                    self.companions += value.companions
        self.roots += [positions[id(root)] for root in roots]


def input_kinds(entries: Entries) -> list[Kind]:
    return [entry for entry in entries if isinstance(entry, Kind) and entry.device]


def number_kinds(entries: Entries) -> list[Kind]:
    return [entry for entry in entries if isinstance(entry, Kind) and not entry.device]


def buffers(entries: Entries) -> list[UOp]:
    """A BUFFER for each input, in its shape."""
    return [
        UOp.buffer(slot, kind.dtype, kind.size).reshape(kind.shape)
        for slot, kind in enumerate(input_kinds(entries))
    ]


def slots_read(nodes: Iterable[UOp]) -> frozenset[int]:
    """The slots of the BUFFERs among some nodes."""
    return frozenset([node.arg.slot for node in nodes if node.op is Ops.BUFFER])


def build(entries: Entries, inputs: Sequence[UOp], numbers: Sequence[UOp]) -> list[UOp]:
    """The UOp of each node, given those of the inputs and the numbers."""
    next_input, next_number = iter(inputs), iter(numbers)
    nodes: list[UOp] = []
    for entry in entries:
        if isinstance(entry, Kind):
            nodes.append(next(next_input if entry.device else next_number))
        else:
            nodes.append(entry[0].apply([nodes[source] for source in entry[1:]]))
    return nodes


def plan_nodes(entries: Entries, constants: Mapping[int, Any]) -> list[UOp]:
    """The UOp of each node in a plan. A number that is not among `constants` is a PARAM."""
    numbers = [
        UOp.const(constants[slot], kind.dtype) if slot in constants else UOp.param(slot, kind.dtype)
        for slot, kind in enumerate(number_kinds(entries))
    ]
    return build(entries, buffers(entries), numbers)


def expression(value: Value) -> UOp:
    """A value as one UOp graph, with BUFFERs for what is computed and constants for numbers."""
    graph = Graph()
    graph.add([value])
    return plan_nodes(tuple(graph.entries), dict(enumerate(graph.numbers)))[-1]
