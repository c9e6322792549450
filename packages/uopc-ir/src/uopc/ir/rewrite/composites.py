"""Reading the operands back out of the operators whose nodes depend on the dtype.

Each function returns the tuples of operands from which its operator builds a node. Where that takes
several nodes, it finds candidates and builds the node again, so it cannot disagree with `UOp`.
"""

from __future__ import annotations

from uopc.ir.constant import uniform_value
from uopc.ir.dtype import convert, dtypes
from uopc.ir.node import UOp
from uopc.ir.ops import Ops


def inverted(node: UOp) -> list[tuple[UOp, ...]]:
    """`~x`, given a CMPNE or an XOR."""
    dtype = node.src[0].dtype
    if (node.op is Ops.CMPNE) != (dtype is dtypes.bool):
        return []
    ones = convert(-1, dtype)
    return [(x,) for x, other in (node.src, node.src[::-1]) if uniform_value(other) == ones]


def ordered(node: UOp) -> list[tuple[UOp, ...]]:
    """`a <= b`, given an OR or a CMPNE."""
    less = node.src[0]
    pairs = (less.src, less.src[::-1]) if less.op is Ops.CMPLT else ()
    return [(a, b) for a, b in pairs if (a <= b) is node]


def lesser(node: UOp) -> list[tuple[UOp, ...]]:
    """`a.minimum(b)` in both orders, given a MUL, an XOR or a CMPNE."""
    greater = node.src[0]
    if greater.op is not Ops.MAX or any(side.op is not node.op for side in greater.src):
        return []
    a, b = (side.src[0] for side in greater.src)
    return [(a, b), (b, a)] if a.dtype is b.dtype and a.minimum(b) is node else []


def absolute(node: UOp) -> list[tuple[UOp, ...]]:
    """`abs(x)`, given an ADD or a MAX."""
    greater = node.src[0] if node.op is Ops.ADD else node
    return [greater.src[:1]] if greater.op is Ops.MAX and abs(greater.src[0]) is node else []
