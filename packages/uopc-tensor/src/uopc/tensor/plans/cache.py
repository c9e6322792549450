"""The bounded caches that find a plan by the structure of an expression, and what is compiled.

A Python number is compiled in as a constant until it is seen with a second value. From then on it
is a run-time argument, so it costs one recompile at most. Likewise a graph's first size gets a
specialised plan, and its second a general one, with lengths for the sizes that changed. If a user's
pass would miss a constant, each value gets a plan, which is kept in `_PINNED`.

A graph is looked for in `_PLANS`, which has the specialised plans, and then in `_SIZED`, which has
the sizes that general plans have served. If it is in neither, its `row` of sizes is matched against
the patterns of its family in `_FAMILIES`. Only if none fits is anything compiled.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, Final, NamedTuple

from uopc.tensor.context import hooks
from uopc.tensor.context.config import Settings, current
from uopc.tensor.lazy.graph import Entries, Graph, number_kinds, plan_nodes
from uopc.tensor.lazy.recipes import outline, size_named
from uopc.tensor.lazy.values import KEY, LOCK
from uopc.tensor.plans.families import Family, family_for
from uopc.tensor.plans.fitting import Pattern, Row
from uopc.tensor.plans.general import GeneralPlan
from uopc.tensor.plans.passes import NumberTest
from uopc.tensor.plans.plan import Plan
from uopc.tensor.plans.runs import Slots

# A program uses a handful of plans. This leaves room for many shapes, in some tens of megabytes.
MAX_PLANS: Final = 256
# The keys of the sizes that general plans have served hold this many entries in all, in about a
# hundred megabytes at most. Finding another size takes only a second walk of its graph.
MAX_SIZED_ENTRIES: Final = 1 << 19
# What the tables of a plan at one size weigh, in entries.
_TABLE_ENTRIES: Final = 128
_PASS_CHANGED: Final = "the passes now leave another graph, or the schedule has changed"

_Key = tuple[Entries, tuple[int, ...], Slots, str]
_Constants = dict[int, Any]


class _Call(NamedTuple):
    key: _Key
    numbers: Sequence[Any]
    device: str


class _General:
    """A graph with Dims, and its plan. That is replaced when one of its `constants` changes."""

    plan: GeneralPlan
    constants: _Constants

    def __init__(self, entries: Entries, pattern: Pattern) -> None:
        self._entries, self._conditions = entries, pattern.conditions
        self.numbers: Sequence[Any] = ()  # Those of its latest call.

    def compile(
        self, call: _Call, constants: _Constants, lengths: dict[str, int], reason: str
    ) -> GeneralPlan:
        _, roots, slots, _ = call.key
        graph = (self._entries, roots, call.device, slots)
        plan = GeneralPlan(*graph, constants, self._conditions, lengths, reason)
        plan.at(lengths)  # Whatever fails to compile fails here.
        with LOCK:
            self.plan, self.constants = plan, constants
        return plan


class _Plans(Family[_General]):
    """`constants` are the numbers that have been the same at every size."""

    constants: _Constants | None = None


_Found = tuple[_Plans, _General, dict[str, int]]


class _Sized(dict[_Key, _Found]):
    """The general plan and the lengths for each key. The oldest make room for new ones."""

    _weight = 0

    def clear(self) -> None:
        super().clear()
        self._weight = 0

    def add(self, key: _Key, found: _Found) -> None:
        with LOCK:
            self._weight += (key not in self) * (len(key[0]) + _TABLE_ENTRIES)
            self[key] = found
            while self._weight > MAX_SIZED_ENTRIES and self:
                del self[oldest := next(iter(self))]
                self._weight -= len(oldest[0]) + _TABLE_ENTRIES


_PLANS: Final[OrderedDict[_Key, Plan]] = OrderedDict()
_FAMILIES: Final[dict[Hashable, _Plans]] = {}
_SIZED: Final = _Sized()
_PINNED: Final[dict[tuple[_Key, str], tuple[NumberTest | None, Plan | None]]] = {}


def forget_plans() -> None:
    """Empty the caches, as they are in a new process."""
    with LOCK:
        for cache in (_PLANS, _FAMILIES, _SIZED, _PINNED):
            cache.clear()


def plan_for(
    graph: Graph,
    device: str,
    slots: Slots = Slots(),
    *,
    specialised: bool = False,
    is_kept: bool = False,
) -> Plan:
    """The plan for a graph's roots. One that `is_kept` is run again without being looked up."""
    chosen = current()
    key = (tuple(graph.entries), tuple(graph.roots), slots, chosen.key)
    plan = _shared(key, graph.numbers, device, specialised, chosen)
    if chosen.passes and len(plan._constants) < len(graph.numbers):
        return _pinned(_Call(key, graph.numbers, device), plan._constants, is_kept) or plan
    return plan


