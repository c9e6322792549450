"""Compiled plans, and the bounded cache that finds one by the structure of an expression.

A Python number is compiled in as a constant until it is seen with a second value. From then on it
is a run-time argument, so it costs one recompile at most.
"""

from __future__ import annotations

import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Any, Final

from uopc.ir import Ops, UOp, sink
from uopc.ir.abi import Buffer, Kernel
from uopc.lower import Options
from uopc.tensor.context import hooks
from uopc.tensor.context.config import current
from uopc.tensor.devices.registry import open_device
from uopc.tensor.lazy.graph import Graph, number_kinds, plan_nodes, slots_read
from uopc.tensor.lazy.values import KEY, LOCK
from uopc.tensor.plans.builds import Build
from uopc.tensor.plans.runs import Compilation, Recipe, Run

# A program uses a handful of plans. This leaves room for many shapes, in some tens of megabytes.
MAX_PLANS: Final = 256

# Attributes to set once a run has succeeded: an object, a name and a value for each.
Changes = Sequence[tuple[object, str, object]]


class Plan:
    """The compiled form of some tensors.

    `kernels` run in order, and each has a `name`, its `src` and its `flops`. `arena_bytes` is the
    temporary memory that a run needs.
    """

    def __init__(
        self,
        graph: Graph,
        device: str,
        donated: frozenset[int],
        constants: dict[int, Any],
        reason: str,
    ) -> None:
        started = time.perf_counter()
        entries = tuple(graph.entries)
        made = plan_nodes(entries, constants)
        results = [made[root] for root in graph.roots]
        # Equal results share a buffer, and so does a result that is an input in another shape.
        copies = {node: _input_slot(node) for node in results}
        computed = {node: at for node, at in zip(results, graph.roots) if copies[node] is None}
        places = {node: place for place, node in enumerate(computed)}
        places |= {node: len(computed) + slot for node, slot in copies.items() if slot is not None}
        self._places = [places[node] for node in results]
        self._constants = constants
        self._device = open_device(device)
        self._build: Build | None = None
        self._outputs: list[tuple[int, int | None]] = []
        self._compilation: Compilation | None = None
        if computed:
            chosen, whole = current(), sink(*computed)
            nodes = whole.toposort(enter_calls=False)
            free = (donated & slots_read(nodes)).difference(copies.values())
            options = Options(opt=chosen.opt, fuse_reduce=chosen.fuse_reduce)
            builder = hooks.ranks.staged if hooks.ranks.are_summed(nodes) else Build
            self._build = built = builder(whole, self._device, options, free)
            self._outputs = [(out.layout.nbytes, out.reuses) for out in built.program.outputs]
            self._recipe = Recipe(entries, constants, list(computed.values()), options, free)
            seconds, recalled = time.perf_counter() - started, built.recalled and not built.compiled
            self._compilation = Compilation(started, seconds, recalled, reason)
        self._overwritten = [slot for _, slot in self._outputs if slot is not None]

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return self._build.program.kernels if self._build else ()

    @property
    def arena_bytes(self) -> int:
        return self._build.program.arena_bytes if self._build else 0

    def __repr__(self) -> str:
        names = " ".join(kernel.name for kernel in self.kernels)
        return f"<Plan [{names}], arena of {self.arena_bytes:,} bytes>"

    def _allocate(self, inputs: list[Buffer]) -> list[Buffer]:
        """The program's outputs and then the inputs. `_places` has each root's place among them."""
        allocate = self._device.allocate
        outputs = [allocate(n) if slot is None else inputs[slot] for n, slot in self._outputs]
        return outputs + inputs

    def _run(
        self,
        graph: Graph,
        inputs: list[Buffer],
        outputs: list[Buffer],
        numbers: Sequence[Any],
        changes: Changes,
    ) -> None:
        """Run, and make the changes. Even under Ctrl-C, both happen or neither does."""
        finished = bytearray(1)
        try:
            if (built := self._build) is None:
                finished[0] = 1
            elif (chosen := current()).watched:
                loaded = (self._device, built.executable(inputs, numbers), built.program)
                run = Run(graph, self._recipe, *loaded, inputs, outputs, numbers, self._compilation)
                hooks.debugger.run(run, chosen, finished)
            else:
                built.executable(inputs, numbers).run(inputs, outputs, numbers, finished)
            if changes:
                commit(changes)
        except BaseException:
            if finished[0]:
                commit(changes)
            raise
        self._compilation = None


def commit(changes: Changes) -> None:
    """Set the attributes. The loop runs in C, so that no signal handler can stop it halfway."""
    deque(itertools.starmap(setattr, changes), maxlen=0)


def _input_slot(node: UOp) -> int | None:
    while node.op in (Ops.RESHAPE, Ops.STAGE, Ops.DETACH):
        node = node.src[0]
    return node.arg.slot if node.op is Ops.BUFFER else None


_PLANS: Final[OrderedDict[tuple[Any, ...], Plan]] = OrderedDict()


def plan_for(graph: Graph, device: str, donated: frozenset[int] = frozenset()) -> Plan:
    """The plan for a graph's roots. It may overwrite the inputs in the `donated` slots."""
    chosen = current()
    key = (tuple(graph.entries), tuple(graph.roots), donated, chosen.key)
    numbers = graph.numbers
    with LOCK:
        if (known := _PLANS.get(key)) is not None:
            _PLANS.move_to_end(key)
        is_asked = chosen.watched and known is None
        reason = hooks.debugger.why_new(key, reversed(_PLANS)) if is_asked else ""
    if known is None:
        kinds = number_kinds(key[0])
        constants = {slot: numbers[slot] for slot, kind in enumerate(kinds) if kind is not KEY}
    else:
        old = known._constants
        if [numbers[slot] for slot in old] == list(old.values()):
            return known
        constants = {slot: old[slot] for slot in old if [old[slot]] == [numbers[slot]]}
        slot = min(old.keys() - constants.keys())
        reason = f"the number {old[slot]} became {numbers[slot]}, and is now a run-time argument"
    plan = Plan(graph, device, donated, constants, reason)
    with LOCK:
        _PLANS[key] = plan
        while len(_PLANS) > MAX_PLANS:
            _PLANS.popitem(last=False)
    return plan
