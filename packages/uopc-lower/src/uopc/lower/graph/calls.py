"""What the passes over a graph need to know of the loop programs that it CALLs."""

from __future__ import annotations

from uopc.ir import Ops, UOp, UOpError
from uopc.ir.analysis import memory_root


def scalars_as_buffers(program: UOp, first_slot: int) -> UOp:
    """The program with each PARAM read from a one-element BUFFER, `first_slot` slots on."""
    loads = {}
    for node in program.toposort(enter_calls=False):
        if node.op is Ops.VAR or (node.op is Ops.PARAM and node.shape):
            raise UOpError(f"lower: a loop program reads BUFFERs and scalar PARAMs, not {node!r}")
        if node.op is Ops.PARAM:
            loads[node] = UOp.buffer(first_slot + node.arg.slot, node.dtype, 1).index(0).load()
    return program.substitute(loads)


def stored_slots(program: UOp) -> set[int]:
    """The slots of the BUFFERs that a loop program writes."""
    roots = [memory_root(node) for node in program.toposort() if node.op is Ops.STORE]
    return {root.arg.slot for root in roots if root.op is Ops.BUFFER}
