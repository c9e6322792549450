"""ResNet-18 in uopc's layers, with random weights. It has many kernels that are all different."""

from __future__ import annotations

from uopc import nn
from uopc.tensor import Tensor


class Unit:
    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        self.conv = nn.Conv2d(inputs, outputs, size, stride=stride, padding=size // 2, bias=False)
        self.norm = nn.BatchNorm(outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))


class Block:
    def __init__(self, inputs: int, outputs: int) -> None:
        stride = outputs // inputs
        self.first, self.second = Unit(inputs, outputs, 3, stride), Unit(outputs, outputs, 3)
        self.shortcut = Unit(inputs, outputs, 1, stride) if stride > 1 else None

    def __call__(self, x: Tensor) -> Tensor:
        kept = x if self.shortcut is None else self.shortcut(x)
        return (self.second(self.first(x).relu()) + kept).relu()


class ResNet18:
    def __init__(self) -> None:
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.stem = Unit(3, 64, 7, 2)
        self.blocks = list(map(Block, widths, widths[1:]))
        self.head = nn.Linear(512, 1000)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.stem(x).relu().max_pool2d(3, 2, 1)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((2, 3)))
