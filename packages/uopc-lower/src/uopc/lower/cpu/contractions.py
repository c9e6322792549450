"""Schedules for contractions whose operands are each used many times: tiles of registers.

Loops are classified by which operand uses them, so matmul, convolution and their gradients are one
case. A tile of accumulators in registers takes vectors of one operand, the wide one, times scalars
of the other. The wide operand may be packed into a panel that stays in the second-level cache.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Final, NamedTuple

from uopc.ir import AxisType, Ops, UOp
from uopc.lower.costs import CACHE_LINE, LATE_FRACTION, ceil_div, even_step, lanes_for
from uopc.lower.cpu.streams import summing_loops
from uopc.lower.cpu.traits import Part, Traits, transposing
from uopc.lower.loops.indices import (
    expected,
    extent,
    has_lengths,
    is_ragged,
    joint,
    passes,
    steps_along,
    volume,
)
from uopc.lower.loops.schedule import MAX_TERMS, Choice, Loop, Pack, Schedule, tiled, trips

_MAX_TILE_VECTORS: Final = 4
_MAX_TILE_ROWS: Final = 14
# Along a run-time length or joined axes, each row's address takes a register.
_MAX_ADDRESSES: Final = 8
_ADDRESS: Final = 3  # the cycles that it takes to find one by division
_NO_SPARE: Final = (
    1.06  # A tile that takes every register is a little slower, so it must save more.
)
_SLICE_STEP: Final = 16  # channels, which fill a cache line
_FEW_CHANNELS: Final = 4  # A sum over so few is unrolled.
_TILES_CONSIDERED: Final = 4
_MAX_TAPS: Final = 64  # So few terms are a window, whose cache lines the next tile reads again.
# An epilogue of more instructions than this, over the whole tile, stays a loop to save gcc's time.
_MAX_UNROLLED_EPILOGUE: Final = 64
# What a tile loses to each new cache line of the narrow operand.
_NEW_LINE: Final = 1.0
# So many rows, a multiple of so many bytes apart, overflow their set of the first-level cache.
_WAYS: Final = 7
_WAY_BYTES: Final = 4096


class _Tile(NamedTuple):
    """Accumulators for `rows` steps of one axis, `copies` of another and `vectors` of a third.

    The rows may run on from the end of their axis to the next step of those that it is `joined` to.
    """

    wide: UOp
    narrow: UOp
    axis: UOp
    vectors: int
    row_axis: UOp
    rows: int
    copy_axis: UOp | None
    copies: int
    packed: bool
    joined: tuple[UOp, ...] = ()

    @property
    def rows_along(self) -> UOp:
        return joint(self.joined) if self.joined else self.row_axis


def tile_choices(traits: Traits) -> Iterator[Choice]:
    """The most promising schedules, if the nest is a contraction."""
    tiles = [(_tile_cycles(traits, tile), tile) for tile in _tiles(traits)]
    for cycles, tile in sorted(tiles, key=lambda pair: pair[0])[:_TILES_CONSIDERED]:
        yield (_by_panels if _streams_panels(traits, tile) else _blocks)(traits, tile, cycles)


def _tiles(traits: Traits) -> Iterator[_Tile]:
    for wide, narrow in itertools.permutations(traits.factors, 2):
        # A depthwise filter has no axis of its own. Then both operands are read as vectors.
        columns = traits.free[wide]
        if _lies_in_panels(traits, narrow) and not _lies_in_panels(traits, wide):
            continue
        for axis, row_axis in itertools.product(
            columns or traits.batch[-1:], traits.free[narrow][::-1]
        ):
            length = ceil_div(expected(axis), traits.lanes(axis))
            shapes: list[tuple[int, UOp | None, int]] = []
            for vectors in range(1, min(length, _MAX_TILE_VECTORS) + 1):
                shapes.append((vectors, None, 1))
                for other in [other for other in columns if other is not axis]:
                    most = min(_MAX_TILE_VECTORS // vectors, expected(other))
                    shapes += [(vectors, other, copies) for copies in range(2, most + 1)]
            for (vectors, copy_axis, copies), packed in itertools.product(shapes, (False, True)):
                # Other registers hold the wide vectors and a broadcast scalar.
                most = (traits.target.registers - 1) // (vectors * copies) - 1
                most = min(most, _MAX_ADDRESSES if has_lengths(row_axis) else _MAX_TILE_ROWS)
                rows = even_step(expected(row_axis), max(most, 1))
                tile = _Tile(wide, narrow, axis, vectors, row_axis, rows, copy_axis, copies, packed)
                if _lies_in_panels(traits, wide):
                    if not _is_panel_wide(traits, tile):
                        continue
                    # Fewer rows may divide evenly. Only with panels are they not short of loads.
                    yield tile._replace(rows=even_step(expected(row_axis), max(most * 2 // 3, 1)))
                yield tile
                most = max(min(most, _MAX_ADDRESSES), 1)
                if (rows < most or is_ragged(row_axis, rows)) and (joined := _joined(traits, tile)):
                    yield tile._replace(rows=even_step(passes(joined), most), joined=joined)


def _lies_in_panels(traits: Traits, factor: UOp) -> bool:
    """Whether the factor's short last axis and then its terms lie one after another in memory."""
    axes, part = traits.free[factor], traits.factors[factor]
    if len(axes) < 2 or len(part.accesses) != 1 or has_lengths(axes[-1]):
        return False
    (steps,), width = part.accesses.values(), extent(axes[-1])
    vectors, rest = divmod(width, traits.lanes(axes[-1]))
    is_dense = steps.get(axes[-1]) == 1 and steps.get(traits.summed[-1]) == width
    return is_dense and not rest and 2 <= vectors <= _MAX_TILE_VECTORS


