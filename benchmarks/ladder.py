"""One matrix product under schedules that add one idea each: `python -m benchmarks.ladder [SIZE]`.

The expression never changes. The rungs are the steps of docs/tutorial.md.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from benchmarks import roofline
from benchmarks.race import TOLERANCE, difference
from benchmarks.report import Report, number
from uopc.ir.abi import Target
from uopc.lower import KernelInfo, Opts
from uopc.runtime.cpu import CPUDevice
from uopc.tensor import Tensor, plan, settings

SECONDS = 1.5  # For each rung, after its first run.
TILE_ROWS = 6
MAX_BLOCK_COLUMNS = 128
BLOCKS_PER_THREAD = 4


def rungs(size: int, target: Target) -> dict[str, Opts | Callable[[KernelInfo], None]]:
    lanes, vectors = target.vector_bytes // 4, target.registers // (TILE_ROWS + 2)
    columns = min(max(target.l2_bytes // 2 // (4 * size), 1), MAX_BLOCK_COLUMNS)
    parts = -(-BLOCKS_PER_THREAD * target.threads * columns // size)
    tiles = Opts(upcast={0: TILE_ROWS, 1: vectors * lanes})
    packed = replace(tiles, tile={1: columns}, pack=(1,))
    return {
        "naive loops": Opts(),
        f"+ vectors of {lanes}": Opts(upcast={1: lanes}),
        f"+ a {TILE_ROWS}×{vectors} register tile": tiles,
        "+ cache blocks": replace(packed, pack=()),
        "+ a packed panel": packed,
        "+ threads": replace(packed, tile={0: -(-size // parts), 1: columns}, thread=(1, 0)),
        "the default": lambda _: None,
    }


def main(size: int = 1024) -> int:
    left, right = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    a, b, report = Tensor(left, device="cpu"), Tensor(right, device="cpu"), Report()
    expected, peak = left.astype("f8") @ right, roofline.peaks(None)[0]
    schedules = rungs(size, CPUDevice().target)

    def seconds() -> float:
        start = time.perf_counter()
        (a @ b).realize()
        return time.perf_counter() - start

    report.table(list(schedules), f"{size}³ in f32", "ms", "GFLOP/s", "of peak")
    for name, schedule in schedules.items():
        with settings(schedule=schedule):
            plan(a @ b)  # It compiles.
            start = time.perf_counter()
            result = (a @ b).numpy()
            times, deadline = [time.perf_counter() - start], time.monotonic() + SECONDS
            while times[0] < SECONDS and time.monotonic() < deadline:
                times.append(seconds())
        if difference(result, expected) > TOLERANCE:
            print(f"{name}: the result is wrong", file=sys.stderr)
            return 1
        rate = 2 * size**3 / min(times)
        report.row(name, number(min(times), 1e3), number(rate, 1e-9), f"{rate / peak:.0%}")
    return 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
