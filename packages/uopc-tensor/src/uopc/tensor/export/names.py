"""Which model an exported function runs, and so what its tensors are called.

The names are those that `nn.state_dict(model)` and a checkpoint use, so files pass both ways.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Final, NamedTuple

from uopc.tensor.tensor import Tensor
from uopc.tensor.weights.references import Keeper, Reference, identity, is_jitted, references
from uopc.tensor.weights.walk import joined, survey

OPTIMIZER: Final = "optimizer"


class Names(NamedTuple):
    """The model's tensors, each optimizer's, and those of the function's other variables."""

    model: Mapping[str, Tensor]
    parts: dict[str, dict[str, Tensor]]
    others: dict[str, Tensor]


class _Variable(NamedTuple):
    name: str
    value: object
    tensors: dict[str, Tensor]

    def named(self) -> dict[str, Tensor]:
        return {joined(self.name, path): tensor for path, tensor in self.tensors.items()}


def find_names(
    function: Callable[..., Any],
    examples: Sequence[Any],
    used: set[int],
    model: Mapping[str, Tensor],
) -> Names:
    """`used` has the ids of the tensors that the function finds. An empty `model` is looked for."""
    variables, keepers = list[_Variable](), dict[int, Keeper]()
    for name, value in _variables(function, examples):
        if isinstance(value, Keeper):
            keepers[id(value)] = value
            continue
        with contextlib.suppress(ValueError):  # A tensor that can have no name gets a number.
            found = survey(value)
            keepers |= {id(keeper): keeper for keeper in found.keepers.values()}
            if _ids(tensors := found.named()) & used:
                variables.append(_Variable(name, value, tensors))
    # A layer has better names for its weights than a list of parameters has.
    variables.sort(key=lambda x: (not callable(x.value), _is_bare(x)))
    kept = {id(x) for keeper in keepers.values() for x in keeper._named_state(None).values()}
    model = model or _model(variables, used - kept)

    names = {id(tensor): name for name, tensor in reversed(list(model.items()))}
    states = [keeper._named_state(names) for keeper in keepers.values()]
    states = [state for state in states if _ids(state) & (used - names.keys())]
    parts = {f"{OPTIMIZER}{at + 1 if at else ''}": state for at, state in enumerate(states)}
    return Names(model, parts, _merged(variables))


def _variables(function: Callable[..., Any], examples: Sequence[Any]) -> Iterator[Reference]:
    """The objects that the function is given or refers to, also by way of other functions."""
    arguments = [(f"argument{at}", example) for at, example in enumerate(examples)]
    queue = deque[tuple[str, Any]]([("", function), *arguments])
    seen: dict[object, object] = {}  # Holding each object keeps its id from being reused.
    while queue:
        name, value = queue.popleft()
        if (key := identity(value)) in seen:
            continue
        seen[key] = value
        if isinstance(value, MethodType):
            queue.append((name, value.__self__))
            if isinstance(value.__self__, Keeper):
                continue
        if isinstance(value, MethodType | FunctionType | partial) or is_jitted(value):
            queue += [(inner or name, target) for inner, target in references(value)]
        else:
            yield name, value


def _model(variables: list[_Variable], used: set[int]) -> dict[str, Tensor]:
    """The variable that holds all but loose constants. If none does, they all are the model."""
    needed = set[int]()
    for variable in variables:
        if not isinstance(variable.value, Tensor) or variable.value.requires_grad:
            needed |= _ids(variable.tensors) & used
    for variable in variables:
        if not _is_bare(variable) and needed <= _ids(variable.tensors):
            return variable.tensors
    return _merged(variables)


def _is_bare(variable: _Variable) -> bool:
    """Whether it is a tensor or a list of them, whose own names for them are mere positions."""
    return all(not path or path.isdigit() for path in variable.tensors)


def _merged(variables: list[_Variable]) -> dict[str, Tensor]:
    merged, known = dict[str, Tensor](), set[int]()
    for variable in variables:
        for name, tensor in variable.named().items():
            if id(tensor) not in known and merged.setdefault(name, tensor) is tensor:
                known.add(id(tensor))
    return merged


def _ids(tensors: Mapping[str, Tensor]) -> set[int]:
    return set(map(id, tensors.values()))
