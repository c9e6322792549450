"""A WMMA of vectors multiplies the fragments that a warp holds, so only a GPU can compute it."""

from uopc.ir.errors import UOpError
from uopc.ir.node import UOp
from uopc.ir.ops import Ops


def require_matrices(node: UOp, who: str) -> None:
    """Refuse a WMMA of fragments."""
    if node.op is Ops.WMMA and len(node.shape) == 1:
        raise UOpError(f"{who}: a WMMA of fragments belongs in a loop program for a GPU")
