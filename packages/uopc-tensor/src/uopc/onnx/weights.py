"""Work on a graph's constants that is done once, when it is loaded."""

from __future__ import annotations

import math
from collections.abc import Iterable

from uopc.onnx.evaluation import apply
from uopc.onnx.graphs import Graph, Node
from uopc.onnx.values import MAX_KNOWN, Value
from uopc.tensor import Tensor


def take_parameters(graph: Graph) -> dict[str, Tensor]:
    """Remove the constants that training should change, and return them as parameters."""
    settings = {
        name
        for node in graph.nodes
        for position, name in enumerate(node.inputs)
        if _is_setting(node, position)
    }
    parameters = {}
    for name, value in list(graph.constants.items()):
        if value.dtype.is_float and value.shape and name not in settings:
            data = value if isinstance(value, Tensor) else value.numpy()
            parameters[name] = Tensor(data, value.dtype, requires_grad=True)
            del graph.constants[name]
    return parameters


def _is_setting(node: Node, position: int) -> bool:
    is_statistic = node.kind == "BatchNormalization" and position > 2
    return is_statistic or (node.operator is not None and node.operator.reads(position))


def precompute(graph: Graph) -> None:
    """Drop the nodes that no output needs, and replace those that read only constants."""
    needed, live = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed |= node.needs()
            live.append(node)
    constants, graph.nodes = graph.constants, []
    last_reader = {name: node for node in reversed(live) for name in node.needs()}
    needed = set(graph.outputs)
    for node in reversed(live):
        if (results := _precomputed(node, constants)) is None:
            graph.nodes.append(node)
            needed |= node.needs()
            continue
        constants |= results
        for name in node.needs() - needed:
            if last_reader[name] is node:  # So that memory never holds all weights in two forms.
                del constants[name]
    graph.constants = {name: value for name, value in constants.items() if name in needed}


def _precomputed(node: Node, constants: dict[str, Value]) -> dict[str, Value] | None:
    if node.bodies or not node.needs() <= constants.keys():
        return None
    results = apply(node, constants)
    # A result that is larger than its sources, such as a mask, is cheaper to make than to read.
    sources = [constants[name] for name in node.needs()]
    if node.kind != "Constant" and _size(results.values()) > max(_size(sources), MAX_KNOWN):
        return None
    Tensor.realize_all(*[value for value in results.values() if isinstance(value, Tensor)])
    return results


def _size(values: Iterable[Value]) -> int:
    return sum(math.prod(value.shape) for value in values)
