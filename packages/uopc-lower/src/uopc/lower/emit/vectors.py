"""How a loop program spells its vectors: shuffles, broadcasts and masks of leading lanes."""

from __future__ import annotations

from collections.abc import Sequence

from uopc.ir import Ops, UOp


def shuffle(sources: Sequence[UOp], picks: Sequence[int]) -> UOp:
    """The chosen lanes of one vector, or of two equal ones laid end to end."""
    whole = sources[0] if len(sources) == 1 else UOp(Ops.CAT, sources, 0)
    return whole.index(UOp(Ops.STACK, [UOp.const(pick) for pick in picks]))


def broadcast_scalar(node: UOp) -> UOp | None:
    """The scalar that a vector repeats in every lane, if it is written as such."""
    while node.op in (Ops.EXPAND, Ops.RESHAPE):
        node = node.src[0]
    return None if node.shape else node


def prefix_count(mask: UOp) -> UOp | None:
    """n, for a mask that keeps the lanes below n."""
    is_prefix = mask.op is Ops.CMPLT and mask.src[0].op is Ops.ARANGE
    return broadcast_scalar(mask.src[1]) if is_prefix else None


def is_suffix(mask: UOp) -> bool:
    """Whether a mask keeps the lanes from some lane on, being `n - lane < m`."""
    if mask.op is not Ops.CMPLT or mask.src[0].op is not Ops.ADD:
        return False
    parts = [x for x in (*mask.src[0].src, mask.src[1]) if broadcast_scalar(x) is None]
    return parts == [UOp.arange(mask.shape[0]) * -1]
