"""Widen 16-bit floats after their views, not before.

An operand that is worth storing is then stored in 16 bits, which is what a tensor core takes.
"""

from __future__ import annotations

from typing import Final

from uopc.ir import HALVES, VIEWS, Ops, UOp, dtypes
from uopc.lower.passes import Sources, rebuild

_MOVES: Final = VIEWS | {Ops.PAD}


def defer_casts(graph: UOp, images: dict[UOp, UOp] | None = None) -> UOp:
    """The graph with those casts moved. `images` is filled with what each node became."""
    return rebuild(graph.toposort(enter_calls=False), _deferred, images)[graph]


def _deferred(node: UOp, src: Sources) -> UOp | None:
    if node.op not in _MOVES or src[0].op is not Ops.CAST or node.dtype is not dtypes.f32:
        return None
    (narrow,) = src[0].src
    return node.replace(src=(narrow,)).cast(node.dtype) if narrow.dtype in HALVES else None
