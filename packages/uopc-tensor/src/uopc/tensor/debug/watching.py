"""Running a plan under what watches it: `check_nan`, `profile`, `debug` and `explain`."""

from __future__ import annotations

import contextlib
import sys
import time

from uopc.tensor.context.config import Settings
from uopc.tensor.debug import nans, reports, traces
from uopc.tensor.debug.trials import Trial
from uopc.tensor.plans.programs import source_of
from uopc.tensor.plans.runs import Run


def run_watched(run: Run, chosen: Settings, finished: bytearray) -> None:
    """Run a program. All that can refuse it comes first, so that a refusal changes nothing."""
    if chosen.debug >= 4 and run.compilation:
        print(source_of(run.program.kernels), file=sys.stderr)
    if chosen.check_nan:
        nans.require_no_nan(run)
    if chosen.watcher is not None:
        chosen.watcher(run)
    trial = Trial(run) if chosen.debug >= 3 else None
    with traces.opened(chosen.profile) if chosen.profile else contextlib.nullcontext() as trace:
        started = time.perf_counter()
        seconds = run.executable.profile(run.inputs, run.outputs, run.numbers, finished)
        took = time.perf_counter() - started
        if trace is not None:
            traces.append(trace, run, started, took, seconds)
    if chosen.debug:
        columns = [seconds] * (chosen.debug >= 2) + ([trial.best_seconds()] if trial else [])
        reports.say_run(run, took, columns)
