"""Checkpoints: everything that training needs to go on with the same bits, in one file.

The tensors are `model.NAME`, `PART.NAME` for each optimizer or schedule, and `random_state`.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Protocol

from uopc.nn import storage
from uopc.nn.state import matched, state_dict
from uopc.tensor import Tensor, get_rng_state, set_rng_state


class Stateful(Protocol):
    """An optimizer, a schedule, or anything else with these two methods."""

    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: Mapping[str, Tensor], /) -> None: ...


def save_checkpoint(
    path: str | os.PathLike[str], model: object, *, info: Any = None, **parts: Stateful
) -> None:
    """Atomically write `model`, the random state, and `parts` such as `optimizer=opt`.

    `info` is anything that JSON can hold, such as the step number and the settings.
    """
    _check_parts(parts)
    states = {"model": state_dict(model)} | {name: parts[name].state_dict() for name in parts}
    tensors = {f"{part}.{name}": value for part in states for name, value in states[part].items()}
    record = {"checkpoint": {"parts": sorted(parts), "info": info}}
    storage.write(path, tensors | {"random_state": get_rng_state()}, record)


def load_checkpoint(path: str | os.PathLike[str], model: object, **parts: Stateful) -> Any:
    """Restore `model`, the random state and `parts`, and return the saved `info`.

    Saved parts that are not given are skipped. A file that is damaged or does not fit raises
    `ValueError`, and changes nothing.
    """
    _check_parts(parts)
    tensors, record = _read(path)
    for name in parts:
        if name not in record["parts"]:
            saved = ", ".join(["model", *record["parts"]])
            raise ValueError(f"{path} has no {name}; it has {saved}")
    # A part can only judge a state by loading it, so keep what is needed to undo that.
    undo = [
        (part, {name: value.detach() for name, value in part.state_dict().items()})
        for part in parts.values()
    ]
    try:
        values = matched(model, _section(tensors, "model"))
        for name, part in parts.items():
            part.load_state_dict(_section(tensors, name))
        set_rng_state(tensors["random_state"])
    except BaseException as error:
        for part, state in undo:
            part.load_state_dict(state)
        if isinstance(error, ValueError):
            raise ValueError(f"{path}: {error}") from None
        raise
    for tensor, value in values:
        tensor.assign(value)
    return record["info"]


def checkpoint_info(path: str | os.PathLike[str]) -> Any:
    """The `info` of a checkpoint, for when it tells which model to build."""
    return _read(path)[1]["info"]


def _check_parts(parts: Mapping[str, Stateful]) -> None:
    for name, part in parts.items():
        if not name.isidentifier():
            raise ValueError(f"checkpoint: a part's name must be an identifier, got {name!r}")
        if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
            raise TypeError(
                f"checkpoint: {name} has no state_dict() and load_state_dict(); "
                "pass plain values in info, and layers as part of the model"
            )


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors, record = storage.read(path)
    if "checkpoint" not in record:
        raise ValueError(f"{path} holds plain tensors, not a checkpoint; nn.load reads those")
    return tensors, record["checkpoint"]


def _section(tensors: Mapping[str, Tensor], part: str) -> dict[str, Tensor]:
    prefix = f"{part}."
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}
