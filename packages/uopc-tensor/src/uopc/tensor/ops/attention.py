"""Scaled dot-product attention, as two products around a softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self

from uopc.ir import Ops, Shape, UOp
from uopc.ir.sizes import Size
from uopc.tensor.ops.alignment import (
    broadcast_shape,
    broadcastable,
    float_dtype,
    same_shape,
    stretched,
)
from uopc.tensor.ops.arguments import described, given, probability, real
from uopc.tensor.ops.axes import moved, positions, reduced
from uopc.tensor.ops.base import Operand, TensorBase
from uopc.tensor.ops.normalization import safe_exponentials, softmax
from uopc.tensor.ops.pieces import repeat_interleave
from uopc.tensor.ops.products import matrix_product
from uopc.tensor.ops.randomness import dropout

_NAME = "scaled_dot_product_attention"


def _shared_heads(x: UOp, heads: Size) -> UOp:
    """Keys or values with each head repeated for its group of query heads."""
    if not (own := x.shape[-3]) or heads % own:
        raise ValueError(f"{_NAME}: {heads} query heads do not share the {own} of {x.shape} evenly")
    return repeat_interleave(x, heads // own, -3)


def _operands(q: UOp, k: UOp, v: UOp, grouped: bool) -> tuple[UOp, UOp]:
    """The keys and the values, once they are known to suit the queries."""
    rank = min(len(x.shape) for x in (q, k, v))
    if rank < 2 + grouped or not same_shape(k.shape[-2:], (v.shape[-2], q.shape[-1])):
        wanted = "(..., L, E), (..., S, E) and (..., S, V)"
        raise ValueError(f"{_NAME}: needs {wanted}, got {q.shape}, {k.shape} and {v.shape}")
    if grouped:
        k, v = _shared_heads(k, q.shape[-3]), _shared_heads(v, q.shape[-3])
    broadcast_shape(_NAME, q.shape[:-2], k.shape[:-2], v.shape[:-2])
    return k, v


def _future(shape: Shape) -> UOp:
    """Where the key comes after the query."""
    return (positions(shape[-2:], 0) < positions(shape[-2:], 1)).expand(shape)


def _masked(scores: UOp, mask: UOp) -> UOp:
    if mask.dtype.is_int:
        raise TypeError(f"{_NAME}: the mask must be bool or float, got {described(mask)}")
    mask = broadcastable(_NAME, mask, scores.shape)
    if mask.dtype.is_float:
        return scores + mask.cast(scores.dtype).expand(scores.shape)
    return mask.expand(scores.shape).where(scores, -math.inf)


def _attention(
    q: UOp,
    k: UOp,
    v: UOp,
    scale: UOp,
    *masks: UOp,
    causal: bool,
    grouped: bool,
    thinned: Callable[[UOp], UOp] | None = None,
) -> UOp:
    k, v = _operands(q, k, v, grouped)
    dtype, rank = float_dtype(q, k, v), len(k.shape)
    scores = matrix_product(_NAME, q, moved(k, rank - 1, rank - 2), dtype)
    scores = scores * scale.cast(scores.dtype).expand(scores.shape)
    if masks:
        scores = _masked(scores, masks[0])
    if causal:
        scores = _future(scores.shape).where(-math.inf, scores)
    last, sees = len(scores.shape) - 1, None
    if masks and 0 not in scores.shape:
        powers, _, total = safe_exponentials(scores, (last,))
        weights = powers * total.apply(Ops.RECIP).expand(scores.shape)
        sees = reduced(powers, Ops.ADD, (last,)).ne(0)
    else:
        weights = softmax(scores, (last,))
    result = matrix_product(_NAME, thinned(weights) if thinned else weights, v, dtype).cast(dtype)
    return result if sees is None else stretched(_NAME, sees, result.shape).where(result, 0)


def _attention_with_dropout(key: UOp, p: UOp, *operands: UOp, **static: Any) -> UOp:
    return _attention(*operands, thinned=lambda x: dropout(key, x, p), **static)


class Attention(TensorBase):
    """Attention, called on the queries."""

    __slots__ = ()

    def scaled_dot_product_attention(
        self,
        key: Operand,
        value: Operand,
        attn_mask: Operand | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Self:
        """softmax(q @ key.T * scale + mask) @ value.

        Queries (..., L, E), keys (..., S, E) and values (..., S, V) give (..., L, V). `scale` is
        1/sqrt(E) by default. `attn_mask` broadcasts to (..., L, S): a float is added, and a bool
        is true where a query may attend. With `is_causal`, query i attends to keys 0 to i. A query
        with no key to attend to gives zeros. `dropout_p` drops weights in any mode. With
        `enable_gqa`, groups of query heads (axis -3) share a head of keys and values.
        """
        if scale is None:
            scale = max((1, *self.shape)[-1], 1) ** -0.5
        factor = real(_NAME, "scale", scale, self.dtype)
        p = probability(_NAME, "dropout_p", dropout_p, self.dtype)
        operands = (key, value, factor, *given(attn_mask))
        static = {"causal": bool(is_causal), "grouped": bool(enable_gqa)}
        if p.value:
            return self._draw(_attention_with_dropout, p, self, *operands, device=None, **static)
        return self._apply(_attention, *operands, **static)
