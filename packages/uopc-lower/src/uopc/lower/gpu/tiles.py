"""How the threads of a block multiply two panels in shared memory into a tile of accumulators.

There are two ways: each thread multiplies and adds on its own, or each warp uses a tensor core.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final, NamedTuple

from uopc.ir import DType, Ops, UOp
from uopc.ir.analysis import Linear
from uopc.lower.gpu.launch import load_matrices
from uopc.lower.gpu.limits import ACCESS_BYTES, THREADS, WARP
from uopc.lower.gpu.teams import Team, ranges

_SIDES: Final = (8, 16, 32, 64, 128)
_MAX_ACCUMULATOR_BYTES: Final = 256  # A quarter of a thread's registers.
# The time that a thread takes to bring one element into a panel, in multiply-adds.
_FILL: Final = 6


class Panel(NamedTuple):
    """An operand in shared memory: the rows or the columns of a tile, by a few of their terms."""

    memory: UOp
    side_stride: int
    depth_stride: int

    def at(self, side: Linear, depth: Linear) -> UOp:
        return self.memory.index((side * self.side_stride + depth * self.depth_stride).node())


class Results(NamedTuple):
    """For each pass of `loops`, an accumulator of the thread and its place in the tile."""

    loops: list[UOp]
    accumulator: Linear
    row: Linear
    column: Linear


@dataclass(frozen=True)
class Tile:
    """`rows` by `columns` results, of threads `across` to a row, from panels `depth` deep."""

    dtype: DType  # of the panels
    rows: int
    columns: int
    depth: int
    across: int

    @property
    def accumulators(self) -> int:
        return self.rows * self.columns // THREADS

    @property
    def cycles(self) -> float:
        """Roughly what one term of the whole tile costs."""
        loads = self.rows * self.across // THREADS + self.columns // self.across
        return self.accumulators + loads + _FILL * (self.rows + self.columns) / THREADS + 2

    def layout(self, side: int, along_terms: bool) -> tuple[int, int, int]:
        """A panel's size and its two strides. The padding spreads its rows over the banks."""
        pitch = side + ACCESS_BYTES // self.dtype.itemsize
        return pitch * self.depth, 1, pitch

    def _own(self, team: Team, side: int, threads: int, position: Linear) -> Results:
        """A thread's elements of one side, as `row`. It has runs of them, each a single load."""
        count = side // threads
        lanes = min(count, ACCESS_BYTES // self.dtype.itemsize)
        run, lane = team.loop(count // lanes), team.loop(lanes)
        place = (run * threads + position) * lanes + lane
        return Results(ranges(run, lane), run * lanes + lane, place, place)

    def _sides(self, team: Team) -> tuple[Results, Results]:
        down = self._own(team, self.rows, THREADS // self.across, team.thread // self.across)
        return down, self._own(team, self.columns, self.across, team.thread % self.across)

    def results(self, team: Team) -> Results:
        down, along = self._sides(team)
        number = down.accumulator * (self.columns // self.across) + along.accumulator
        return Results(down.loops + along.loops, number, down.row, along.column)

    def multiply(self, team: Team, panels: list[Panel], totals: UOp) -> UOp:
        """Add the panels' product to the accumulators."""
        term, factors = team.loop(self.depth), []
        for panel, own in zip(panels, self._sides(team), strict=True):
            held = team.registers(self.dtype, own.accumulator.high + 1, term)
            element = panel.at(own.row, term).load()
            loaded = held.index(own.accumulator.node()).store(element).end(*own.loops)
            factors.append(held.after(loaded))
        down, along = self._sides(team)
        a, b = (x.index(own.accumulator.node()).load() for x, own in zip(factors, (down, along)))
        number = down.accumulator * (self.columns // self.across) + along.accumulator
        cell = totals.after(*ranges(term)).index(number.node())
        total = UOp(Ops.FMA, (a, b, cell.load())) if self.dtype.is_float else cell.load() + a * b
        return cell.store(total).end(*ranges(term), *down.loops, *along.loops)


class TensorTile(Tile):
    """Warps stand `across` to a row, and each has some 16 × 8 results of `mma.m16n8k16`.

    The PTX ISA fixes which elements a thread holds. With g = lane / 4 and t = lane % 4, it has rows
    g and g + 8 of the left operand and of the result, column g of the right operand, the terms 2t,
    2t + 1, 2t + 8 and 2t + 9 of both operands, and columns 2t and 2t + 1 of the result.
    """

    @property
    def _fragments(self) -> tuple[int, int]:
        return self.rows * self.across * WARP // THREADS // 16, self.columns // self.across // 8

    @property
    def cycles(self) -> float:
        down, along = self._fragments
        loads = (2 * down + along) / 16
        return down * along / 2 + loads + _FILL / 2 * (self.rows + self.columns) / THREADS + 1

    def layout(self, side: int, along_terms: bool) -> tuple[int, int, int]:
        """A panel runs as its operand does, since `ldmatrix` can transpose."""
        if not along_terms:
            return super().layout(side, along_terms)
        pitch = self.depth + ACCESS_BYTES // self.dtype.itemsize
        return side * pitch, pitch, 1

    def _corner(self, team: Team) -> tuple[Linear, Linear]:
        warp, (down, along) = team.thread // WARP, self._fragments
        return warp // self.across * (16 * down), warp % self.across * (8 * along)

    def results(self, team: Team) -> Results:
        (top, left), (down, along) = self._corner(team), self._fragments
        g, t = team.thread % WARP // 4, team.thread % 4
        i, half, j, pair = map(team.loop, (down, 2, along, 2))
        number = (i * along + j) * 4 + half * 2 + pair
        row, column = top + i * 16 + half * 8 + g, left + j * 8 + t * 2 + pair
        return Results(ranges(i, half, j, pair), number, row, column)

    def multiply(self, team: Team, panels: list[Panel], totals: UOp) -> UOp:
        step, counts, fragments = team.loop(self.depth // 16), self._fragments, []
        # A square of 16 × 16 is one left fragment or two right ones. Each lane names one row of
        # one of its quarters, which are numbered in the order of the fragments' registers.
        line, first, second = team.thread % 8, team.thread // 8 % 2, team.thread // 16 % 2
        sides = zip(panels, self._corner(team), (counts[0], counts[1] // 2), strict=True)
        for (panel, start, count), quarter in zip(sides, ((first, second), (second, first))):
            held, which = team.registers(self.dtype, count * 8, step), team.loop(count)
            side, term = start + which * 16 + quarter[0] * 8, step * 16 + quarter[1] * 8
            transposed = panel.depth_stride != 1
            row = panel.at(side, term + line) if transposed else panel.at(side + line, term)
            square = load_matrices(row, transposed=transposed)
            loaded = held.index((which * 8).node()).store(square).end(*ranges(which))
            fragments.append(held.after(loaded))
        i, j = map(team.loop, counts)
        cell = totals.after(*ranges(step)).index(((i * counts[1] + j) * 4).node())
        a = UOp(Ops.LOAD, (fragments[0].index((i * 8).node()),), 8)
        b = UOp(Ops.LOAD, (fragments[1].index((j * 4).node()),), 4)
        total = UOp(Ops.WMMA, (a, b, UOp(Ops.LOAD, (cell,), 4)))
        return cell.store(total).end(*ranges(step, i, j))


def tiles(dtype: DType, terms: int, *, tensor_cores: bool) -> Iterator[Tile]:
    """Every tile that suits panels of `dtype`, for a contraction with this many terms."""
    for rows, columns, across in itertools.product(_SIDES, _SIDES, (1, 2, 4, 8, 16, 32)):
        if tensor_cores:
            down = THREADS // WARP // across
            if down and rows >= 16 * down and columns >= 16 * across:
                depth = 16 if terms <= 16 else 32 if terms <= 256 else 64
                yield TensorTile(dtype, rows, columns, depth, across)
        elif columns >= across >= 8 and rows * across >= THREADS:
            nbytes = rows * columns // THREADS * max(dtype.itemsize, 4)
            if nbytes <= _MAX_ACCUMULATOR_BYTES:
                shallow = terms <= 8 or nbytes == _MAX_ACCUMULATOR_BYTES
                yield Tile(dtype, rows, columns, 8 if shallow else 16, across)
