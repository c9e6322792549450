"""Work on a graph that is done once, when it is loaded."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Final

from uopc.onnx.evaluation import apply
from uopc.onnx.graphs import Graph, Node
from uopc.onnx.registry import OPERATORS, Operator
from uopc.onnx.values import MAX_KNOWN, Value
from uopc.tensor import Tensor

# Outputs of a product in one panel of its weight: the widest register tile, which others divide.
_PANEL: Final = 64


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


def join_log_sum_exp(graph: Graph) -> None:
    """Compute Log(ReduceSum(Exp(x))) as one operator, which neither overflows nor cancels."""
    makers = {name: node for node in graph.nodes for name in node.outputs}
    for position, node in enumerate(graph.nodes):
        total = makers.get(node.inputs[0]) if node.kind == "Log" else None
        powers = makers.get(total.inputs[0]) if total and total.kind == "ReduceSum" else None
        if total and powers and powers.kind == "Exp":
            graph.nodes[position] = dataclasses.replace(
                total,
                inputs=powers.inputs + total.inputs[1:],
                outputs=node.outputs,
                operator=OPERATORS["ReduceLogSumExp"],
                folded={},
            )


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


def pack(graph: Graph) -> None:
    """Store the weights of products as panels, so that a register tile reads memory in order.

    Each weight becomes a view of its panels, which lowering fuses into the product.
    """
    axes: defaultdict[str, set[int | None]] = defaultdict(set)
    for node in graph.nodes:
        for position, name in enumerate(node.inputs):
            axes[name].add(_output_axis(node) if position == 1 else None)
    for name, weight in graph.constants.items():
        if len(axes[name]) != 1 or (axis := axes[name].pop()) is None:
            continue
        if not isinstance(weight, Tensor) or weight.device != "cpu" or weight.ndim < 2:
            continue
        if (axis := axis % weight.ndim) <= 1 and weight.shape[axis] % _PANEL == 0:
            panels = weight.movedim(axis, -1).unflatten(-1, (-1, _PANEL)).movedim(-2, 0)
            graph.constants[name] = panels.realize()
            graph.nodes.insert(0, Node("unpack", name, (name,), (name,), _UNPACK, {"axis": axis}))


def _output_axis(node: Node) -> int | None:
    """The axis of a product's weight along which its outputs lie."""
    if node.kind == "Conv" and node.attributes.get("group", 1) == 1:
        return 0
    if node.kind in ("MatMul", "Gemm"):
        return 0 if node.attributes.get("transB") else -1
    return None


def _unpacked(panels: Tensor, *, axis: int) -> Tensor:
    return panels.movedim(0, -2).flatten(-2).movedim(-1, axis)


_UNPACK: Final = Operator(_unpacked, 1)