def _is_panel_wide(traits: Traits, tile: _Tile) -> bool:
    """Whether the tile takes whole panels, which it copies only to convert them."""
    *_, panels, axis = traits.free[tile.wide]
    is_whole = tile.axis is axis and tile.vectors * traits.lanes(axis) == extent(axis)
    converts = traits.factors[tile.wide].instructions > 0
    return is_whole and tile.copy_axis in (None, panels) and (converts or not tile.packed)


def _joined(traits: Traits, tile: _Tile) -> tuple[UOp, ...]:
    """The axes that the rows of a tile can run through, if there are several."""
    axes = traits.free[tile.narrow]
    is_adjacent = tile.axis is traits.parallel[-1] or _turns(traits, tile)
    if axes[-1] is not tile.row_axis or not is_adjacent:
        return ()
    joined = [tile.row_axis]
    for axis in reversed(axes[:-1]):
        steps = [moves.get(axis) for moves in traits.epilogue.accesses.values()]
        is_apart = _turns(traits, tile) and passes(joined) not in steps
        if is_apart or has_lengths(joined[0]) or traits.nest.spans:
            break
        joined.insert(0, axis)
    return tuple(joined) if joined[1:] else ()


def _counts(traits: Traits, tile: _Tile) -> dict[UOp, float]:
    """How many tiles lie along each parallel axis."""
    steps = {tile.axis: tile.vectors * traits.lanes(tile.axis), tile.rows_along: tile.rows}
    steps |= {} if tile.copy_axis is None else {tile.copy_axis: tile.copies}
    return {x: steps_along(x, steps.get(x, 1)) for x in _as_joined(traits.parallel, tile)}


def _as_joined(axes: list[UOp], tile: _Tile) -> list[UOp]:
    return [tile.rows_along if x is tile.row_axis else x for x in axes if x not in tile.joined[:-1]]


def _pack_cycles(traits: Traits, wide: Part, tile: _Tile) -> float:
    """What it costs to pack all of the wide operand once."""
    if not tile.packed:
        return 0
    tiles = math.prod(n for axis, n in _counts(traits, tile).items() if axis in wide.axes)
    vectors = tiles * tile.vectors * tile.copies * passes(traits.summed)
    reading = wide.cycles(tile.axis, traits.lanes(tile.axis), walk=traits.summed[-1])
    return vectors * (reading + traits.costs.store + 1) / traits.reuses(wide)


