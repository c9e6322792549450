"""An optimizer's state under its parameters' names, and fitting a saved one to today's order.

Each name begins with the optimizer's, such as `adamw`. `groups.K` has a group's settings,
`steps.K` its parameters' counts, and `initial.K` the rate that its schedules start from.
`place.NAME` has a parameter's group and its place in that, and `mean.NAME` and the like what is
kept for it. A parameter that has no name is `#0`, `#1` and so on. If the model lacks it, nothing
else would save its elements, so they are `value.#0`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

import numpy as np

from uopc.ir import dtypes
from uopc.nn.groups import Group
from uopc.nn.state import Finish
from uopc.tensor import Tensor
from uopc.tensor.weights.walk import Survey

_OF_GROUPS: Final = ("groups.", "steps.", "initial.")
RESERVED: Final = frozenset({"groups", "steps", "initial", "place", "value"})
_SMALLEST_POWER: Final = 1e-300  # Below this a float has too few digits to give a count.

# What is kept for each parameter of a group, as in `Group.state`.
_Kept = dict[str, list[Tensor]]


class Layout(NamedTuple):
    """An optimizer's groups, with a label for each parameter of each."""

    name: str
    groups: list[Group]
    labels: list[list[str]]
    has_model: bool

    def members(self) -> Iterator[tuple[int, int, str, Tensor]]:
        """Each parameter, after its group's number, its place in that, and its label."""
        for number, group in enumerate(self.groups):
            for at, param in enumerate(group["params"]):
                yield number, at, self.labels[number][at], param


def named(layout: Layout) -> dict[str, Tensor]:
    """The optimizer's state. The tensors that a step reads are the very ones."""
    groups = layout.groups
    found = _tensors(layout, [group.state for group in groups])
    for number, group in enumerate(groups):
        if group.initial is not None:
            found[f"initial.{number}"] = Tensor(group.initial, dtypes.f64)
    return _prefixed(layout, found)


