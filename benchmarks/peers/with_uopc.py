"""uopc. LayerNorm and attention are written from primitives, so the compiler must fuse them."""

from __future__ import annotations

import importlib
import itertools
import math
from collections.abc import Callable
from functools import partial

from benchmarks import workloads
from benchmarks.peers import published
from benchmarks.workloads import Array, Workload
from uopc import nn
from uopc.examples.gpt import GPT
from uopc.examples.mnist import CNN, MLP
from uopc.tensor import Tensor, jit


def matmul(a: Tensor, b: Tensor, transpose_left: int = 0, transpose_right: int = 0) -> Tensor:
    return (a.transpose() if transpose_left else a) @ (b.transpose() if transpose_right else b)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    variance = (centred * centred).mean(-1, keepdim=True)
    return centred * (variance + 1e-5).rsqrt() * weight + bias


def attention(q: Tensor, k: Tensor, v: Tensor, causal: int) -> Tensor:
    scores = q @ k.transpose() * (1 / math.sqrt(q.shape[-1]))
    if causal:
        positions = Tensor.arange(q.shape[-2])
        scores = (positions.unsqueeze(0) <= positions.unsqueeze(1)).where(scores, -math.inf)
    return scores.softmax() @ v


def attention_gradient(*operands: Tensor) -> Tensor:
    q, k, v = leaves = [x.detach() for x in operands]
    for leaf in leaves:
        leaf.requires_grad = True
    q.scaled_dot_product_attention(k, v, is_causal=True).square().sum().backward(leaves)
    first, *others = (leaf.grad for leaf in leaves if leaf.grad is not None)
    return sum(others, first)


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "matmul": matmul,
    "softmax": Tensor.softmax,
    "layernorm": layer_norm,
    "gelu": lambda x, bias: (x + bias).gelu(),
    "attention": attention,
    "attention-gradient": attention_gradient,
    "conv": Tensor.conv2d,
    "sum": Tensor.sum,
}


def imported(workload: Workload) -> Callable[[], Tensor]:
    with published.onnx_file(workload) as path:
        model = importlib.import_module("uopc.onnx").load(path)
    arrays = published.inputs(workload)
    inputs = {name: Tensor(arrays[name], port.dtype) for name, port in model.inputs.items()}
    run, [output] = jit(model), model.outputs
    return lambda: run(**inputs)[output]


def build(workload: Workload, compiled: bool) -> Callable[[], Tensor]:
    if workload.kind in ("minilm", "resnet"):
        return imported(workload)
    operands = [tensor.realize() for tensor in map(Tensor, workloads.operands(workload))]
    if not workload.trains:

        def operation(*inputs: Tensor) -> Tensor:
            return OPERATIONS[workload.kind](*inputs, **workload.options).realize()

        return partial(jit(operation) if compiled else operation, *operands)

    model: Callable[[Tensor], Tensor]
    if workload.kind == "gpt":
        model = GPT(workloads.VOCABULARY, **workload.options)
    else:
        model = MLP() if workload.kind == "mlp" else CNN()
    weights = workloads.weights(workload)
    nn.load_state_dict(model, {name: Tensor(array) for name, array in weights.items()})
    optimizer = nn.AdamW(nn.parameters(model), workloads.LEARNING_RATE, wd=workloads.WEIGHT_DECAY)

    def train(x: Tensor, y: Tensor) -> Tensor:
        logits = model(x)
        if logits.ndim > 2:
            logits = logits.reshape(-1, logits.shape[-1])
        loss = logits.cross_entropy(y)
        optimizer.zero_grad()
        loss.backward(optimizer.params)
        optimizer.step(loss)
        return loss

    step = jit(train) if compiled else train
    labels = itertools.cycle([Tensor(array).realize() for array in workloads.labels(workload)])
    return lambda: step(operands[0], next(labels))


def to_numpy(result: Tensor) -> Array:
    return result.numpy()
