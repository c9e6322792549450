"""Interval bounds of a node's elements, computed on demand and kept on the node.

They are sound under wrap-around: a result that might overflow has the bounds of its whole type.
A float has bounds only if it is a constant other than NaN; otherwise they are infinite.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Final

from uopc.ir.dtype import Number, dtypes
from uopc.ir.ops import ELEMENTWISE, VIEWS, Ops

if TYPE_CHECKING:
    from uopc.ir.node import UOp

Interval = tuple[Any, Any]

_SAME_ELEMENTS: Final = VIEWS | {Ops.INDEX, Ops.STAGE, Ops.DETACH, Ops.CHECK}
_FROM_SOURCES: Final = ELEMENTWISE | _SAME_ELEMENTS | {Ops.PAD, Ops.STACK, Ops.CAT, Ops.RANGE}


def vmin(node: UOp) -> Number:
    """A value that no element of `node` is below."""
    return node.vmin


def vmax(node: UOp) -> Number:
    """A value that no element of `node` is above."""
    return node.vmax


def bounds(root: UOp) -> Interval:
    """The least and the greatest value that an element of `root` can have."""
    if (known := root._bounds) is not None:
        return known
    stack = [root]
    while stack:
        node = stack[-1]
        follows = node.op in _FROM_SOURCES and not node.dtype.is_float
        missing = [source for source in node.src if source._bounds is None] if follows else []
        if missing:
            stack += missing
            continue
        stack.pop()
        if node._bounds is None:
            low, high = node.dtype.min, node.dtype.max
            found = _derived(node) if follows else _leaf(node)
            fits = found is not None and low <= found[0] <= found[1] <= high
            object.__setattr__(node, "_bounds", found if fits else (low, high))
    return bounds(root)


def _leaf(node: UOp) -> Interval | None:
    if node.op is Ops.CONST:
        return node.arg, node.arg
    if node.op is Ops.VAR:
        return node.arg.low, node.arg.high
    return (0, node.arg.size - 1) if node.op is Ops.ARANGE else None


def _derived(node: UOp) -> Interval | None:
    """The interval before any wrap-around, or None if nothing is known."""
    op, sources = node.op, [bounds(source) for source in node.src]
    if op in _SAME_ELEMENTS:
        return sources[0]
    if op is Ops.RANGE:
        return 0, max(0, sources[0][1] - 1)
    if op is Ops.WHERE:
        return _hull([sources[1 if truth else 2] for truth in sources[0]])
    if op in (Ops.STACK, Ops.CAT, Ops.PAD):
        return _hull([*sources, (0, 0)] if op is Ops.PAD else sources)
    if node.src[0].dtype.is_float or op is Ops.BITCAST:
        return None
    if op is Ops.CAST:
        low, high = sources[0]
        if node.dtype is dtypes.bool:
            return not low <= 0 <= high, not low == 0 == high
        return int(low), int(high)
    (a, b), (c, d) = sources
    if op is Ops.CMPLT:
        return b < c, a < d
    if op is Ops.CMPNE:
        return b < c or d < a, not a == b == c == d
    if node.dtype is not dtypes.bool:
        return _arithmetic(op, a, b, c, d)
    if op is Ops.XOR:
        return (a != c, a != c) if a == b and c == d else None
    return (a and c, b and d) if op in (Ops.AND, Ops.MUL) else (a or c, b or d)


def _hull(intervals: list[Interval]) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _arithmetic(op: Ops, a: int, b: int, c: int, d: int) -> Interval | None:
    """The bounds of `x op y` for x in [a, b] and y in [c, d]."""
    if op is Ops.ADD:
        return a + c, b + d
    if op is Ops.MAX:
        return max(a, c), max(b, d)
    if op is Ops.FLOORMOD:
        return (0, min(b, max(d - 1, 0))) if a >= 0 and c >= 0 else (min(c + 1, 0), max(d - 1, 0))
    if op is Ops.AND and max(a, c) >= 0:
        return 0, min(b if a >= 0 else math.inf, d if c >= 0 else math.inf)
    if op in (Ops.OR, Ops.XOR) and min(a, c) >= 0:
        return 0, (1 << max(b, d).bit_length()) - 1
    if op is Ops.MUL:
        corners = [a * c, a * d, b * c, b * d]
    elif op is Ops.FLOORDIV and not c <= 0 <= d:
        corners = [a // c, a // d, b // c, b // d]
    elif op is Ops.SHR and 0 <= c <= d < 64:
        corners = [a >> c, a >> d, b >> c, b >> d]
    elif op is Ops.SHL and 0 <= c <= d < 64:
        corners = [a << c, a << d, b << c, b << d]
    else:
        return None
    return min(corners), max(corners)
