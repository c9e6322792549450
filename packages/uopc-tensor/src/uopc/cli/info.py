"""`uopc info`: the versions, each device with its compiler and target, and the cache."""

from __future__ import annotations

import importlib
import platform
from argparse import ArgumentParser, Namespace
from typing import Final

from uopc.cli import cache
from uopc.ir.abi import Target
from uopc.tensor.context.config import cache_folder, current
from uopc.tensor.devices.registry import device_name, installed_devices, open_device

SUMMARY = "Show the versions, the devices with their compilers and targets, and the cache."

_PACKAGES: Final = ("uopc-ir", "uopc-lower", "uopc-runtime-cpu", "uopc-runtime-cuda", "uopc-tensor")


def add_arguments(parser: ArgumentParser) -> None:
    pass


def run(arguments: Namespace) -> None:
    metadata = importlib.import_module("importlib.metadata")  # It is slow to import.
    for package in _PACKAGES:
        for found in list(metadata.distributions(name=package))[:1]:
            _row(package, found.version)
    _row("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _row("opt", current().opt)
    for name in installed_devices():
        _device(name)
    files = {path: size for part in cache.sections().values() for path, size in part.items()}
    _row("cache", f"{cache_folder()}: {cache.amount(files)}")
    # All has been shown. The status says whether the device in use would work.
    open_device(device_name(None)).target  # noqa: B018


def _device(name: str) -> None:
    label = f"device {name}"
    try:
        device = open_device(name)
        rows = _target(device.target)
        if type(device).__str__ is not object.__str__:
            rows = {"compiler": str(device)} | rows
    except (OSError, ImportError, RuntimeError) as error:
        _row(label, f"unavailable: {error}")
        return
    _row(label, "in use" if name == current().device else "available")
    for title, text in rows.items():
        _row(f"  {title}", text)


def _target(target: Target) -> dict[str, str]:
    if target.kind == "gpu":
        shared = f"{target.shared_bytes >> 10} KiB of shared memory a block"
        return {"target": f"{target.isa}: {target.threads} multiprocessors, {shared}"}
    vectors = f"{target.registers} vector registers of {target.vector_bytes * 8} bits"
    return {
        "target": f"{target.isa}: {vectors}, {'with' if target.fma else 'no'} FMA",
        "caches": f"{target.l1_bytes >> 10} KiB L1, {target.l2_bytes >> 10} KiB L2",
        "threads": str(target.threads),
    }


def _row(title: str, text: object) -> None:
    print(f"{title:<18} {text}")
