"""Inlining: a CALL becomes its body, with each PARAM of that body replaced by its argument.

A PARAM belongs to the nearest CALL whose body holds it, so one node may stand for different things
in different places. Arguments are put in all at once, and never looked into, so none is captured.
"""

from __future__ import annotations

from typing import Final

from uopc.ir.analysis.effects import has_effect
from uopc.ir.node import UOp
from uopc.ir.ops import Ops
from uopc.ir.rewrite.engine import PatternMatcher, graph_rewrite
from uopc.ir.rewrite.pattern import UPat


def inline(call: UOp) -> UOp:
    """The body of one CALL on its arguments. The CHECKs of an argument that it ignores remain."""
    body, arguments = call.src[0], call.src[1:]
    params = [node for node in body.toposort(enter_calls=False) if node.op is Ops.PARAM]
    value = body.substitute({param: arguments[param.arg.slot] for param in params})
    for slot in sorted(set(range(len(arguments))) - {param.arg.slot for param in params}):
        ignored = arguments[slot]
        for node in ignored.toposort(enter_calls=False) if has_effect(ignored) else ():
            if node.op is Ops.CHECK:
                value = node.replace(src=(value, node.src[1]))
    return value


def inline_calls(root: UOp) -> UOp:
    """`root` with every CALL inlined, except those whose body is a loop program."""
    # Outer CALLs go first: from the inside, each body would be copied once for each level above it.
    return graph_rewrite(root, _INLINING, enter_calls=False)


def inline_call(call: UOp) -> UOp:
    """A loop program keeps its CALL, but loses those inside it."""
    if call.arg.result is None:
        return inline(call)
    return call.replace(src=(inline_calls(call.src[0]), *call.src[1:]))


_INLINING: Final = PatternMatcher([(UPat(Ops.CALL, name="call"), inline_call)])
