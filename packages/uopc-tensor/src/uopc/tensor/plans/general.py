"""A general plan: one that is compiled for run-time lengths, and gives a `Plan` for each size."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Final

from uopc.ir import sink
from uopc.ir.analysis import lengths_of, size_conditions
from uopc.ir.sizes import Dim, Size
from uopc.tensor.lazy.graph import Entries, plan_nodes
from uopc.tensor.lazy.values import LOCK
from uopc.tensor.plans.plan import Plan
from uopc.tensor.plans.policy import SHORT, Streak

# A plan for one size is only some tables. This holds every length of a few batch sizes.
_MAX_SIZES: Final = 1024

_Values = tuple[tuple[str, int], ...]


class GeneralPlan:
    """The roots of `entries` whose kinds hold Dims. They were built for `lengths`, on `conditions`.

    The numbers that are not among `constants` are given at each run, as they are to any plan.
    """

    def __init__(
        self,
        entries: Entries,
        roots: Sequence[int],
        device: str,
        donated: frozenset[int],
        constants: dict[int, Any],
        conditions: Collection[Dim],
        lengths: Mapping[str, int],
        reason: str,
    ) -> None:
        self._arguments = (list(roots), device, donated, constants)
        made = plan_nodes(entries, constants)
        self._whole = whole = sink(*[made[at] for at in roots])
        self._lengths = {repr(length): length for length in lengths_of(whole)}
        self._conditions = list(dict.fromkeys([*conditions, *size_conditions(whole)]))
        if not self._holds(lengths):
            raise ValueError(f"the graph does not allow the lengths {dict(lengths)}")
        self._plan = self._compiled({}, lengths, reason)
        # For each plan for short lengths, the least and the most that each of those can be.
        self._short: list[tuple[dict[str, tuple[int, int]], Plan]] = []
        self._spans: dict[str, tuple[int, int]] = {}  # The same, over the present streak.
        self._sizes: dict[_Values, Plan] = {}
        self._same, self._alike = Streak(), Streak()

    def allows(self, lengths: Mapping[str, int]) -> bool:
        """Whether it is right for these values. They must be within the Dims' own bounds."""
        return self._holds(lengths) and self._plan._allows(lengths)

    def at(self, lengths: Mapping[str, int]) -> Plan:
        """The plan for values that it allows."""
        if (plan := self._sizes.get(key := tuple(lengths.items()))) is None:
            plan = self._chosen(lengths)._at(lengths)
            with LOCK:
                if len(self._sizes) >= _MAX_SIZES:
                    del self._sizes[next(iter(self._sizes))]
                self._sizes[key] = plan
        return plan

    def for_call(self, lengths: Mapping[str, int]) -> Plan | None:
        """`at`, counting the call. None says that this size has earned a specialised plan."""
        if self._same.is_earned(tuple(lengths.items())):
            return None
        short = [name for name in self._lengths if lengths[name] <= SHORT]
        if short and self._short and self._chosen(lengths) is not self._plan:
            short = []
        if not short:
            self._alike.count = 0
        elif self._is_short_streak(short, lengths):
            self._add_short(self._spans, lengths)
        return self.at(lengths)

    def _holds(self, lengths: Mapping[str, int]) -> bool:
        return all(condition.at(lengths) >= 0 for condition in self._conditions)

    def _chosen(self, lengths: Mapping[str, int]) -> Plan:
        for spans, plan in self._short:
            within = all(least <= lengths[name] <= most for name, (least, most) in spans.items())
            if within and plan._allows(lengths):
                return plan
        return self._plan

    def _is_short_streak(self, short: list[str], lengths: Mapping[str, int]) -> bool:
        is_earned = self._alike.is_earned(tuple(short))
        spans = {} if self._alike.count == 1 else self._spans
        seen = {name: (*spans.get(name, ()), lengths[name]) for name in short}
        self._spans = {name: (min(sizes), max(sizes)) for name, sizes in seen.items()}
        return is_earned

    def _add_short(self, seen: dict[str, tuple[int, int]], lengths: Mapping[str, int]) -> None:
        """A length that kept one short value gets that value, as a decoder's one new token does."""
        sizes: dict[str, Size] = {}
        spans = dict(seen)
        for name, (least, most) in seen.items():
            if least == most:
                sizes[name] = most
            else:
                length = self._lengths[name]
                spans[name] = (length.low, min(length.capacity, SHORT))
                sizes[name] = Dim(name, spans[name][1], hint=most, low=length.low)
        reason = f"the length{'s' * (len(seen) > 1)} {', '.join(seen)} stayed at {SHORT} or less"
        with contextlib.suppress(Exception):  # The plan for all lengths serves these too.
            plan = self._compiled(sizes, lengths, reason)
            first = {tuple(lengths.items()): plan._at(lengths)}
            with LOCK:
                self._short, self._sizes = [*self._short, (spans, plan)], first

    def _compiled(self, sizes: dict[str, Size], lengths: Mapping[str, int], reason: str) -> Plan:
        """The plan with `sizes` in place of some lengths."""
        sizes, hints = {**self._lengths, **sizes}, dict(lengths)
        for name, size in sizes.items():
            if not isinstance(size, Dim):
                continue
            if self._holds({**hints, name: size.hint}):
                hints[name] = size.hint
            else:  # Kernels cannot be tuned for a size that the graph could never have.
                sizes[name] = Dim(name, size.capacity, hint=lengths[name], low=size.low)
        whole = self._whole if sizes == self._lengths else self._whole.resized(sizes)
        results = dict(zip(self._arguments[0], whole.src, strict=True))
        return Plan(results, *self._arguments, reason, is_specialised=False)