def _prefixed(layout: Layout, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{layout.name}.{name}": tensor for name, tensor in tensors.items()}


def _tensors(layout: Layout, kept: Sequence[_Kept]) -> dict[str, Tensor]:
    found = {}
    for number, group in enumerate(layout.groups):
        found[f"groups.{number}"] = group.settings
        if group.steps is not None:
            found[f"steps.{number}"] = group.steps
        for kind, tensors in kept[number].items():
            found |= {f"{kind}.{label}": x for label, x in zip(layout.labels[number], tensors)}
    for number, at, label, param in layout.members():
        found[f"place.{label}"] = Tensor([number, at], dtypes.i64)
        if layout.has_model and label.startswith("#"):
            found[f"value.{label}"] = param
    return found


def receive(
    layout: Layout, state: dict[str, Tensor], model: Survey | None
) -> tuple[dict[str, Tensor], Finish]:
    """Rewrite `state` for this layout. Returns the tensors to load it into, and what to do then."""
    saved = _taken(state, layout.name)
    if saved and not any(name.startswith(("place.", "steps.")) for name in saved):
        saved = _from_version_1(layout, saved, model)
    places = {
        name.removeprefix("place."): _place(name, tensor)
        for name, tensor in saved.items()
        if name.startswith("place.")
    }
    own = [label for labels in layout.labels for label in labels]
    # Where either side knows no names, the order is all that there is to go by.
    is_nameless = any(all(label.startswith("#") for label in side) for side in (own, places))
    if is_nameless and not layout.has_model and len(own) == len(places):
        labels = dict(zip(sorted(places, key=places.__getitem__), own))
        saved, places = _relabelled(saved, labels), {labels[old]: places[old] for old in places}
    if places:
        saved = _regrouped(layout, saved, places)

    kept = [group.state for group in layout.groups]
    initial = [group.initial for group in layout.groups]
    for number, group in enumerate(layout.groups):
        if f"initial.{number}" in saved:
            initial[number] = float(saved.pop(f"initial.{number}"))
        if group._needs and f"groups.{number}" in saved:  # Momentum may have begun during a run.
            has_any = any(f"{group._kept[0]}.{label}" in saved for label in layout.labels[number])
            if has_any != bool(group.state):
                kept[number] = group.zeros() if has_any else {}

    def finish() -> None:
        for group, tensors, rate in zip(layout.groups, kept, initial):
            group.state, group.initial = tensors, rate
            group._decays = "wd" in group._names and bool(group["wd"])

    state |= _prefixed(layout, saved)
    return _prefixed(layout, _tensors(layout, kept)), finish


def _taken(state: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    """Remove and return this optimizer's tensors, without the prefix."""
    saved = {}
    for key in list(state):
        first, _, rest = key.partition(".")
        if first in (name, "_state"):  # The second is version 1's, for an optimizer in a model.
            saved[rest] = state.pop(key)
        elif first == "param_groups" and rest.endswith("._values"):
            saved[f"groups.{rest.removesuffix('._values')}"] = state.pop(key)
    return saved


def _place(name: str, tensor: Tensor) -> tuple[int, int]:
    if tensor.shape != (2,) or not tensor.dtype.is_int:
        raise ValueError(f"the state does not fit the optimizer: {name} is not two integers")
    number, at = tensor.tolist()
    return number, at


def _relabelled(saved: dict[str, Tensor], labels: dict[str, str]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in saved.items():
        kind, _, label = name.partition(".")
        new = name if name.startswith(_OF_GROUPS) else f"{kind}.{labels.get(label, label)}"
        renamed[new] = tensor
    return renamed


def _regrouped(
    layout: Layout, saved: dict[str, Tensor], places: dict[str, tuple[int, int]]
) -> dict[str, Tensor]:
    """Give each group the settings and the counts that its parameters had, wherever they were."""
    result = {name: x for name, x in saved.items() if not name.startswith(_OF_GROUPS)}
    for number, (group, labels) in enumerate(zip(layout.groups, layout.labels)):
        found = {at: places[label] for at, label in enumerate(labels) if label in places}
        sources = {source: labels[at] for at, (source, _) in found.items()}
        if len(sources) > 1:
            first, second, *_ = sources.values()
            raise ValueError(
                f"the state does not fit the optimizer: {first} and {second} were in two groups"
            )
        source = next(iter(sources), number)
        for kind in ("groups", "initial"):
            if f"{kind}.{source}" in saved:
                result[f"{kind}.{number}"] = saved[f"{kind}.{source}"]
        if group.steps is not None and (steps := saved.get(f"steps.{source}")) is not None:
            counts, old = group.steps.numpy(), dict(enumerate(steps.numpy().ravel()))
            for at, (_, place) in found.items():
                if place not in old:
                    raise ValueError(f"the state has no count of steps for {labels[at]}")
                counts[at] = old[place]
            result[f"steps.{number}"] = Tensor(counts)
        result |= {f"place.{labels[at]}": Tensor([number, at], dtypes.i64) for at in found}
    return result


def _from_version_1(
    layout: Layout, saved: dict[str, Tensor], model: Survey | None
) -> dict[str, Tensor]:
    """Version 1 named a parameter by its position, and had b1 and b2 to the power of the steps.

    The parameters that it did not know start afresh.
    """
    own = [label for labels in layout.labels for label in labels]
    positions = [name for name in saved if not name.startswith(("groups.", "powers."))]
    known = own if model is None else _known_to_version_1(own, positions, model)
    labels = {str(position): label for position, label in enumerate(known)}
    dropped, fresh = set(known) - set(own), set(own) - set(known)
    result = _relabelled({name: saved[name] for name in positions}, labels)
    result = {name: x for name, x in result.items() if name.partition(".")[2] not in dropped}
    result |= {name: tensor for name, tensor in saved.items() if name.startswith("groups.")}
    if sum(name.startswith("groups.") for name in saved) != len(layout.groups):
        raise ValueError("the state does not fit the optimizer: it has another number of groups")
    for name, tensor in _tensors(layout, [group.state for group in layout.groups]).items():
        kind, _, label = name.partition(".")
        if kind in ("place", "value"):
            result[name] = tensor
        elif kind == "steps" and f"powers.{label}" in saved and f"groups.{label}" in saved:
            count = _count(saved[f"groups.{label}"], saved[f"powers.{label}"])
            result[name] = Tensor(np.isin(layout.labels[int(label)], known) * count, dtypes.i64)
        elif label in fresh and not name.startswith(_OF_GROUPS):
            result[name] = tensor.zeros_like()
    return result


def _known_to_version_1(labels: list[str], positions: list[str], model: Survey) -> list[str]:
    """The parameters that the same program had then. Those behind code, only if listed by hand."""
    for former in model.formers:
        labels = [label for label in labels if label not in former.added]
        kept = [name for name in former.names if name in model.tensors]
        at = labels.index(kept[0]) if kept and kept[0] in labels else 0
        if labels[at : at + len(kept)] == kept:
            labels[at : at + len(kept)] = former.names
    is_whole = not positions or any(name.endswith(f".{len(labels) - 1}") for name in positions)
    return [label for label in labels if is_whole or label not in model.indirect]


def _count(settings: Tensor, powers: Tensor) -> int:
    """The steps after which AdamW's b1 and b2 had these powers."""
    pairs = list(zip(settings.numpy().ravel()[1:3].tolist(), powers.numpy().ravel().tolist()))
    counts = [
        (power < _SMALLEST_POWER, math.log(max(power, _SMALLEST_POWER)) / math.log(base))
        for base, power in pairs
        if 0 < base < 1
    ]
    if not counts:
        return int(all(power == 0 for _, power in pairs))
    if all(underflowed for underflowed, _ in counts):  # Any larger count corrects as little.
        return round(max(count for _, count in counts))
    # A base that was changed during the run gives no whole number.
    exact = [count for underflowed, count in counts if not underflowed]
    return round(min(exact, key=lambda count: abs(count - round(count))))
