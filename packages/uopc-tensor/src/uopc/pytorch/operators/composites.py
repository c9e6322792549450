"""The operators that are rewritten in terms of others, before the table sees them.

An entry in the table wins over a decomposition. An operator has one if it cannot be decomposed, if
its decomposition lowers badly or drops a check, or if it is common: tracing one takes milliseconds.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Final

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.nn import functional

from uopc.pytorch.operators.conversion import entry_of

aten: Final = torch.ops.aten

# PyTorch has decompositions of these too, outside its core set.
_BEYOND_CORE: Final = """
    _batch_norm_no_update _batch_norm_with_update_functional batch_norm_backward cauchy dist
    exponential geometric log_normal narrow_copy permute_copy
    tril_indices triu_indices unbind_copy view_copy
"""
# What `torch._foreach_*` does to each tensor of a list, if the operator has the same name.
_FOR_EACH: Final = """
    abs add clamp_max clamp_min clone copy div exp lerp log max mul neg pow reciprocal rsqrt
    sigmoid sign sqrt sub zero
"""
_PADDING_MASK: Final = 1


def _for_each(function: Callable[..., Any], *arguments: Any, **options: Any) -> list[Any]:
    count = next(len(x) for x in arguments if isinstance(x, list | tuple))
    rows = zip(*[x if isinstance(x, list | tuple) else [x] * count for x in arguments], strict=True)
    return [function(*row, **options) for row in rows]


def _list_operators() -> dict[Any, Callable[..., Any]]:
    """Those that optimizers and gradient clipping are made of."""
    functions = {name: getattr(aten, name) for name in _FOR_EACH.split()} | {
        "maximum": torch.clamp_min,
        "minimum": torch.clamp_max,
        "norm": torch.linalg.vector_norm,
        "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
        "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    }
    found: dict[Any, Callable[..., Any]] = {}
    for name, function in functions.items():
        packet = getattr(aten, f"_foreach_{name}")
        for overload in packet.overloads():
            has_tensor_of_values = name.startswith("addc") and overload == "Tensor"
            if not overload.endswith("out") and not has_tensor_of_values:
                found[getattr(packet, overload)] = functools.partial(_for_each, function)
    return found


def _multi_head_attention(q: Any, k: Any, v: Any, _: int, heads: int, *arguments: Any) -> Any:
    """What `nn.MultiheadAttention` calls when no gradient is needed. The mask marks the hidden."""
    weight, bias, last_weight, last_bias, *given = arguments
    mask, shows_weights, averages, mask_type = given + [None, True, True, None][len(given) :]
    q, k, v = (
        functional.linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2)
        for each in zip((q, k, v), weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if mask is not None:
        mask = mask[:, None, None] if mask_type == _PADDING_MASK else mask
        scores = scores.masked_fill(mask.bool(), -math.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), last_weight, last_bias)
    return result, q.new_empty(0) if not shows_weights else weights.mean(1) if averages else weights


def _encoder_layer(x: Any, width: int, heads: int, *arguments: Any) -> Any:
    """What `nn.TransformerEncoderLayer` calls when no gradient is needed."""
    projections, (has_gelu, norms_first, eps) = arguments[:4], arguments[4:7]
    first_norm, second_norm, up, down = zip(arguments[7:15:2], arguments[8:15:2], strict=True)
    mask, mask_type = (*arguments[15:], None, None)[:2]

    def attend(x: Any) -> Any:
        settings = mask, False, False, mask_type
        return _multi_head_attention(x, x, x, width, heads, *projections, *settings)[0]

    def feed_forward(x: Any) -> Any:
        activation = functional.gelu if has_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *up)), *down)

    for block, norm in ((attend, first_norm), (feed_forward, second_norm)):
        if norms_first:
            x = x + block(functional.layer_norm(x, (width,), *norm, eps))
        else:
            x = functional.layer_norm(x + block(x), (width,), *norm, eps)
    return x.contiguous()


def _weight_norm_backward(grad: Any, v: Any, g: Any, norms: Any, dim: int) -> Any:
    along = (
        (grad * v).sum([k for k in range(v.ndim) if k != dim], keepdim=True)
        if v.ndim > 1
        else grad * v
    )
    norms = norms.reshape(along.shape)
    of_v = g.reshape(along.shape) / norms * (grad - v * along / norms.square())
    return of_v.to(v.dtype), (along / norms).reshape(g.shape).to(g.dtype)


def _cdist(a: Any, b: Any, p: float, _: int | None) -> Any:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """The table to give `aot_autograd`."""
    every = {
        **core_aten_decompositions(),
        **get_decompositions([getattr(aten, name) for name in _BEYOND_CORE.split()]),
        **_list_operators(),
        aten._cdist_forward.default: _cdist,
        aten._native_multi_head_attention.default: _multi_head_attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
        aten._weight_norm_interface_backward.default: _weight_norm_backward,
    }
    return {target: function for target, function in every.items() if entry_of(target) is None}
