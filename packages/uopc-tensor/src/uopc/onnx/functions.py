"""The body of an ONNX function, as one call makes it: with that call's attributes and names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import onnx
from onnx import AttributeProto, helper


def bind(nodes: Iterable[onnx.NodeProto], given: Mapping[str, AttributeProto]) -> None:
    """Put a caller's attributes into a function's nodes. One that is not given is left out."""
    for node in nodes:
        for attribute in list(node.attribute):
            if not (reference := attribute.ref_attr_name):
                bind(attribute.g.node, given)
            elif reference in given and given[reference].type:
                name = attribute.name
                attribute.CopyFrom(given[reference])
                attribute.name = name
            else:
                node.attribute.remove(attribute)


def rename(nodes: Iterable[onnx.NodeProto], new: Callable[[str], str]) -> None:
    """Change the name of every value, within the nodes' graphs too."""
    for node in nodes:
        node.input[:], node.output[:] = list(map(new, node.input)), list(map(new, node.output))
        for graph in (attribute.g for attribute in node.attribute):
            for values in (graph.input, graph.output, graph.initializer):
                for value in values:
                    value.name = new(value.name)
            rename(graph.node, new)


def inlined(call: onnx.NodeProto, function: onnx.FunctionProto) -> list[onnx.NodeProto]:
    """The nodes that do what the call does. ONNX's own inliner would drop attributes' defaults."""
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise ValueError(f"a call of {function.name} has more inputs or outputs than it does")
    names = dict.fromkeys([*function.input, ""], "") | dict(zip(function.input, call.input))
    owner = next(filter(None, call.output), "")  # No other call has this output.

    def new(name: str) -> str:
        return names.get(name, f"{owner}::{name}")

    nodes = list(onnx.FunctionProto.FromString(function.SerializeToString()).node)
    rename(nodes, new)
    bind(nodes, {each.name: each for each in (*function.attribute_proto, *call.attribute)})
    results = zip(function.output, call.output)
    return nodes + [helper.make_node("Identity", [new(x)], [y]) for x, y in results if y]
