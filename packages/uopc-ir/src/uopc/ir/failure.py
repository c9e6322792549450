"""Whether computing a node can fail the run, worked out on demand and kept on the node.

A failure is an effect, so no rule may drop a node that can fail, even if its value is not needed.
"""

from __future__ import annotations

from typing import Final

from uopc.ir.node import UOp
from uopc.ir.ops import Ops

# These occur only in loop programs, where neither an address nor a divisor is checked.
_UNCHECKED: Final = frozenset({Ops.LOAD, Ops.STORE, Ops.AFTER, Ops.RANGE, Ops.END})


def can_fail(root: UOp) -> bool:
    """Whether `root` depends on a CHECK, or on an index or a divisor that may be invalid."""
    stack = [root]
    while root._can_fail is None:
        node = stack[-1]
        sources = () if node.op in _UNCHECKED else node.src
        if missing := [source for source in sources if source._can_fail is None]:
            stack += missing
        elif stack.pop()._can_fail is None:
            fails = any(source._can_fail for source in sources) or fails_itself(node)
            object.__setattr__(node, "_can_fail", fails)
    return root._can_fail


def fails_itself(node: UOp) -> bool:
    """Whether `node` can fail although its sources do not."""
    op = node.op
    if op is Ops.FLOORDIV or op is Ops.FLOORMOD:
        return bool(node.src[1].vmin <= 0 <= node.src[1].vmax)
    if op is Ops.INDEX or op is Ops.SCATTER:
        indices = zip(node.src[1 if op is Ops.INDEX else 2 :], node.src[0].shape, strict=False)
        return any(index.vmin < 0 or index.vmax >= size for index, size in indices)
    return op is Ops.CHECK