def _pinned(call: _Call, some: _Constants, is_kept: bool) -> Plan | None:
    """A plan with every number as a constant, unless the user's passes do as well with `some`.

    The passes may change, and only a plan that is looked up at each use can be tested again.
    """
    if len(every := _every_constant(call)) == len(some):
        return None
    test, plan = _PINNED.get(name := (call.key, repr(every)), (None, None))
    if not is_kept and (test is None or test.some.keys() != some.keys() or test.is_stale()):
        test = NumberTest(*call.key[:2], some, every)
    is_needed = is_kept or (test is not None and test.do_numbers_matter)
    if is_needed and (plan is None or plan._is_stale()):
        plan = _compiled(call, every, "a number changed, and the passes need it as a constant")
    with LOCK:
        _PINNED.pop(name, None)
        _PINNED[name] = test, plan
        if len(_PINNED) > MAX_PLANS:
            del _PINNED[next(iter(_PINNED))]
    return plan if is_needed else None


def _shared(
    key: _Key, numbers: Sequence[Any], device: str, specialised: bool, chosen: Settings
) -> Plan:
    """The plan that serves all values of the numbers that have changed."""
    with LOCK:
        if (known := _PLANS.get(key)) is not None:
            _PLANS.move_to_end(key)
    if known is not None and _are_same(known._constants, numbers):
        if chosen.calls_back and known._is_stale():
            return _specialised(_Call(key, numbers, device), known._constants, _PASS_CHANGED)
        return known
    call = _Call(key, numbers, device)
    specialised = specialised or chosen.watcher is not None
    if known is None and not specialised and (sized := _SIZED.get(key)) is not None:
        return _from_general(call, *sized)
    return _new_plan(call, known, specialised)


def _new_plan(call: _Call, stale: Plan | None, specialised: bool) -> Plan:
    """For a size that is new, or whose specialised plan is `stale` since a number changed."""
    key, numbers, _ = call
    rest, row = outline(key[0])
    family = family_for(_FAMILIES, (rest, *key[1:]), _Plans)
    for pattern, general in () if specialised else family.members:
        lengths = pattern.match(row)
        if lengths is None or not general.plan.allows(lengths):
            continue
        if stale is None or _are_same(general.constants, numbers):
            with LOCK:
                _PLANS.pop(key, None)
            _SIZED.add(key, (family, general, lengths))
            return _from_general(call, family, general, lengths)
    every = _every_constant(call)
    family.constants = _unchanged(every if family.constants is None else family.constants, numbers)
    if stale is not None:
        old = stale._constants
        return _specialised(call, _unchanged(old, numbers), _number_change(old, numbers))
    reason = _why_new(key)
    # The sizes of a plan that was only looked at say nothing of those that will be run.
    if not specialised:
        family.note(row)
    if not specialised and any(other != row for other in family.rows):
        try:
            general, lengths = _generalised(call, family, row, reason)
        except Exception as error:  # The specialised plan will raise whatever is a real error.
            reason += f"; it gets no run-time lengths, since {error}"
        else:
            _SIZED.add(key, (family, general, lengths))
            return _from_general(call, family, general, lengths)
    return _specialised(call, every, reason)


