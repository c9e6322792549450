"""The error of convolutions and their gradients by precision: `python -m benchmarks.precision`.

An error is the largest difference from a result in f64, divided by that result's largest magnitude.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from benchmarks.workloads import Array
from uopc.ir import DType, dtypes
from uopc.tensor import Tensor, settings

PRECISIONS = ("exact", "fast")
# Batch, input channels, output channels, side and filter size.
LAYERS = ((4, 64, 64, 56, 3), (8, 512, 512, 14, 3), (4, 96, 96, 27, 5))
IMAGES: dict[str, Callable[[Array], Array]] = {
    "normal": lambda x: x,
    "after a ReLU": lambda x: np.maximum(x, 0),
    "with outliers": lambda x: x**5,
    "with a mean of 100": lambda x: x + 100,
}


def results(arrays: list[Array], dtype: DType = dtypes.f32) -> list[Array]:
    """The convolution, and the gradients of its image and its filters."""
    x, w, weights = (Tensor(array, dtype, requires_grad=True) for array in arrays)
    y = x.conv2d(w, padding="same")
    (y * weights).sum().backward([x, w])
    return [each.numpy() for each in (y, x.grad, w.grad) if each is not None]


def main() -> None:
    titles = [f"{part}, {x}" for x in PRECISIONS for part in ("result", "gradients")]
    print(f"| image | {' | '.join(titles)} |\n|---|{'--:|' * len(titles)}")
    for name, shaped in IMAGES.items():
        worst = np.zeros((len(PRECISIONS), 2))
        for batch, inputs, outputs, side, size in LAYERS:
            shapes = [(batch, inputs, side, side), (outputs, inputs, size, size)]
            random = np.random.default_rng(0)
            x, *rest = (
                random.standard_normal(x, "f") for x in (*shapes, (batch, outputs, side, side))
            )
            arrays = [shaped(x), *rest]
            wanted = results(arrays, dtypes.f64)
            for row, precision in zip(worst, PRECISIONS, strict=True):
                with settings(precision=precision):
                    pairs = zip(results(arrays), wanted, strict=True)
                forward, *backward = (np.abs(a - b).max() / np.abs(b).max() for a, b in pairs)
                np.maximum(row, [forward, max(backward)], out=row)
        print(f"| {name} | {' | '.join(f'{error:.1e}' for error in worst.flat)} |")


if __name__ == "__main__":
    main()
