"""The process that holds one entrant of `benchmarks.lengths`: one function, for any shapes."""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.peers import PEERS, published
from benchmarks.worker import others_seconds, serve
from benchmarks.workloads import Array, Workload


def arguments(workload: Workload) -> list[Array]:
    if workload.kind == "minilm":
        return list(published.inputs(workload).values())
    labels = workloads.labels(workload)[:1] if workload.trains else []
    return [*workloads.operands(workload), *labels]


class Resizer:
    """Each public method is a request that the benchmark can make."""

    def __init__(self, name: str) -> None:
        self._peer = PEERS[name]
        self._module: Any = None
        self._function: Callable[..., Any] = lambda: None

    def start(self) -> None:
        self._module = importlib.import_module(f"benchmarks.peers.with_{self._peer.library}")

    def load(self, workload: Workload) -> float:
        """The seconds that it takes to build the model, once it is downloaded and all imported."""
        if workload.kind == "minilm":
            importlib.import_module("onnx")
            published.minilm_file()
        began = time.perf_counter()
        self._function = self._module.function(workload, self._peer.compiled)
        return time.perf_counter() - began

    def run(self, calls: Sequence[Workload]) -> tuple[float, Array]:
        """The seconds that the calls take from arrays to arrays, and all their results in a row."""
        inputs, module = list(map(arguments, calls)), self._module
        began = time.perf_counter()
        results = [module.to_numpy(self._function(*map(module.from_numpy, x))) for x in inputs]
        return time.perf_counter() - began, np.concatenate(results, axis=None)

    def alternate(
        self, timed: Workload, other: Workload, seconds: float
    ) -> tuple[list[float], float]:
        """Call with each in turn for this long, after one call of each to settle.

        Returns how long each call of `timed` took, and how many cores others used meanwhile.
        """
        first, second = (list(map(self._module.from_numpy, arguments(x))) for x in (timed, other))
        function, clock, calls = self._function, time.perf_counter, list[float]()
        function(*first)
        others, began = others_seconds(), clock()
        while not calls or clock() - began < seconds:
            function(*second)
            before = clock()
            function(*first)
            calls.append(clock() - before)
        return calls, (others_seconds() - others) / (clock() - began)


if __name__ == "__main__":
    serve(Resizer(sys.argv[1]), is_uopc=PEERS[sys.argv[1]].library == "uopc")
