"""Finding the tensors of a model, which is any Python object."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType

from uopc.tensor import Tensor


def named_tensors(obj: object) -> dict[str, Tensor]:
    """Every tensor in `obj` under its path, such as `blocks.0.weight`.

    The walk goes through attributes, lists, tuples and dicts, depth first and in the order in which
    each was filled. A tensor that has several paths appears once, under the first.
    """
    found: dict[str, Tensor] = {}
    seen: dict[int, object] = {}  # Holding each object keeps its id from being used again.
    stack: list[tuple[tuple[str, ...], object]] = [((), obj)]
    while stack:
        path, value = stack.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if not isinstance(value, Tensor):
            stack += reversed([((*path, name), child) for name, child in _children(value)])
        elif found.setdefault(".".join(path), value) is not value:
            raise ValueError(f"two tensors have the path {'.'.join(path)!r}; rename one")
    return found


def parameters(obj: object) -> list[Tensor]:
    """The tensors in `obj` that require a gradient, each once, in the order of `named_tensors`."""
    return [tensor for tensor in named_tensors(obj).values() if tensor.requires_grad]


def _children(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, type | ModuleType | FunctionType):
        return
    if isinstance(value, Mapping):
        yield from ((str(key), child) for key, child in value.items())
    elif isinstance(value, list | tuple | deque):
        yield from ((str(position), child) for position, child in enumerate(value))
    yield from getattr(value, "__dict__", {}).items()
    for cls in reversed(type(value).__mro__):
        slots = vars(cls).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not name.startswith("__") and hasattr(value, name):
                yield name, getattr(value, name)
