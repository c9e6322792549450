"""Widen 16-bit floats after their views, not before.

An operand that is worth storing is then stored in 16 bits, which is what a tensor core takes.
"""

from __future__ import annotations

from typing import Final

from uopc.ir import HALVES, VIEWS, Ops, UOp, dtypes
from uopc.lower.graph.contraction import shaped_contraction
from uopc.lower.passes import Sources, rebuild

_MOVES: Final = VIEWS | {Ops.PAD}


def defer_casts(graph: UOp, images: dict[UOp, UOp] | None = None) -> UOp:
    """The graph with those casts moved. `images` is filled with what each node became."""
    nodes = graph.toposort(enter_calls=False)
    # A contraction with ones is known by the view that it sums, so that view stays last.
    last = {x.term for x in map(shaped_contraction, nodes) if x is not None and not x.multiplies}

    def deferred(node: UOp, src: Sources) -> UOp | None:
        if node.op not in _MOVES or node in last or src[0].op is not Ops.CAST:
            return None
        is_widening = node.dtype is dtypes.f32 and src[0].src[0].dtype in HALVES
        return node.replace(src=src[0].src).cast(node.dtype) if is_widening else None

    return rebuild(nodes, deferred, images)[graph]
