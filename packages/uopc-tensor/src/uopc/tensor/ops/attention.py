"""Scaled dot-product attention, as two products around a softmax."""

from __future__ import annotations

import math
from typing import Self

from uopc.ir import UOp, dtypes
from uopc.tensor.ops.alignment import broadcast_shape, float_dtype, stretched
from uopc.tensor.ops.arguments import described, probability, real
from uopc.tensor.ops.axes import moved, positions
from uopc.tensor.ops.base import Operand, TensorBase
from uopc.tensor.ops.normalization import softmax
from uopc.tensor.ops.products import product
from uopc.tensor.ops.randomness import dropout

_NAME = "scaled_dot_product_attention"


def _shared_heads(x: UOp, heads: int) -> UOp:
    """Keys or values with each head repeated for its group of query heads."""
    *batch, own, length, width = x.shape
    if not own or heads % own:
        raise ValueError(f"{_NAME}: {heads} query heads do not share the {own} of {x.shape} evenly")
    copies = x.reshape((*batch, own, 1, length, width))
    return copies.expand((*batch, own, heads // own, length, width)).reshape(
        (*batch, heads, length, width)
    )


def _operands(q: UOp, k: UOp, v: UOp, grouped: bool) -> tuple[UOp, UOp]:
    """The keys and the values, once they are known to suit the queries."""
    rank = min(len(x.shape) for x in (q, k, v))
    if rank < 2 + grouped or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        wanted = "(..., L, E), (..., S, E) and (..., S, V)"
        raise ValueError(f"{_NAME}: needs {wanted}, got {q.shape}, {k.shape} and {v.shape}")
    if grouped:
        k, v = _shared_heads(k, q.shape[-3]), _shared_heads(v, q.shape[-3])
    broadcast_shape(_NAME, q.shape[:-2], k.shape[:-2], v.shape[:-2])
    return k, v


def _weights(q: UOp, k: UOp, scale: UOp, masks: tuple[UOp, ...], causal: bool) -> UOp:
    rank = len(k.shape)
    scores = product(_NAME, q, moved(k, rank - 1, rank - 2), float_dtype(q, k))
    scores = scores * scale.cast(scores.dtype).expand(scores.shape)
    for mask in masks:
        if mask.dtype is dtypes.bool:
            scores = stretched(_NAME, mask, scores.shape).where(scores, -math.inf)
        elif mask.dtype.is_float:
            scores = scores + stretched(_NAME, mask.cast(scores.dtype), scores.shape)
        else:
            raise TypeError(f"{_NAME}: the mask must be bool or float, got {described(mask)}")
    if causal:
        query, key = (positions(scores.shape[-2:], axis) for axis in (0, 1))
        scores = (query < key).expand(scores.shape).where(-math.inf, scores)
    return softmax(scores, (len(scores.shape) - 1,))


def _attention(q: UOp, k: UOp, v: UOp, scale: UOp, *masks: UOp, causal: bool, grouped: bool) -> UOp:
    k, v = _operands(q, k, v, grouped)
    dtype = float_dtype(q, k, v)
    return product(_NAME, _weights(q, k, scale, masks, causal), v, dtype).cast(dtype)


def _attention_with_dropout(
    key: UOp, q: UOp, k: UOp, v: UOp, scale: UOp, p: UOp, *masks: UOp, causal: bool, grouped: bool
) -> UOp:
    k, v = _operands(q, k, v, grouped)
    dtype = float_dtype(q, k, v)
    weights = dropout(key, _weights(q, k, scale, masks, causal), p)
    return product(_NAME, weights, v, dtype).cast(dtype)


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
        with no key to attend to gives NaN. `dropout_p` drops weights in any mode. With
        `enable_gqa`, groups of query heads (axis -3) share a head of keys and values.
        """
        if scale is None:
            scale = max((1, *self.shape)[-1], 1) ** -0.5
        factor = real(_NAME, "scale", scale, self.dtype)
        p = probability(_NAME, "dropout_p", dropout_p, self.dtype)
        masks = () if attn_mask is None else (attn_mask,)
        causal, grouped = bool(is_causal), bool(enable_gqa)
        if not p.value:
            return self._apply(
                _attention, key, value, factor, *masks, causal=causal, grouped=grouped
            )
        operands = (self, key, value, factor, p, *masks)
        return self._draw(_attention_with_dropout, *operands, causal=causal, grouped=grouped)