def _summing_loops(traits: Traits, narrow: Part, tile: _Tile) -> tuple[list[Loop], float]:
    """The loops that sum into a tile, and their overhead.

    Neighbouring taps of a convolution read the same scalars, and gcc would keep those in registers
    at the tile's expense. So beside a large tile such taps are neither unrolled nor innermost.
    """
    accumulators, axes = tile.rows * tile.vectors * tile.copies, list(traits.summed)
    if 3 * accumulators <= traits.target.registers:
        return summing_loops(traits, axes, accumulators / 2)
    if not tile.joined and narrow.stride(axes[-1]) < narrow.stride(tile.row_axis) * tile.rows:
        is_window = narrow.stride(tile.row_axis) < narrow.stride(axes[-1]) * expected(axes[-1])
        axes[-2:] = axes[-2:][:: -1 if is_window else 1]
    *others, last = axes
    is_short = 1 < extent(last) <= _FEW_CHANNELS and not has_lengths(last)
    if others and is_short and narrow.stride(last) * extent(last) <= narrow.stride(tile.row_axis):
        loops, overhead = summing_loops(traits, others, math.inf)
        return [*loops, Loop(last, extent(last)), *tiled(last, extent(last))], overhead
    return summing_loops(traits, axes, math.inf)


def _turns(traits: Traits, tile: _Tile) -> bool:
    """Whether the tile is transposed for its epilogue, since its results lie along its rows."""
    stores = [moves for x, moves in traits.epilogue.accesses.items() if x.op is Ops.STORE]
    return tile.rows > 2 and all(x.get(tile.row_axis) == 1 for x in stores)


def _epilogue_cycles(traits: Traits, tile: _Tile) -> float:
    """For one accumulator."""
    lanes = traits.lanes(tile.axis)
    if not _turns(traits, tile):
        return traits.epilogue.cycles(tile.axis, lanes)
    swapped = lanes_for(tile.rows, lanes)
    each = traits.epilogue.cycles(tile.row_axis, swapped) + transposing(swapped, traits.costs)
    return each * lanes * ceil_div(tile.rows, swapped) / tile.rows


def _jumps(traits: Traits, operand: Part, read: int = 0) -> bool:
    """Whether each term needs new cache lines, which share few sets and pages and evict others.

    It does not if they follow the `read` bytes of the term before.
    """
    stride, terms = operand.stride(traits.summed[-1]), passes(traits.summed)
    terms = terms if terms > _MAX_TAPS else expected(traits.summed[-1])
    return stride >= max(CACHE_LINE, read + 1) and stride * terms > traits.target.l1_bytes


