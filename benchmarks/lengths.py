"""Shapes that change: whole jobs beside a peer, and plans with lengths beside specialised ones."""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from benchmarks.race import (
    CACHES,
    QUIET_CORES,
    TOLERANCE,
    Effort,
    Outcome,
    PeerError,
    Remote,
    difference,
    disagreements,
)
from benchmarks.workloads import Workload, attention, gpt, rows

TURN = 10  # Calls. A turn is then a fraction of a second, within which the host's speed holds.


class RemoteResizer(Remote):
    module = "benchmarks.peers.resizer"


def minilm(length: int) -> Workload:
    return Workload(f"minilm-1x{length}", "minilm", ((1, length),))


def gpt_step(length: int) -> Workload:
    model = gpt(f"gpt-step-6x{length}", layers=3, dim=192, context=256, batch=6)
    return dataclasses.replace(model, shapes=((6, length),))


def product(count: int) -> Workload:
    return Workload(f"matmul-{count}x512x512", "matmul", ((count, 512), (512, 512)))


def causal_attention(length: int) -> Workload:
    return attention(f"attention-8x{length}x64", (1, 8, length, 64))


def softmax(width: int) -> Workload:
    return rows(f"softmax-1024x{width}", "softmax", (1024, width))


def layer_norm(count: int) -> Workload:
    return rows(f"layernorm-{count}x768", "layernorm", (count, 768))


def convnet(height: int) -> Workload:
    width, filters = height * 3 // 2, ((32, 3, 3, 3), (64, 32, 3, 3), (64, 64, 3, 3))
    return Workload(f"convnet-{height}x{width}", "convnet", ((2, 3, height, width), *filters))


class Job(NamedTuple):
    """Calls of one model, each with inputs of its own, and the peer that they are compared with."""

    name: str
    peer: str
    calls: Sequence[Workload]


def jobs(seed: int) -> list[Job]:
    random = np.random.default_rng(seed)
    sentences = map(minilm, random.integers(3, 120, 300, endpoint=True).tolist())
    steps = map(gpt_step, random.integers(12, 127, 200, endpoint=True).tolist())
    return [
        Job(name, peer, [dataclasses.replace(x, seed=at) for at, x in enumerate(calls)])
        for name, peer, calls in (
            ("minilm-300-sentences", "onnxruntime", sentences),
            ("gpt-200-steps", "torch", steps),
        )
    ]


class Comparison(NamedTuple):
    """A workload, two of other sizes to show first, and a neighbour to take turns with."""

    workload: Workload
    shown: Sequence[Workload]
    neighbour: Workload


COMPARISONS = tuple(
    Comparison(family(size), [family(each) for each in shown], family(size + 2))
    for family, shown, sizes in (
        (minilm, (40, 70), (16, 45, 128)),
        (gpt_step, (40, 70), (16, 45, 128)),
        (product, (90, 150), (16, 100, 1024)),
        (causal_attention, (90, 150), (32, 100, 1024)),
        (softmax, (90, 150), (32, 100, 1024)),
        (layer_norm, (90, 150), (32, 100, 1024)),
        (convnet, (40, 70), (32, 50, 128)),
    )
    for size in sizes
)


@dataclass
class Passes:
    """Each entrant's seconds for each pass of a job, and why any has none."""

    seconds: dict[str, list[float]]
    problems: dict[str, str] = field(default_factory=dict)

    @contextlib.contextmanager
    def noting(self, name: str) -> Iterator[None]:
        try:
            yield
        except PeerError as error:
            self.drop({name: str(error)})

    def drop(self, problems: dict[str, str]) -> None:
        self.problems |= problems
        self.seconds = {name: x for name, x in self.seconds.items() if name not in problems}


def run_job(job: Job, names: Sequence[str], kind: type[Remote] = RemoteResizer) -> Passes:
    """Two passes, of which the first starts from empty caches and includes loading the model."""
    passes = Passes({name: [0.0, 0.0] for name in names})
    with contextlib.ExitStack() as stack:
        remotes = {}
        for name in names:
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            caches = dict.fromkeys(CACHES, cache)
            remotes[name] = stack.enter_context(kind(name, **caches))
            with passes.noting(name):
                passes.seconds[name][0] += remotes[name].ask("load", job.calls[0])
        for number in range(2):
            for start in range(0, len(job.calls), TURN):
                results = {}
                for name in list(passes.seconds):
                    with passes.noting(name):
                        turn = job.calls[start : start + TURN]
                        seconds, results[name] = remotes[name].ask("run", turn)
                        passes.seconds[name][number] += seconds
                passes.drop(disagreements(results))
    return passes


def compare(comparison: Comparison, effort: Effort) -> Outcome:
    """The times of a plan with "lengths" and of a "specialised" one, each in a new process."""
    workload, outcome = comparison.workload, Outcome()
    turns = {"lengths": [workload, comparison.neighbour], "specialised": [workload, workload]}
    shared: dict[str, list[float]] = {name: [] for name in turns}
    with RemoteResizer("uopc") as general, RemoteResizer("uopc") as fixed:
        remotes = {"lengths": general, "specialised": fixed}
        for remote in remotes.values():
            remote.ask("load", workload)
        general.ask("run", comparison.shown)
        error = difference(*(remote.ask("run", [workload])[1] for remote in remotes.values()))
        # The steps that were shown have trained one of the models. The jobs check training.
        if error > TOLERANCE and not workload.trains:
            raise PeerError(f"the two plans differ by {error:.1e}")
        for _ in range(effort.rounds):
            for name, remote in remotes.items():
                calls, others = remote.ask("alternate", *turns[name], effort.seconds)
                outcome.rounds.setdefault(name, []).append(statistics.median(calls))
                shared[name].append(others)
    outcome.disturbed = {name for name in turns if statistics.median(shared[name]) >= QUIET_CORES}
    return outcome
