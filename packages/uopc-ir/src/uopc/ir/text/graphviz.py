"""From a graph to Graphviz's DOT language. Each box holds the node's `.uir` statement."""

from __future__ import annotations

from typing import Final

from uopc.ir.dtype import dtypes
from uopc.ir.node import UOp
from uopc.ir.ops import Ops
from uopc.ir.text.printer import declarations, lines

_ESCAPES: Final = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_dot(root: UOp) -> str:
    """The graph as Graphviz source, for `dot -Tsvg`. Arrows lead from a source to its users."""
    result = ["digraph uopc {", '  node [shape=box, style=filled, fontname="monospace"];']
    if lengths := declarations(root):
        label = "".join([f"{text}\\l" for text in lengths])
        result.append(f'  lengths [label="{label}", shape=note, fillcolor=white];')
    names: dict[UOp, str] = {}
    for node, name, text, named in lines(root):
        names[node] = f"n{name[1:]}"
        label = f"{name} = {text}".translate(_ESCAPES)
        if node.dtype is not dtypes.void:
            label += f"\\n{node.dtype}{list(node.shape)}"
        result.append(f'  {names[node]} [label="{label}", fillcolor={_colour(node)}];')
        for source in dict.fromkeys(named):
            style = " [style=dashed]" if node.op is Ops.CALL and source is node.src[0] else ""
            result.append(f"  {names[source]} -> {names[node]}{style};")
    return "\n".join([*result, "}\n"])


def _colour(node: UOp) -> str:
    if node.dtype is dtypes.void:
        return "mistyrose"
    if node.addrspace is not None:
        return "lightblue"
    return "lightyellow" if node.op is Ops.RANGE else "white"
