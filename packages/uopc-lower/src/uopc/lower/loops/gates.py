"""Gates: the conditions under which a LOAD or a STORE happens."""

from __future__ import annotations

from typing import Final

from uopc.ir import Ops, UOp
from uopc.ir.analysis import Linear
from uopc.ir.sizes import Size

TRUE: Final = UOp.const(True)
FALSE: Final = UOp.const(False)


def both(a: UOp, b: UOp) -> UOp:
    """The conjunction of two gates."""
    if a is TRUE or b is FALSE or a is b:
        return b
    return a if b is TRUE or a is FALSE else a & b


def in_range(position: Linear, length: Size) -> UOp:
    """The gate for 0 <= position < length."""
    return both((position * -1).below(1), position.below(length))


def gate_of(access: UOp) -> UOp:
    """The gate of a LOAD or a STORE."""
    count = 1 if access.op is Ops.LOAD else 2
    return access.src[count] if len(access.src) > count else TRUE


def gated(access: UOp, gate: UOp) -> UOp:
    """A LOAD or a STORE with this gate in place of its own."""
    if gate is FALSE and access.op is Ops.LOAD:
        return access.const_like(0)
    kept = access.src[: 1 if access.op is Ops.LOAD else 2]
    return access.replace(src=kept if gate is TRUE else (*kept, gate))
