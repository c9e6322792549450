"""Matrix products in NumPy, and so in the BLAS that it ships."""

from __future__ import annotations

from collections.abc import Callable

from benchmarks.workloads import Array, Workload, operands


def build(workload: Workload, compiled: bool) -> Callable[[], Array]:
    a, b = operands(workload)
    left = a.mT if workload.options.get("transpose_left") else a
    right = b.mT if workload.options.get("transpose_right") else b
    return lambda: left @ right


def to_numpy(result: Array) -> Array:
    return result
