"""Products of narrow numbers: the speed of block-scaled ones, and the errors of each kind.

python -m benchmarks.narrow            the speed, which is also part of the section `narrow`
python -m benchmarks.narrow --errors   the table of docs/numerics.md
"""

from __future__ import annotations

import dataclasses
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks import roofline
from benchmarks.race import difference
from benchmarks.report import Report, number, ratio_text
from benchmarks.workloads import Array
from uopc.ir import dtypes
from uopc.lower import Options, lower
from uopc.runtime.cpu import CPUDevice
from uopc.tensor import Tensor, jit

OUTPUTS, INPUTS, BLOCK = 8192, 16384, 32  # In 4 bits, that is more than a last-level cache.
ROWS, CHECKED = 128, 64
TOLERANCE = 2e-2  # The inputs are rounded to 8 bits.
GIGA = 1e-9


def _integers(stored: Tensor, bits: int) -> Tensor:
    return stored.int() - 128 if bits == 8 else Tensor.cat([stored & 15, stored >> 4], -1).int() - 8


def _seconds(run: Callable[[], object]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def _measure(report: Report, name: str, bits: int, rounds: int) -> None:
    random, blocks = np.random.default_rng(0), (OUTPUTS, INPUTS // BLOCK)
    stored = Tensor(random.integers(256, size=(*blocks, BLOCK * bits // 8), dtype="u1"))
    scales = Tensor(random.random(blocks, "f").astype("f2"))
    nbytes = OUTPUTS * INPUTS // BLOCK * (BLOCK * bits // 8 + 2)
    weights = _integers(stored[:CHECKED], bits) * scales[:CHECKED, :, None].float()
    runs = []
    for count in (1, ROWS):
        x = random.standard_normal((count, INPUTS), "f")
        layer = jit(lambda x: x.quantized_linear(_integers(stored, bits), scales))
        runs.append(partial(layer, Tensor(x)))
        wanted = x @ weights.numpy().reshape(CHECKED, INPUTS).T
        if (error := difference(runs[-1]().numpy()[:, :CHECKED], wanted)) > TOLERANCE:
            report.problem("uopc", name, f"differs from NumPy by {error:.1e}")
            return
    read = roofline.reading(nbytes, int(os.environ.get("UOPC_THREADS") or 0) or None)
    turns = [(_seconds(runs[0]), read()) for _ in range(3 * rounds)]
    rates = [number(nbytes / statistics.median(each), GIGA) for each in zip(*turns, strict=True)]
    share = statistics.median(theirs / ours for ours, theirs in turns)
    batched = ROWS * OUTPUTS * INPUTS / statistics.median(_seconds(runs[1]) for _ in range(3))
    report.row(name, *rates, ratio_text(share), number(batched, GIGA))


def block_scaled(report: Report, rounds: int, is_chosen: Callable[[str], bool] = bool) -> None:
    """Add a table of how fast a vector, and many rows, are multiplied by a large matrix."""
    if names := {name: bits for bits in (8, 4) if is_chosen(name := f"blocks-{bits}-bit")}:
        text = f"A vector times {OUTPUTS} × {INPUTS} weights, and a loop that only reads, in GB/s."
        report.heading("Block-scaled products", f"{text}\nFor {ROWS} rows, GMAC/s.")
        report.table(list(names), "weights", "vector", "reading", "share", "rows")
    for name, bits in names.items():
        _measure(report, name, bits, rounds)


def _in_bf16(a: Array, b: Array) -> Array:
    """As on a machine with an instruction for it, whose portable body runs on any other."""
    device, product = CPUDevice(), Tensor(a) @ Tensor(b)
    target = dataclasses.replace(device.target, dots=(*device.target.dots, "vdpbf16ps"))
    (result,) = device.run(lower(product.uop, target, Options(precision="bf16")), a, b)
    return np.frombuffer(result, "f").reshape(len(a), -1)


def _in_blocks(a: Array, b: Array, most: int) -> tuple[Array, Array]:
    """The product with weights from `-most` to `most`, and the value of those weights."""
    blocks = b.T.reshape(b.shape[1], -1, BLOCK)
    scales = np.abs(blocks).max(-1) / most
    integers = np.rint(blocks / scales[..., None])
    product = Tensor(a).quantized_linear(Tensor(integers, dtypes.i8), Tensor(scales))
    return product.numpy(), (integers * scales[..., None]).reshape(b.T.shape).T


def errors() -> None:
    """`quantized_linear` is compared with the product of its own weights, which are given."""
    print("| terms | `exact` | `bf16` | `quantized_linear` |\n|--:|--:|--:|--:|")
    for terms in (64, 1024, 16384):
        random = np.random.default_rng(0)
        a, b = (random.standard_normal(shape, "f") for shape in ((64, terms), (terms, 64)))
        pairs = [((Tensor(a) @ Tensor(b)).numpy(), b), (_in_bf16(a, b), b), _in_blocks(a, b, 7)]
        found = [difference(got, a.astype("d") @ weights) for got, weights in pairs]
        print(f"| {terms} | {' | '.join(f'{error:.1e}' for error in found)} |")


if __name__ == "__main__":
    if "--errors" in sys.argv:
        errors()
    else:
        block_scaled(Report(), rounds=3)
