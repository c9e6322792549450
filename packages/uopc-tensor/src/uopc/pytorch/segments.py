"""A segment: nodes that run as one plan, on PyTorch's own memory.

Nothing is assumed of a call's tensors. Their dtypes, shapes and strides select a `Call`, which has
the plan and the layouts of its results. One conversion serves all sizes of a symbolic shape.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch.fx import Node

from uopc.ir.abi import HostDevice
from uopc.pytorch import memory
from uopc.pytorch.conversion import Converted, Part, Signature, converted
from uopc.pytorch.frozen import frozen
from uopc.pytorch.layouts import Foreseen, Form, form_of, measured
from uopc.pytorch.options import Options
from uopc.pytorch.symbols import Lengths, fitted, formula
from uopc.tensor.context.config import current, say, settings
from uopc.tensor.lazy.graph import plan_nodes
from uopc.tensor.lazy.operations import symbolic
from uopc.tensor.lazy.values import LOCK
from uopc.tensor.plans.general import GeneralPlan
from uopc.tensor.plans.plan import Plan
from uopc.tensor.plans.runs import Slots

# A call for one size is some kilobytes of tables. These hold every length of a few batch sizes.
_MAX_CALLS: Final = 1024
_MAX_SIGNATURES: Final = 64


class General(NamedTuple):
    """A plan on run-time lengths."""

    lengths: Lengths
    made: Converted
    plan: GeneralPlan

    def allows(self, symbols: Mapping[str, int]) -> bool:
        return self.lengths.holds(symbols) and self.plan.allows(self.lengths.taken(symbols))


class Call(NamedTuple):
    """What runs on tensors of some shapes and strides. `plan` is None while `general` serves."""

    signature: Signature
    nbytes: list[int]
    forms: list[Form]
    slots: Slots
    made: Converted
    plan: Plan | None
    general: General | None


class Segment:
    """The first of the stored nodes overwrite the tensors whose slots are in `writes`."""

    def __init__(self, part: Part, writes: Sequence[int], options: Options) -> None:
        self.part, self._writes, self._options = part, dict(enumerate(writes)), options
        self._tensors = list(map(Foreseen, part.tensors))
        self._results = list(map(Foreseen, part.stored[len(writes) :]))
        self._integers = [formula(node.meta["val"]) for node in part.integers]
        self._calls: dict[Hashable, Call] = {}
        self._generals: dict[Hashable, list[General]] = {}

    def run(self, values: Mapping[Node, Any], symbols: dict[str, int]) -> list[torch.Tensor]:
        """The tensor of each stored node. Raises `RefusedError` before anything has run."""
        part = self.part
        tensors = [values[node] for node in part.tensors]
        integers = [values[node] for node in part.integers]
        actuals = [(x.dtype, x.shape, x.stride()) for x in tensors]
        key = (current().key, torch.get_num_threads(), *symbols.values(), *integers, *actuals)
        call = self._calls.get(key)
        if call is None or (plan := call.plan) is None or plan._is_stale():
            threads = current().threads or torch.get_num_threads()
            with settings(threads=threads, precision=self._options.precision_of(part.nodes)):
                call, plan = self._prepared(call, tensors, integers, symbols)
            _keep(self._calls, key, call, _MAX_CALLS)
        numbers = [float(values[node]) for node in part.floats]
        numbers.append(_seed() if call.made.is_random else 0)
        return self._run(call, plan, tensors, numbers)

    def _run(
        self, call: Call, plan: Plan, tensors: list[torch.Tensor], numbers: list[Any]
    ) -> list[torch.Tensor]:
        device: HostDevice = plan._device  # type: ignore[assignment]
        donated = call.slots.donated
        read = memory.apart(tensors, call.nbytes, donated) if donated else tensors.copy()
        inputs = memory.lent(device, read, call.nbytes)
        if (setups := plan._setups) is not None:
            with LOCK:
                kept: Any = {x: frozen(device, tensors[x], call.nbytes[x]) for x in setups.slots}
                setups.prepare(kept)
                for slot, value in kept.items():
                    inputs[slot] = value.data
        outputs: list[Any] = [slot if slot is None else inputs[slot] for _, slot in plan._outputs]
        results: list[Any] = [None] * len(call.forms)
        for at, place in enumerate(plan._places):
            if place < len(outputs) and outputs[place] is None:
                results[at], outputs[place] = memory.allocated(device, call.forms[at])
        outputs += inputs
        try:
            plan._run(call.made.graph, inputs, outputs, numbers, ())
        except (ValueError, ZeroDivisionError) as error:
            raise RuntimeError(str(error)) from None
        # A plan stores equal results once, and an input not at all. Here each has its own memory.
        for at, place in enumerate(plan._places):
            if results[at] is None:
                if at in self._writes and outputs[place] is inputs[slot := self._writes[at]]:
                    is_in_place = slot in donated and read[slot] is tensors[slot]
                    results[at] = tensors[slot] if is_in_place else None
                if results[at] is None:
                    results[at] = memory.copied(device, outputs[place], call.forms[at])
        for at, slot in self._writes.items():
            if results[at] is not tensors[slot]:
                results[at] = tensors[slot].copy_(results[at])
        return [
            memory.spread(x, *form.wanted) if form.wanted else x
            for x, form in zip(results, call.forms)
        ]

    def _prepared(
        self,
        known: Call | None,
        tensors: Sequence[torch.Tensor],
        integers: Sequence[int],
        symbols: dict[str, int],
    ) -> tuple[Call, Plan]:
        call = known or self._new_call(tensors, integers, symbols)
        if (general := call.general) is not None and not general.plan.is_stale():
            if (plan := general.plan.for_call(general.lengths.taken(symbols))) is not None:
                return call, plan
            made = converted(self.part, call.signature, Lengths(symbols, fixed=True))
            call = call._replace(made=made)
        elif general is not None:
            self._generals.clear()
            return self._prepared(None, tensors, integers, symbols)
        graph = call.made.graph
        nodes = plan_nodes(tuple(graph.entries), {})
        roots = {at: nodes[at] for at in graph.roots}
        plan = Plan(roots, graph.roots, "cpu", call.slots, {}, "for torch.compile")
        return call._replace(plan=plan, general=None), plan

    def _new_call(
        self, tensors: Sequence[torch.Tensor], integers: Sequence[int], symbols: dict[str, int]
    ) -> Call:
        actuals = [(x.dtype, x.shape, x.stride()) for x in tensors]
        forms = [form_of(actuals[slot])._replace(wanted=None) for slot in self._writes.values()]
        forms += [result.form(symbols) for result in self._results]
        signature = Signature(
            tuple([x.described(actual, symbols) for x, actual in zip(self._tensors, actuals)]),
            tuple([fitted(x, value, symbols) for x, value in zip(self._integers, integers)]),
            tuple([form.order for form in forms]),
        )
        nbytes = [measured(actual)[1] for actual in actuals]
        donated = frozenset([x for x in self._writes.values() if signature[0][x].layout.is_plain])
        candidates = enumerate(tensors if self._options.freeze else ())
        weights = frozenset([slot for slot, x in candidates if isinstance(x, torch.nn.Parameter)])
        slots = Slots(donated, weights.difference(self._writes.values()))
        if general := self._general(signature, slots, symbols):
            return Call(signature, nbytes, forms, slots, general.made, None, general)
        made = converted(self.part, signature, Lengths(symbols, fixed=True))
        return Call(signature, nbytes, forms, slots, made, None, None)

    def _general(
        self, signature: Signature, slots: Slots, symbols: dict[str, int]
    ) -> General | None:
        """A plan on lengths that allows these values, if there is one or one can be made."""
        known = self._generals.get(key := (current().key, signature, slots), [])
        for general in known:
            if general.allows(symbols):
                return general
        if not (lengths := Lengths(symbols, fixed=False)).dims:
            return None
        values = lengths.taken(symbols)
        try:
            with symbolic(values) as conditions:
                made = converted(self.part, signature, lengths)
            entries, roots = tuple(made.graph.entries), made.graph.roots
            reason = "for torch.compile, on run-time lengths"
            plan = GeneralPlan(entries, roots, "cpu", slots, {}, conditions, values, reason)
            plan.at(values)
        except Exception as error:  # The plan for fixed sizes will raise whatever is a real error.
            if current().debug:
                say(f"a graph gets no run-time lengths, since {error.__cause__ or error}")
            return None
        general = General(lengths, made, plan)
        _keep(self._generals, key, [general, *known][:_MAX_SIGNATURES], _MAX_SIGNATURES)
        return general


def _seed() -> int:
    """It comes from PyTorch's generator, so `torch.manual_seed` fixes all that a plan draws."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def _keep(cache: dict[Hashable, Any], key: Hashable, value: object, limit: int) -> None:
    """Put a value into a cache, from which the oldest goes."""
    with LOCK:
        if key not in cache and len(cache) >= limit:
            del cache[next(iter(cache))]
        cache[key] = value
