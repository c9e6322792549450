"""Time uopc beside PyTorch on an NVIDIA GPU: `python -m benchmarks.gpu`.

Each result is first compared with PyTorch's. A time is the median of several rounds, each of many
calls and one wait for the GPU. Neither library may use TF32.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.peers import with_torch, with_uopc
from benchmarks.race import TOLERANCE, difference
from benchmarks.workloads import Workload
from uopc.tensor import Tensor, dtypes, jit, settings

ROUNDS, CALLS = 5, 20
BFLOAT_TOLERANCE = 2**-7  # The two may round a sum to neighbouring values.
PRODUCT = ((4096, 4096), (4096, 4096))
# Each workload, and whether it is in bf16.
TABLE = (
    (Workload("matmul-4096-f32", "matmul", PRODUCT), False),
    (Workload("matmul-4096-bf16", "matmul", PRODUCT), True),
    (workloads.rows("softmax", "softmax", (16384, 1024)), False),
    (workloads.attention("attention", (8, 8, 1024, 64)), False),
    (workloads.SMALL_GPT, False),
    (workloads.LARGE_GPT, False),
)

Call = Callable[[], Any]


def calls(workload: Workload, bfloat: bool, place: str) -> tuple[Call, Call]:
    """The same work for uopc and for PyTorch, which has its tensors on `place`."""
    if not bfloat:
        with torch.device(place):  # Only for now, since it slows every call of PyTorch.
            return with_uopc.build(workload, True), with_torch.build(workload, False)
    arrays = list(workloads.operands(workload))
    ours = [Tensor(array).cast(dtypes.bf16).realize() for array in arrays]
    theirs = [torch.tensor(array, device=place).bfloat16() for array in arrays]
    return partial(jit(Tensor.matmul), *ours), partial(torch.matmul, *theirs)


def seconds(call: Call, wait: Call) -> float:
    rounds = []
    for _ in range(1 + ROUNDS):
        wait()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        wait()
        rounds.append((time.perf_counter() - start) / CALLS)
    return statistics.median(rounds[1:])


def row(workload: Workload, bfloat: bool, place: str, wait: Call) -> str:
    """A line of the table. Raises `ValueError` if the two disagree."""
    ours, theirs = calls(workload, bfloat, place)
    error = difference(ours().float().numpy(), theirs().float().numpy(force=True))
    if error > (BFLOAT_TOLERANCE if bfloat else TOLERANCE):
        raise ValueError(f"{workload.name} differs from PyTorch by {error:.1e}")
    mine, other = seconds(ours, wait), seconds(theirs, wait)
    return f"| {workload.name} | {mine * 1e3:.3f} | {other * 1e3:.3f} | {other / mine:.2f} |"


def main() -> str | None:
    if not torch.cuda.is_available():
        return "benchmarks.gpu: PyTorch finds no GPU"
    torch.set_float32_matmul_precision("highest")
    print(f"{torch.cuda.get_device_name()}, eager PyTorch {torch.__version__}\n")
    print("| Workload | uopc, ms | PyTorch, ms | PyTorch ÷ uopc |\n|---|---|---|---|")
    problems = []
    for workload, bfloat in TABLE:
        try:
            # Both use the primary context, so PyTorch's wait is also one for uopc's kernels.
            with settings(device="cuda"):
                print(row(workload, bfloat, "cuda", torch.cuda.synchronize), flush=True)
        except (ValueError, RuntimeError) as error:
            problems.append(str(error))
    return "\n".join(problems) or None


if __name__ == "__main__":
    sys.exit(main())
