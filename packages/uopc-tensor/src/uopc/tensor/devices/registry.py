"""Devices by name. Any installed package can add one to the entry-point group `uopc.devices`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, Final

from uopc.ir.abi import Device, DeviceOptions
from uopc.tensor.context.config import current

# By device, for a process that shares its machine with other ranks of a job.
default_threads: Final[dict[str, int]] = {}


def device_name(name: str | None) -> str:
    """The name of an installed device: by default, that of the settings."""
    if name is None:
        name = current().device
    if not isinstance(name, str):
        raise TypeError(f"device: expected a name such as 'cpu', got {name!r}")
    if name not in _entry_points():
        installed = ", ".join(installed_devices()) or "none; install uopc-runtime-cpu"
        raise ValueError(f"there is no device {name!r} (installed: {installed})")
    return name


def installed_devices() -> list[str]:
    """The names of the devices that are installed, whether or not they would work."""
    return sorted(_entry_points())


def open_device(name: str) -> Device:
    """The device under the current settings. Devices of one name can use each other's buffers."""
    chosen = current()
    options = DeviceOptions(
        threads=chosen.threads or default_threads.get(name),
        cache=chosen.cache,
        compiler=chosen.cc,
        flags=chosen.cflags,
        inherited_flags=chosen.inherited_cflags,
    )
    return _open(name, options)


@lru_cache(maxsize=16)
def _open(name: str, options: DeviceOptions) -> Device:
    factory: Callable[[DeviceOptions], Device] = _entry_points()[name].load()
    return factory(options)


@cache
def _entry_points() -> dict[str, Any]:
    metadata = importlib.import_module("importlib.metadata")  # It is slow to import.
    return {point.name: point for point in metadata.entry_points(group="uopc.devices")}
