"""What the `debug` setting prints, on standard error."""

from __future__ import annotations

from collections.abc import Sequence

from uopc.ir.abi import Kernel
from uopc.tensor.context.config import say
from uopc.tensor.plans.runs import Run


def say_run(run: Run, took: float, timings: Sequence[Sequence[float]]) -> None:
    """A line for the run. `timings` may hold each kernel's time in it, and then its warm time."""
    kernels, how = run.program.kernels, "cached"
    if made := run.compilation:
        how = f"{made.how} in {duration(made.seconds)}" + f" ({made.reason})" * bool(made.reason)
    lines = [f"{len(kernels)} kernel{'s' * (len(kernels) != 1)}, {how}, ran in {duration(took)}"]
    for kernel, *seconds in zip(kernels, *timings) if timings else ():
        lines.append(f"  {kernel.name:<24} " + "   warm ".join(_rates(kernel, x) for x in seconds))
    say("\n".join(lines))


def _rates(kernel: Kernel, seconds: float) -> str:
    nanoseconds = max(seconds * 1e9, 1)
    flops, moved = int(kernel.flops) / nanoseconds, int(kernel.bytes_moved) / nanoseconds
    return f"{duration(seconds):>9} {flops:8.1f} GFLOP/s {moved:7.1f} GB/s"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"
