"""tinygrad on its CPU device, under TinyJit, without its beam search. It needs clang."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from tinygrad import Context, Device, Tensor, TinyJit
from tinygrad.nn.optim import AdamW

from benchmarks import workloads
from benchmarks.peers import models
from benchmarks.workloads import Workload


def matmul(a: Any, b: Any, transpose_left: int = 0, transpose_right: int = 0) -> Any:
    left = a.transpose(-1, -2) if transpose_left else a
    return left @ (b.transpose(-1, -2) if transpose_right else b)


def attention(q: Any, k: Any, v: Any, causal: int = True) -> Any:
    return q.scaled_dot_product_attention(k, v, is_causal=bool(causal))


def self_attention(qkv: Any) -> Any:
    return attention(*(qkv[:, :, part].transpose(1, 2) for part in range(3))).transpose(1, 2)


LAYERS = models.Layers(
    linear=Tensor.linear,
    layer_norm=lambda x, w, b: x.layernorm() * w + b,
    conv_relu_pool=lambda x, w, b: x.conv2d(w, b, padding=1).relu().max_pool2d(),
    relu=Tensor.relu,
    gelu=Tensor.gelu,
    embedding=lambda tokens, table: table[tokens],
    self_attention=self_attention,
    cross_entropy=Tensor.sparse_categorical_crossentropy,
)
OPERATIONS: dict[str, Callable[..., Any]] = {
    "matmul": matmul,
    "softmax": Tensor.softmax,
    "layernorm": LAYERS.layer_norm,
    "gelu": lambda x, bias: (x + bias).gelu(),
    "attention": attention,
    "conv": Tensor.conv2d,
    "sum": Tensor.sum,
}


def build(workload: Workload, compiled: bool) -> Callable[[], Any]:
    def tensor(array: Any) -> Any:
        return Tensor(array, device="CPU").contiguous().realize()

    operands = [tensor(array) for array in workloads.operands(workload)]
    if workload.trains:
        weights = {name: tensor(array) for name, array in workloads.weights(workload).items()}
        optimizer = AdamW(
            list(weights.values()), workloads.LEARNING_RATE, weight_decay=workloads.WEIGHT_DECAY
        )
        arguments = [[*operands, tensor(array)] for array in workloads.labels(workload)]

        def compute(*inputs: Any) -> Any:
            with Context(TRAINING=1):
                optimizer.zero_grad()
                loss = models.loss(LAYERS, workload, weights, *inputs).backward()
                return loss.realize(*optimizer.schedule_step())
    else:
        arguments = [operands]

        def compute(*inputs: Any) -> Any:
            return OPERATIONS[workload.kind](*inputs, **workload.options).realize()

    jitted, turns = TinyJit(compute), itertools.cycle(arguments)

    def run() -> Any:
        result = jitted(*next(turns))
        Device["CPU"].synchronize()
        return result

    return run


def to_numpy(result: Any) -> Any:
    return result.numpy()
