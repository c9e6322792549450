"""One run of a plan, as a watcher sees it, and trials of it that change nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from uopc.ir.abi import Buffer, Device, Executable, Program
from uopc.lower import Options
from uopc.tensor.lazy.graph import Graph

_WARM_RUNS: Final = 5


class Recipe(NamedTuple):
    """What, with a graph's entries, makes its program. `outputs` are positions among them."""

    constants: dict[int, Any]
    outputs: list[int]
    options: Options
    donated: frozenset[int]


class Compilation(NamedTuple):
    """How a plan came to be: when, in what time, whether all came from disk, and why."""

    started: float
    seconds: float
    recalled: bool
    reason: str

    @property
    def how(self) -> str:
        return "loaded from the disk cache" if self.recalled else "compiled"


class Run(NamedTuple):
    """A program that is about to run, with its arguments. Only its first has a `compilation`."""

    graph: Graph
    recipe: Recipe
    device: Device
    executable: Executable
    program: Program
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    numbers: Sequence[Any]
    compilation: Compilation | None


class Trial:
    """Repeats a run in memory of its own. It must be made before the run overwrites any input."""

    def __init__(self, run: Run) -> None:
        self._run = run
        outputs = run.program.outputs
        self._kept = {
            x.reuses: run.inputs[x.reuses].copy() for x in outputs if x.reuses is not None
        }
        self.outputs = [run.device.allocate(x.layout.nbytes * (x.reuses is None)) for x in outputs]

    def run(self) -> list[float]:
        """Fill `outputs`, and return each kernel's time."""
        run, inputs = self._run, list(self._run.inputs)
        for place, output in enumerate(run.program.outputs):
            if output.reuses is not None:
                self.outputs[place] = inputs[output.reuses] = self._kept[output.reuses].copy()
        return run.executable.profile(inputs, self.outputs, run.numbers)

    def best_seconds(self) -> list[float]:
        """Each kernel's best time in a few runs."""
        return [min(seconds) for seconds in zip(*[self.run() for _ in range(_WARM_RUNS)])]
