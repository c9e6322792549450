"""Widen 16-bit floats after their views, not before.

An operand that is worth storing is then stored in 16 bits, which is what a tensor core takes.
"""

from __future__ import annotations

from typing import Final

from uopc.ir import Ops, UOp, dtypes
from uopc.ir.ops import VIEWS

_MOVES: Final = VIEWS | {Ops.PAD}


def is_widening(node: UOp) -> bool:
    """Whether the node is a 16-bit float as an f32."""
    is_cast = node.op is Ops.CAST and node.dtype is dtypes.f32
    return is_cast and node.src[0].dtype in (dtypes.f16, dtypes.bf16)


def defer_casts(graph: UOp, images: dict[UOp, UOp] | None = None) -> UOp:
    """The graph with those casts moved. `images` is filled with what each node became."""
    new = {} if images is None else images
    for node in graph.toposort(enter_calls=False):
        src = [new.get(source, source) for source in node.src]
        if node.op in _MOVES and is_widening(src[0]):
            new[node] = node.replace(src=src[0].src).cast(node.dtype)
        else:
            new[node] = node.replace(src=(node.src[0], *src[1:]) if node.op is Ops.CALL else src)
    return new[graph]
