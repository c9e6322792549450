"""The process that holds one entrant of `benchmarks.compiled`: eager, Inductor or uopc."""

from __future__ import annotations

import dataclasses
import gc
import importlib
import itertools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from benchmarks.peers.architectures import batch_for, model_for
from benchmarks.worker import WARM_UP_CALLS, Worker, serve
from benchmarks.workloads import LABEL_SETS, WEIGHT_DECAY, Array, Workload

# Adam's first steps follow the signs of gradients. At a larger rate, rounding parts the peers.
LEARNING_RATE = 1e-5


class Backend(Worker):
    """Inductor freezes weights if TORCHINDUCTOR_FREEZING is set, and uopc if the workload says."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._name = name
        self._function: Callable[[dict[str, Any]], Any] = lambda batch: None

    def start(self) -> None:
        importlib.import_module("torch._dynamo")

    def load(self, workload: Workload) -> float:
        """Build the model. That counts as no time, and it is compiled when it is first called."""
        torch.compiler.reset()
        model = compiled = model_for(workload)
        if self._name == "uopc":
            options = {"strict": True, "freeze": bool(workload.options.get("freeze"))}
            compiled = torch.compile(model, backend="uopc", fullgraph=True, options=options)
        elif self._name == "torch.compile":
            compiled = torch.compile(model, fullgraph=True)
        if not model.training:
            self._function = torch.no_grad()(lambda batch: compiled(**batch)[0])
            return 0
        optimizer = torch.optim.AdamW(
            model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
        )

        def step(batch: dict[str, Any]) -> Any:
            optimizer.zero_grad()
            loss = compiled(**batch).loss
            loss.backward()
            optimizer.step()
            return loss.detach()

        self._function = step
        return 0

    def run(self, calls: Sequence[Workload]) -> tuple[float, Array]:
        """The seconds that the calls take, and all their results in a row."""
        batches = list(map(batch_for, calls))
        began = time.perf_counter()
        results = list(map(self._function, batches))
        return time.perf_counter() - began, np.concatenate(results, axis=None)

    def first_call(self, workload: Workload) -> float:
        self.load(workload)
        return self.run([workload])[0]

    def prepare(self, workload: Workload) -> Array:
        self.load(workload)
        seeds = range(LABEL_SETS if workload.options.get("trains") else 1)
        calls = [dataclasses.replace(workload, seed=seed) for seed in seeds]
        batches = itertools.cycle(map(batch_for, calls))
        self._run = lambda: self._function(next(batches))
        results = np.stack([self._run().float() for _ in range(WARM_UP_CALLS)])
        gc.collect()
        return results


if __name__ == "__main__":
    serve(Backend(sys.argv[1]), is_uopc=sys.argv[1] == "uopc")
