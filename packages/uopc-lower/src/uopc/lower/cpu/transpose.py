"""Read or write across the rows of an array by transposing square blocks of it in registers.

A vector whose lanes lie a row apart is moved one element at a time. If a loop around it walks
along those rows, a block of its passes can share whole-vector accesses and a few shuffles.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from uopc.ir import AxisType, Ops, UOp, dtypes, sink
from uopc.ir.analysis import Linear, open_ranges
from uopc.lower.costs import lanes_for
from uopc.lower.emit.vectors import shuffle
from uopc.lower.loops.indices import ZERO, by_depth, counter, extent, least, nested, strides
from uopc.lower.loops.rebind import rebind
from uopc.lower.passes import Sources, free_slots, rebuild


def transposes(
    access: UOp, moves: Mapping[UOp, float | None], lane: UOp, walk: UOp, lanes: int
) -> bool:
    """Whether an access with these strides goes by blocks, in a loop over `walk` around `lane`."""
    is_across = moves.get(walk) == 1 and abs(moves.get(lane) or 0) > 2
    return is_across and access.src[0].dtype is not dtypes.bool and 2 * extent(walk) > lanes >= 4


def transpose(program: UOp) -> UOp:
    """A generated program, in which each END closes one RANGE, with such accesses replaced."""
    nodes = program.toposort()
    slots = free_slots(nodes)
    if not any(_lies_across(node) for node in nodes if node.op in (Ops.LOAD, Ops.STORE)):
        return program

    def transposed(node: UOp, src: Sources) -> UOp | None:
        is_loop = node.op is Ops.END and node.src[1].arg.kind is AxisType.LOOP
        if not is_loop or (loops := _Map.of(node.replace(src=src))) is None:
            return None
        swapped = _with_lanes_swapped(loops, slots)
        return _in_blocks(loops, slots) if swapped is None else swapped

    return rebuild(nodes, transposed)[program]


def _lies_across(access: UOp) -> bool:
    """Whether some loop moves an access along its rows, while its lanes lie across them."""
    moves = strides(access.src[0].src[1]) if access.src[0].op is Ops.INDEX else {}
    lanes = [x for x in moves if x.arg.kind is AxisType.VECTOR]
    return any(transposes(access, moves, lane, x, 4) for lane in lanes for x in moves)


class _Map(NamedTuple):
    """Stores in the loops `walk`, `between` and `lane`, and the nodes inside those."""

    body: UOp
    walk: UOp
    between: list[UOp]
    lane: UOp
    inside: dict[UOp, frozenset[UOp]]

    @staticmethod
    def of(end: UOp) -> _Map | None:
        """The loop as a map, if its passes and those of the loops inside can run in any order."""
        (body, walk), inner = end.src, list[UOp]()
        while body.op is Ops.END and body.src[1].arg.kind is not AxisType.REDUCE:
            inner.append(body.src[1])
            body = body.src[0]
        if not inner or inner[-1].arg.kind is not AxisType.VECTOR:
            return None
        *between, lane = inner
        scopes = open_ranges(body)
        looping = (Ops.END, Ops.RANGE, Ops.AFTER)
        if any(x.op in looping and walk in scopes[x] and x is not walk for x in scopes):
            return None
        # The loops that fill scratch memory may use the same RANGEs, and must stay as they are.
        reached = {body}
        for node in reversed(scopes):
            if node in reached and not scopes[node].isdisjoint((walk, lane)):
                reached.update(node.src)
        inside = {x: ranges for x, ranges in scopes.items() if x in reached}
        return _Map(body, walk, between, lane, inside)

    def accesses(self, op: Ops) -> dict[UOp, dict[UOp, float | None]]:
        return {x: strides(x.src[0].src[1]) for x in self.inside if x.op is op}

    def blocks(self, length: int) -> tuple[Linear, Linear, list[UOp]]:
        """Where a block of the walk starts, how much is left, and the loop over blocks if any."""
        count = Linear.of(self.walk.src[0])
        blocks = counter(((count + (length - 1)) // length).node(), self.lane.arg.idx)
        start = Linear.of(blocks) * length if extent(blocks) > 1 else ZERO
        return start, count - start, [blocks] * (extent(blocks) > 1)


def _with_lanes_swapped(loops: _Map, slots: Iterator[int]) -> UOp | None:
    """The map with vectors along its walk, if that makes its stores adjacent."""
    walk, lane, idx = loops.walk, loops.lane, loops.lane.arg.idx
    lanes = lanes_for(extent(walk), extent(lane))
    stores = loops.accesses(Ops.STORE).items()
    if not all(transposes(x, moves, lane, walk, lanes) for x, moves in stores):
        return None
    start, left, blocks = loops.blocks(lanes)
    row, column = counter(extent(lane), idx + 1), counter(lanes, idx + 2, AxisType.VECTOR)
    replacements = {walk: (start + Linear.of(column)).node(), lane: row}
    gates = {walk: (Linear.of(column) - left).below(0)}
    end = rebind(loops.inside, replacements, gates)[loops.body].end(column).end(row)
    if (swapped := _Map.of(end)) and (in_blocks := _in_blocks(swapped, slots)) is not None:
        end = in_blocks
    return nested(end, [*loops.between, *blocks])


def _in_blocks(loops: _Map, slots: Iterator[int]) -> UOp | None:
    """The map with its walk innermost and in blocks, if it has loads to transpose."""
    walk, lane, idx, lanes = loops.walk, loops.lane, loops.lane.arg.idx, extent(loops.lane)
    found = loops.accesses(Ops.LOAD).items()
    loads = [x for x, moves in found if transposes(x, moves, lane, walk, lanes)]
    if not loads:
        return None
    start, left, blocks = loops.blocks(lanes)
    within = counter(least(ZERO + lanes, left).node(), idx + 1)
    row, column = counter(lanes, idx + 1, AxisType.UPCAST), counter(lanes, idx + 2, AxisType.VECTOR)
    along = {walk: (start + Linear.of(column)).node(), lane: row}
    swapped = rebind(loops.inside, along, {walk: (Linear.of(column) - left).below(0)})
    replacements = {walk: (start + Linear.of(within)).node(), lane: column}
    for load in loads:
        around = by_depth((loops.inside[load] - {walk, lane}).union(blocks))
        turned = _turned(swapped[load], row, column, around, slots)
        replacements[load] = turned.index(_element(within, column)).load()
    body = rebind(loops.inside, replacements)[loops.body]
    return nested(body, [*loops.between, *blocks, within, column])


def _element(row: UOp, column: UOp) -> UOp:
    return (Linear.of(row) * extent(column) + Linear.of(column)).node()


def _turned(value: UOp, row: UOp, column: UOp, around: Sequence[UOp], slots: Iterator[int]) -> UOp:
    """Scratch memory with the transpose of a block. Each step swaps a bit of the row and column."""
    lanes = extent(column)
    memory = UOp.alloc(next(slots), value.dtype, lanes * lanes)
    filling = memory.after(*around).index(_element(row, column)).store(value)
    done = memory.after(filling.end(column).end(row))
    for bit in [1 << n for n in range(lanes.bit_length() - 1)]:
        high = counter(lanes // bit // 2, row.arg.idx, AxisType.UPCAST)
        low = counter(bit, column.arg.idx, AxisType.UPCAST)
        loops = [loop for loop in (high, low) if extent(loop) > 1]
        first = sum([Linear.of(x) * (1 if x is low else 2 * bit) for x in loops], ZERO)
        pair = [done.reshape((lanes, lanes)).index((first + step).node()) for step in (0, bit)]
        vectors = [address.load() for address in pair]
        picks = [lanes + (at ^ bit) if at & bit else at for at in range(lanes)]
        effect = sink(
            pair[0].store(shuffle(vectors, picks)),
            pair[1].store(shuffle(vectors, [pick + bit for pick in picks])),
        )
        done = memory.after(nested(effect, loops))
    return done
