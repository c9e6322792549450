"""A graph with sums over the ranks of an MPI job, as programs with exchanges between them.

Such a sum is a marked CALL in the graph, so laziness and `jit` need not know of it. Each stage
computes all that waits for no further sum. Only the last may overwrite inputs, so a failure on any
rank before the last exchange leaves the state on every rank as it was.
"""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Final, NamedTuple

from uopc.distributed.ranks import world
from uopc.ir import Ops, UOp, sink
from uopc.ir.abi import Buffer, Device, Kernel, Number, Output, Program
from uopc.lower import Options
from uopc.tensor.lazy.arrays import STORED_AS
from uopc.tensor.lazy.graph import slots_read
from uopc.tensor.lazy.values import LOCK
from uopc.tensor.plans.builds import Build

_MARK: Final = "sum_over_ranks_"


def sum_over_ranks(x: UOp, *, label: str) -> UOp:
    """The elementwise sum of every rank's `x`. They must all give the same `label`."""
    return UOp.param(0, x.dtype, x.shape).call(x, name=_MARK + label)


def sums_over_ranks(nodes: Iterable[UOp]) -> list[UOp]:
    """Those of the nodes that are such sums."""
    return [x for x in nodes if x.op is Ops.CALL and x.arg.name.startswith(_MARK)]


class _Stage(NamedTuple):
    """A program whose first outputs are then summed over the ranks, and are the nodes `sums`.

    `results` has each output's place among the whole graph's, or None if it has none.
    """

    build: Build
    sums: list[UOp]
    results: list[int | None]


class Stages:
    """Stands in for a `Build`. `program` lists the kernels and outputs, but cannot be loaded."""

    def __init__(
        self, graph: UOp, device: Device, options: Options, donated: frozenset[int]
    ) -> None:
        self._device, self._stages = device, list[_Stage]()
        self._slots = slot = 1 + max(slots_read(graph.toposort(enter_calls=False)), default=-1)
        left = dict(enumerate(graph.src))
        while left:
            sums, waiting = _first_sums(sink(*left.values()))
            ready = {at: node for at, node in left.items() if node not in waiting}
            made = [*sums, *ready.values()]
            whole = sink(*[node.src[1] for node in sums], *ready.values())
            free = frozenset() if sums else donated & slots_read(whole.toposort(enter_calls=False))
            results = [next((at for at in left if left[at] is node), None) for node in sums]
            results += ready
            self._stages.append(_Stage(Build(whole, device, options, free), sums, results))
            stored = {
                node: UOp.buffer(slot + at, node.dtype, math.prod(node.shape)).reshape(node.shape)
                for at, node in enumerate(made)
            }
            slot += len(made)
            left = {at: node for at, node in left.items() if at not in results}
            left = dict(zip(left, sink(*left.values()).substitute(stored).src))
        self.recalled = all(stage.build.recalled for stage in self._stages)

    @property
    def compiled(self) -> int:
        return sum(stage.build.compiled for stage in self._stages)

    @property
    def outputs(self) -> tuple[Output, ...]:
        found: dict[int | None, Output] = {}
        for build, _, results in self._stages:
            found |= zip(results, build.outputs, strict=True)
        found.pop(None, None)
        return tuple([found[at] for at in range(len(found))])

    def allows(self, lengths: Mapping[str, int]) -> bool:
        return all(stage.build.allows(lengths) for stage in self._stages)

    def at(self, lengths: Mapping[str, int]) -> Stages:
        sized = copy.copy(self)
        sized._stages = [stage._replace(build=stage.build.at(lengths)) for stage in self._stages]
        return sized

    @property
    def program(self) -> Program:
        kernels: list[Kernel] = []
        for build, sums, _ in self._stages:
            kernels += build.program.kernels
            if sums:
                moved = sum(x.layout.nbytes for x in build.program.outputs[: len(sums)])
                kernels.append(Kernel(name=_MARK[:-1], symbol=_MARK, src="", bytes_moved=moved))
        return replace(
            self._stages[-1].build.program,
            kernels=tuple(kernels),
            outputs=self.outputs,
            arena_bytes=max(stage.build.program.arena_bytes for stage in self._stages),
        )

    def executable(self, inputs: Sequence[Buffer], numbers: Sequence[Number]) -> Stages:
        return self

    def profile(
        self,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        scalars: Sequence[Number] = (),
        finished: bytearray | None = None,
    ) -> list[float]:
        known, seconds = list(inputs[: self._slots]), list[float]()
        for build, sums, results in self._stages:
            made = [
                self._device.allocate(int(output.layout.nbytes)) if at is None else outputs[at]
                for at, output in zip(results, build.outputs)
            ]
            executable = build.executable(known, scalars)
            seconds += executable.profile(known, made, scalars, None if sums else finished)
            if sums:
                seconds.append(_exchange(sums, made))
            known += made
        if finished is not None:
            finished[0] = 1
        return seconds

    run = profile


def _first_sums(graph: UOp) -> tuple[list[UOp], set[UOp]]:
    """The sums that wait for no other, and all the nodes that are a sum or wait for one."""
    nodes = graph.toposort(enter_calls=False)
    sums = sums_over_ranks(nodes)
    waiting = set(sums)
    for node in nodes:
        if not waiting.isdisjoint(node.src):
            waiting.add(node)
    return [node for node in sums if node.src[1] not in waiting], waiting


def _exchange(sums: list[UOp], buffers: list[Buffer]) -> float:
    started, job = time.perf_counter(), world()
    assert job is not None
    with LOCK:
        job.meet(" ".join([node.arg.name for node in sums]))
        for node, buffer in zip(sums, buffers):
            job.add(buffer, STORED_AS[node.dtype])
    return time.perf_counter() - started
