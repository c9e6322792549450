"""Multi-head attention."""

from __future__ import annotations

from uopc.nn.layers import Linear
from uopc.tensor import Tensor, dtypes, is_training
from uopc.tensor.ops.arguments import new_shape, probability


class MultiheadAttention:
    """Attention in `heads` heads of `dim / heads` features, with four linear projections.

    In training, a share `dropout` of the attention weights is dropped.
    """

    def __init__(self, dim: int, heads: int, dropout: float = 0.0, bias: bool = True) -> None:
        dim, heads = new_shape("MultiheadAttention", (dim, heads))
        if not heads or dim % heads:
            raise ValueError(f"MultiheadAttention: dim {dim} is not a multiple of heads {heads}")
        self.heads = heads
        self.dropout = probability("MultiheadAttention", "dropout", dropout, dtypes.f64).value
        self.q_proj = Linear(dim, dim, bias)
        self.k_proj = Linear(dim, dim, bias)
        self.v_proj = Linear(dim, dim, bias)
        self.out_proj = Linear(dim, dim, bias)

    def __call__(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """From queries (..., L, dim), and keys and values (..., S, dim), to (..., L, dim).

        `key` defaults to `query`, and `value` to `key`. `mask` broadcasts to (..., heads, L, S): a
        float is added to the scores, and a bool is true where a query may attend.
        """
        key = query if key is None else key
        value = key if value is None else value
        dim = len(self.q_proj.weight)
        for x in (query, key, value):
            if x.ndim < 2 or x.shape[-1] != dim:
                raise ValueError(f"MultiheadAttention: needs (..., length, {dim}), got {x.shape}")
        q, k, v = (
            project(x).unflatten(-1, (self.heads, dim // self.heads)).transpose(-2, -3)
            for project, x in ((self.q_proj, query), (self.k_proj, key), (self.v_proj, value))
        )
        p = self.dropout if self.dropout and is_training() else 0.0
        attended = q.scaled_dot_product_attention(k, v, mask, p, is_causal)
        return self.out_proj(attended.transpose(-2, -3).flatten(-2))
