"""The one block of working memory that a run takes: arena, scratch and argument table."""

from __future__ import annotations

from uopc.ir.abi import ALIGNMENT, Program

POINTER_BYTES = 8
GAP = 4096  # After each part. It keeps one thread's prefetcher out of the next thread's scratch.


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


class Workspace:
    """Where each part lies. `gaps` has the offset and size of the unused bytes between parts."""

    def __init__(self, program: Program, threads: int) -> None:
        kernels = program.kernels
        scratch = max((kernel.scratch_bytes for kernel in kernels), default=0)
        arguments = max((len(kernel.arguments) for kernel in kernels), default=0)
        self.threads = max(1, min(threads, max((kernel.chunks for kernel in kernels), default=1)))
        self.scratch_offset = _round_up(program.arena_bytes, ALIGNMENT) + GAP
        self.scratch_stride = _round_up(scratch, ALIGNMENT) + GAP
        self.table_offset = self.scratch_offset + self.threads * self.scratch_stride
        self.gaps = [(program.arena_bytes, self.scratch_offset - program.arena_bytes)]
        for start in range(self.scratch_offset, self.table_offset, self.scratch_stride):
            self.gaps.append((start + scratch, self.scratch_stride - scratch))
        size = self.table_offset + arguments * POINTER_BYTES
        # Rounded up by at most an eighth, so that similar plans share one block in the pool.
        self.nbytes = _round_up(size, 2 ** size.bit_length() // 16)
