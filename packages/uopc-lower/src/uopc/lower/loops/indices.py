"""Index expressions in loop programs: building them, reading their strides, and replacing counters.

Indices are i64, which is what a CPU adds to an address. Vectors of them are narrowed later.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Final

from uopc.ir import AxisType, Ops, UOp, dtypes, fold, range_
from uopc.ir.analysis import CLOSERS, Linear, open_ranges
from uopc.lower.passes import Rule, Sources, rebuild

INDEX: Final = dtypes.i64
TRUE: Final = UOp.const(True)
FALSE: Final = UOp.const(False)
ZERO: Final = Linear(INDEX, {})
IN_REGISTERS: Final = frozenset({AxisType.UPCAST, AxisType.VECTOR})
_INDEX_OPS: Final = frozenset({Ops.ADD, Ops.MUL, Ops.MAX, Ops.FLOORDIV, Ops.FLOORMOD, Ops.CAST})


def index_const(value: int) -> UOp:
    return UOp.const(value, INDEX)


def counter(count: int | UOp, idx: int, kind: AxisType = AxisType.LOOP) -> UOp:
    """A RANGE of the index type."""
    return range_(index_const(count) if isinstance(count, int) else count, idx, kind)


def extent(loop: UOp) -> int:
    """The most passes that a loop makes."""
    return int(loop.src[0].vmax)


def greatest(a: Linear, b: Linear) -> Linear:
    """max(a, b)."""
    if (a - b).low >= 0 or a.low >= b.high:
        return a
    return b if (a - b).high <= 0 or a.high <= b.low else Linear.of(a.node().maximum(b.node()))


def least(a: Linear, b: Linear) -> Linear:
    """min(a, b)."""
    return greatest(a * -1, b * -1) * -1


def both(a: UOp, b: UOp) -> UOp:
    """The conjunction of two gates."""
    if a is TRUE or b is FALSE or a is b:
        return b
    return a if b is TRUE or a is FALSE else a & b


def in_range(position: Linear, length: int) -> UOp:
    """The gate for 0 <= position < length."""
    return both((position * -1).below(1), position.below(length))


def gate_of(access: UOp) -> UOp:
    """The gate of a LOAD or a STORE."""
    count = 1 if access.op is Ops.LOAD else 2
    return access.src[count] if len(access.src) > count else TRUE


def gated(access: UOp, gate: UOp) -> UOp:
    """A LOAD or a STORE with this gate in place of its own."""
    if gate is FALSE and access.op is Ops.LOAD:
        return access.const_like(0)
    kept = access.src[: 1 if access.op is Ops.LOAD else 2]
    return access.replace(src=kept if gate is TRUE else (*kept, gate))


def counters_in(node: UOp) -> set[UOp]:
    """The RANGEs that an expression's value varies with, not counting those in their counts."""
    found, seen, stack = set(), {node}, [node]
    while stack:
        node = stack.pop()
        if node.op is Ops.RANGE:
            found.add(node)
        elif node.op in CLOSERS:
            found |= open_ranges(node)[node]
        elif node.op is not Ops.AFTER:
            stack += [source for source in node.src if source not in seen]
            seen.update(node.src)
    return found


def strides(index: UOp) -> dict[UOp, float | None]:
    """How far an index moves with each RANGE in it, on average, or None if irregularly."""
    result: dict[UOp, float | None] = {}
    terms = Linear.of(index).terms
    for term, factor in terms.items():
        if term.op is Ops.RANGE:
            result.setdefault(term, factor)
        else:
            halved = (
                term.op is Ops.FLOORDIV and term.src[1].op is Ops.CONST and term.src[1].arg == 2
            )
            if halved and factor == 1 and term.src[0].op is Ops.RANGE and term.src[0] not in terms:
                result.setdefault(term.src[0], 0.5)
            else:
                result.update(dict.fromkeys(counters_in(term)))
    return result


def lane_offsets(terms: Mapping[UOp, int], lane: UOp) -> list[int] | None:
    """The sum of the terms for each value of `lane`, or None if they depend on anything else."""
    offsets = [0] * extent(lane)
    for term, factor in terms.items():
        values = {lane: list(range(len(offsets)))}
        for node in term.toposort() if term is not lane else ():
            if node.op is Ops.CONST:
                values[node] = [node.arg] * len(offsets)
            elif node.op in _INDEX_OPS and node.dtype.is_int and node.src[0].dtype.is_int:
                rows = zip(*[values[source] for source in node.src])
                values[node] = [int(fold(node.op, node.dtype, x, node.src[0].dtype)) for x in rows]
            elif node is not lane:
                return None
        offsets = [offset + factor * value for offset, value in zip(offsets, values[term])]
    return offsets


def as_index(node: UOp) -> Linear | None:
    """An integer as a linear form of indices, if it is one and does not wrap around."""
    form = Linear.of(node)
    if not form.fits():
        return None
    if node.dtype is INDEX:
        return form
    result = ZERO + form.constant
    for term, factor in form.terms.items():
        inner = term.src[0] if term.op is Ops.CAST else None
        if (
            inner is None
            or inner.dtype is not INDEX
            or (inner.vmin, inner.vmax) != (term.vmin, term.vmax)
        ):
            return None
        result += Linear.of(inner) * factor
    return result if result.fits() else None


def is_sum(node: UOp) -> bool:
    """Whether the node is an inner node of a linear form of indices."""
    if node.dtype is not INDEX or node.shape:
        return False
    return node.op is Ops.ADD or (
        node.op is Ops.MUL and Ops.CONST in (node.src[0].op, node.src[1].op)
    )


def tidy(node: UOp) -> UOp:
    """One new scalar node, simplified by what the bounds and linear forms of its sources show."""
    op, src = node.op, node.src
    if op is Ops.CMPLT and src[0].dtype.is_int:
        a, b = as_index(src[0]), as_index(src[1])
        return (a - b).below(0) if a and b and (a - b).fits() else node
    if op in (Ops.FLOORDIV, Ops.FLOORMOD) and src[1].op is Ops.CONST and src[1].arg > 0:
        if node.dtype is INDEX and (form := as_index(src[0])):
            return (
                form // int(src[1].arg) if op is Ops.FLOORDIV else form % int(src[1].arg)
            ).node()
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


def by_depth(loops: Iterable[UOp]) -> list[UOp]:
    """The loops, outermost first."""
    return sorted(loops, key=lambda loop: loop.arg.idx)


def nested(effect: UOp, loops: Sequence[UOp]) -> UOp:
    """The effect within an END for each of the loops, which are listed outermost first."""
    for loop in reversed(loops):
        effect = effect.end(loop)
    return effect
