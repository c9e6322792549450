"""Schedule a kernel for a GPU. One nest gets the whole grid.

Several nests run in turn on a few rows in each block, with a barrier after each. What passes
between them stays in shared memory. That gives one-kernel softmax, LayerNorm and attention.
"""

from __future__ import annotations

from typing import Final

from uopc.ir import Ops, UOp
from uopc.ir.abi import Target
from uopc.ir.linear import Linear
from uopc.lower.costs import ceil_div
from uopc.lower.gpu.limits import ACCESS_BYTES, THREADS, WARP, row_bytes
from uopc.lower.gpu.products import product
from uopc.lower.gpu.streams import stream
from uopc.lower.gpu.teams import Point, Span, Team, barrier, ranges
from uopc.lower.indices import extent
from uopc.lower.nests import LoopNest, RowKernel, chain
from uopc.lower.options import Options
from uopc.lower.schedule.rows import in_place, shares_an_operand

# With this much shared memory each, enough blocks fit a multiprocessor to keep its loads flowing.
_STREAMING_BYTES: Final = 24 << 10
# A row kernel with a product takes enough rows to use each element of its other operand often.
_PRODUCT_ROWS: Final = 32
_MIN_PRODUCT_ROWS: Final = 16


def schedule_for_gpu(kernel: RowKernel, options: Options, target: Target, rank: int = 0) -> UOp:
    """The kernel as a loop program with GLOBAL and LOCAL ranges."""
    team = Team(
        target, [*kernel.rows, *[x for nest in kernel.nests for x in (*nest.axes, *nest.nodes)]]
    )

    def scheduled(nest: LoopNest) -> UOp:
        tiled = product(nest, team) if options.opt > 0 else None
        return stream(nest, team, tuned=options.opt > 0) if tiled is None else tiled

    if len(kernel.nests) == 1:
        return scheduled(kernel.nests[0])
    nests = in_place(kernel.nests)
    passed = list({x: None for nest in nests for x in nest.nodes if x.op is Ops.ALLOC})
    outer, last = Span(kernel.rows[:-1]), Span(kernel.rows[-1:])
    count = _block_rows(kernel, target, passed)
    each = ceil_div(last.size, count)
    team.block = block = team.share(outer.size * each)
    within = team.loop(count)
    point = outer.at(block // each) | last.at(block % each * count + within)
    shared = {x: team.shared(x.dtype, count * x.shape[0]) for x in passed}
    *firsts, final = [scheduled(_in_block(nest, point, within, shared)) for nest in nests]
    return chain([*map(barrier, firsts), final]).end(*ranges(block, team.thread))


def _block_rows(kernel: RowKernel, target: Target, passed: list[UOp]) -> int:
    if not kernel.rows:
        return 1
    nbytes = sum([memory.shape[0] * memory.dtype.itemsize for memory in passed])
    widest = max([Span(nest.axes).size for nest in kernel.nests] + [x.shape[0] for x in passed])
    total, last = Span(kernel.rows).size, kernel.rows[-1]
    if any(shares_an_operand(nest, last) for nest in kernel.nests):
        wanted = _PRODUCT_ROWS if total >= _PRODUCT_ROWS * target.threads else _MIN_PRODUCT_ROWS
    else:
        # A warp for each row, or more rows if they are too short to give each thread an access.
        wanted = max(THREADS // WARP, THREADS * ACCESS_BYTES // 4 // widest)
        wanted = min(
            wanted, _STREAMING_BYTES // nbytes, max(total // target.threads, THREADS // widest)
        )
    most = max(min(wanted, row_bytes(target) // nbytes), 1)
    return min(1 << (most.bit_length() - 1), extent(last))


def _in_block(nest: LoopNest, point: Point, within: Linear, shared: dict[UOp, UOp]) -> LoopNest:
    """The nest for a block of rows, whose counter `within` is its new first axis."""
    new: dict[UOp, UOp] = {}
    for node in nest.nodes:
        src = [new.get(source, source) for source in node.src]
        if node.op is Ops.INDEX and src[0] in shared:
            src = [shared[src[0]], (within * src[0].shape[0] + Linear.of(src[1])).node()]
        new[node] = node.replace(src=src)
    return LoopNest((*ranges(within), *nest.axes), point.value(new[nest.body]))
