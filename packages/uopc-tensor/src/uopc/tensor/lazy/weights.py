"""Which inputs of a plan are weights, and how what was made from a weight is kept fresh.

A weight's `Keeper` is one more owner of its buffer. Only a buffer with a single owner is ever
updated in place, so an assignment gives the tensor another. What was made from a buffer therefore
holds for as long as its keeper lives, and the keeper lives no longer than the value.
"""

from __future__ import annotations

from collections.abc import Collection

from uopc.tensor.lazy.graph import Graph
from uopc.tensor.lazy.values import DERIVED, LEAF, Keeper, Value


def declare_weight(value: Value) -> None:
    """Have a computed value count as a weight, as a parameter does."""
    value.keeper = Keeper(value.data, is_declared=True)


def weight_slots(
    graph: Graph, written: Collection[int], found: Collection[int] = ()
) -> frozenset[int]:
    """The slots of the parameters, the declared weights and the inputs that `jit` has `found`.

    A graph that trains has none, since its parameters change between any two runs. The answer never
    depends on earlier runs, so neither does the plan nor the rounding of its sums.
    """
    order, slots = graph.order, list(found)
    for slot, at in enumerate(graph.inputs):
        value = order[at]
        if value.role == LEAF and slot in written:
            return frozenset()
        if value.role == LEAF or (value.keeper is not None and value.keeper.is_declared):
            slots.append(slot)
    if not slots or DERIVED in [value.role for value in order]:
        return frozenset()
    return frozenset(slots).difference(written)


def keeper_of(value: Value) -> Keeper:
    """The keeper of the buffer that a value has now. Callers hold `LOCK`."""
    if (keeper := value.keeper) is None or keeper.buffer is not value.data:
        value.keeper = keeper = Keeper(value.data, keeper is not None and keeper.is_declared)
    return keeper
