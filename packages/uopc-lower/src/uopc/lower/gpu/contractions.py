"""The GPU schedule for contractions: matmul, convolution and their gradients.

The axes that only one operand uses are counted through as the rows or the columns of a matrix, so
every contraction is a batch of matrix products. A block computes a tile of one. It steps through
the terms, and at each step its threads fill a panel of each operand in shared memory, computing
whatever is fused into that operand on the way. The next panels are fetched into registers while
the present ones are multiplied. Elements beyond an edge are zero.
"""

from __future__ import annotations

from typing import Final, NamedTuple

from uopc.ir import HALVES, AxisType, DType, UOp, dtypes, sink
from uopc.ir.analysis import Linear
from uopc.lower.costs import ceil_div
from uopc.lower.gpu.limits import ACCESS_BYTES, THREADS, has_tensor_cores
from uopc.lower.gpu.teams import (
    Point,
    Span,
    Team,
    barrier,
    lanes_for,
    loads_of,
    ranges,
    stride_of,
    zero_unless,
)
from uopc.lower.gpu.tiles import Panel, Tile, tiles
from uopc.lower.loops.gates import gated
from uopc.lower.loops.indices import ZERO, has_lengths, least
from uopc.lower.loops.nests import LoopNest
from uopc.lower.passes import Told

# With fewer rows, columns or terms than this, an element is not used often enough to be staged.
_MIN_SIDE: Final = 4
# One accumulator takes at most this many terms. A longer sum is a sum of parts.
_MAX_TERMS: Final = 4096
_PART_TERMS: Final = 1024


class _Operand(NamedTuple):
    value: UOp
    side: Span  # the axes that it alone uses


def tiled_contraction(nest: LoopNest, team: Team, rank: int, told: Told | None) -> UOp | None:
    """The nest as an effect, if it is a contraction whose panels there is room for."""
    if len(nest.reductions) != 1 or not any(found.is_sum for found in nest.contractions):
        return None
    (reduction,), (found,) = nest.reductions, nest.contractions
    sides, terms = list(map(Span, found.free)), Span(found.summed)
    batch = Span(x for x in nest.axes if x not in found.free[0] + found.free[1])
    if reduction.dtype.itemsize < 4 or min([x.expected for x in (*sides, terms)]) < _MIN_SIDE:
        return None
    # A tensor core takes two 16-bit floats of one type, and widens them itself.
    halves = [x.source for x in found.operands if x.scale is None and x.source.dtype in HALVES]
    tensor_cores = len(halves) == 2 and halves[0].dtype is halves[1].dtype
    tensor_cores &= reduction.dtype is dtypes.f32 and has_tensor_cores(team.target)
    operands = list(map(_Operand, halves if tensor_cores else found.factors, sides))
    # Neighbouring threads have neighbouring columns, so those are what the results run along.
    left, right = sorted(operands, key=lambda x: nest.axes.index(x.side.axes[-1]))

    def cycles(tile: Tile) -> float:
        down = ceil_div(left.side.expected, tile.rows)
        along = ceil_div(right.side.expected, tile.columns)
        return ceil_div(batch.expected * down * along, team.processors) * tile.cycles

    choices = tiles(left.value.dtype, terms.expected, tensor_cores=tensor_cores)
    ranked = sorted([x for x in choices if _shared_bytes(x) <= team.room], key=cycles)
    if not ranked:
        return None

    def in_words(tile: Tile) -> str:
        cores = " on tensor cores" * tensor_cores
        return f"tiles of {tile.rows} × {tile.columns}, {tile.depth} terms a step{cores}"

    if told is not None:
        told([(cycles(tile), in_words(tile)) for tile in ranked])
    tile = ranked[: rank + 1][-1]
    team.notes.append(in_words(tile))
    sizes = (batch, 1), (left.side, tile.rows), (right.side, tile.columns)
    chunks = [team.chunks(span.steps(each)) for span, each in sizes]
    matrix, top, start = batch.at(chunks[0]), chunks[1] * tile.rows, chunks[2] * tile.columns
    feeds = [
        _Feed(nest, team, tile, operand, terms, matrix, first, length, chunks)
        for operand, first, length in ((left, top, tile.rows), (right, start, tile.columns))
    ]
    totals = _summed(team, tile, feeds, reduction.dtype, chunks)
    own = tile.results(team)
    point = matrix | left.side.at(top + own.row) | right.side.at(start + own.column)
    stores = point.stores(nest, {reduction: totals.index(own.accumulator.node()).load()})
    is_one_step = terms.steps(tile.depth).high <= 1  # A loop of steps ends with a barrier.
    return team.finished(stores.end(*own.loops), chunks, uses_shared=is_one_step)


def _shared_bytes(tile: Tile) -> int:
    sides = (tile.rows, tile.columns)
    sizes = [max(tile.layout(side, along)[0] for along in (False, True)) for side in sides]
    return sum([size * tile.dtype.itemsize + ACCESS_BYTES for size in sizes])


