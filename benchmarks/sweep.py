"""Seeded random shapes that nobody tuned for, to find the cliffs between those that were."""

from __future__ import annotations

import math
from collections.abc import Iterator
from random import Random

from benchmarks.workloads import Shape, Workload, attention, convolution, rows


def sweep(seed: int) -> list[Workload]:
    """Each is large enough that kernels, and not a peer's dispatch, take the time."""
    random = Random(seed)
    families = (_products, _rows, _attentions, _convolutions, _sums)
    return [workload for family in families for workload in family(random)]


def dense_convolutions(seed: int) -> Iterator[Workload]:
    """3×3 convolutions with few channels on large images, and with many on small ones."""
    random = Random(seed)
    for few, many, small, large in ((48, 96, 35, 70), (190, 330, 12, 22)) * 2:
        channels, outputs = _size(random, few, many), _size(random, few, many)
        images = (_size(random, 5, 12), channels, *[_size(random, small, large)] * 2)
        yield convolution(f"conv-3x3-{_text(*images)}-{outputs}", images, (outputs, channels, 3, 3))


def _size(random: Random, low: int, high: int) -> int:
    return round(math.exp(random.uniform(math.log(low), math.log(high))))


def _text(*sizes: int) -> str:
    return "x".join(map(str, sizes))


def _products(random: Random) -> Iterator[Workload]:
    def product(label: str, batch: Shape, m: int, k: int, n: int, form: str = "nn") -> Workload:
        left, right = (letter == "t" for letter in form)
        shapes = ((*batch, *((k, m) if left else (m, k))), (*batch, *((n, k) if right else (k, n))))
        options = {"transpose_left": int(left), "transpose_right": int(right)}
        return Workload(f"matmul-{label}-{_text(*batch, m, k, n)}", "matmul", shapes, options)

    for form in ("nn", "nn", "nt", "tn", "tt"):
        m, k, n = (_size(random, 150, 1500) for _ in range(3))
        yield product(form, (), m, k, n, form)
    for label, limits in {"short": 0, "shallow": 1, "narrow": 2}.items():
        m, k, n = (_size(random, *((2, 24) if i == limits else (700, 3000))) for i in range(3))
        yield product(label, (), m, k, n)
    yield product("vector-nt", (), 1, _size(random, 700, 3000), _size(random, 700, 3000), "nt")
    for form, low, high in (("nn", 12, 48), ("nt", 48, 200)):
        m, k, n = (_size(random, low, high) for _ in range(3))
        yield product(f"batch-{form}", (_size(random, 2000, 8000) // high * 4,), m, k, n, form)


def _rows(random: Random) -> Iterator[Workload]:
    for kind in ("softmax", "layernorm", "gelu"):
        for low, high in ((10, 100), (200, 3000), (10_000, 60_000)):
            width = _size(random, low, high)
            shape = (_size(random, 1_000_000, 4_000_000) // width, width)
            yield rows(f"{kind}-{_text(*shape)}", kind, shape)


def _attentions(random: Random) -> Iterator[Workload]:
    for widths, low, high, causal in (
        ((8, 16), 60, 300, True),
        ((24, 40, 48), 200, 700, True),
        ((80, 96, 128), 300, 1200, True),
        ((32, 64), 100, 700, False),
    ):
        shape = (random.randint(1, 4), random.randint(3, 12), _size(random, low, high))
        shape_with_width = (*shape, random.choice(widths))
        name = f"attention-{'causal' if causal else 'full'}-{_text(*shape_with_width)}"
        yield attention(name, shape_with_width, causal=causal)


def _convolutions(random: Random) -> Iterator[Workload]:
    for label, size, stride in (
        ("3x3", 3, 1),
        ("5x5", 5, 1),
        ("strided", 3, 2),
        ("1x1", 1, 1),
        ("depthwise", 3, 1),
        ("rgb-7x7", 7, 2),
    ):
        channels, outputs, side = (
            _size(random, 16, 128),
            _size(random, 16, 128),
            _size(random, 14, 64),
        )
        if label == "rgb-7x7":
            channels, side = 3, 3 * side
        filters = (channels, 1) if label == "depthwise" else (outputs, channels)
        images = (_size(random, 4, 16), channels, side, side)
        name = f"conv-{label}-{_text(*images)}-{filters[0]}"
        yield convolution(name, images, (*filters, size, size), stride)


def _sums(random: Random) -> Iterator[Workload]:
    for label, options, low, high in (
        ("leading", {"axis": 0}, 300, 3000),
        ("leading", {"axis": 0}, 3, 40),
        ("last", {"axis": 1}, 30, 3000),
        ("all", {}, 300, 3000),
    ):
        width = _size(random, low, high)
        shape = (_size(random, 1_000_000, 6_000_000) // width, width)
        yield Workload(f"sum-{label}-{_text(*shape)}", "sum", (shape,), options)
