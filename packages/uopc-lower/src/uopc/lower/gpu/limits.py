"""The sizes of a GPU's grid, its blocks and its accesses."""

from __future__ import annotations

from typing import Final

from uopc.ir.abi import Target

WARP: Final = Target.warp_threads
MAX_BLOCK_THREADS: Final = 1024
MAX_BLOCKS: Final = (1 << 31) - 1  # Along x, the only axis of the grid that is used.
# A generated block has eight warps, each of whose threads can then have all 255 registers.
THREADS: Final = 256
ACCESS_BYTES: Final = Target.access_bytes


def has_tensor_cores(target: Target) -> bool:
    """Whether it has `mma.m16n8k16`, which came with sm_80."""
    return int("".join(filter(str.isdigit, target.isa)) or 0) >= 80
