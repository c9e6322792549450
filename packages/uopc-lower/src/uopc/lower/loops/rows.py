"""Run the nests of a kernel on a block of rows at a time, as both CPUs and GPUs do.

What passes between the nests lies in scratch memory that holds one block.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from uopc.ir import Ops, UOp
from uopc.ir.analysis import Linear
from uopc.lower.loops.indices import ZERO, least, length_of
from uopc.lower.loops.nests import LoopNest, RowKernel
from uopc.lower.loops.rebind import rebind
from uopc.lower.passes import Sources


def in_block(
    kernel: RowKernel,
    outer: dict[UOp, UOp],
    start: Linear,
    within: Linear,
    block_of: Callable[[UOp], UOp],
) -> list[LoopNest]:
    """The nests for the rows `start + within` of the last axis, which is their new first loop.

    `outer` places the other axes. `block_of` gives the memory for all rows of an ALLOC.
    """
    count, total = within.high + 1, math.prod(map(length_of, kernel.rows[-1:]))
    # A last block that would be short moves back, and skips the stores that it repeats. That is
    # unless `within` counts the rows that remain, as it must if a run-time length leaves no room.
    is_whole = all(loop.src[0].op is Ops.CONST for loop in within.terms)
    moves = is_whole and isinstance(total, int) and total % count
    row = (least(start, ZERO + (total - count)) if moves else start) + within
    positions = outer | dict.fromkeys(kernel.rows[-1:], row.node())

    def in_scratch(node: UOp, src: Sources) -> UOp | None:
        if node.op is not Ops.INDEX or src[0].op is not Ops.ALLOC:
            return None
        block = block_of(src[0])
        return block.index((within * (block.shape[0] // count) + Linear.of(src[1])).node())

    nests = []
    for nest in kernel.nests:
        body = rebind(nest.nodes, positions, rule=in_scratch)[nest.body]
        nests.append(LoopNest((*within.terms, *nest.axes), body).guarded((start - row).below(1)))
    return nests


def scratch_of(nests: Iterable[LoopNest]) -> set[UOp]:
    """The ALLOCs that the nests use."""
    return {node for nest in nests for node in nest.nodes if node.op is Ops.ALLOC}


def in_place(nests: Sequence[LoopNest]) -> list[LoopNest]:
    """Let a map overwrite the scratch memory that it is the last to read, element by element."""
    nests = list(nests)
    for position in range(len(nests)):
        nest = nests[position]
        addresses = {x.src[0] for x in nest.accesses if x.src[0].src[0].op is Ops.ALLOC}
        earlier, busy = scratch_of(nests[:position]), scratch_of(nests[position + 1 :])
        for store in () if nest.reductions else nest.body.src:
            new, index = store.src[0].src
            for old in sorted(earlier - busy, key=lambda memory: memory.arg.slot):
                alike = new not in earlier and new.op is Ops.ALLOC and new.arg[1:] == old.arg[1:]
                if alike and [x.src[1] for x in addresses if x.src[0] is old] == [index]:
                    busy.add(old)
                    nests[position:] = [
                        replace(x, body=x.body.substitute({new: old})) for x in nests[position:]
                    ]
                    break
    return nests
