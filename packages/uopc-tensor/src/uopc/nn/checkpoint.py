"""Checkpoints: everything that training needs to go on with the same bits, in one file.

The tensors are `model.NAME`, `PART.NAME` for each optimizer or schedule, and `random_state`.
"""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

from uopc.nn import storage
from uopc.nn.parts import is_flat, outline_of, state_from
from uopc.nn.state import MODEL, prepare, widened
from uopc.tensor import Tensor, get_rng_state, set_rng_state
from uopc.tensor.context import hooks
from uopc.tensor.context.scopes import Scope
from uopc.tensor.weights.walk import Survey, survey

_Path = str | os.PathLike[str]


class Stateful(Protocol):
    """An optimizer, a schedule, or anything else with these two methods."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def save_checkpoint(
    path: str | os.PathLike[str], model: object, *, info: Any = None, **parts: Stateful
) -> None:
    """Atomically write `model`, the random state, and `parts` such as `optimizer=opt`.

    `info` is anything that JSON can hold, such as the step number and the settings. Parameters that
    have diverged never replace an existing file: that raises `ValueError`.
    """
    _check_parts(parts)
    found = _surveyed(model)
    tensors = {f"model.{name}": tensor.detach() for name, tensor in found.named().items()}
    record: dict[str, Any] = {"parts": sorted(parts), "info": info}
    with Scope(MODEL, found):
        for name in record["parts"]:
            outline = outline_of(state := parts[name].state_dict(), name, tensors)
            if not is_flat(state):
                record.setdefault("outlines", {})[name] = outline
    if (ranks := hooks.ranks.random_record()) is not None:
        record["ranks"] = ranks
    if os.path.isfile(path) and os.path.getsize(path):
        _require_sound(found, path)
    storage.write(path, tensors | {"random_state": get_rng_state()}, {"checkpoint": record})


def load_checkpoint(path: str | os.PathLike[str], model: object, **parts: Stateful) -> Any:
    """Restore `model`, the random state and `parts`, and return the saved `info`.

    Saved parts that are not given are skipped. A file that is damaged or does not fit raises
    `ValueError`, and changes nothing.
    """
    _check_parts(parts)
    tensors, record, version = _read(path)
    for name in parts:
        if name not in record["parts"]:
            saved = ", ".join(["model", *record["parts"]])
            raise ValueError(f"{path} has no {name}; it has {saved}")
    found = _surveyed(model)
    with Scope(MODEL, found):
        # A part can only judge a state by loading it, so keep what is needed to undo that.
        before: dict[str, Tensor] = {}
        undo = {name: outline_of(part.state_dict(), name, before) for name, part in parts.items()}
        if version == 1:
            tensors |= {x: widened(tensors[x], before[x]) for x in before.keys() & tensors.keys()}
        unsaved = found.indirect if version == 1 else ()  # It did not look behind code.
        touched = []
        try:
            state = _section(tensors, "model")
            load, unmatched = prepare(found, state, lambda x: x in unsaved or found.is_constant(x))
            for name, part in parts.items():
                touched.append(name)
                part.load_state_dict(_part_state(name, tensors, record))
            if lost := [name for name in unmatched.missing_keys if not found.is_constant(name)]:
                problem = f"an earlier uopc did not save {', '.join(lost)}; they keep their values"
                warnings.warn(f"{path}: {problem}", stacklevel=2)
            restore = partial(set_rng_state, tensors["random_state"])
            hooks.ranks.restore_random(restore, record.get("ranks"))
        except BaseException as error:
            for name in touched:
                parts[name].load_state_dict(state_from(undo[name], before))
            if isinstance(error, ValueError):
                raise ValueError(f"{path}: {error}") from None
            raise
    load()
    return record["info"]


def checkpoint_info(path: str | os.PathLike[str]) -> Any:
    """The `info` of a checkpoint, for when it tells which model to build."""
    return _read(path)[1]["info"]


def _check_parts(parts: Mapping[str, Stateful]) -> None:
    for name, part in parts.items():
        if not name.isidentifier() or name == "random_state":
            raise ValueError(f"checkpoint: {name!r} cannot be a part's name; choose an identifier")
        if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
            raise TypeError(
                f"checkpoint: {name} has no state_dict() and load_state_dict(); "
                "pass plain values in info, and layers as part of the model"
            )


def _surveyed(model: object) -> Survey:
    found = survey(model)
    is_empty = model is None or (isinstance(model, list | tuple | dict) and not model)
    if not (found.tensors or is_empty):
        raise ValueError(
            f"checkpoint: found no tensors in the {type(model).__name__} that is the model; "
            "give an object that holds them, or [] for no model"
        )
    return found


def _require_sound(model: Survey, path: _Path) -> None:
    """-inf is sound, since a mask may hold it."""
    trained = {name: x.detach() for name, x in model.tensors.items() if x.requires_grad}
    flags = {name: (x < math.inf).all() for name, x in trained.items()}
    Tensor.realize_all(*flags.values())
    for name, is_sound in flags.items():
        if not is_sound:
            raise ValueError(
                f"training diverged: {name} holds NaN or inf, so {path} is kept as it was; "
                "to save this too, name a new file"
            )


def _read(path: _Path) -> tuple[dict[str, Tensor], dict[str, Any], int]:
    tensors, record = storage.read(path)
    if "export" in record:
        tensors, record = storage.as_checkpoint(tensors, record)
    if "checkpoint" not in record:
        raise ValueError(f"{path} holds plain tensors, not a checkpoint; nn.load reads those")
    return tensors, record["checkpoint"], record["version"]


def _part_state(name: str, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> Any:
    if name not in record.get("outlines", ()):
        return _section(tensors, name)
    try:
        return state_from(record["outlines"][name], tensors)
    except (KeyError, TypeError):
        raise ValueError(f"the record of {name} is damaged") from None


def _section(tensors: Mapping[str, Tensor], part: str) -> dict[str, Tensor]:
    prefix = f"{part}."
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}
