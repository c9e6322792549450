"""Rules for index maps: those that do nothing go, neighbours merge, and constants pass through."""

from __future__ import annotations

import math

from uopc.ir.analysis.effects import has_effect
from uopc.ir.constant import uniform_value
from uopc.ir.node import UOp
from uopc.ir.ops import VIEWS, Ops
from uopc.ir.rewrite.engine import PatternMatcher
from uopc.ir.rewrite.pattern import UPat


def drop_idle_view(view: UOp) -> UOp | None:
    """A view that leaves every element in its place is its source."""
    x = view.src[0]
    if view.op is Ops.PERMUTE:
        return x.permute(view.arg)
    if view.op is Ops.FLIP:
        return x.flip([axis for axis in view.arg if x.shape[axis] not in (0, 1)])
    return x if view.shape == x.shape else None


def merge_views(outer: UOp) -> UOp | None:
    """Two views of one kind in a row are one."""
    inner = outer.src[0]
    if inner.op is not outer.op:
        return None
    x = inner.src[0]
    if outer.op is Ops.PERMUTE:
        return x.permute([inner.arg[axis] for axis in outer.arg])
    if outer.op is Ops.FLIP:
        return x.flip(list(set(inner.arg) ^ set(outer.arg)))
    if outer.op is Ops.SHRINK:
        spans = zip(inner.arg, outer.arg, strict=True)
        return x.shrink([(base + start, base + stop) for (base, _), (start, stop) in spans])
    if outer.op is Ops.PAD:
        return x.pad([(a + c, b + d) for (a, b), (c, d) in zip(inner.arg, outer.arg, strict=True)])
    return outer.replace(src=(x,))


def view_constant(view: UOp) -> UOp | None:
    """Any view of a constant is that constant, broadcast."""
    value = uniform_value(view.src[0])
    if value is None or (view.op is Ops.PAD and (value or math.copysign(1, value) < 0)):
        return None
    return None if view.op is Ops.INDEX and has_effect(view) else view.const_like(value)


def index_stack(index: UOp) -> UOp | None:
    """A constant index into a STACK picks that part."""
    stack, first, *others = index.src
    if stack.op is not Ops.STACK or first.op is not Ops.CONST or has_effect(index):
        return None
    return stack.src[int(first.arg)].index(*others)


def index_arange(positions: UOp, i: UOp, index: UOp) -> UOp | None:
    """Element i of an ARANGE is i."""
    return None if has_effect(index) else i.cast(positions.dtype)


VIEW_RULES = PatternMatcher(
    [
        (UPat(VIEWS | {Ops.PAD, Ops.INDEX}, name="view"), view_constant),
        (UPat(VIEWS - {Ops.DISTINCT} | {Ops.PAD}, name="view"), drop_idle_view),
        (UPat(VIEWS - {Ops.WINDOW, Ops.DISTINCT} | {Ops.PAD}, name="outer"), merge_views),
        (UPat(Ops.INDEX, name="index"), index_stack),
        (
            UPat(Ops.INDEX, src=(UPat(Ops.ARANGE, name="positions"), UPat.var("i")), name="index"),
            index_arange,
        ),
    ]
)
