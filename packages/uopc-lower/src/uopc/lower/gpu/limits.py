"""The sizes of a GPU, and what they mean for cutting a graph into kernels."""

from __future__ import annotations

from typing import Final

from uopc.ir.abi import Target

WARP: Final = 32
MAX_BLOCK_THREADS: Final = 1024
MAX_BLOCKS: Final = (1 << 31) - 1  # Along x, the only axis of the grid that is used.
MAX_ARGUMENTS: Final = 32764 // 8  # A kernel's parameters have so many bytes, from CUDA 12.1 on.
# A generated block has eight warps, each of whose threads can then have all 255 registers.
THREADS: Final = 256
ACCESS_BYTES: Final = 16  # The widest load or store.
# A multiprocessor needs about this many blocks at once to hide the latency of memory.
BLOCKS_PER_PROCESSOR: Final = 4

# One block does this many operations in the time of a few launches.
_SHORT_ROW: Final = 1 << 16
# A part of a split reduction gives its block at least this many terms, or steps of a product.
_MIN_PART_TERMS: Final = 1 << 14
_MIN_PART_DEPTH: Final = 128
_MIN_PRODUCT_PARTS: Final = 4  # Fewer do not repay the second kernel.
_TILE_RESULTS: Final = 64 * 64


def has_tensor_cores(target: Target) -> bool:
    """Whether it has `mma.m16n8k16`, which came with sm_80."""
    return int("".join(filter(str.isdigit, target.isa)) or 0) >= 80


def row_bytes(target: Target) -> int:
    """The shared memory for the rows of a row kernel. The rest is for its products and sums."""
    return target.shared_bytes * 2 // 3


def block_drawback(target: Target, rows: int, work: int, nbytes: int, arrays: int) -> str | None:
    """Why nests should not run row by row, given their operations and the bytes they pass on."""
    if arrays > MAX_ARGUMENTS:
        return "the kernel would take more arrays than a GPU allows"
    if nbytes > rows * row_bytes(target):
        return "a row would not fit in shared memory"
    if 4 * rows < target.threads and work > rows * _SHORT_ROW:
        return "they share too few rows"
    return None


def reduction_parts(
    target: Target, results: int, terms: int, *, product: bool, down_columns: bool
) -> int:
    """Into how many parts to split the `terms` of each result, to have blocks for the whole GPU."""
    if product:
        parts = min(target.threads // max(results // _TILE_RESULTS, 1), terms // _MIN_PART_DEPTH)
        return parts if parts >= _MIN_PRODUCT_PARTS else 1
    together = min(results, WARP) if down_columns else 1
    if 4 * results >= target.threads * together and not down_columns:
        return 1
    wanted = BLOCKS_PER_PROCESSOR * target.threads * together // results
    return min(wanted, terms * together // _MIN_PART_TERMS)
