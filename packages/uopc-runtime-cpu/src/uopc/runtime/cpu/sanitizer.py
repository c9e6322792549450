"""Support for kernels built with `-fsanitize=address`.

AddressSanitizer works only if it was loaded before Python. When it was, every buffer comes fresh
from its allocator, which guards both ends, and the gaps inside a workspace are guarded too.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from uopc.ir.abi import CompileError
from uopc.runtime.cpu.native import libc

poison = getattr(libc, "__asan_poison_memory_region", None)
ACTIVE = poison is not None


def require_runtime(flags: Sequence[str]) -> None:
    """Refuse flags whose libraries would end the process as they load."""
    asked = any(flag.startswith("-fsanitize=") and "address" in flag for flag in flags)
    if asked and not ACTIVE:
        raise CompileError(
            "-fsanitize=address needs its runtime loaded first; start Python with "
            "LD_PRELOAD=$(gcc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0"
        )


def compiler_environment() -> dict[str, str] | None:
    """The environment to compile in. Under the sanitizer, a compiler is slow and fails on leaks."""
    if not ACTIVE:
        return None
    return {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
