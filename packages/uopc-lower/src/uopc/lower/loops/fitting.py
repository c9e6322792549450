"""Fit a user's `Opts` to a nest: what the CPU and the GPU do alike.

Each long axis of the tensor is one loop of the nest. Sizes are cut down to what an axis has.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final, NamedTuple

from uopc.ir import AxisType, Ops, UOp
from uopc.lower.costs import ceil_div, instructions, is_long
from uopc.lower.loops.indices import extent, length_of
from uopc.lower.loops.nests import LoopNest, RowKernel
from uopc.lower.loops.schedule import Loop, blocked, tiled
from uopc.lower.opts import Opts, in_rank, threaded_axes

# The C compiler's time grows faster than the code, so a body is copied no more than so many times,
# and into no more than so many instructions. What is left of a tile stays in loops.
_MAX_COPIES: Final = 256
_MAX_INSTRUCTIONS: Final = 4096


class Fit(NamedTuple):
    """An `Opts` in the loops of a nest. Each `tile` is a multiple of `upcast` times `local`."""

    nest: LoopNest
    opts: Opts
    upcast: dict[UOp, int]
    local: dict[UOp, int]
    tile: dict[UOp, int]  # only for the axes that have one
    threaded: list[UOp]
    vector: UOp | None


def tensor_axes(kernel: RowKernel) -> list[UOp | None] | None:
    """The loop for each axis of the kernel's tensor, if it has one nest of just those loops."""
    if kernel.rows or len(kernel.nests) > 1:
        return None
    loops = kernel.nests[0].axes
    if any(loop.arg.kind is AxisType.REDUCE for loop in loops):
        return None
    if kernel.shape is None:
        return list(loops)
    if list(map(length_of, loops)) != list(filter(is_long, kernel.shape)):
        return None
    left = iter(loops)
    return [next(left) if is_long(length) else None for length in kernel.shape]


def fit(kernel: RowKernel, given: Opts) -> Fit:
    if (axes := tensor_axes(kernel)) is None:
        raise ValueError("Opts: the kernel must be one loop nest, with a loop for each axis")
    opts = in_rank(given, len(axes), "the kernel")
    upcast, local, tile = {}, {}, {}
    for at, loop in enumerate(axes):
        if loop is not None:
            # A power of two keeps the vectors whole, which are then masked.
            length = extent(loop)
            most = 1 << (length - 1).bit_length() if at == opts.vector else length
            upcast[loop], local[loop] = min(opts.upcast.get(at, 1), most), opts.local.get(at, 1)
            if at in opts.tile:
                step = upcast[loop] * local[loop]
                tile[loop] = ceil_div(min(opts.tile[at], length), step) * step
    threaded = [loop for at in threaded_axes(opts) if (loop := axes[at]) is not None]
    vector = None if opts.vector is None else axes[opts.vector]
    return Fit(kernel.nests[0], opts, upcast, local, tile, threaded, vector)


def packed_operands(nest: LoopNest, opts: Opts) -> list[UOp]:
    """The factors to pack. One that reads no memory along a summed axis has nothing to copy."""
    if len(nest.reductions) != 1 or not nest.contractions:
        return []
    (found,) = nest.contractions
    wanted = dict.fromkeys(found.factors[at] for at in opts.pack)
    loads = {x: [node for node in x.toposort() if node.op is Ops.LOAD] for x in wanted}
    return [x for x in wanted if any(nest.scopes[load] & set(found.summed) for load in loads[x])]


def innermost(
    nest: LoopNest,
    upcast: Mapping[UOp, int],
    unroll: int,
    vector: UOp | None = None,
    lanes: int = 1,
) -> list[Loop]:
    """The loops that compute one register tile: those that sum, and the tile's own within them."""
    term = nest.reductions[0].src[0] if len(nest.reductions) == 1 else nest.body
    varying = [x for x in term.toposort() if not nest.loops.isdisjoint(nest.scopes[x])]
    room = max(min(_MAX_INSTRUCTIONS // (1 + instructions(varying)), _MAX_COPIES), 1)
    tile: list[Loop] = []
    for axis in sorted(upcast, key=lambda axis: axis is vector)[::-1]:
        each = lanes if axis is vector else 1
        if (copies := upcast[axis] // each) <= room:
            tile[:0], room = tiled(axis, copies, each), room // copies
        else:
            tile[:0], room = [Loop(axis, each), *tiled(axis, 1, each)], 1
    tile.sort(key=lambda loop: loop.kind is not AxisType.LOOP)
    sums = [list(map(Loop, reduction.src[1:])) for reduction in nest.reductions]
    if sums and (unroll := min(unroll, room, extent(last := sums[0][-1].axis))) > 1:
        sums[0][-1:] = [Loop(last, unroll), *tiled(last, unroll)]
    if len(sums) == 1:
        return sums[0] + tile
    return tile + [x for pair in zip(sums, nest.reductions) for x in blocked(*pair)]
