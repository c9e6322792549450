"""Reverse-mode differentiation, from graph to graph.

The result is made of ordinary nodes, so it can be simplified, lowered or differentiated again. Only
nodes that lie between a target and the root are visited, and a gradient of zero is never built.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Final

from uopc.ir.calls import inline_calls
from uopc.ir.derivatives import DERIVATIVES
from uopc.ir.dtype import dtypes
from uopc.ir.errors import UOpError
from uopc.ir.node import UOp
from uopc.ir.ops import Ops

_STOPS: Final = frozenset({Ops.DETACH, Ops.FLOOR, Ops.BITCAST})


def gradient(root: UOp, targets: Iterable[UOp], seed: UOp | None = None) -> list[UOp]:
    """The gradient of `sum(root * seed)` with respect to each target, in that target's shape.

    `seed` is all ones by default, and is taken to be constant. A target is any float node outside
    the bodies of CALLs. One that `root` does not depend on has a gradient of zeros.
    """
    targets = list(targets)
    for node in (root, *targets):
        if not isinstance(node, UOp) or not node.dtype.is_float:
            raise UOpError(f"gradient: the root and the targets must be floats, got {node!r}")
    if seed is None:
        seed = root.const_like(1)
    elif not isinstance(seed, UOp) or seed.dtype is not root.dtype or seed.shape != root.shape:
        raise UOpError(f"gradient: the seed must be {root.dtype}{list(root.shape)}, got {seed!r}")
    found = _propagate(root, set(targets), seed)
    return [found[target] if target in found else target.const_like(0) for target in targets]


def _propagate(root: UOp, targets: set[UOp], seed: UOp) -> dict[UOp, UOp]:
    """The gradient of each node on the way to a target, leaving out those that are zero."""
    order, moving = [], set()
    for node in root.toposort(enter_calls=False):
        sources = node.src[1:] if node.op is Ops.CALL else node.src
        # An effect passes dependence on, so that reading what it stored is refused, not zero.
        passes = node.op not in _STOPS and (node.dtype.is_float or node.dtype is dtypes.void)
        if passes and not moving.isdisjoint(sources):
            order.append(node)
            moving.add(node)
        elif node in targets:
            moving.add(node)
    gradients = {root: seed}
    for node in reversed(order):
        if (incoming := gradients.get(node)) is None:
            continue
        wanted = [k for k, source in enumerate(node.src) if source in moving]
        for source, share in _shares(node, incoming, wanted):
            gradients[source] = gradients[source] + share if source in gradients else share
    return gradients


def _shares(node: UOp, incoming: UOp, wanted: Sequence[int]) -> list[tuple[UOp, UOp]]:
    """What the gradient of `node` adds to that of each source at a `wanted` position."""
    if node.op is Ops.CALL and node.arg.result is None:
        return _call_shares(node, incoming, [k - 1 for k in wanted if k])
    closes_loops = node.op in (Ops.REDUCE, Ops.STAGE) and len(node.src) > 1
    if node.op not in DERIVATIVES or closes_loops:
        raise UOpError(f"gradient: {node!r} belongs to a loop program, which has no derivative")
    shares = DERIVATIVES[node.op](node, incoming)
    return [(node.src[k], share) for k in wanted if (share := shares(k)) is not None]


def _call_shares(call: UOp, incoming: UOp, slots: Sequence[int]) -> list[tuple[UOp, UOp]]:
    """The body is differentiated in its own scope, and each result called on the same arguments."""
    arguments = call.src[1:]
    body = inline_calls(call.src[0])
    params = {UOp.param(slot, arguments[slot].dtype, arguments[slot].shape): slot for slot in slots}
    found = _propagate(body, set(params), UOp.param(len(arguments), call.dtype, call.shape))
    name = f"{call.arg.name}_gradient"
    return [
        (arguments[slot], found[param].call(*arguments, incoming, name=name))
        for param, slot in params.items()
        if param in found
    ]
