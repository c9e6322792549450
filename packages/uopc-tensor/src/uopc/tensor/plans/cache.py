"""Compiled plans, and the bounded cache that finds one by the structure of an expression.

A Python number is compiled in as a constant until it is seen with a second value. From then on it
is a run-time argument, so it costs one recompile at most.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, Final

from uopc.tensor.context import hooks
from uopc.tensor.context.config import current
from uopc.tensor.lazy.graph import Graph, number_kinds, plan_nodes
from uopc.tensor.lazy.values import KEY, LOCK
from uopc.tensor.plans.plan import Plan

# A program uses a handful of plans. This leaves room for many shapes, in some tens of megabytes.
MAX_PLANS: Final = 256

_PLANS: Final[OrderedDict[tuple[Any, ...], Plan]] = OrderedDict()


def plan_for(
    graph: Graph, device: str, donated: frozenset[int] = frozenset(), *, specialised: bool = False
) -> Plan:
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
    made = plan_nodes(key[0], constants)
    results = {at: made[at] for at in graph.roots}
    plan = Plan(results, graph.roots, device, donated, constants, reason)
    with LOCK:
        _PLANS[key] = plan
        while len(_PLANS) > MAX_PLANS:
            _PLANS.popitem(last=False)
    return plan
