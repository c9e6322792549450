"""Apply a schedule to a nest: each of its loops becomes a RANGE, and each pack or tile a STAGE.

Every size works. A plain loop counts only the passes that remain. A vector that runs past the end
of its axis is masked. An unrolled tile that would do so moves back, and skips the stores it repeats.
"""

from __future__ import annotations

from collections.abc import Sequence

from uopc.ir import AxisType, Ops, UOp
from uopc.ir.linear import Linear
from uopc.ir.ops import RangeArg
from uopc.lower.costs import ceil_div
from uopc.lower.indices import (
    TRUE,
    ZERO,
    both,
    counter,
    counters_in,
    extent,
    least,
    rebind,
)
from uopc.lower.kernelize.prepare import identity
from uopc.lower.nests import LoopNest
from uopc.lower.schedule.loops import IN_REGISTERS, Loop, Pack, Schedule


class Counters:
    """The RANGEs of a list of loops, and where they put each axis. A single pass needs no RANGE."""

    def __init__(self, loops: Sequence[Loop], first_idx: int, *, unrolled: bool = True) -> None:
        self.loops = loops
        self.ranges: list[UOp | None] = []
        self.masks: dict[UOp, UOp] = {}
        self.is_new = TRUE  # false for the elements of a tile that the tile before it covered
        bases: dict[UOp, Linear] = {}
        spans: dict[UOp, int] = {}
        tiles: dict[UOp, int] = {}
        moved_from: dict[UOp, Linear] = {}
        vector = {loop.axis for loop in loops if loop.kind is AxisType.VECTOR}
        for position, loop in enumerate(loops):
            axis, kind, length = loop.axis, loop.kind, extent(loop.axis)
            base, span = bases.get(axis, ZERO), spans.get(axis, length)
            count = ZERO + ceil_div(span, loop.step)
            if base.high + span > length and kind not in IN_REGISTERS:
                count = least(count, (base * -1 + (length + loop.step - 1)) // loop.step)
            elif base.high + span > length >= span and axis not in vector and not loop.sums:
                moved_from[axis], base = base, least(base, ZERO + (length - span))
            if kind is AxisType.LOOP and loop.sums:
                kind = AxisType.REDUCE
            elif kind is AxisType.UPCAST and not unrolled:
                kind = AxisType.LOOP
            made = counter(count.node(), first_idx + position, kind) if count.high > 1 else None
            self.ranges.append(made)
            bases[axis] = base if made is None else base + Linear.of(made) * loop.step
            spans[axis] = loop.step
            if loop.kind not in IN_REGISTERS:
                tiles[axis] = loop.step
        self.positions = {axis: base.node() for axis, base in bases.items()}
        for axis, base in bases.items():
            if axis in moved_from:
                self.is_new = both(self.is_new, (moved_from[axis] - base).below(1))
            elif extent(axis) % tiles[axis]:
                self.masks[axis] = base.below(extent(axis))

    def where(self, chosen: Sequence[bool]) -> list[UOp]:
        """The RANGEs of the chosen loops."""
        return [made for made, wanted in zip(self.ranges, chosen) if wanted and made is not None]


def apply(nest: LoopNest, schedule: Schedule, first_idx: int) -> UOp:
    """The nest as an effect, in RANGEs from `first_idx` up."""
    loops = schedule.loops
    inner = Counters(loops, first_idx)
    new, done = dict(inner.positions), 0
    packs = {pack.value: pack for pack in schedule.packs}
    for position, node in enumerate(nest.nodes):
        if node in packs or node.op is Ops.REDUCE:
            new, done = (
                rebind(nest.nodes[done : position + (node in packs)], new, inner.masks),
                position,
            )
            if node in packs:
                new[node] = _packed(new.get(node, node), packs[node], inner)
            else:
                new[node] = _reduced(node, new.get(node.src[0], node.src[0]), inner)
    outer, parallel = inner, [loop.axis in nest.axes for loop in loops]
    results = {node: new[node] for node in nest.reductions}
    if not schedule.unroll_epilogue:
        # Only constant indices keep accumulators in registers, so a rolled loop reads a copy.
        outer = Counters(loops, first_idx, unrolled=False)
        tile = [wanted and loop.kind in IN_REGISTERS for wanted, loop in zip(parallel, loops)]
        for node, value in results.items():
            results[node] = _staged(value, inner.where(tile), outer.where(tile))
    body = rebind(nest.nodes, outer.positions | results, outer.masks).get(nest.body, nest.body)
    return LoopNest((), body).guarded(outer.is_new).body.end(*outer.where(parallel))


def _staged(value: UOp, ranges: Sequence[UOp], at: Sequence[UOp] | None = None) -> UOp:
    """`value`, computed ahead for every pass of `ranges`, and read back at the same indices."""
    return (
        UOp(Ops.STAGE, (value, *ranges)).index(*(ranges if at is None else at)) if ranges else value
    )


def _packed(value: UOp, pack: Pack, counters: Counters) -> UOp:
    used = counters_in(pack.value)
    chosen = [at >= pack.level and loop.axis in used for at, loop in enumerate(counters.loops)]
    ranges = counters.where(chosen)
    loops = dict(zip(counters.ranges, counters.loops))

    def rank(made: UOp) -> tuple[bool, int]:
        axis = loops[made].axis
        return made.arg.kind is AxisType.VECTOR, pack.order.index(
            axis
        ) if axis in pack.order else -1

    filling: dict[UOp, UOp] = {}
    for made, old in zip(sorted(ranges, key=rank), ranges):
        kind = AxisType.LOOP if made.arg.kind is AxisType.REDUCE else made.arg.kind
        filling[made] = UOp(
            Ops.RANGE, (made.src[0].substitute(filling),), RangeArg(old.arg.idx, kind)
        )
    return _staged(value.substitute(filling), [filling[made] for made in ranges], ranges)


def _reduced(reduction: UOp, value: UOp, counters: Counters) -> UOp:
    """The result of a reduction, given its term. Loops inside it get accumulators of their own."""
    loops, axes = counters.loops, reduction.src[1:]
    for axis in axes:
        if axis in counters.masks:
            value = counters.masks[axis].where(value, identity(reduction.arg.op, value.dtype))
    vector = next((loop.axis for loop in loops if loop.kind is AxisType.VECTOR), None)
    side_by_side = [loop.axis is vector and loop.kind in IN_REGISTERS for loop in loops]
    summing = [loop.axis in axes and not apart for loop, apart in zip(loops, side_by_side)]
    wide = [apart or not loop.sums for loop, apart in zip(loops, side_by_side)]
    first = next(at for at, loop in enumerate(loops) if loop.axis in axes)
    starts = [first] + [
        at for at in range(first + 1, len(loops)) if summing[at] and loops[at].fresh
    ]

    def between(chosen: list[bool], start: int, stop: int = len(loops)) -> list[UOp]:
        return counters.where([wanted and start <= at < stop for at, wanted in enumerate(chosen)])

    for start, stop in reversed(list(zip(starts, [*starts[1:], len(loops)]))):
        if summed := between(summing, start, stop):
            value = _staged(reduction.replace(src=(value, *summed)), between(wide, start))
    if vector in axes:
        *copies, lane = between(side_by_side, first)
        if copies:
            value = _staged(reduction.replace(src=(value, *copies)), [lane])
        value = reduction.replace(src=(value, lane))
    return value
