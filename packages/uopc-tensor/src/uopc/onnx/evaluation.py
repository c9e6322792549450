"""Applying a graph's nodes to values, which builds one lazy expression.

Shapes are known here, so arithmetic on them is folded: a node whose inputs are all constants runs
at once, through the same kernels as any other, and its small results are remembered.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Final

from uopc.ir import DType
from uopc.onnx.graphs import Graph, Node, Port, expansion
from uopc.onnx.values import MAX_KNOWN, Constant, Value
from uopc.tensor import Tensor
from uopc.tensor.inspecting.sites import NODE

_ERRORS: Final = (ValueError, TypeError, IndexError, ArithmeticError, RuntimeError)
# What a node remembers, in sets of inputs: one for each shape that the model is called with.
_MAX_REMEMBERED: Final = 64


def evaluate(graph: Graph, outer: Mapping[str, Value], *inputs: Value | None) -> list[Value]:
    """The graph's outputs. Names that it does not define are looked up in `outer`."""
    scope = _run(graph, outer, inputs)
    return [scope[name] for name in graph.outputs]


def _run(
    graph: Graph, outer: Mapping[str, Value], inputs: Sequence[Value | None]
) -> dict[str, Value]:
    scope = {**outer, **graph.constants}
    scope |= {name: value for name, value in zip(graph.inputs, inputs) if value is not None}
    for node in graph.nodes:
        scope |= apply(node, scope)
    return scope


def apply(node: Node, scope: Mapping[str, Value]) -> dict[str, Value]:
    """The node's outputs, by name. An error names the node."""
    inputs = tuple(scope[name] if name else None for name in node.inputs)
    outer = NODE.set(label := f"{node.kind} {node.name!r}")
    try:
        if node.bodies or any(isinstance(value, Tensor) for value in inputs):
            return _results(node, inputs, scope)
        return _folded(node, inputs)
    except _ERRORS as error:
        raise type(error)(f"{label}: {error}") from error
    finally:
        NODE.reset(outer)


def _results(
    node: Node, inputs: Sequence[Value | None], scope: Mapping[str, Value]
) -> dict[str, Value]:
    _check_dtypes(node, inputs)
    if node.operator is None:
        types = tuple(None if x is None else Port(x.dtype, x.shape) for x in inputs)
        body = expansion(node.kind, node.definition, node.opset, types)
        inner = _run(body, {}, inputs)
        results = {x: inner[y] for x, y in zip(node.outputs, body.outputs) if x and y in inner}
    else:
        bodies = {key: functools.partial(evaluate, x, scope) for key, x in node.bodies.items()}
        values = node.operator(inputs, node.attributes | bodies)
        results = {name: value for name, value in zip(node.outputs, values) if name}
    for name in node.outputs:
        if name and name not in results:
            raise ValueError(f"it cannot give the output {name!r}")
    return results


def _check_dtypes(node: Node, inputs: Sequence[Value | None]) -> None:
    """ONNX promotes nothing, and `Tensor` would."""
    bound: dict[str, DType] = {}
    for value, formal in zip(inputs, node.formals + node.formals[-1:] * len(inputs)):
        if value is None:
            continue
        if value.dtype not in formal.dtypes:
            raise TypeError(f"it is not defined on {value.dtype}")
        if (
            formal.variable
            and (first := bound.setdefault(formal.variable, value.dtype)) != value.dtype
        ):
            raise TypeError(f"it needs one dtype, got {first} and {value.dtype}")


def _folded(node: Node, inputs: tuple[Value | None, ...]) -> dict[str, Value]:
    if (known := node.folded.get(inputs)) is not None:
        return known
    results = _results(node, inputs, {})
    if any(math.prod(value.shape) > MAX_KNOWN for value in results.values()):
        return results
    if len(node.folded) >= _MAX_REMEMBERED:
        node.folded.clear()
    known = {name: Constant.of(value.numpy(), value.dtype) for name, value in results.items()}
    return node.folded.setdefault(inputs, known)
