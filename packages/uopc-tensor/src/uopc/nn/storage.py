"""Saving and loading named tensors, as safetensors files with a checksum."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from uopc.ir.abi.storage import replacing
from uopc.tensor import Tensor, get_rng_state
from uopc.tensor.devices.registry import device_name
from uopc.tensor.weights import file_format


def save(tensors: Mapping[str, Tensor], path: str | os.PathLike[str]) -> None:
    """Write named tensors, such as a `state_dict`, to a safetensors file, atomically."""
    write(path, tensors, {})


def load(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The tensors of a safetensors file, by name. A damaged file raises `ValueError`."""
    return read(path)[0]


def write(
    path: str | os.PathLike[str], tensors: Mapping[str, Tensor], fields: Mapping[str, Any]
) -> None:
    """`save`, with more `fields` for the file's record."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"save: expected tensors by name, got a {type(tensors).__name__}")
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            found = f"{name!r}: {type(tensor).__name__}"
            raise TypeError(f"save: expected tensors by name, got {found}")
    Tensor.realize_all(*tensors.values())
    parts = file_format.encode({name: x._computed() for name, x in tensors.items()}, fields)
    with replacing(path) as file:
        file.writelines(parts)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of a file and its verified record, which is empty if uopc did not write it."""
    values, record = file_format.read(path, device_name(None))
    return {name: Tensor._of(value) for name, value in values.items()}, record


def as_checkpoint(
    tensors: Mapping[str, Tensor], record: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """What `read` gave for an export's weights, as it would be for a checkpoint of them."""
    parts, others = record["export"]["parts"], set(record["export"]["others"])
    renamed = {"random_state": get_rng_state()}  # A function that draws nothing has none.
    for name, tensor in tensors.items():
        is_model = name not in others and name.partition(".")[0] not in parts
        renamed[f"model.{name}" if is_model else name] = tensor
    return renamed, {**record, "checkpoint": {"parts": parts, "info": None}}
