"""Give kernels the user's schedules. That happens before rows are joined, so each has one nest.

A schedule is in the axes of the user's tensors. Packing weights and moving channels change those
axes, so they are done only to the kernels that the user leaves to the compiler.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import NamedTuple

from uopc.ir import Shape
from uopc.ir.abi import Region, Target
from uopc.lower.fusion.cut import Cut
from uopc.lower.fusion.extract import shape_of
from uopc.lower.fusion.fuse import Group
from uopc.lower.graph.contraction import shaped_contraction
from uopc.lower.graph.shapes import kernel_name, unreshaped
from uopc.lower.opts import KernelInfo, Opts, Scheduler, in_rank


class Leeway(NamedTuple):
    """What the passes may do to a graph, and how its kernels are then given their schedules."""

    schedule: Scheduler | None
    constants: Set[int] = frozenset()  # the slots of the inputs that may be packed
    may_move_channels: bool = False
    scheduled: int = 0  # how many kernels must still get a schedule afterwards


def leeway_around(groups: Sequence[Group], cut: Cut, target: Target, constants: Set[int]) -> Leeway:
    """The leeway that the schedules of these groups leave. The user is not asked again."""
    taken = {x: info for x in groups if x.opts and (info := _info(x, cut, target)) is not None}
    answers = {kernel: group.opts for group, kernel in taken.items()}
    read = {x.index for group in taken for x in group.reads if x.region is Region.INPUT}
    has_images = any(len(x.shape) > 2 or len(x.summed) > 1 for x in answers)
    return Leeway(answers.get if answers else None, constants - read, not has_images, len(taken))


def assign(groups: Sequence[Group], cut: Cut, target: Target, schedule: Scheduler) -> None:
    """Set the `opts` of those groups that get a schedule.

    One `Opts` is for every kernel that has its axes, and is illegal only if none has.
    """
    kernels = {x: info for x in groups if (info := _info(x, cut, target)) is not None}
    errors = []
    for group, kernel in kernels.items():
        opts = schedule if isinstance(schedule, Opts) else schedule(kernel)
        if opts is None:
            continue
        if not isinstance(opts, Opts):
            raise TypeError(f"schedule: the function must return an Opts or None, got {opts!r}")
        try:
            in_rank(opts, len(kernel.shape), f"the kernel {kernel.name}, of shape {kernel.shape},")
        except ValueError as error:
            if opts is not schedule:
                raise
            errors.append((len(kernel.shape), error))
        else:
            group.opts = opts
    if errors and len(errors) == len(kernels):
        raise max(errors, key=lambda pair: pair[0])[1]


def _info(group: Group, cut: Cut, target: Target) -> KernelInfo | None:
    if (shape := shape_of(group, cut)) is None:
        return None
    (nest,) = group.nests
    value, reduction = unreshaped(nest.writes[-1].src[1]), nest.reduction
    summed: Shape = ()
    if reduction is not None:
        summed = reduction.src[0].shape[len(reduction.shape) :]
    found = None if reduction is None else shaped_contraction(reduction)
    return KernelInfo(
        name=kernel_name(value.shape, reduces=any(n != 1 for n in summed)),
        shape=shape,
        dtype=value.dtype,
        summed=summed,
        is_product=found is not None and found.is_sum and found.multiplies,
        target=target,
    )
