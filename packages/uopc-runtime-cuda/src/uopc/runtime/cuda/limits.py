"""What a program must keep to, on a GPU and in the simulator alike."""

from __future__ import annotations

from typing import Final

from uopc.ir.abi import CompileError, Program, Target
from uopc.ir.abi.runtime import require_loadable

MAX_BLOCKS: Final = (1 << 31) - 1
MAX_BLOCK_THREADS: Final = 1024
MAX_THREAD_BYTES: Final = 512 << 10


def require_launchable(program: Program, target: Target) -> None:
    """Refuse a program for another kind of machine, or with a launch that this GPU would refuse."""
    require_loadable(program, target, is_supported=program.target.kind == "gpu")
    for kernel in program.kernels:
        if isinstance(kernel.chunks, int):
            require_blocks(kernel.name, kernel.chunks)
        for what, value, least, most in (
            ("threads in a block", kernel.block_threads, 1, MAX_BLOCK_THREADS),
            ("bytes of shared memory", kernel.shared_bytes, 0, target.shared_bytes),
            ("bytes for each thread", kernel.scratch_bytes, 0, MAX_THREAD_BYTES),
            ("arguments", len(kernel.arguments), 0, target.max_arguments),
        ):
            _require_within(kernel.name, what, value, least, most)


def require_blocks(name: str, blocks: int) -> None:
    """A number that depends on lengths is tested once they are known."""
    _require_within(name, "blocks", blocks, 0, MAX_BLOCKS)


def _require_within(name: str, what: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise CompileError(
            f"kernel {name} asks for {value:,} {what}, but this GPU allows {least} to {most:,}"
        )
