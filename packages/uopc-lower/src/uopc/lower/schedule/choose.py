"""Schedule a whole kernel: pick a schedule for each nest, and loop over blocks of its rows."""

from __future__ import annotations

from typing import Final

from uopc.ir import AxisType, Ops, UOp
from uopc.ir.abi import ALIGNMENT, Target
from uopc.ir.linear import Linear
from uopc.lower.costs import ceil_div, chunk_count
from uopc.lower.indices import TRUE, ZERO, counter, extent, least, rebind
from uopc.lower.nests import LoopNest, RowKernel, chain
from uopc.lower.options import Options
from uopc.lower.schedule.apply import Counters, apply
from uopc.lower.schedule.loops import Choice, Loop, Schedule, blocked, threaded
from uopc.lower.schedule.products import product_choices
from uopc.lower.schedule.streams import stream_choices
from uopc.lower.schedule.traits import Traits

# A block has enough rows to fill vectors of their statistics, or a few register tiles of a product.
_BLOCK_ROWS: Final = 16
_PRODUCT_BLOCK_ROWS: Final = 48


def schedule(kernel: RowKernel, target: Target, options: Options) -> UOp:
    """The kernel as a loop program that may still hold STAGE, REDUCE and VECTOR ranges."""
    first = 1 + max(
        [x.arg.idx for nest in kernel.nests for x in nest.nodes if x.op is Ops.RANGE], default=-1
    )
    if options.opt == 0:
        return chain(apply(nest, plain(nest), first) for nest in kernel.nests)
    if kernel.rows:
        return _by_rows(kernel, target, first)
    threads = target.threads if len(kernel.nests) == 1 else 1
    return chain(
        apply(nest, choices(nest, target, threads)[0].schedule, first) for nest in kernel.nests
    )


def plain(nest: LoopNest) -> Schedule:
    """Scalar loops in the graph's own order. Only a long float sum is changed, into blocks."""
    loops = list(map(Loop, nest.axes))
    for reduction in nest.reductions:
        own = list(map(Loop, reduction.src[1:]))
        loops += blocked(own) if reduction.dtype.is_float and reduction.arg.op is Ops.ADD else own
    return Schedule(tuple(loops))


def choices(nest: LoopNest, target: Target, threads: int) -> list[Choice]:
    """Schedules for a nest, the one expected to be fastest first."""
    if len(nest.reductions) > 1:
        loops = threaded(plain(nest).loops, threads if threads == 1 else 4 * threads)
        return [Choice(0, Schedule(tuple(loops)))]
    traits = Traits(nest, target, threads)
    return sorted(
        [*product_choices(traits), *stream_choices(traits)], key=lambda choice: choice.cycles
    )


def _by_rows(kernel: RowKernel, target: Target, first: int) -> UOp:
    *outer, last = kernel.rows
    allocations = {x for nest in kernel.nests for x in nest.nodes if x.op is Ops.ALLOC}
    row_bytes = sum([_pitch(memory) * memory.dtype.itemsize for memory in allocations])
    contracts = any(_reuses_across(nest, last) for nest in kernel.nests)
    most = min(_BLOCK_ROWS, target.l1_bytes // 2 // row_bytes)
    if contracts:
        most = max(
            min(_PRODUCT_BLOCK_ROWS, target.l2_bytes // 2 // row_bytes), _PRODUCT_BLOCK_ROWS // 4
        )
    others = 1
    for axis in outer:
        others *= extent(axis)
    most = max(min(most, ceil_div(extent(last), ceil_div(target.threads, others))), 1)
    count = next((n for n in range(most, most * 5 // 8, -1) if extent(last) % n == 0), most)
    if contracts and extent(last) > 8 * most:
        count = most
    within = counter(count, first)

    def nests(positions: dict[UOp, UOp], start: Linear) -> list[LoopNest]:
        moved = positions | {last: (start + Linear.of(within)).node()}
        return [_in_block(nest, moved, within) for nest in kernel.nests]

    # The schedules of the nests give the work, the work gives the chunks, and those give the rows.
    sketch = Counters([*map(Loop, outer), Loop(last, count)], first + 1)
    work = sum(
        [
            choices(nest, target, 1)[0].cycles
            for nest in nests(sketch.positions, Linear.of(sketch.positions[last]))
        ]
    )
    chunks = chunk_count(work * others * ceil_div(extent(last), count), target.threads)
    loops = threaded([*map(Loop, outer), Loop(last, count)], chunks)
    rows = Counters(loops, first + 1)
    nominal = Linear.of(rows.positions[last])
    start = least(nominal, ZERO + (extent(last) - count)) if extent(last) % count else nominal
    is_new = (nominal - start - Linear.of(within)).below(1) if start is not nominal else TRUE
    effects = [
        apply(guarded, choices(guarded, target, 1)[0].schedule, first + 1 + len(loops))
        for nest in nests(rows.positions, start)
        for guarded in [nest.guarded(is_new)]
    ]
    return chain(effects).end(*rows.where([True] * len(loops)))


def _reuses_across(nest: LoopNest, rows: UOp) -> bool:
    """Whether the nest sums a product, with an operand that all rows share."""
    terms = [x.src[0] for x in nest.reductions if x.src[0].op is Ops.MUL]
    loads = [x for term in terms for x in term.toposort() if x.op is Ops.LOAD]
    shared = [x for x in loads if x.src[0].src[0].op is Ops.BUFFER and rows not in nest.accesses[x]]
    return any(set(nest.axes) & nest.accesses[x].keys() for x in shared)


def _pitch(memory: UOp) -> int:
    """The distance between rows of scratch memory: whole cache lines, and not a whole page."""
    length, line = memory.shape[0], ALIGNMENT // memory.dtype.itemsize
    if length < line:
        return length
    lines = ceil_div(length, line)
    return (lines + (lines % 16 == 0)) * line


def _in_block(nest: LoopNest, positions: dict[UOp, UOp], within: UOp) -> LoopNest:
    """The nest for a block of rows, whose loop `within` is its new first axis."""
    row = Linear.of(within)
    new = dict(positions)
    done = 0
    for at, node in enumerate(nest.nodes):
        if node.op is Ops.INDEX and node.src[0].op is Ops.ALLOC:
            new, done = rebind(nest.nodes[done:at], new), at
            memory, index = node.src[0], Linear.of(new.get(node.src[1], node.src[1]))
            block = UOp.alloc(memory.arg.slot, memory.dtype, _pitch(memory) * extent(within))
            new[node] = block.index((row * _pitch(memory) + index).node())
    body = rebind(nest.nodes[done:], new).get(nest.body, nest.body)
    return LoopNest((within, *nest.axes) if extent(within) > 1 else nest.axes, body)