def _step_cycles(traits: Traits, wide: Part, narrow: Part, tile: _Tile) -> float:
    """For adding one term to each accumulator of a tile."""
    lanes, vectors = traits.lanes(tile.axis), tile.vectors * tile.copies
    multiplies = tile.rows * vectors / 2
    vector, extra = traits.costs.load, tile.rows * narrow.instructions * traits.costs.instruction
    if not tile.packed:
        vector = wide.cycles(tile.axis, lanes)
        extra += vectors * (vector - traits.costs.load * len(wide.accesses))
        vector += traits.costs.load * is_ragged(tile.axis, tile.vectors * lanes)
        read = tile.vectors * lanes * tile.wide.dtype.itemsize
        if read < CACHE_LINE <= wide.stride(traits.summed[-1]):
            extra += vectors * traits.costs.from_second_level  # The rest of each line comes too.
        if _jumps(traits, wide, read):
            vector, extra = vector + 3 * traits.costs.load, extra + vectors * traits.costs.load
    row = vectors * narrow.cycles(tile.axis, lanes) if tile.axis in narrow.axes else narrow.cycles()
    loads = vectors * vector + tile.rows * row
    waiting = (1.08 if _lies_in_panels(traits, tile.wide) else 1.25) * traits.costs.latency
    step = max(multiplies + extra, loads, waiting) + 0.15 * loads
    if passes(traits.summed) * vectors * traits.target.vector_bytes > traits.target.l1_bytes:
        step += vectors * traits.costs.from_second_level
    if CACHE_LINE <= (apart := narrow.stride(tile.row_axis)) < math.inf:
        sets = Counter(row * apart % _WAY_BYTES // CACHE_LINE for row in range(tile.rows))
        new = 4 if tile.axis in narrow.axes else min(narrow.stride(traits.summed[-1]), CACHE_LINE)
        step += tile.rows * max(new, 4) / CACHE_LINE * _NEW_LINE + multiplies * (
            max(sets.values()) >= _WAYS
        )
    if (tile.rows + 1) * vectors + 1 >= traits.target.registers:
        step *= _NO_SPARE
    return step + _NEW_LINE * _jumps(traits, narrow)


def _tile_cycles(traits: Traits, tile: _Tile) -> float:
    wide, narrow = traits.factors[tile.wide], traits.factors[tile.narrow]
    vectors, terms = tile.vectors * tile.copies, passes(traits.summed)
    step = _step_cycles(traits, wide, narrow, tile)
    overhead = _summing_loops(traits, narrow, tile)[1]
    each = _epilogue_cycles(traits, tile) + 0.25
    epilogue = (
        tile.rows * (vectors * each + _ADDRESS * bool(tile.joined)) + 2 * traits.costs.latency
    )
    tiles = math.prod(_counts(traits, tile).values())
    return tiles * (terms * step + overhead + epilogue) + _pack_cycles(traits, wide, tile)


def _streams_panels(traits: Traits, tile: _Tile) -> bool:
    """Whether the wide operand lies in panels, of which the cache cannot keep all."""
    nbytes = passes(traits.free[tile.wide] + traits.summed) * tile.wide.dtype.itemsize
    return _lies_in_panels(traits, tile.wide) and nbytes > traits.target.l2_bytes // 2


def _by_panels(traits: Traits, tile: _Tile, cycles: float) -> Choice:
    """The loops around a tile that read the panels once, in order, for a block of rows.

    The rows stay in the second-level cache, and a slice of one panel in the first.
    """
    narrow, lanes = traits.factors[tile.narrow], traits.lanes(tile.axis)
    steps = {tile.rows_along: tile.rows, tile.copy_axis: tile.copies}
    counts = {axis: max(round(count), 1) for axis, count in _counts(traits, tile).items()}
    rows, panels = _as_joined(traits.free[tile.narrow], tile), traits.free[tile.wide][:-1]
    tile_bytes = tile.rows * passes(traits.summed) * tile.narrow.dtype.itemsize
    room, blocks = max(traits.target.l2_bytes // 2 // tile_bytes, 1), list[Loop]()
    for axis in reversed(rows):
        each = room if has_lengths(axis) else even_step(counts[axis], room)
        blocks.insert(0, Loop(axis, each * steps.get(axis, 1)))
        room = max(room // counts[axis], 1)
    inner, _ = _summing_loops(traits, narrow, tile)
    sliced: list[Loop] = []
    if volume(traits.summed) > MAX_TERMS and math.prod(counts[axis] for axis in rows) > 1:
        sliced, inner, _ = _sliced(inner, traits.factors[tile.wide])
    outer = [Loop(x) for x in counts if x not in (tile.axis, *rows, *panels)]
    outer += [*blocks, *[Loop(axis, steps.get(axis, 1)) for axis in panels]]
    loops = [*_shared(outer, traits.chunks(cycles)), Loop(tile.axis, extent(tile.axis)), *sliced]
    packs = (Pack(tile.wide, len(loops)),) if tile.packed else ()
    loops += [Loop(axis, steps.get(axis, 1)) for axis in rows]
    loops += [*inner, *tiled(tile.rows_along, tile.rows)]
    loops += [] if tile.copy_axis is None else tiled(tile.copy_axis, tile.copies)
    loops = traits.blocked(loops + tiled(tile.axis, tile.vectors, lanes))
    return Choice(
        cycles, Schedule(tuple(loops), packs, _unrolls(traits, tile) and not sliced, tile.joined)
    )


def _shared(loops: list[Loop], chunks: int) -> list[Loop]:
    """The loops, divided among threads. A run-time length may be short, so it counts for none."""
    if chunks == 1:
        return loops
    *outer, last = loops
    sure = math.prod(n for x, n in zip(outer, trips(outer)) if not has_lengths(x.axis))
    each = ceil_div(trips([last])[0], ceil_div(chunks, sure))
    threads = [
        replace(x, kind=AxisType.THREAD) for x in (*outer, replace(last, step=last.step * each))
    ]
    return [*threads, last]


def _unrolls(traits: Traits, tile: _Tile) -> bool:
    """Whether the epilogue is short enough to be written out for each accumulator."""
    each = traits.epilogue.cycles(tile.axis, traits.lanes(tile.axis))
    work = tile.rows * tile.vectors * tile.copies * each
    return work <= _MAX_UNROLLED_EPILOGUE and not _turns(traits, tile)


def _splits(threads: int) -> set[int]:
    """Numbers of blocks that are worth considering."""
    return {odd << n for odd in (1, threads) for n in range(9)}


def _row_blocks(counts: list[int], tallest: int, threads: int) -> set[tuple[int, ...]]:
    """Shapes for a block of at most `tallest` tiles, out of so many along each axis."""
    found = set()
    for split in _splits(threads):
        shape, left = [], min(tallest, ceil_div(math.prod(counts), split))
        for count in reversed(counts):
            shape.append(even_step(count, max(min(left, count), 1)))
            left //= count
        found.add(tuple(shape[::-1]))
        shape, left = [], split
        for count in counts:
            shape.append(ceil_div(count, left))
            left = ceil_div(left, count)
        found |= {tuple(shape)} if math.prod(shape) <= tallest else set()
    return found


def _sliced(summing: list[Loop], wide: Part) -> tuple[list[Loop], list[Loop], int]:
    """The loops over slices of a long sum, those within one slice, and the terms that it has."""
    axes = list(dict.fromkeys(loop.axis for loop in summing))
    *taps, last = axes
    each = MAX_TERMS // volume(taps) // _SLICE_STEP * _SLICE_STEP
    if taps and each and all(wide.stride(axis) < wide.stride(last) for axis in taps):
        # A filter's taps share cache lines, so a slice has all of them, for some of its channels.
        within = [replace(summing[0], fresh=True), *summing[1:]]
        each = even_step(ceil_div(extent(last), _SLICE_STEP), each // _SLICE_STEP) * _SLICE_STEP
        return [Loop(last, each)], within, passes(taps) * each
    at = next(at for at in range(len(axes)) if passes(axes[at + 1 :]) <= MAX_TERMS)
    rest = passes(axes[at + 1 :])
    each = even_step(extent(axes[at]), max(MAX_TERMS // 2 // rest, 1))
    within = [replace(summing[at], fresh=True), *summing[at + 1 :]]
    return [*summing[:at], Loop(axes[at], each)], within, rest * each


def _blocks(traits: Traits, tile: _Tile, cycles: float) -> Choice:
    """The loops around a tile: blocks that fit the cache, shared out among threads."""
    wide, narrow = traits.factors[tile.wide], traits.factors[tile.narrow]
    lanes, row_axes = traits.lanes(tile.axis), _as_joined(traits.free[tile.narrow], tile)
    counts = {axis: max(round(count), 1) for axis, count in _counts(traits, tile).items()}
    width = tile.vectors * lanes
    steps = {tile.axis: width, tile.rows_along: tile.rows, tile.copy_axis: tile.copies}
    # Where the tile is as wide as a panel, or as a group of channels, blocks are made of those.
    *_, before, last = [tile.axis, *traits.parallel]
    is_inside = before in wide.axes and narrow.stride(before) < narrow.stride(tile.row_axis)
    panels = traits.free[tile.wide][-2:]
    panels = [before, last] if last is tile.axis and is_inside else panels
    is_covered = not has_lengths(tile.axis) and extent(tile.axis) <= width
    column = panels[0] if is_covered and panels[1:] == [tile.axis] else tile.axis
    outer = [axis for axis in counts if axis not in (tile.axis, column, *row_axes)]
    outer.sort(key=lambda axis: axis is tile.copy_axis)
    inner, _ = _summing_loops(traits, narrow, tile)
    itemsize, budget = tile.wide.dtype.itemsize, traits.target.l2_bytes // 2
    depth, deepest = passes(traits.summed), volume(traits.summed)
    strided = next(filter(None, map(narrow.stride, traits.summed[::-1])), 0) >= CACHE_LINE
    sliced: list[Loop] = []
    if deepest > MAX_TERMS and (strided or deepest * width * tile.copies * itemsize * 2 > budget):
        sliced, inner, depth = _sliced(inner, wide)
        budget //= 2
    fits = max(budget // (depth * width * tile.copies * itemsize), 1)

    def cached_tiles(across: int) -> int:
        """How many rows of tiles keep their accumulators in the cache."""
        return max(budget // (across * width * tile.copies * tile.rows * itemsize), 1)

    # More blocks of columns read the narrow operand again, and more blocks of rows pack again.
    wanted, given = traits.chunks(cycles), math.prod(counts[axis] for axis in outer)
    columns, row_counts = counts[column], [counts[axis] for axis in row_axes]
    reread = given * passes(row_axes + traits.summed) * itemsize / traits.costs.bytes_per_cycle
    sure = math.prod(1 if has_lengths(axis) else counts[axis] for axis in outer)  # of `given`
    hoisted = traits.reuses(wide) > 1
    repack = 0 if hoisted else _pack_cycles(traits, wide, tile)
    if not tile.packed:
        repack = passes(wide.axes & traits.nest.loops) * itemsize / traits.costs.bytes_per_cycle
    used, options = min(wanted, traits.threads), []
    for across in {even_step(columns, min(fits, ceil_div(columns, n))) for n in _splits(used)}:
        tallest = cached_tiles(across) if sliced else math.prod(row_counts)
        blocks = ceil_div(columns, across)
        for down in _row_blocks(row_counts, tallest, used):
            stacked = math.prod(map(ceil_div, row_counts, down))
            total = cycles + reread * (blocks - 1) + repack * (stacked - 1)
            chunk = total * across * math.prod(down) / (sure * columns * math.prod(row_counts))
            time = max(total / used, ceil_div(sure * blocks * stacked, used) * chunk * 0.98)
            options.append((time + chunk * LATE_FRACTION * (used > 1), total, across, down))
    _, total, across, down = min(options)

    shared = AxisType.THREAD if wanted > 1 else AxisType.LOOP
    loops = [Loop(axis, steps.get(axis, 1), shared) for axis in outer]
    loops.append(Loop(column, across * steps.get(column, 1), shared))
    within = [Loop(axis, steps.get(axis, 1)) for axis in row_axes]
    cached: list[Loop] = []
    for loop, each, count in zip(within, down, row_counts, strict=True):
        if loop.axis.src[0].op is not Ops.DIM:
            loops.append(Loop(loop.axis, each * loop.step, shared))
            continue
        # A block of a run-time length grows with it, as far as its accumulators stay cached.
        loops.append(replace(loop, kind=shared, parts=ceil_div(count, each)))
        most = each * max(cached_tiles(across) // math.prod(down), 1)
        cached += [Loop(loop.axis, most * loop.step)] if sliced else []
    if len(outer) + 1 < len(loops) and not tile.packed:
        loops.append(loops.pop(len(outer)))
    loops += [
        *cached,
        *sliced,
        *within,
        *[Loop(axis, steps.get(axis, 1)) for axis in dict.fromkeys([column, tile.axis])],
        *inner,
        *tiled(tile.rows_along, tile.rows),
    ]
    loops += [] if tile.copy_axis is None else tiled(tile.copy_axis, tile.copies)
    loops = traits.blocked(loops + tiled(tile.axis, tile.vectors, lanes))
    packs, level = [], len(loops) - 1 - loops[::-1].index(within[0])
    if tile.packed:
        by_rows = wide.stride(tile.axis) < wide.stride(traits.summed[-1])
        order = (*traits.summed, tile.axis) if by_rows else ()
        # Copies of a transposition or a gather would cost gcc much, and gain nothing.
        packs.append(Pack(tile.wide, 0 if hoisted else level, order, unrolled=by_rows))
    # Lines that evict one another, of which a short tile uses little, are fetched once per row.
    aliases = _jumps(traits, narrow) and narrow.stride(traits.summed[-1]) % (_WAY_BYTES // 4) == 0
    if aliases and not tile.joined and across > 2 and 2 * tile.rows * itemsize <= CACHE_LINE:
        packs.append(Pack(tile.narrow, level + len(within)))
    unroll = _unrolls(traits, tile) and not sliced
    return Choice(total, Schedule(tuple(loops), tuple(packs), unroll, tile.joined))
