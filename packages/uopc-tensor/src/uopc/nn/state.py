"""A model's tensors by name: reading them out, and putting values back."""

from __future__ import annotations

from collections.abc import Mapping

from uopc.nn.walk import named_tensors
from uopc.tensor import Tensor

_PROBLEMS_SHOWN = 4  # Enough to see the pattern when a whole model differs.


def state_dict(model: object) -> dict[str, Tensor]:
    """A snapshot of every tensor in `model`, under its path, such as `blocks.0.weight`.

    Running statistics are included. A tensor that has several paths appears under the first.
    Training the model afterwards does not change the snapshot.
    """
    return {name: tensor.detach() for name, tensor in named_tensors(model).items()}


def load_state_dict(model: object, state: Mapping[str, Tensor], strict: bool = True) -> None:
    """Give the tensors of `model` the values in `state`.

    Shapes and dtypes must match, and if `strict` so must the set of names. Otherwise this raises
    `ValueError` and changes nothing.
    """
    for tensor, value in matched(model, state, strict):
        tensor.assign(value)


def matched(
    model: object, state: Mapping[str, Tensor], strict: bool = True
) -> list[tuple[Tensor, Tensor]]:
    """Each tensor of `model` with its value from `state`, or `ValueError` if they do not fit."""
    tensors = named_tensors(model)
    problems = [f"{name} is missing" for name in tensors if strict and name not in state]
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"load_state_dict: {name} is a {type(value).__name__}, not a Tensor")
        if name not in tensors:
            problems += [f"{name} is not in the model"] if strict else []
        elif _type(value) != _type(tensors[name]):
            problems.append(f"{name} is {_type(value)}, but the model's is {_type(tensors[name])}")
    if len(problems) > _PROBLEMS_SHOWN:
        problems[_PROBLEMS_SHOWN:] = [f"and {len(problems) - _PROBLEMS_SHOWN} more"]
    if problems:
        raise ValueError(f"the state does not fit the model: {'; '.join(problems)}")
    # Detached, the values stay as they are now even if they are this model's own tensors.
    names = [name for name in tensors if name in state]
    return [(tensors[name], state[name].detach().to(tensors[name].device)) for name in names]


def _type(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"
