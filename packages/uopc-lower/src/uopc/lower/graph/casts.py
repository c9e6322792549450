"""Widen 16-bit floats after their views, not before.

An operand that is worth storing is then stored in 16 bits, which is what a tensor core takes.
"""

from __future__ import annotations

from typing import Final

from uopc.ir import HALVES, VIEWS, Ops, UOp, dtypes
from uopc.lower.passes import rebuilt

_MOVES: Final = VIEWS | {Ops.PAD}


def is_widening(node: UOp) -> bool:
    """Whether the node is a 16-bit float as an f32."""
    is_cast = node.op is Ops.CAST and node.dtype is dtypes.f32
    return is_cast and node.src[0].dtype in HALVES


def defer_casts(graph: UOp, images: dict[UOp, UOp] | None = None) -> UOp:
    """The graph with those casts moved. `images` is filled with what each node became."""
    new = {} if images is None else images
    for node in graph.toposort(enter_calls=False):
        new[node] = current = rebuilt(node, new)
        if node.op in _MOVES and is_widening(current.src[0]):
            new[node] = node.replace(src=current.src[0].src).cast(node.dtype)
    return new[graph]
