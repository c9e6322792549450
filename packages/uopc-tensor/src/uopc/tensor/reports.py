"""What the `debug` setting prints, on standard error."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

from uopc.ir.abi import Buffer, Executable, Kernel, Program
from uopc.tensor.values import Kind

_WARM_RUNS: Final = 5


class Compilation(NamedTuple):
    """How a plan came to be: in what time, whether from disk, with how many builds, and why."""

    seconds: float
    recalled: bool
    built: int
    reason: str

    def __str__(self) -> str:
        how = "loaded from the disk cache" if self.recalled and not self.built else "compiled"
        return f"{how} in {_duration(self.seconds)}" + (f" ({self.reason})" if self.reason else "")


class Run(NamedTuple):
    """A program with its arguments."""

    executable: Executable
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    numbers: Sequence[Any]


def say(text: str) -> None:
    print(f"uopc: {text}", file=sys.stderr)


def run_and_report(
    level: int, program: Program, run: Run, compilation: Compilation | None, finished: bytearray
) -> None:
    """Run a program, and describe the run in as much detail as `level` asks for."""
    if level >= 4 and compilation:
        shared = {part: None for kernel in program.kernels for part in kernel.declarations}
        sources = {kernel.symbol: kernel.src for kernel in program.kernels}
        print("\n".join([*shared, *sources.values()]), file=sys.stderr)
    spare = {slot: run.inputs[slot].copy() for slot in _overwritten(program) if level >= 3}
    started = time.perf_counter()
    seconds = run.executable.profile(run.inputs, run.outputs, run.numbers, finished)
    total = time.perf_counter() - started
    count = f"{len(program.kernels)} kernel{'s' * (len(program.kernels) != 1)}"
    lines = [f"{count}, {compilation or 'cached'}, ran in {_duration(total)}"]
    if level >= 2:
        warm = _warm_seconds(program, run, spare) if level >= 3 else None
        for number, kernel in enumerate(program.kernels):
            line = f"  {kernel.name:<24} {_rates(kernel, seconds[number])}"
            lines.append(line + (f"   warm {_rates(kernel, warm[number])}" if warm else ""))
    say("\n".join(lines))


def _overwritten(program: Program) -> list[int]:
    return [output.reuses for output in program.outputs if output.reuses is not None]


def _warm_seconds(program: Program, run: Run, spare: dict[int, Buffer]) -> list[float]:
    """Each kernel's best time in more runs. They work on copies of the inputs that they change."""
    timings = []
    for _ in range(_WARM_RUNS):
        inputs = [spare[k].copy() if k in spare else given for k, given in enumerate(run.inputs)]
        outputs = [
            given if output.reuses is None else inputs[output.reuses]
            for given, output in zip(run.outputs, program.outputs)
        ]
        timings.append(run.executable.profile(inputs, outputs, run.numbers))
    return [min(seconds) for seconds in zip(*timings)]


def _rates(kernel: Kernel, seconds: float) -> str:
    nanoseconds = max(seconds * 1e9, 1)
    flops, moved = kernel.flops / nanoseconds, kernel.bytes_moved / nanoseconds
    return f"{_duration(seconds):>9} {flops:8.1f} GFLOP/s {moved:7.1f} GB/s"


def _duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def difference(key: tuple[Any, ...], earlier: Iterable[tuple[Any, ...]]) -> str:
    """Why no plan fits `key`: how it differs from the latest one for the same operations."""
    entries, outline = key[0], _outline(key[0])
    for other in earlier:
        if len(other[0]) != len(entries) or _outline(other[0]) != outline:
            continue
        changed = [(old, new) for old, new in zip(other[0], entries) if old != new]
        for old, new in changed:
            if isinstance(new, Kind):
                return f"an input was {old} on {old.device or 'the host'} and is now {new}"
        if changed:
            return f"an argument of {changed[0][1][0].name} changed"
        return "the settings changed" if other[-1] != key[-1] else "other results are wanted"
    return "a new graph"


def _outline(entries: Sequence[Any]) -> list[object]:
    return [None if isinstance(entry, Kind) else (entry[0].name, entry[1:]) for entry in entries]
