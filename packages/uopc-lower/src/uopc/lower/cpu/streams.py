"""Schedules for nests that use each element about once: maps, scatters and plain reductions.

The choice is which axis goes in the lanes of a vector. Along a summed axis, a few vectors of
partial sums are combined at the end. Along any other, each lane has a result of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Final

from uopc.ir import AxisType, UOp
from uopc.lower.costs import CACHE_LINE, ceil_div, even_step
from uopc.lower.cpu.traits import Traits
from uopc.lower.loops.indices import expected, extent, passes, volume
from uopc.lower.loops.schedule import Choice, Loop, Schedule, abreast, threaded, tiled

# A reduction of this few terms, such as a pooling window, is unrolled.
MAX_UNROLLED_TERMS: Final = 9
_MAX_UNROLLED_CYCLES: Final = 48
_ACCUMULATORS: Final = 4
# A sum down long columns reads this many rows side by side, which a prefetcher can follow, over
# as many columns as keep their partial sums in the first-level cache.
_ROWS_AT_ONCE: Final = 8
_COLUMNS_AT_ONCE: Final = 4096
# So does a product of so few rows that packing would not pay, with a large matrix whose rows are a
# multiple of so many bytes apart. In a tile's panel they would evict each other from the cache.
_FEW_ROWS: Final = 16
_ALIASING_BYTES: Final = 4096
# Memory serves a core that reads in so many places, far apart, half as fast again as in one.
STREAMS: Final = 4


def stream_choices(traits: Traits) -> Iterator[Choice]:
    """One schedule for each axis that could be the vector, and one with no vector."""
    yield _scalar(traits)
    for axis in traits.parallel:
        yield _columns(traits, axis) if traits.summed else _map(traits, axis)
    for axis in traits.summed:
        yield _dot(traits, axis)
    for matrix, other in itertools.permutations(traits.factors, 2):
        yield from _few_rows(traits, matrix, other)


def finished(traits: Traits, loops: list[Loop], cycles: float, *, unroll: bool = True) -> Choice:
    """The choice, with its long sums blocked and its outer loops given to threads."""
    loops = threaded(traits.blocked(loops), traits.chunks(cycles))
    return Choice(cycles, Schedule(tuple(loops), unroll_epilogue=unroll))


def summing_loops(traits: Traits, axes: list[UOp], cycles: float) -> tuple[list[Loop], float]:
    """Loops over summed axes, the last unrolled if few passes of `cycles`, and their overhead."""
    rolled = list(axes)
    while rolled:
        terms = volume(axes[len(rolled) - 1 :])
        if terms > MAX_UNROLLED_TERMS or terms * cycles > _MAX_UNROLLED_CYCLES:
            break
        rolled.pop()
    unrolled = axes[len(rolled) :]
    loops = [*map(Loop, rolled), *[Loop(axis, extent(axis)) for axis in unrolled]]
    loops += [Loop(axis, 1, AxisType.UPCAST) for axis in unrolled]
    return loops, traits.costs.loop_entry * passes(rolled[:-1]) if rolled else 0


def _scalar(traits: Traits) -> Choice:
    step = traits.term.cycles()
    inner, overhead = summing_loops(traits, traits.summed, step)
    summing = passes(traits.summed) * max(step, traits.costs.latency / 2) * bool(inner)
    each = summing + traits.epilogue.cycles()
    loops = [*map(Loop, traits.ordered + traits.parallel), *inner]
    return finished(traits, loops, passes(traits.nest.axes) * (each + overhead + 0.5))


def _map(traits: Traits, axis: UOp) -> Choice:
    lanes, body = traits.lanes(axis), traits.epilogue
    others = [other for other in traits.parallel if other is not axis]
    vectors = ceil_div(expected(axis), lanes)
    along = [x for x in others if any(strides.get(x) == 1 for strides in body.accesses.values())]
    each = body.cycles(axis, lanes, walk=along[-1] if along and not traits.ordered else None)
    cycles = passes(others + traits.ordered) * (vectors * (each + 0.5) + 1)
    inner = [Loop(axis, lanes), *tiled(axis, 1, lanes)]
    if traits.ordered:
        chunks = min(traits.chunks(cycles), traits.threads)
        chunk = max(ceil_div(vectors, chunks) * lanes, CACHE_LINE)
        inner = [Loop(axis, chunk), *map(Loop, traits.ordered), *inner]
    elif along and body.stride(axis) >= CACHE_LINE:
        # A transposition goes tile by tile, so that it uses all of each cache line that it touches.
        tile, across = max(CACHE_LINE // 4, lanes), along[-1]
        others.remove(across)
        inner = [Loop(across, tile), Loop(axis, tile), Loop(across), *inner]
    return finished(traits, [*map(Loop, others), *inner], cycles)


def _copies(traits: Traits, vectors: int, cycles: float) -> int:
    """How many accumulators hide the latency of combining terms that take `cycles` each."""
    wanted = min(_ACCUMULATORS, vectors, max(round(2 * traits.costs.latency / max(cycles, 0.5)), 1))
    counts = range(wanted, wanted // 2, -1)
    return min(counts, key=lambda copies: ceil_div(vectors, copies) * copies)


def _dot(traits: Traits, axis: UOp) -> Choice:
    lanes = traits.lanes(axis)
    vectors, step = ceil_div(expected(axis), lanes), traits.term.cycles(axis, lanes) + 0.5
    copies = _copies(traits, vectors, traits.term.along(axis).cycles(axis, lanes) + 0.5)
    others = [other for other in traits.summed if other is not axis]
    summing = ceil_div(vectors, copies) * max(copies * step, traits.costs.latency / 2) + 1
    each = passes(others) * summing + copies + traits.costs.across_lanes
    cycles = passes(traits.parallel) * (each + traits.epilogue.cycles())
    loops = [*map(Loop, traits.parallel + others), Loop(axis, copies * lanes)]
    return finished(traits, loops + tiled(axis, copies, lanes), cycles)


def _columns(traits: Traits, axis: UOp) -> Choice:
    lanes, terms = traits.lanes(axis), passes(traits.summed)
    vectors, step = ceil_div(expected(axis), lanes), traits.term.cycles(axis, lanes) + 0.5
    copies = 1 if terms <= MAX_UNROLLED_TERMS else _copies(traits, vectors, step)
    inner, overhead = summing_loops(traits, traits.summed, copies * step)
    others = [other for other in traits.parallel if other is not axis]
    epilogue, tile = traits.epilogue.cycles(axis, lanes), copies * lanes
    each = terms * max(copies * step, traits.costs.latency / 2) + overhead + copies * epilogue
    cycles = passes(others) * ceil_div(vectors, copies) * each
    outer = [Loop(axis, tile)]
    rows = traits.summed[-1]
    far_apart = traits.term.stride(rows) * expected(rows) > traits.target.l1_bytes
    if far_apart and vectors >= 4 * copies and expected(rows) >= 4 * _ROWS_AT_ONCE:
        blocks = ceil_div(min(traits.chunks(cycles), traits.threads), passes(others))
        blocks, width = _column_blocks(axis, blocks, tile)
        outer = [Loop(axis, width), *inner[:-1], Loop(rows, _ROWS_AT_ONCE), *outer]
        inner = [Loop(rows, fresh=True)]
        loops = threaded([*map(Loop, others), *outer], blocks * passes(others))
        loops += inner + tiled(axis, copies, lanes)
        return Choice(cycles, Schedule(tuple(traits.blocked(loops)), unroll_epilogue=False))
    # An axis as short as a panel of a matrix leaves accumulators for several panels.
    columns = next((axes for axes in traits.free.values() if axis in axes), [])
    panels = [x for x in columns if x is not axis and traits.is_fixed(x)]
    streams = []
    if panels and vectors == copies > 1:
        longest, room = max(panels, key=extent), traits.target.registers // 2 // copies
        streams = abreast(longest, even_step(extent(longest), min(STREAMS, room)))
        epilogue *= streams[0].parts if streams else 1
    loops = [*map(Loop, others), *outer, *inner, *streams, *tiled(axis, copies, lanes)]
    return finished(traits, loops, cycles, unroll=copies * epilogue <= _MAX_UNROLLED_CYCLES)


def _column_blocks(axis: UOp, least: int, tile: int) -> tuple[int, int]:
    """How many blocks of whole tiles a sum down columns has, and how wide they are."""
    blocks = least * ceil_div(expected(axis), least * _COLUMNS_AT_ONCE)
    return blocks, ceil_div(expected(axis), blocks * tile) * tile


def _few_rows(traits: Traits, matrix: UOp, other: UOp) -> Iterator[Choice]:
    """Sums down the columns of a large matrix for a few rows at once, which read it in order."""
    part = traits.factors[matrix]
    if [len(traits.free[matrix]), len(traits.summed), len(traits.parallel)] != [1, 1, 2]:
        return
    (axis,), (terms,), rows = traits.free[matrix], traits.summed, traits.free[other]
    apart = part.stride(terms)
    evicts = apart % _ALIASING_BYTES == 0 and apart * expected(terms) > traits.target.l2_bytes
    is_plain = part.stride(axis) == matrix.dtype.itemsize and not traits.factors[other].instructions
    are_few = len(rows) == 1 and traits.is_fixed(rows[0]) and passes(rows) <= _FEW_ROWS
    if not (evicts and is_plain and are_few):
        return
    lanes, height = traits.lanes(axis), even_step(passes(rows), _ACCUMULATORS)
    copies = min(traits.target.registers // 2 // height, _ACCUMULATORS)
    if expected(axis) < _ROWS_AT_ONCE * copies * lanes * traits.threads:
        return
    cycles = passes(traits.nest.loops) / lanes / 2  # It is hardly slower than its multiplications.
    blocks, width = _column_blocks(axis, min(traits.chunks(cycles), traits.threads), copies * lanes)
    loops = [Loop(axis, width), Loop(terms, _ROWS_AT_ONCE), Loop(rows[0], height)]
    loops = [*threaded(loops, blocks), Loop(axis, copies * lanes), Loop(terms, fresh=True)]
    loops += tiled(rows[0], height) + tiled(axis, copies, lanes)
    yield Choice(cycles, Schedule(tuple(traits.blocked(loops)), unroll_epilogue=False))
