"""The common activation functions and their gradients. The rest are decomposed."""

from __future__ import annotations

from uopc.ir import Ops, UOp
from uopc.pytorch.operators.registry import Call, Operand, operator, pointwise, pulled_back
from uopc.tensor.ops.activations import gelu

pointwise("relu")(lambda x: x.maximum(0))
pointwise("threshold_backward")(lambda grad, x, threshold: (x <= threshold).where(0, grad))
pointwise("hardtanh_backward")(lambda grad, x, low, high: ((x <= low) | (x >= high)).where(0, grad))
pointwise("leaky_relu")(lambda x, slope: (x > 0).where(x, x * slope))
pointwise("leaky_relu_backward")(lambda grad, x, slope, _: (x > 0).where(grad, grad * slope))
pointwise("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
pointwise("tanh_backward")(lambda grad, y: grad * (1 - y * y))
pointwise("silu")(lambda x: x * x.apply(Ops.SIGMOID))
pointwise("gelu")(gelu)


@pointwise("gelu_backward")
def gelu_backward(grad: UOp, x: UOp, approximate: str) -> UOp:
    return pulled_back(lambda x: gelu(x, approximate), grad, x)[0]


@pointwise("silu_backward")
def silu_backward(grad: UOp, x: UOp) -> UOp:
    gate = x.apply(Ops.SIGMOID)
    return grad * gate * (x * (1 - gate) + 1)


@pointwise("elu")
def elu(x: UOp, alpha: UOp, scale: UOp, input_scale: UOp) -> UOp:
    return (x > 0).where(x * scale, (x * input_scale).apply(Ops.EXPM1) * (alpha * scale))


@operator("native_dropout_backward")
def dropout_backward(call: Call, grad: UOp, kept: UOp, scale: Operand) -> UOp:
    return call.operand(grad) * (call.operand(kept) * call.operand(scale))
