"""One matrix product under schedules that add one idea each: `python -m benchmarks.ladder [SIZE]`.

The loop nest never changes. Each rung is only a list of loops, as the compiler's own schedules are.
"""

from __future__ import annotations

import sys
import time

import numpy as np

from benchmarks import roofline
from benchmarks.race import TOLERANCE, difference
from benchmarks.report import Report, number
from uopc.ir import AxisType, Ops, ReduceArg, UOp, dtypes, sink
from uopc.ir.abi import Target
from uopc.lower import lower
from uopc.lower.loops.apply import apply
from uopc.lower.loops.indices import counter
from uopc.lower.loops.nests import LoopNest
from uopc.lower.loops.schedule import Loop, Pack, Schedule, tiled
from uopc.runtime.cpu import CPUDevice

SECONDS = 1.5  # For each rung, after its first run.
TILE_ROWS = 6


def rungs(size: int, target: Target) -> dict[str, UOp]:
    """Loop programs that store `a @ b` to `c`, the BUFFERs 0 to 2."""
    a, b, c = (UOp.buffer(slot, dtypes.f32, size * size) for slot in range(3))
    i, j, k = counter(size, 0), counter(size, 1), counter(size, 2, AxisType.REDUCE)
    right = b.index(k * size + j).load()
    total = UOp(Ops.REDUCE, (a.index(i * size + k).load() * right, k), ReduceArg(Ops.ADD, 0))
    nest = LoopNest((i, j), sink(c.index(i * size + j).store(total)))

    def tile(rows: int, vectors: int, lanes: int) -> tuple[Loop, ...]:
        outer = Loop(j, vectors * lanes, AxisType.THREAD), Loop(i, rows), Loop(k)
        return (*outer, *tiled(i, rows), *tiled(j, vectors, lanes))

    lanes, vectors = target.vector_bytes // 4, target.registers // (TILE_ROWS + 2)
    full = tile(TILE_ROWS, vectors, lanes)
    schedules = {
        "naive loops": Schedule((Loop(i), Loop(j), Loop(k))),
        "+ threads": Schedule((Loop(i, 1, AxisType.THREAD), Loop(j), Loop(k))),
        f"+ a {TILE_ROWS}×{vectors} register tile": Schedule(tile(TILE_ROWS, vectors, 1)),
        f"+ vectors of {lanes}": Schedule(full),
        "+ a packed panel": Schedule(full, (Pack(right, level=1),)),
    }
    return {name: sink(apply(nest, schedule, 3)) for name, schedule in schedules.items()}


def main(size: int = 1024) -> int:
    device, report = CPUDevice(), Report()
    arrays = np.random.default_rng(0).standard_normal((3, size, size), np.float32)
    buffers = [device.allocate(array.nbytes) for array in arrays]
    expected, peak = arrays[0].astype("f8") @ arrays[1], roofline.peaks(None)[0]
    programs = rungs(size, device.target)
    report.table(list(programs), f"{size}³ in f32", "ms", "GFLOP/s", "of peak")
    for name, graph in programs.items():
        for buffer, array in zip(buffers, arrays, strict=True):
            buffer.write(array.data.cast("B"))
        loaded = device.load(lower(graph, device.target))
        times, deadline = [sum(loaded.profile(buffers, buffers[2:]))], time.monotonic() + SECONDS
        while times[0] < SECONDS and time.monotonic() < deadline:
            times.append(sum(loaded.profile(buffers, buffers[2:])))
        result = np.empty_like(arrays[2])
        buffers[2].read(result.data.cast("B"))
        if difference(result, expected) > TOLERANCE:
            print(f"{name}: the result is wrong", file=sys.stderr)
            return 1
        rate = 2 * size**3 / min(times)
        report.row(name, number(min(times), 1e3), number(rate, 1e-9), f"{rate / peak:.0%}")
    return 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
