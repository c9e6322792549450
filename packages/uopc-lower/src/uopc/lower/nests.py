"""A kernel between rangeify and scheduling: loop nests of scalar loads and stores."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from uopc.ir import AddrSpace, Ops, UOp, sink
from uopc.ir.scopes import memory_root
from uopc.lower.indices import both, gate_of, gated, strides


@dataclass(frozen=True)
class LoopNest:
    """A SINK of STOREs, run for every value of `axes`. Axes of kind REDUCE must run in order."""

    axes: tuple[UOp, ...]
    body: UOp

    @cached_property
    def nodes(self) -> list[UOp]:
        return self.body.toposort()

    @cached_property
    def reductions(self) -> list[UOp]:
        """The REDUCEs, inner ones first."""
        return [node for node in self.nodes if node.op is Ops.REDUCE]

    @cached_property
    def accesses(self) -> dict[UOp, dict[UOp, int | None]]:
        """Each LOAD and STORE, with the strides of its address."""
        found = [node for node in self.nodes if node.op in (Ops.LOAD, Ops.STORE)]
        return {node: strides(node.src[0].src[1]) for node in found}

    def guarded(self, gate: UOp) -> LoopNest:
        """The nest, storing to BUFFERs only where `gate` holds."""
        stores = [
            gated(x, both(gate, gate_of(x))) if x.src[0].addrspace is AddrSpace.GLOBAL else x
            for x in self.body.src
        ]
        return LoopNest(self.axes, sink(*stores))


@dataclass(frozen=True)
class RowKernel:
    """Nests that run one after another, for every value of `rows`. Each ALLOC holds one row."""

    rows: tuple[UOp, ...]
    nests: tuple[LoopNest, ...]

    def program(self) -> UOp:
        """The kernel as a loop program."""
        return chain(nest.body.end(*nest.axes) for nest in self.nests).end(*self.rows)


def chain(effects: Iterable[UOp]) -> UOp:
    """A SINK of the effects, in which each reads scratch memory after those that wrote it."""
    written: dict[UOp, UOp] = {}
    linked = []
    for effect in effects:
        stores = [node for node in effect.toposort() if node.op is Ops.STORE]
        linked.append(effect.substitute(written))
        for memory in {memory_root(store) for store in stores}:
            if memory.op is Ops.ALLOC:
                written[memory] = memory.after(linked[-1])
    return linked[0] if len(linked) == 1 else sink(*linked)
