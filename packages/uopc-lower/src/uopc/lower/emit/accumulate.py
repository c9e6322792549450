"""Give every STAGE and REDUCE over ranges its scratch memory, and its loops.

A STAGE of a REDUCE becomes one accumulator for each staged element. The loops of both nest by their
`idx`, so a tile of accumulators can lie inside the loop that sums. Afterwards each END closes one
RANGE, and the only REDUCE left is one over the lanes of a vector.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from uopc.ir import AxisType, Ops, UOp
from uopc.ir.analysis import Linear, open_ranges
from uopc.ir.sizes import Size, capacity
from uopc.lower.graph.contraction import loop_contraction
from uopc.lower.graph.prepare import identity
from uopc.lower.loops.indices import INDEX, ZERO, by_depth, nested, volume
from uopc.lower.passes import Sources, free_slots, rebuild


def accumulate(program: UOp, *, fma: bool) -> UOp:
    """The program with ALLOCs in place of STAGE and REDUCE. With `fma`, dot products are fused."""
    scopes = open_ranges(program)
    slots = free_slots(scopes)
    staged = {node.src[0] for node in scopes if node.op is Ops.STAGE}
    used = {source for node in scopes if node.op is not Ops.STAGE for source in node.src}
    new: dict[UOp, UOp] = {}

    def scratch(node: UOp) -> UOp:
        """The memory that holds a STAGE or a REDUCE, once it has been computed."""
        value, tile = (node.src[0], node.src[1:]) if node.op is Ops.STAGE else (node, ())
        tile = tuple([new[loop] for loop in tile])
        memory = UOp.alloc(next(slots), node.dtype, volume(tile))
        anew = memory.after(*by_depth(new[loop] for loop in scopes[node]))
        at = _flat(tile, node.shape)
        if not _accumulates(value):
            return memory.after(_closed(anew.index(at).store(new[value]), tile))
        summed = [new[loop] for loop in value.src[1:]]
        start = _closed(anew.index(at).store(identity(value.arg.op, node.dtype)), tile)
        cell = memory.after(start, *summed).index(at)
        return memory.after(_closed(cell.store(combined(value, cell.load())), (*tile, *summed)))

    def combined(reduction: UOp, total: UOp) -> UOp:
        """The total with one more term."""
        found = loop_contraction(reduction, scopes)
        dot = found and found.dot
        if found is None or not found.is_sum or not (dot or (fma and reduction.dtype.is_float)):
            return total.apply(reduction.arg.op, new[reduction.src[0]])
        operands = (*[new[factor] for factor in found.factors], total)
        fused = UOp(Ops.DOT, operands, dot) if dot else UOp(Ops.FMA, operands)
        return fused if found.mask is None else new[found.mask].where(fused, total)

    def accumulated(node: UOp, src: Sources) -> UOp | None:
        if node.op is Ops.STAGE:
            return scratch(node)
        if node.op is Ops.ALLOC:
            return node.replace(arg=node.arg._replace(size=capacity(node.arg.size)))
        if _accumulates(node):
            only_staged = node in staged and node not in used
            return node if only_staged else scratch(node).index(ZERO.node()).load()
        if node.op is Ops.INDEX and node.src[0].op is Ops.STAGE:
            return src[0].index(_flat(src[1:], node.src[0].shape)).load()
        return _closed(src[0], src[1:]) if node.op is Ops.END else None

    return rebuild(scopes, accumulated, new)[program]


def _accumulates(node: UOp) -> bool:
    if node.op is not Ops.REDUCE or len(node.src) == 1:
        return False
    return len(node.src) > 2 or node.src[1].arg.kind is not AxisType.VECTOR


def _flat(indices: Sequence[UOp], shape: Sequence[Size]) -> UOp:
    total = ZERO
    for index, length in zip(indices, shape, strict=True):
        total = total * length + Linear.of(index.cast(INDEX))
    return total.node()


def _closed(effect: UOp, loops: Iterable[UOp]) -> UOp:
    return nested(effect, by_depth(loops))
