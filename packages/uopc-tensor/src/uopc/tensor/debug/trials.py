"""Trials of a run, which change nothing."""

from __future__ import annotations

from typing import Final

from uopc.tensor.plans.runs import Run

_WARM_RUNS: Final = 5


class Trial:
    """Repeats a run in memory of its own. It must be made before the run overwrites any input."""

    def __init__(self, run: Run) -> None:
        self._run = run
        outputs = run.program.outputs
        self._kept = {
            x.reuses: run.inputs[x.reuses].copy() for x in outputs if x.reuses is not None
        }
        self.outputs = [
            run.device.allocate(int(x.layout.nbytes) * (x.reuses is None)) for x in outputs
        ]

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
