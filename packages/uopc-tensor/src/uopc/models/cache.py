"""Attention over the keys and values of all tokens so far.

The cache has a fixed shape and the position is data, so one plan serves every token. It writes its
rows in place, and the compiler stops each loop over the cache where the mask hides all the rest.
"""

from __future__ import annotations

from typing import NamedTuple

from uopc.tensor import Tensor


class Cache(NamedTuple):
    """One layer's keys and values, each (key heads, capacity, head size)."""

    keys: Tensor
    values: Tensor

    def attend(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
        """Store the new tokens' keys and values, and let each attend to itself and all before it.

        q is (tokens, heads, head size), and the result (tokens, heads × head size). k and v may
        have fewer heads, each of which then serves a group of query heads.
        """
        self.keys[:, positions] = k.transpose(0, 1)
        self.values[:, positions] = v.transpose(0, 1)
        visible = Tensor.arange(self.keys.shape[1]) <= positions.unsqueeze(1)
        attended = q.transpose(0, 1).scaled_dot_product_attention(
            self.keys, self.values, visible, enable_gqa=True
        )
        return attended.transpose(0, 1).flatten(1)