def _summed(team: Team, tile: Tile, feeds: list[_Feed], dtype: DType, chunks: list[Linear]) -> UOp:
    """A thread's accumulators, once every term is in them."""

    def cleared(*anew: Linear) -> UOp:
        memory = team.registers(dtype, tile.accumulators, *chunks, *anew)
        each = team.loop(tile.accumulators)
        return memory.after(memory.index(each.node()).store(0).end(*ranges(each)))

    terms = feeds[0].terms
    is_long = dtype.is_float and terms.count.high > _MAX_TERMS
    firsts = [feed.fetch(ZERO) for feed in feeds]
    part = team.loop(terms.steps(_PART_TERMS) if is_long else 1, AxisType.REDUCE)
    steps = _PART_TERMS // tile.depth
    totals = cleared(part)
    count = ZERO + steps if is_long else terms.steps(tile.depth)
    if is_long and any(map(has_lengths, terms.axes)):  # There may be far less than one part.
        count = least(count, terms.steps(tile.depth) - part * steps)
    step = team.loop(count, AxisType.REDUCE)
    filled = barrier(*[x.fill(first, *ranges(part, step)) for x, first in zip(feeds, firsts)])
    panels = [feed.panel._replace(memory=feed.panel.memory.after(filled)) for feed in feeds]
    done = tile.multiply(team, panels, totals.after(*ranges(step)))
    if ranges(step):
        fetched = sink(*[feed.fetch(part * steps + step + 1, filled) for feed in feeds])
        done = barrier(fetched, done).end(*ranges(step))
    if not is_long:
        return totals.after(done)
    whole, each = cleared(), team.loop(tile.accumulators)
    cell = whole.after(*ranges(part)).index(each.node())
    more = totals.after(done).index(each.node())
    return whole.after(cell.store(cell.load() + more.load()).end(*ranges(part, each)))


class _Feed:
    """Brings one operand into its panel. Neighbouring threads read neighbouring elements."""

    def __init__(
        self,
        nest: LoopNest,
        team: Team,
        tile: Tile,
        operand: _Operand,
        terms: Span,
        matrix: Point,
        first: Linear,
        length: int,
        chunks: list[Linear],
    ) -> None:
        self.team, self.operand, self.terms, self.matrix = team, operand, terms, matrix
        self.first, self.length, self.depth = first, length, tile.depth
        loads = loads_of(nest, operand.value)
        axes = operand.side.axes[-1], terms.axes[-1]
        strides = [stride_of(nest, loads, axis) for axis in axes]
        self.along_terms = strides[1] < strides[0]
        self.lanes = lanes_for(axes[self.along_terms], loads) if min(strides) == 1 else 1
        self.lanes = min(self.lanes, max(length * tile.depth // THREADS, 1))
        self.rounds = ceil_div(length * tile.depth, THREADS * self.lanes)
        size, *layout = tile.layout(length, self.along_terms)
        self.panel = Panel(team.shared(tile.dtype, size, *chunks), *layout)
        self.held = team.registers(tile.dtype, self.rounds * self.lanes, *chunks)

    def _elements(self) -> tuple[list[UOp], UOp, Linear, Linear, UOp]:
        """Loops over a thread's elements: each one's register, side and term, and if it exists."""
        turn, lane = self.team.loop(self.rounds), self.team.loop(self.lanes)
        item = turn * THREADS + self.team.thread
        fast, slow = (self.depth, self.length)[:: 1 if self.along_terms else -1]
        runs = fast // self.lanes
        if self.lanes > 1 and self.along_terms != (self.panel.depth_stride == 1):
            # The panel runs the other way. Two runs fill a sector, and more would share a bank.
            pair = min(runs, 2)
            run, line = item // (pair * slow) * pair + item % pair, item // pair % slow
        else:
            run, line = item % runs, item // runs
        side, term = (line, run * self.lanes + lane)[:: 1 if self.along_terms else -1]
        register = (turn * self.lanes + lane).node()
        return ranges(turn, lane), register, side, term, item.below(runs * slow)

    def fetch(self, step: Linear, *after: UOp) -> UOp:
        """Compute the thread's part of a step's panel, into registers."""
        loops, register, side, term, _ = self._elements()
        at = self.terms.at(step * self.depth + term)
        point = self.matrix | self.operand.side.at(self.first + side) | at
        value = zero_unless(at.inside, point.value(self.operand.value))
        return self.held.after(*after).index(register).store(value).end(*loops)

    def fill(self, *after: UOp) -> UOp:
        """Move what was fetched last to the panel."""
        loops, register, side, term, exists = self._elements()
        value = self.held.after(*after).index(register).load()
        return gated(self.panel.at(side, term).store(value), exists).end(*loops)
