"""From the nodes of an ATen graph to one operation on flat buffers, and from that to a plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from uopc.ir import UOp, dtypes, sink
from uopc.pytorch import operators
from uopc.pytorch.layouts import Described
from uopc.pytorch.strides import stored_size, viewed
from uopc.pytorch.symbols import Formula, Lengths, formula
from uopc.tensor.lazy.graph import Graph
from uopc.tensor.lazy.operations import results
from uopc.tensor.lazy.values import KEY, Operation, Value, kind_of, number_value


class RefusedError(Exception):
    """A node cannot be converted, for the reason that is this error's cause."""

    def __init__(self, node: Node) -> None:
        super().__init__(f"{node.target} cannot be converted")
        self.node = node


class Part(NamedTuple):
    """Some `nodes` in order, what they read from outside, and those of them that are `stored`."""

    nodes: list[Node]
    tensors: list[Node]
    integers: list[Node]
    floats: list[Node]
    stored: list[Node]


class Signature(NamedTuple):
    """All that a conversion depends on. `orders` has the order of each stored node's axes."""

    tensors: tuple[Described, ...]
    integers: tuple[Formula, ...]
    orders: tuple[tuple[int, ...], ...]


class Converted(NamedTuple):
    """A graph whose inputs are a part's tensors. Its numbers are its floats, and then a seed."""

    graph: Graph
    is_random: bool


def converted(part: Part, signature: Signature, lengths: Lengths) -> Converted:
    """Raises `RefusedError`. If there are run-time lengths, call it within `symbolic`."""
    values: dict[Node, Any] = dict(zip(part.integers, map(lengths.size, signature.integers)))
    operands: list[Value] = []

    def parameter(operand: Value) -> UOp:
        operands.append(operand)
        return UOp.param(len(operands) - 1, operand.kind.dtype, operand.kind.shape)

    for node, (dtype, shape, strides, layout) in zip(part.tensors, signature.tensors, strict=True):
        sizes, steps = list(map(lengths.size, shape)), list(map(lengths.size, strides))
        kind = kind_of(operators.DTYPES[dtype], (stored_size(sizes, steps, layout),), "cpu")
        values[node] = viewed(parameter(Value(kind)), sizes, steps, layout)
    for node in part.floats:
        values[node] = parameter(number_value(0.0, dtypes.f64))
    seed = parameter(Value(KEY, data=0))
    is_random = _convert_nodes(part.nodes, values, lengths, seed)
    stored = [values[node].permute(order) for node, order in zip(part.stored, signature.orders)]
    operation = Operation("torch.compile", sink(*stored), "cpu")
    graph = Graph()
    graph.add(results(Value(operation.kind, step=operation, sources=tuple(operands))))
    return Converted(graph, is_random)


def _convert_nodes(
    nodes: Sequence[Node], values: dict[Node, Any], lengths: Lengths, seed: UOp
) -> bool:
    """Add each node's UOps to `values`, and say whether any took the seed."""
    is_random = False

    def key() -> UOp:
        nonlocal is_random
        is_random = True
        return seed

    for node in nodes:
        try:
            values[node] = operators.convert(node, values, lambda x: lengths.size(formula(x)), key)
        except Exception as error:  # If the arguments are wrong, PyTorch will say so in its words.
            raise RefusedError(node) from error
    return is_random
