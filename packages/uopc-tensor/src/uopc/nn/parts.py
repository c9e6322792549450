"""A part's state as named tensors, and an outline in JSON from which to put it together again.

In an outline None, a bool, a number or a string is itself. Anything else is `{kind: contents}`: a
container's items, or the name of the tensor that holds a tensor, an array or bytes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final

import numpy as np

from uopc.tensor import Tensor
from uopc.tensor.lazy import arrays
from uopc.tensor.weights.walk import joined

MAX_NESTING: Final = 64  # Each level is three in the file, whose own limit is 256.

_PLAIN: Final = (type(None), bool, int, float, str)


def outline_of(state: Any, path: str, tensors: dict[str, Tensor], depth: int = 0) -> Any:
    """The outline of `state`. Its tensors, as they are now, go into `tensors` under their paths."""

    def within(key: object, item: object) -> Any:
        return outline_of(item, joined(path, str(key)), tensors, depth + 1)

    if depth > MAX_NESTING:
        part = path.partition(".")[0]
        raise ValueError(f"checkpoint: {part} nests deeper than the limit of {MAX_NESTING} levels")
    if type(state) in _PLAIN:
        return state
    if isinstance(state, Mapping):
        return {"dict": [[within(key, key), within(key, item)] for key, item in state.items()]}
    if isinstance(state, list | tuple):
        items = [within(position, item) for position, item in enumerate(state)]
        return {"list" if isinstance(state, list) else "tuple": items}
    if isinstance(state, Tensor):
        kind, tensor = "tensor", state.detach()
    elif type(state) is bytes:
        kind, tensor = "bytes", Tensor(np.frombuffer(state, np.uint8))
    elif isinstance(state, np.ndarray | np.generic) and state.dtype in arrays.EXACT:
        kind = "array" if isinstance(state, np.ndarray) else "scalar"
        tensor = Tensor(state, arrays.EXACT[state.dtype], device="cpu")
    else:
        raise TypeError(
            f"checkpoint: {path} is a {type(state).__name__}; a state may hold tensors, arrays of "
            "numbers, numbers, strings, bytes and None, in dicts, lists and tuples"
        )
    while path in tensors:  # The keys 1 and "1" spell alike.
        path += "'"
    tensors[path] = tensor
    return {kind: path}


def state_from(outline: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The state that `outline_of` was given."""
    match outline:
        case {"dict": pairs}:
            return {state_from(key, tensors): state_from(item, tensors) for key, item in pairs}
        case {"list": items}:
            return [state_from(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(state_from(item, tensors) for item in items)
        case {"tensor": name}:
            return tensors[name]
        case {"array": name}:
            return tensors[name].numpy()
        case {"scalar": name}:
            return tensors[name].numpy()[()]
        case {"bytes": name}:
            return tensors[name].numpy().tobytes()
    return outline


def is_flat(state: object) -> bool:
    """Whether a state is only tensors by name, so that their names are outline enough."""
    return isinstance(state, Mapping) and all(
        type(name) is str and name and isinstance(x, Tensor) for name, x in state.items()
    )
