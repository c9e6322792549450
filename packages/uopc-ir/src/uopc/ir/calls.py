"""Inlining: a CALL becomes its body, with each PARAM of that body replaced by its argument.

A PARAM belongs to the nearest CALL whose body holds it, so one node may stand for different things
in different places. Arguments are put in all at once, and never looked into, so none is captured.
"""

from __future__ import annotations

from uopc.ir.node import UOp
from uopc.ir.ops import Ops


def inline(call: UOp) -> UOp:
    """The body of one CALL on its arguments. The CHECKs of an argument that it ignores remain."""
    body, arguments = call.src[0], call.src[1:]
    new: dict[UOp, UOp] = {}
    unused = set(range(len(arguments)))
    for node in body.toposort(enter_calls=False):
        if node.op is Ops.PARAM:
            new[node] = arguments[node.arg.slot]
            unused.discard(node.arg.slot)
        elif node.op is Ops.CALL:
            new[node] = node.replace(src=(node.src[0], *[new[given] for given in node.src[1:]]))
        else:
            src = tuple([new[source] for source in node.src])
            new[node] = node if src == node.src else UOp(node.op, src, node.arg)
    value = new[body]
    for slot in sorted(unused):
        for node in arguments[slot].toposort(enter_calls=False):
            if node.op is Ops.CHECK:
                value = node.replace(src=(value, node.src[1]))
    return value


def inline_calls(root: UOp) -> UOp:
    """`root` with every CALL inlined, except those whose body is a loop program."""
    new: dict[UOp, UOp] = {}
    # Bodies come before their CALLs, so a body is free of CALLs by the time that it is inlined.
    for node in root.toposort():
        src = tuple([new[source] for source in node.src])
        current = node if src == node.src else UOp(node.op, src, node.arg)
        has_value = node.op is Ops.CALL and node.arg.result is None
        new[node] = inline(current) if has_value else current
    return new[root]
