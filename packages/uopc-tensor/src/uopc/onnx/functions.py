"""The body of an ONNX function, as one call makes it: with that call's attributes and names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import onnx
from onnx import AttributeProto, helper

from uopc.onnx.limits import COPIES, DEPTH, NODES


class Functions:
    """A model's own functions."""

    def __init__(self, functions: Iterable[onnx.FunctionProto]) -> None:
        self._by_key = {(each.domain, each.name, each.overload): each for each in functions}
        self._sizes: dict[int, int] = {}
        COPIES.spend(-sum(each.ByteSize() for each in self._by_key.values()))  # One is no repeat.

    def called_by(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._by_key.get((node.domain, node.op_type, node.overload))

    def size(self, function: onnx.FunctionProto, depth: int = 1) -> int:
        """How many nodes inlining it makes, found without making them."""
        if id(function) not in self._sizes:
            DEPTH.check(depth)
            self._sizes[id(function)] = 0  # Recursion is refused when it is read.
            size = len(function.output)
            for node in _nested(function.node):
                called = self.called_by(node)
                size += 1 + (self.size(called, depth + 1) if called else 0)
            self._sizes[id(function)] = size
        return self._sizes[id(function)]


def _nested(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The nodes, and those within their graphs."""
    found = list(nodes)
    for node in found:
        found += [inner for attribute in node.attribute for inner in attribute.g.node]
    return found


def bind(nodes: Iterable[onnx.NodeProto], given: Mapping[str, AttributeProto]) -> None:
    """Put a caller's attributes into a function's nodes. One that is not given is left out."""
    for node in _nested(nodes):
        for attribute in list(node.attribute):
            if not (reference := attribute.ref_attr_name):
                continue
            if reference in given and given[reference].type:
                COPIES.spend(given[reference].ByteSize())
                NODES.spend(len(_nested(given[reference].g.node)))
                name = attribute.name
                attribute.CopyFrom(given[reference])
                attribute.name = name
            else:
                node.attribute.remove(attribute)


def rename(nodes: Iterable[onnx.NodeProto], new: Callable[[str], str]) -> None:
    """Change the name of every value, within the nodes' graphs too."""
    for node in _nested(nodes):
        node.input[:], node.output[:] = list(map(new, node.input)), list(map(new, node.output))
        for graph in (attribute.g for attribute in node.attribute):
            for values in (graph.input, graph.output, graph.initializer):
                for value in values:
                    value.name = new(value.name)


def inlined(call: onnx.NodeProto, function: onnx.FunctionProto) -> list[onnx.NodeProto]:
    """The nodes that do what the call does. ONNX's own inliner would drop attributes' defaults."""
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise ValueError(f"a call of {function.name} has more inputs or outputs than it does")
    names = dict.fromkeys([*function.input, ""], "") | dict(zip(function.input, call.input))
    owner = next(filter(None, call.output), "")  # No other call has this output.

    def new(name: str) -> str:
        renamed = names.get(name, f"{owner}::{name}")
        COPIES.spend(len(renamed))
        return renamed

    COPIES.spend(function.ByteSize())
    NODES.spend(len(_nested(function.node)) + len(function.output))
    nodes = list(onnx.FunctionProto.FromString(function.SerializeToString()).node)
    rename(nodes, new)
    bind(nodes, {each.name: each for each in (*function.attribute_proto, *call.attribute)})
    results = zip(function.output, call.output)
    return nodes + [helper.make_node("Identity", [new(x)], [y]) for x, y in results if y]
