"""Show users a schedule that the compiler chose: as an `Opts` if one says the same, or in words."""

from __future__ import annotations

import math
from collections.abc import Sequence

from uopc.ir import AxisType, UOp
from uopc.lower.loops.indices import IN_REGISTERS, extent, joint, length_of
from uopc.lower.loops.nests import LoopNest
from uopc.lower.loops.schedule import Schedule, trips
from uopc.lower.opts import Opts

_KINDS = {AxisType.THREAD: " on threads", AxisType.UPCAST: " unrolled"}


def shown(nest: LoopNest, schedule: Schedule, axes: Sequence[UOp | None] | None) -> Opts | str:
    """`axes` has the loop for each axis of the tensor, if the nest has just those."""
    opts = None if axes is None or schedule.joined else _as_opts(nest, schedule, axes)
    return opts or _in_words(nest, schedule)


def _operands(nest: LoopNest, schedule: Schedule) -> list[int]:
    factors = [factor for found in nest.contractions for factor in found.factors]
    return [factors.index(pack.value) for pack in schedule.packs if pack.value in factors]


def _in_words(nest: LoopNest, schedule: Schedule) -> str:
    """The loops, outermost first. The axes of results are i0, i1, ..., and summed ones k0, ..."""
    summed = [axis for reduction in nest.reductions for axis in reduction.src[1:]]
    names = {axis: f"i{at}" for at, axis in enumerate(nest.axes)}
    names |= {axis: f"k{at}" for at, axis in enumerate(summed)}
    sizes = ", ".join(f"{name} < {length_of(axis)}" for axis, name in names.items())
    if schedule.joined:
        names[joint(schedule.joined)] = "×".join([names[axis] for axis in schedule.joined])
    parts = []
    for loop, count in zip(schedule.loops, trips(schedule.loops)):
        if loop.kind is AxisType.VECTOR:
            parts.append(f"{names[loop.axis]} in {count} lanes")
        elif count > 1:
            step = f" in {loop.parts} parts" if loop.parts else f" by {loop.step}" * (loop.step > 1)
            parts.append(f"{names[loop.axis]}{step}{_KINDS.get(loop.kind, '')}")
    packs = "".join(f", operand {at} packed" for at in _operands(nest, schedule))
    return f"for {sizes}: {', '.join(parts)}{packs}" if parts else "no loops"


def _as_opts(nest: LoopNest, schedule: Schedule, axes: Sequence[UOp | None]) -> Opts | None:
    """The same tiles, blocks, threads and packing. Plain loops may come in another order."""
    loops = schedule.loops
    vector = next((loop.axis for loop in loops if loop.kind is AxisType.VECTOR), None)
    unrolled = [x.axis for x in loops if x.sums and x.kind in IN_REGISTERS]
    if len(nest.reductions) > 1 or vector in unrolled or len(unrolled) > 1:
        return None
    upcast, tile, thread = {}, {}, []
    for at, axis in enumerate(axes):
        if axis is None:
            continue
        *blocks, last = [x for x in loops if x.axis is axis and x.kind not in IN_REGISTERS]
        if len(blocks) > 1 or any(loop.parts for loop in loops):
            return None
        upcast[at], outer = last.step, blocks[0] if blocks else last
        if outer.kind is AxisType.THREAD and outer.step < extent(axis):
            thread.append((loops.index(outer), at))
        if outer.step < extent(axis) and (blocks or outer.kind is AxisType.THREAD):
            tile[at] = outer.step
    first = next((at for at, loop in enumerate(loops) if loop.sums), len(loops))
    sliced = [x for x in loops[first:] if not x.sums and x.kind not in IN_REGISTERS]
    shared = tuple([at for _, at in sorted(thread)])
    try:
        return Opts(
            upcast={at: size for at, size in upcast.items() if size > 1},
            thread=shared[0] if len(shared) == 1 else shared or None,
            unroll=math.prod(map(extent, unrolled)),
            tile=tile,
            pack=_operands(nest, schedule),
            depth=loops[first].step if sliced else None,
            vector=None if vector is None else -1 if vector is axes[-1] else axes.index(vector),
        )
    except ValueError:  # The compiler may go beyond the limits for users.
        return None
