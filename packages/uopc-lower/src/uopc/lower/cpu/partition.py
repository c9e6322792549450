"""Split innermost loops where their masks change, so that most passes run with no mask at all.

A mask here is a comparison of indices: the tail of a vector loop, a padding, a causal triangle. The
passes for which every mask holds form a steady loop, and those before and after it keep the masks.
"""

from __future__ import annotations

from typing import Final

from uopc.ir import AxisType, Ops, RangeArg, UOp
from uopc.ir.analysis import Linear, open_ranges
from uopc.lower.loops.gates import TRUE
from uopc.lower.loops.indices import IN_REGISTERS, INDEX, ZERO, counters_in, greatest, least
from uopc.lower.loops.rebind import rebind
from uopc.lower.passes import Sources, rebuild

# A larger body is not copied: its masks cost little beside its work, and gcc's time would double.
_MAX_COPIED_NODES: Final = 400
_SEQUENTIAL: Final = frozenset({AxisType.LOOP, AxisType.REDUCE})


def partition(program: UOp) -> UOp:
    """The program with those loops split. Each END must close one RANGE."""
    nodes, masked = program.toposort(), set[UOp]()
    if not any(map(_is_mask, nodes)):
        return program

    def split(node: UOp, src: Sources) -> UOp | None:
        if _is_mask(node):
            masked.update(counters_in(node))
        elif node.op is Ops.END and node.src[1] in masked and node.src[1].arg.kind in _SEQUENTIAL:
            return _split(node.replace(src=src))
        return None

    return rebuild(nodes, split)[program]


def _is_mask(node: UOp) -> bool:
    return node.op is Ops.CMPLT and node.src[0].dtype is INDEX and node.src[1].op is Ops.CONST


def _is_modest(form: Linear) -> bool:
    """Whether the form can be negated, and added to its like, without wrapping around."""
    return max(-form.low, form.high) < 1 << 61


def _split(end: UOp) -> UOp:
    body, loop = end.src
    scopes = open_ranges(body)
    inside = [node for node, ranges in scopes.items() if loop in ranges]
    inner = {node.src[1] for node in inside if node.op is Ops.END}
    if loop.dtype is not INDEX or len(inside) > _MAX_COPIED_NODES:
        return end
    if any(other.arg.kind not in IN_REGISTERS for other in inner):
        return end
    if any(around.arg.kind is AxisType.VECTOR for around in scopes[body]):
        return end  # Each part would wait for the one before it, lane by lane.
    # Lanes that a REDUCE combines have no END, and make the same passes all the same.
    inner |= {x for node in inside for x in scopes[node] if x.arg.kind is AxisType.VECTOR}
    count = Linear.of(loop.src[0])
    if not _is_modest(count):
        count = Linear.of(loop.src[0].maximum(0))
    start, stop, decided = ZERO, count, []
    for mask in filter(_is_mask, inside):
        form = Linear.of(mask.src[0])
        factor = form.terms.get(loop)
        varying = {t: k for t, k in form.terms.items() if t is not loop and scopes[t] & inner}
        fixed = {t: k for t, k in form.terms.items() if t is not loop and t not in varying}
        if (
            not isinstance(factor, int)
            or not form.fits()
            or any(loop in scopes[term] for term in fixed)
        ):
            continue
        # The mask holds in a whole pass when factor * loop < room.
        room = Linear(INDEX, fixed, form.constant + Linear(INDEX, varying).high) * -1
        room += mask.src[1].arg
        if not _is_modest(room):
            continue
        if factor > 0:
            stop = least(stop, (room + (factor - 1)) // factor)
        else:
            start = greatest(start, (room * -1) // -factor + 1)
        decided.append(mask)
    start = least(start, count)
    stop = greatest(stop, start)
    if not decided or (stop - start).high < 1:
        return end
    done: tuple[UOp, ...] = loop.src[1:]
    for first, last, steady in ((ZERO, start, False), (start, stop, True), (stop, count, False)):
        if (last - first).high > 0:
            part = UOp(Ops.RANGE, ((last - first).node(), *done), RangeArg(*loop.arg))
            known = dict.fromkeys(decided if steady else (), TRUE)
            if (last - first).high == 1:
                # The counter can only be 0, so it folds away. Accesses must stay in the loop.
                memories = [x.src[0] for x in inside if x.op is Ops.INDEX and x.addrspace]
                known |= {x: x.after(part) for x in memories if loop not in scopes[x]}
            new = rebind(inside, {**known, loop: part + first.node()})
            done = (new.get(body, body).end(part),)
    return done[0]