def _generalised(
    call: _Call, family: _Plans, row: Row, reason: str
) -> tuple[_General, dict[str, int]]:
    entries, pattern = family.generalised(call.key[0], row)
    general, lengths = _General(entries, pattern), pattern.values(row)
    if current().watched:
        reason = _length_change(call.key[0], family, pattern, row, reason)
    general.compile(call, family.constants or {}, lengths, reason)
    family.add(pattern, general)
    return general, lengths


def _from_general(call: _Call, family: _Plans, general: _General, lengths: dict[str, int]) -> Plan:
    numbers = call.numbers
    family.touch()
    with LOCK:
        plan, constants = general.plan, general.constants
        before, general.numbers = general.numbers, numbers
    if not (is_same := _are_same(constants, numbers)) or (current().calls_back and plan.is_stale()):
        family.constants = _unchanged(family.constants or {}, numbers)
        reason = _PASS_CHANGED if is_same else _number_change(constants, numbers)
        try:
            plan = general.compile(call, _unchanged(constants, numbers), lengths, reason)
        except Exception as error:
            reason += f"; it gets no run-time lengths, since {error}"
            return _specialised(call, _unchanged(constants, numbers), reason)
    if (sized := plan.for_call(lengths)) is not None:
        return sized
    constants = _unchanged(_every_constant(call), before or numbers)
    return _specialised(call, constants, "its sizes have settled, so it gets a plan of their own")


def _compiled(call: _Call, constants: _Constants, reason: str) -> Plan:
    entries, roots, slots, _ = call.key
    made = plan_nodes(entries, constants)
    return Plan({at: made[at] for at in roots}, roots, call.device, slots, constants, reason)


def _specialised(call: _Call, constants: _Constants, reason: str) -> Plan:
    plan = _compiled(call, constants, reason)
    with LOCK:
        _PLANS[call.key] = plan
        while len(_PLANS) > MAX_PLANS:
            _PLANS.popitem(last=False)
    return plan


def _every_constant(call: _Call) -> _Constants:
    kinds = number_kinds(call.key[0])
    return {slot: call.numbers[slot] for slot, kind in enumerate(kinds) if kind is not KEY}


def _are_same(constants: _Constants, numbers: Sequence[Any]) -> bool:
    return [numbers[slot] for slot in constants] == list(constants.values())


def _unchanged(constants: _Constants, numbers: Sequence[Any]) -> _Constants:
    return {slot: old for slot, old in constants.items() if [old] == [numbers[slot]]}


def _number_change(constants: _Constants, numbers: Sequence[Any]) -> str:
    slot = min(constants.keys() - _unchanged(constants, numbers).keys())
    return f"the number {constants[slot]} became {numbers[slot]}, and is now a run-time argument"


def _why_new(key: _Key) -> str:
    if not current().watched:
        return ""
    with LOCK:
        earlier = [*reversed(_PLANS), *reversed(_SIZED)]
    return hooks.debugger.why_new(key, sorted(earlier, key=lambda other: other[0] != key[0]))


def _length_change(entries: Entries, family: _Plans, new: Pattern, row: Row, reason: str) -> str:
    """Which sizes are lengths in a new pattern, and why the earlier ones did not do."""
    for old, _ in reversed(family.members):
        if not old.describes(row, old.values(row)):
            reason = "its sizes changed in a new way"
        elif outgrown := old.outgrown(row):
            reason = f"the length {outgrown[0]} outgrew its capacity of {outgrown[0].capacity}"
        else:
            reason = "an operation works in another way at these sizes"
    made = [
        f"{size_named(entries, at)} became the length {length}, up to {length.capacity * times}"
        for length, (at, times) in new.lengths.items()
    ]
    return "; ".join([reason, *made])
