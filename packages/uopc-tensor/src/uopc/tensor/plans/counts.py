"""Computing how many elements a mask selects, ahead of the operations whose shapes depend on it.

What the mask is computed from is often read again later. The costly part of that is stored along
with the count, or else the work of n layers that each have a mask would grow as n squared.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any, Final

from uopc.ir import Ops, dtypes
from uopc.ir.sizes import hint
from uopc.tensor.lazy import arrays, ownership
from uopc.tensor.lazy.graph import Graph
from uopc.tensor.lazy.handle import Handle
from uopc.tensor.lazy.recipes import kind_at
from uopc.tensor.lazy.values import LOCK, Kind, Operation, Pick, Same, Value
from uopc.tensor.plans.realize import realize
from uopc.tensor.plans.schedules import for_counting

_COSTLY: Final = frozenset({Ops.REDUCE, Ops.SCATTER, Ops.CALL})
# So many elementwise operations in a row cost more than storing their result and reading it.
_LONGEST_CHAIN: Final = 12


def counted(positions: Value, count: Value, held: Container[Value] | None = None) -> int:
    """Compute both, and return the count. `held` may be read later: by default, all that can be."""
    graph = Graph()
    with LOCK:
        graph.add([positions, count], stop_at_parameters=True)
        if held is None:
            wanted = ownership.held_values(graph)
        else:
            wanted = [at for at, value in enumerate(graph.order) if value in held]
    wanted = [at for at in wanted if at not in graph.roots]
    stored = [graph.order[at] for at in [*graph.roots, *worth_storing(graph.entries, wanted)]]
    del graph  # It would count as a reference to each input.
    with for_counting():
        realize([Handle._of(value.alias()) for value in stored])
    return int(arrays.fetch(count))


def worth_storing(
    entries: Sequence[Any], wanted: Iterable[int], known: Container[int] = ()
) -> list[int]:
    """The entries to store, so that the `wanted` ones follow cheaply from them and the `known`."""
    costly: dict[int, bool] = {}
    stack = list(wanted)
    while stack:
        at = stack.pop()
        if at not in costly and at not in known and type(entries[at]) is not Kind:
            costly[at] = _is_costly(entries, at)
            stack += () if costly[at] else entries[at][1:]
    stored, chains = [], dict[int, int]()
    for at in sorted(costly):
        chain = 1 + max([chains.get(source, 0) for source in entries[at][1:]], default=0)
        if costly[at] or (chain > _LONGEST_CHAIN and _is_compact(entries, at)):
            stored.append(at)
        else:
            chains[at] = chain
    return stored


def _is_costly(entries: Sequence[Any], at: int) -> bool:
    step = entries[at][0]
    if isinstance(step, Operation) and not step.kinds:
        return any(node.op in _COSTLY for node in step.body.toposort(enter_calls=False))
    return isinstance(step, Pick)


def _is_compact(entries: Sequence[Any], at: int) -> bool:
    """Whether it is an array of its own, and no larger than an operand, as a broadcast would be."""
    step, *sources = entries[at]
    kind, sizes = kind_at(entries, at), [hint(kind_at(entries, x).size) for x in sources]
    is_array = kind.dtype is not dtypes.void and not isinstance(step, Same)
    return is_array and hint(kind.size) <= max(sizes, default=0)
