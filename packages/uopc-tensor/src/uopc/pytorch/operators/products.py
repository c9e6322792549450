"""Matrix products. 16-bit floats are summed in f32, and integers wrap around in their own width."""

from __future__ import annotations

from uopc.ir import Ops, UOp
from uopc.pytorch.operators.registry import Call, Operand, filled, operator
from uopc.tensor.ops.products import matrix_product


@operator("mm.default", "bmm.default", "mv", "dot", "vdot", "_int_mm")
def matmul(call: Call, a: UOp, b: UOp) -> UOp:
    return matrix_product("matmul", a, b, call.dtype).cast(call.wide)


def _scaled_sum(call: Call, x: UOp, product: UOp, beta: Operand, alpha: Operand) -> UOp:
    """beta * x + alpha * product. With a beta of 0, not even a NaN of `x` counts."""
    product = filled(product, call.wide, call.shape)
    product = product if alpha == 1 else product * call.operand(alpha)
    if beta == 0:
        return product
    if beta == 1:
        return product + call.operand(x)
    return call.operand(beta).eq(0).where(product, product + call.operand(x) * call.operand(beta))


@operator("addmm.default", "addmv", "baddbmm.default")
def addmm(call: Call, x: UOp, a: UOp, b: UOp, beta: Operand, alpha: Operand) -> UOp:
    return _scaled_sum(call, x, matmul(call, a, b), beta, alpha)


@operator("addbmm")
def addbmm(call: Call, x: UOp, a: UOp, b: UOp, beta: Operand, alpha: Operand) -> UOp:
    product = matmul(call, a, b).permute(1, 2, 0).reduce(Ops.ADD, 1)
    return _scaled_sum(call, x, product, beta, alpha)
