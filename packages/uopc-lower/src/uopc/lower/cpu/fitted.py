"""A user's schedule on a CPU. Its loops are, outermost first:

the threads' chunks, the cache blocks, the blocks of terms, the copies into panels, the register
tiles of a block, the terms, and the elements of a tile.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Final

from uopc.ir import AxisType, UOp
from uopc.ir.abi import Target
from uopc.lower.costs import CHUNKS_PER_THREAD, MAX_SCRATCH_BYTES, ceil_div
from uopc.lower.cpu.contractions import MAX_UNROLLED_EPILOGUE
from uopc.lower.cpu.traits import Setting, Traits
from uopc.lower.loops.fitting import Fit, innermost, packed_operands
from uopc.lower.loops.indices import expected, extent
from uopc.lower.loops.schedule import Loop, Pack, Schedule, packed_bytes, threaded

_MAX_BYTES: Final = MAX_SCRATCH_BYTES // 4  # for each panel, and for the sums of a block


def fitted_schedule(fit: Fit, target: Target) -> Schedule:
    nest, upcast, vector = fit.nest, fit.upcast, fit.vector
    traits = Traits(nest, Setting(target, target.threads))
    is_single = len(nest.reductions) == 1
    lanes = 1
    if vector is not None and len(nest.reductions) < 2:
        lanes = math.gcd(upcast[vector], traits.lanes(vector))
    axes = sorted(nest.axes, key=lambda axis: axis is vector)
    operands = packed_operands(nest, fit.opts)
    loops = _blocks(fit, axes[::-1] if operands else axes, target)
    inner = innermost(nest, upcast, fit.opts.unroll, vector, lanes)
    sliced = _sliced(fit, inner[0]) if is_single else []
    if sliced:
        inner[0] = replace(inner[0], fresh=True)
    within = [Loop(axis, upcast[axis] * fit.local[axis]) for axis in axes if fit.local[axis] > 1]
    within += [Loop(axis, upcast[axis]) for axis in axes]
    # Blocks of a long sum go in among the loops, so the panels' place is found afterwards.
    loops = [*loops, *sliced, *within, *inner]
    loops = traits.blocked(loops) if is_single else loops
    level = next((at for at, loop in enumerate(loops) if within and loop is within[0]), 0)
    packs = [_pack(traits, operand, loops, level, vector) for operand in operands]
    work = math.prod(upcast.values()) // lanes * traits.epilogue.cycles(vector, lanes)
    unroll = not is_single or (work <= MAX_UNROLLED_EPILOGUE and not sliced)
    return Schedule(tuple(loops), tuple(packs), unroll)


def _blocks(fit: Fit, axes: list[UOp], target: Target) -> list[Loop]:
    """The loops over cache blocks. Without one, threads divide an axis evenly."""
    loops, chunks = [], target.threads * CHUNKS_PER_THREAD if target.threads > 1 else 1
    for axis in fit.threaded:
        step = fit.tile.get(axis, fit.upcast[axis] * fit.local[axis])
        if axis in fit.tile:
            loops.append(Loop(axis, step, AxisType.THREAD))
        else:
            loops += [x for x in threaded([Loop(axis, step)], chunks) if x.kind is AxisType.THREAD]
        chunks = ceil_div(chunks, max(ceil_div(expected(axis), step), 1))
    return loops + [Loop(x, fit.tile[x]) for x in axes if x in fit.tile and x not in fit.threaded]


def _sliced(fit: Fit, first: Loop) -> list[Loop]:
    """The loop over blocks of terms, if there are several and the sums of a block find room."""
    depth, (reduction,) = fit.opts.depth, fit.nest.reductions
    results = math.prod(fit.tile.get(axis, extent(axis)) for axis in fit.nest.axes)
    if not depth or depth >= extent(first.axis) or results * reduction.dtype.itemsize > _MAX_BYTES:
        return []
    return [Loop(first.axis, ceil_div(depth, first.step) * first.step)]


def _pack(traits: Traits, operand: UOp, loops: list[Loop], level: int, vector: UOp | None) -> Pack:
    """A panel ahead of the loop at `level`, or as far within it as it takes to find room."""
    while packed_bytes(Schedule(tuple(loops), (Pack(operand, level),))) > _MAX_BYTES:
        level += 1
    part = traits.part(operand)
    if vector is None or vector not in part.axes:
        return Pack(operand, level)
    by_rows = part.stride(vector) < part.stride(traits.summed[-1])
    return Pack(operand, level, (*traits.summed, vector) if by_rows else (), unrolled=by_rows)
