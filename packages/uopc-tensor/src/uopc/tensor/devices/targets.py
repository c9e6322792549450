"""CPUs by name, for code that is to run on another machine."""

from __future__ import annotations

from dataclasses import replace
from typing import Final

from uopc.ir.abi import Target
from uopc.tensor.devices.registry import open_device

# Each has the caches of a modest processor of its kind. "sse2" is any x86-64 processor.
_OTHERS: Final = {
    "sse2": Target(isa="sse2", l2_bytes=256 << 10),
    "avx2": Target(isa="avx2", vector_bytes=32, fma=True, l2_bytes=256 << 10),
    "avx512": Target(isa="avx512", vector_bytes=64, registers=32, fma=True, l2_bytes=1 << 20),
    "neon": Target(isa="neon", registers=32, fma=True),
    "generic": Target(),
}
TARGET_NAMES: Final = ("host", *_OTHERS)


def target_named(name: str) -> Target:
    """This machine or another kind of CPU, with as many threads as the settings give."""
    if name not in TARGET_NAMES:
        raise ValueError(f"there is no target {name!r}; use one of {', '.join(TARGET_NAMES)}")
    host = open_device("cpu").target
    return host if name == "host" else replace(_OTHERS[name], threads=host.threads)
