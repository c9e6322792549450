"""Schedule a kernel: list schedules for each of its nests, and apply the one expected to win."""

from __future__ import annotations

from typing import Final

from uopc.ir import AxisType, Ops, UOp
from uopc.ir.abi import Target
from uopc.lower.costs import CHUNKS_PER_THREAD, MAX_SCRATCH_BYTES
from uopc.lower.cpu.contractions import tile_choices
from uopc.lower.cpu.dots import dot_choices
from uopc.lower.cpu.rows import by_rows
from uopc.lower.cpu.streams import stream_choices
from uopc.lower.cpu.traits import Setting, Traits
from uopc.lower.loops.apply import apply
from uopc.lower.loops.nests import LoopNest, RowKernel, chain
from uopc.lower.loops.schedule import Choice, Schedule, packed_bytes, plain, threaded
from uopc.lower.options import Options

# A search tries no schedule that is expected to take this many times as long as the best.
_HOPELESS: Final = 2


def schedule_for_cpu(kernel: RowKernel, options: Options, target: Target, rank: int = 0) -> UOp:
    """The kernel as a loop program that may still hold STAGE, REDUCE and VECTOR ranges."""
    ranges = [node for nest in kernel.nests for node in nest.nodes if node.op is Ops.RANGE]
    first_idx = 1 + max([loop.arg.idx for loop in (*ranges, *kernel.rows)], default=-1)
    if options.opt == 0:
        return chain(apply(nest, plain(nest), first_idx) for nest in kernel.nests)

    def pick(nest: LoopNest, setting: Setting) -> Schedule:
        ranked = choices(nest, setting)[: rank + 1]
        return [x for x in ranked if x.cycles <= _HOPELESS * ranked[0].cycles][-1].schedule

    if kernel.rows:
        return by_rows(kernel, target, first_idx, pick)
    setting = Setting(target, target.threads if len(kernel.nests) == 1 else 1)
    return chain(apply(nest, pick(nest, setting), first_idx) for nest in kernel.nests)


def choices(nest: LoopNest, setting: Setting) -> list[Choice]:
    """Schedules for a nest, the one expected to be fastest first."""
    is_scatter = any(axis.arg.kind is AxisType.REDUCE for axis in nest.axes)
    if len(nest.reductions) + is_scatter > 1:
        chunks = setting.threads * CHUNKS_PER_THREAD if setting.threads > 1 else 1
        return [Choice(0, Schedule(tuple(threaded(plain(nest).loops, chunks))))]
    traits = Traits(nest, setting)
    found = [*tile_choices(traits), *dot_choices(traits), *stream_choices(traits)]
    found = [choice for choice in found if packed_bytes(choice.schedule) <= MAX_SCRATCH_BYTES]
    return sorted(found, key=lambda choice: choice.cycles)
