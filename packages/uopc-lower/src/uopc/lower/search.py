"""Other schedules for a kernel, as programs that the caller can time against the default.

They are the runners-up of the cost model, and its winners for machines a little unlike this one:
that varies tiles, blocks, chunks and vector widths without a second description of any of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Final, overload

from uopc.ir import Ops
from uopc.ir.abi import Argument, Layout, Output, Program, Region, Target
from uopc.lower.emit.writer import Lowered
from uopc.lower.fusion.extract import ShapedKernel
from uopc.lower.graph.calls import stored_slots
from uopc.lower.kernels import Variant, lower_kernel_once
from uopc.lower.options import Options

_RUNNERS_UP: Final = 5

Measure = Callable[[Sequence[Sequence[Program]]], Sequence[int]]
"""Given the candidates for each kernel, the default first, it returns each winner's position."""


class Candidates(Sequence[Program]):
    """Programs of one kernel each, lowered when asked for. All have the same inputs and outputs."""

    def __init__(self, kernel: ShapedKernel, target: Target, options: Options) -> None:
        self._kernel, self._target, self._options = kernel, target, options
        others = [
            replace(target, l1_bytes=target.l1_bytes // 2, l2_bytes=target.l2_bytes // 2),
            replace(target, l1_bytes=target.l1_bytes * 2, l2_bytes=target.l2_bytes * 2),
            replace(target, threads=1),
            replace(target, threads=target.threads * 4),
            replace(target, registers=target.registers * 3 // 4),
            replace(target, vector_bytes=max(target.vector_bytes // 2, 16)),
            replace(target, l1_bytes=target.l1_bytes * 4, l2_bytes=target.l2_bytes * 4),
        ]
        ranked = [Variant(target, rank) for rank in range(1 + _RUNNERS_UP)]
        self.variants = list(dict.fromkeys([*ranked[:2], *map(Variant, others), *ranked[2:]]))

    def lowered(self, position: int) -> Lowered:
        variant = self.variants[position] if position else None
        return lower_kernel_once(self._kernel, self._target, self._options, variant)

    def __len__(self) -> int:
        return len(self.variants)

    @overload
    def __getitem__(self, position: int) -> Program: ...
    @overload
    def __getitem__(self, position: slice) -> Sequence[Program]: ...
    def __getitem__(self, position: int | slice) -> Program | Sequence[Program]:
        if isinstance(position, slice):
            return [self[each] for each in range(len(self))[position]]
        lowered, graph = self.lowered(range(len(self))[position]), self._kernel.graph
        buffers = sorted(node.arg for node in graph.toposort() if node.op is Ops.BUFFER)  # by slot
        layouts = [Layout(buffer.dtype, buffer.size) for buffer in buffers]
        arguments = [Argument(Region.INPUT, slot) for slot in lowered.slots]
        return Program(
            target=self._target,
            kernels=(replace(lowered.kernel, arguments=tuple(arguments)),),
            inputs=tuple(layouts),
            scalars=(),
            outputs=tuple([Output(layouts[slot], slot) for slot in sorted(stored_slots(graph))]),
            arena_bytes=0,
        )
