"""PyTorch, with its fused attention, LayerNorm and AdamW, eager or through `torch.compile`."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from benchmarks import workloads
from benchmarks.peers import models
from benchmarks.workloads import Array, Workload


def matmul(a: Any, b: Any, transpose_left: int = 0, transpose_right: int = 0) -> Any:
    return (a.mT if transpose_left else a) @ (b.mT if transpose_right else b)


def attention(q: Any, k: Any, v: Any, causal: int = True) -> Any:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=bool(causal))


def attention_gradient(*operands: Any) -> Any:
    q, k, v = (x.detach().requires_grad_() for x in operands)
    return sum(torch.autograd.grad(attention(q, k, v).square().sum(), (q, k, v)))


LAYERS = models.Layers(
    linear=functional.linear,
    layer_norm=lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
    conv_relu_pool=lambda x, w, b: functional.max_pool2d(
        functional.conv2d(x, w, b, padding=1).relu(), 2
    ),
    relu=functional.relu,
    gelu=lambda x: functional.gelu(x, approximate="tanh"),
    embedding=functional.embedding,
    self_attention=lambda qkv: attention(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2),
    cross_entropy=functional.cross_entropy,
)
OPERATIONS: dict[str, Callable[..., Any]] = {
    "matmul": matmul,
    "softmax": lambda x: x.softmax(-1),
    "layernorm": LAYERS.layer_norm,
    "gelu": lambda x, bias: LAYERS.gelu(x + bias),
    "attention": attention,
    "attention-gradient": attention_gradient,
    "conv": functional.conv2d,
    "sum": lambda x, axis=None: x.sum(axis),
}


def function(workload: Workload, compiled: bool) -> Any:
    def prepared(plain: Callable[..., Any]) -> Any:
        if workload.dtype == "autocast":
            plain = torch.autocast("cpu", torch.bfloat16)(plain)
        if not compiled:
            return plain
        torch.compiler.reset()  # After a few shapes of one function, it would stop compiling.
        return torch.compile(plain, dynamic=False, fullgraph=True)

    if workload.kind == "resnet":
        network = importlib.import_module("benchmarks.peers.resnet").ResNet()
        return torch.inference_mode()(prepared(network))
    if not workload.trains:
        operation = torch._int_mm if workload.dtype == "i8" else OPERATIONS[workload.kind]
        return prepared(lambda *xs: operation(*xs, **workload.options))

    weights = {}
    for name, array in workloads.weights(workload).items():
        linear = array.ndim == 2 and name not in ("tokens.weight", "positions.weight")
        weights[name] = torch.tensor(array.T.copy() if linear else array, requires_grad=True)
    optimizer = torch.optim.AdamW(
        weights.values(), workloads.LEARNING_RATE, weight_decay=workloads.WEIGHT_DECAY, fused=True
    )
    forward = prepared(lambda x, y: models.loss(LAYERS, workload, weights, x, y))

    def step(x: Any, y: Any) -> Any:
        loss = forward(x, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return step


def build(workload: Workload, compiled: bool) -> Callable[[], Any]:
    operands = [torch.tensor(array) for array in workloads.operands(workload)]
    operands = [x.bfloat16() if workload.dtype == "bf16" else x for x in operands]
    run = function(workload, compiled)
    if not workload.trains:
        return partial(run, *operands)
    labels = itertools.cycle([from_numpy(array) for array in workloads.labels(workload)])
    return lambda: run(*operands, next(labels))


def from_numpy(array: Array) -> Any:
    """A copy, which has the alignment that PyTorch gives its own tensors. Labels must be i64."""
    return torch.tensor(array, dtype=torch.int64 if array.dtype.kind == "i" else None)


def to_numpy(result: Any) -> Any:
    return (result.float() if result.dtype is torch.bfloat16 else result).detach().numpy()
