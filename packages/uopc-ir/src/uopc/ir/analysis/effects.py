"""Whether computing a node does more than give a value, worked out on demand and kept on the node.

Failing the run and writing to memory are effects, so no rule may drop a node that can do either,
even if its value is not needed.
"""

from __future__ import annotations

from typing import Final

from uopc.ir.analysis.lengths import lies_within
from uopc.ir.node import UOp
from uopc.ir.ops import Ops

_FAILS, _WRITES = 1, 2
_WRITERS: Final = frozenset({Ops.STORE, Ops.END, Ops.BARRIER})
_FALLIBLE: Final = frozenset({Ops.FLOORDIV, Ops.FLOORMOD, Ops.INDEX, Ops.SCATTER, Ops.CHECK})
_LOAD, _RANGE = Ops.LOAD, Ops.RANGE


def has_effect(root: UOp) -> bool:
    """Whether `root` depends on a STORE, a CHECK, or an index or a divisor that may be invalid."""
    if root._effects is not None:
        return root._effects != 0
    stack = [root]
    while stack:
        node = stack[-1]
        op, effects, waiting = node.op, 0, len(stack)
        # The END that closes a RANGE keeps whatever that waits for.
        for source in () if op is _RANGE or op in _WRITERS else node.src:
            if source._effects is None:
                stack.append(source)
            else:
                effects |= source._effects
        if len(stack) > waiting:
            continue
        if op in _WRITERS:
            effects = _WRITES
        elif op is _LOAD:
            effects &= _WRITES  # A load that nothing uses is dropped, and its check with it.
        elif op in _FALLIBLE and fails_itself(node):
            effects |= _FAILS
        object.__setattr__(stack.pop(), "_effects", effects)
    return bool(root._effects)


def fails_itself(node: UOp) -> bool:
    """Whether `node` can fail although its sources do not."""
    op = node.op
    if op is Ops.FLOORDIV or op is Ops.FLOORMOD:
        return bool(node.src[1].vmin <= 0 <= node.src[1].vmax)
    if op is Ops.INDEX or op is Ops.SCATTER:
        indices = zip(node.src[1 if op is Ops.INDEX else 2 :], node.src[0].shape, strict=False)
        return not all(lies_within(index, size) for index, size in indices)
    return op is Ops.CHECK
