"""A character-level GPT: the model, its training step, its validation loss and sampling."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from uopc import distributed, nn
from uopc.tensor import Tensor, jit, no_grad

VALIDATION_BATCHES = 64


class Block:
    """Causal self-attention, then a feed-forward network, each after a LayerNorm."""

    def __init__(self, dim: int, heads: int) -> None:
        self.heads = heads
        self.attention_norm = nn.LayerNorm(dim)
        self.qkv = nn.Linear(dim, 3 * dim)
        self.project = nn.Linear(dim, dim)
        self.mlp_norm = nn.LayerNorm(dim)
        self.up = nn.Linear(dim, 4 * dim)
        self.down = nn.Linear(4 * dim, dim)

    def __call__(self, x: Tensor) -> Tensor:
        batch, length, dim = x.shape
        qkv = self.qkv(self.attention_norm(x)).reshape(batch, length, 3, self.heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        attended = q.scaled_dot_product_attention(k, v, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).reshape(batch, length, dim))
        return x + self.down(self.up(self.mlp_norm(x)).gelu())


class GPT:
    """From tokens of shape (batch, length) to logits for each next one, (batch, length, vocab)."""

    def __init__(self, vocab: int, dim: int, heads: int, layers: int, context: int) -> None:
        if dim % heads:
            raise ValueError(f"GPT: dim {dim} is not a multiple of heads {heads}")
        self.context = context
        self.tokens = nn.Embedding(vocab, dim)
        self.positions = nn.Embedding(context, dim)
        self.blocks = [Block(dim, heads) for _ in range(layers)]
        self.norm = nn.LayerNorm(dim)
        self.head = nn.Linear(dim, vocab)

    def __call__(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def weight_count(vocab: int, dim: int, heads: int, layers: int, context: int) -> int:
    """How many numbers a `GPT` of these sizes learns."""
    return layers * (12 * dim + 13) * dim + (2 * vocab + context + 2) * dim + vocab


def loss_at(model: GPT, text: Tensor, starts: Tensor) -> Tensor:
    """The mean loss over the windows of `text` that begin at `starts`."""
    windows = text[starts.unsqueeze(1) + Tensor.arange(model.context + 1)].int()
    logits = model(windows[:, :-1])
    return logits.reshape(-1, logits.shape[-1]).cross_entropy(windows[:, 1:].flatten())


def training_step(
    model: GPT, optimizer: nn.AdamW, text: Tensor, batch: int, held_out: int = 0
) -> Callable[[], Tensor]:
    """A function that trains on one batch. The random state picks it, so a checkpoint does too.

    It never sees the last `held_out` tokens. In an MPI job every rank draws the same batch, and
    takes its part.
    """

    @jit
    def step() -> Tensor:
        starts = Tensor.randint(0, len(text) - held_out - model.context, (batch,))
        loss = loss_at(model, text, distributed.shard(starts))
        optimizer.zero_grad()
        loss.backward(optimizer.params)
        distributed.average_gradients(optimizer.params)
        optimizer.step(loss)
        return distributed.average(loss)

    return step


def validator(model: GPT, text: Tensor, batch: int, held_out: int) -> Callable[[int], float]:
    """A function from a number of batches to their mean loss, spread over the last tokens."""
    loss = jit(lambda starts: loss_at(model, text, starts))

    @no_grad()
    def validate(batches: int) -> float:
        starts = np.linspace(0, held_out - model.context - 1, batches * batch, dtype=int)
        starts += len(text) - held_out
        return sum(float(loss(Tensor(row))) for row in starts.reshape(-1, batch)) / batches

    return validate


@no_grad()
def sample(model: GPT, prompt: list[int], count: int, temperature: float) -> list[int]:
    """`count` tokens that continue `prompt`. A temperature of 0 always takes the likeliest."""

    @jit
    def pick(window: Tensor, last: Tensor) -> Tensor:
        logits = model(window)[0][last]
        if temperature == 0:
            return logits.argmax()
        return ((logits - logits.max()) / temperature).softmax().multinomial(1)

    tokens = list(prompt)
    for _ in range(count):
        # Padding gives every window one shape, and so one plan. Causal attention never sees it.
        recent = tokens[-model.context :]
        window = recent + [0] * (model.context - len(recent))
        tokens.append(int(pick(Tensor([window]), Tensor(len(recent) - 1)).item()))
    return tokens[len(prompt) :]
