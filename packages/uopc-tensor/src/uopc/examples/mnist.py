"""Two classifiers of handwritten digits, and how to train and test them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from uopc import nn
from uopc.examples.digits import Digits
from uopc.examples.progress import run_steps
from uopc.tensor import Tensor, dtypes, jit, no_grad

Model = Callable[[Tensor], Tensor]


class MLP:
    """A 784-128-10 ReLU network, from n images of 784 pixels to logits of shape (n, 10)."""

    def __init__(self) -> None:
        self.hidden = nn.Linear(784, 128)
        self.head = nn.Linear(128, 10)

    def __call__(self, images: Tensor) -> Tensor:
        return self.head(self.hidden(images.flatten(1)).relu())


class CNN:
    """3×3 convolutions of 16 and 32 channels, each with ReLU and pooling, then a linear layer."""

    def __init__(self) -> None:
        self.first = nn.Conv2d(1, 16, 3, padding=1)
        self.second = nn.Conv2d(16, 32, 3, padding=1)
        self.head = nn.Linear(32 * 7 * 7, 10)

    def __call__(self, images: Tensor) -> Tensor:
        x = self.first(images.reshape(-1, 1, 28, 28)).relu().max_pool2d(2)
        x = self.second(x).relu().max_pool2d(2)
        return self.head(x.flatten(1))


def train(
    model: Model,
    digits: Digits,
    *,
    steps: int,
    batch: int,
    lr: float,
    seed: int,
    page: Path | None = None,
) -> None:
    """Train with AdamW on shuffled batches. One step is explained in `page`, if that is given."""
    optimizer = nn.AdamW(nn.parameters(model), lr=lr)

    @jit
    def step(images: Tensor, labels: Tensor) -> Tensor:
        loss = model(images.float() / 255).cross_entropy(labels)
        optimizer.zero_grad()
        loss.backward(optimizer.params)
        optimizer.step(loss)
        return loss

    batches = _batches(digits, batch, np.random.default_rng(seed))
    for _ in run_steps(lambda: step(*next(batches)), steps, page=page):
        pass


def accuracy(model: Model, digits: Digits, batch: int = 500) -> float:
    """The share of `digits` that the model reads correctly."""
    correct = 0
    with no_grad():
        for start in range(0, len(digits.labels), batch):
            images, labels = _tensors(digits, slice(start, start + batch))
            correct += int(model(images.float() / 255).argmax().eq(labels).sum())
    return correct / len(digits.labels)


def _batches(
    digits: Digits, size: int, random: np.random.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Endless batches of one size, so of one plan. Each pass over the digits has a new order."""
    order = np.zeros(0, int)
    while True:
        while len(order) < size:
            order = np.concatenate([order, random.permutation(len(digits.labels))])
        yield _tensors(digits, order[:size])
        order = order[size:]


def _tensors(digits: Digits, rows: slice | np.ndarray) -> tuple[Tensor, Tensor]:
    return Tensor(digits.images[rows]), Tensor(digits.labels[rows], dtypes.i32)
