"""Replace the counters in a loop program, and simplify its indices and gates on the way."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from uopc.ir import Ops, UOp, dtypes
from uopc.ir.analysis import CLOSERS, Linear
from uopc.lower.loops.gates import both, gate_of, gated
from uopc.lower.loops.indices import INDEX, as_index, by_depth, counters_in, is_sum
from uopc.lower.passes import Rule, Sources, rebuild


def tidy(node: UOp) -> UOp:
    """One new scalar node, simplified by what the bounds and linear forms of its sources show."""
    op, src = node.op, node.src
    if op is Ops.CMPLT and src[0].dtype.is_int:
        a, b = as_index(src[0]), as_index(src[1])
        return (a - b).below(0) if a and b and (a - b).fits() else node
    if op in (Ops.FLOORDIV, Ops.FLOORMOD) and src[1].op is Ops.CONST and src[1].arg > 0:
        if node.dtype is INDEX and (form := as_index(src[0])):
            divisor = int(src[1].arg)
            return (form // divisor if op is Ops.FLOORDIV else form % divisor).node()
    elif op is Ops.CAST and node.dtype is INDEX and src[0].dtype.is_int:
        return form.node() if (form := as_index(src[0])) else node
    elif op is Ops.AND and node.dtype is dtypes.bool:
        return both(*src)
    elif op is Ops.WHERE and src[0].op is Ops.CONST:
        return src[1] if src[0].arg else src[2]
    elif op in (Ops.LOAD, Ops.STORE):
        return gated(node, gate_of(node))
    if node.dtype is dtypes.bool and node.vmin == node.vmax:
        return UOp.const(bool(node.vmin))
    return node


def rebind(
    nodes: Iterable[UOp],
    replacements: Mapping[UOp, UOp],
    gates: Mapping[UOp, UOp] | None = None,
    rule: Rule | None = None,
) -> dict[UOp, UOp]:
    """What each of `nodes`, in topological order, becomes once the replacements are made.

    Index arithmetic is simplified on the way. A LOAD or STORE whose address depends on a key of
    `gates` gains that gate. A `rule`, as for `rebuild`, is offered each node first.
    """

    def tidied(node: UOp, src: Sources) -> UOp | None:
        if rule is not None and (image := rule(node, src)) is not None:
            return image
        if src == node.src or is_sum(node):
            return None
        if node.op is Ops.AFTER:
            # What counted for AFTER was the loop, which simplifying its index might lose.
            kept = [[x] if x.dtype is dtypes.void else by_depth(counters_in(x)) for x in src[1:]]
            return src[0].after(*dict.fromkeys(x for some in kept for x in some))
        if node.op not in CLOSERS:
            src = tuple([Linear.of(x).joined().node() if is_sum(x) else x for x in src])
        image = node.replace(src=src)
        if gates and node.op in (Ops.LOAD, Ops.STORE):
            gate = gate_of(image)
            for loop in by_depth(counters_in(node.src[0]) & gates.keys()):
                gate = both(gate, gates[loop])
            image = gated(image, gate)
        return tidy(image)

    return rebuild(nodes, tidied, dict(replacements))


def rebound(
    root: UOp, replacements: Mapping[UOp, UOp], gates: Mapping[UOp, UOp] | None = None
) -> UOp:
    """`rebind`, for one whole graph."""
    return rebind(root.toposort(), replacements, gates)[root]
