"""The models of `uopc.examples` as functions of their weights, for the peers to share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Layers:
    """A library's best way to compute each layer. The first three take (x, weight, bias)."""

    linear: Callable[..., Any]
    layer_norm: Callable[..., Any]
    conv_relu_pool: Callable[..., Any]
    relu: Callable[..., Any]
    gelu: Callable[..., Any]
    embedding: Callable[..., Any]  # (tokens, table)
    self_attention: Callable[..., Any]  # Causal, from (batch, length, 3, heads, width).
    cross_entropy: Callable[..., Any]


def loss(layers: Layers, workload: Workload, weights: Mapping[str, Any], x: Any, y: Any) -> Any:
    def apply(layer: Callable[..., Any], name: str, x: Any) -> Any:
        return layer(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    if workload.kind == "mlp":
        x = layers.relu(apply(layers.linear, "hidden", x))
    elif workload.kind == "cnn":
        x = apply(layers.conv_relu_pool, "first", x.reshape(-1, 1, 28, 28))
        x = apply(layers.conv_relu_pool, "second", x).reshape(x.shape[0], -1)
    else:
        x = layers.embedding(x, weights["tokens.weight"])
        x = x + weights["positions.weight"][: x.shape[1]]
        batch, length, dim = x.shape
        for index in range(workload.options["layers"]):
            block = f"blocks.{index}"
            normed = apply(layers.layer_norm, f"{block}.attention_norm", x)
            qkv = apply(layers.linear, f"{block}.qkv", normed)
            heads = qkv.reshape(batch, length, 3, workload.options["heads"], -1)
            attended = layers.self_attention(heads).reshape(batch, length, dim)
            x = x + apply(layers.linear, f"{block}.project", attended)
            normed = apply(layers.layer_norm, f"{block}.mlp_norm", x)
            hidden = layers.gelu(apply(layers.linear, f"{block}.up", normed))
            x = x + apply(layers.linear, f"{block}.down", hidden)
        x = apply(layers.layer_norm, "norm", x).reshape(-1, dim)
    return layers.cross_entropy(apply(layers.linear, "head", x), y)
