"""PyTorch's fused attention and its gradient, from which lowering makes fused kernels again.

Queries are (batch, heads, L, E), and keys and values (batch, fewer heads, S, E). The gradient
computes the weights anew from the logarithm of each row's total, so none are stored in between.
"""

from __future__ import annotations

import math
from typing import Any

from uopc.ir import Ops, UOp
from uopc.pytorch.operators.registry import Call, Operand, Unsupported, filled, operator, widened
from uopc.tensor.ops.alignment import rearranged
from uopc.tensor.ops.axes import positions, reduced
from uopc.tensor.ops.normalization import safe_exponentials
from uopc.tensor.ops.pieces import repeat_interleave
from uopc.tensor.ops.products import matrix_product


def _product(a: UOp, b: UOp) -> UOp:
    return matrix_product("attention", a, b, a.dtype)


def _turned(x: UOp) -> UOp:
    return x.permute(0, 1, 3, 2)


def _for_each_head(x: UOp, q: UOp) -> UOp:
    return x if x.shape[1] == q.shape[1] else repeat_interleave(x, q.shape[1] // x.shape[1], 1)


def _scaled(x: UOp, q: UOp, scale: Operand | None) -> UOp:
    return x * filled(int(q.shape[-1]) ** -0.5 if scale is None else scale, x.dtype, x.shape)


def _scores(q: UOp, k: UOp, p: float, causal: bool, mask: UOp | None, scale: Operand | None) -> UOp:
    if p != 0 or not (mask is None or mask.dtype.is_float):
        raise Unsupported("PyTorch's own kernel takes neither dropout nor a mask of bools")
    scores = _scaled(_product(q, _turned(_for_each_head(k, q))), q, scale)
    if mask is not None:
        scores += filled(mask, scores.dtype, scores.shape)
    if causal:
        is_future = positions(scores.shape[2:], 0) < positions(scores.shape[2:], 1)
        scores = is_future.expand(scores.shape).where(-math.inf, scores)
    return scores


@operator("_scaled_dot_product_flash_attention_for_cpu")
def attention(call: Call, q: UOp, k: UOp, v: UOp, *settings: Any) -> list[UOp]:
    powers, top, total = safe_exponentials(_scores(q, k, *settings), (3,))
    weights = powers * total.apply(Ops.RECIP).expand(powers.shape)
    log_total = top + total.apply(Ops.LOG)
    return [_product(weights, _for_each_head(v, q)), log_total.reshape(log_total.shape[:3])]


@operator("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    call: Call, grad: UOp, q: UOp, k: UOp, v: UOp, result: UOp, log_total: UOp, *settings: Any
) -> list[UOp]:
    def shared(x: UOp, like: UOp) -> UOp:
        """The sum over the query heads that share each head of keys or values."""
        groups = (*like.shape[:2], x.shape[1] // like.shape[1], *like.shape[2:])
        return reduced(rearranged(x, groups), Ops.ADD, (2,)).reshape(like.shape)

    scores = _scores(q, k, *settings)
    log_total = filled(log_total.reshape((*log_total.shape, 1)), scores.dtype, scores.shape)
    weights = (scores - log_total).apply(Ops.EXP)
    grad = filled(grad, grad.dtype, result.shape)
    expected = reduced(widened(grad) * widened(result), Ops.ADD, (3,))
    of_weights = _product(grad, _turned(_for_each_head(v, q)))
    of_weights, expected = (filled(x, scores.dtype, scores.shape) for x in (of_weights, expected))
    of_scores = _scaled(weights * (of_weights - expected), q, settings[-1])
    return [
        _product(of_scores, _for_each_head(k, q)),
        shared(_product(_turned(of_scores), q), k),
        shared(_product(_turned(weights), grad), v),
    ]
