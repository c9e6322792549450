"""Where an exported function keeps each array, and the copies before and after its kernels.

Kernels see only the weights and the workspace, so a caller's arrays need no alignment, and a call
that fails a check has touched none of them.
"""

from __future__ import annotations

from typing import NamedTuple

from uopc.ir.abi import ALIGNMENT, Argument, Program, Region
from uopc.tensor.export.capture import Captured


class Address(NamedTuple):
    """An offset from a base, which is named as in C."""

    base: str
    offset: int = 0


class Copy(NamedTuple):
    to: Address
    source: Address
    nbytes: int


def padded(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class MemoryLayout:
    """`inputs` has the address of each slot. The workspace starts with the arena."""

    def __init__(self, captured: Captured, program: Program) -> None:
        self.sizes = {"WEIGHTS": 0, "WORKSPACE": padded(program.arena_bytes)}
        arguments = [kind.nbytes for kind in captured.arguments]
        self.inputs = [self._reserve("WORKSPACE", nbytes) for nbytes in arguments]
        self.inputs += [self._reserve("WEIGHTS", x.kind.nbytes) for x in captured.weights]
        self._outputs = [
            self._reserve("WORKSPACE", x.layout.nbytes)
            if x.reuses is None
            else self.inputs[x.reuses]
            for x in program.outputs
        ]
        arrays = [Address(f"ARRAY + {at}") for at in range(len(arguments) + len(captured.results))]
        self.before = list(map(Copy, self.inputs, arrays, arguments))

        slots = arrays[: len(arguments)] + self.inputs[len(arguments) :]
        targets = arrays[len(arguments) :] + [slots[slot] for slot in captured.writes]
        first: list[Copy] = []
        second: list[Copy] = []
        for target, source, output in zip(targets, self._outputs, program.outputs, strict=True):
            nbytes = output.layout.nbytes
            if target == source:
                continue
            # A result can lie in another tensor's old storage, which is about to be written.
            if source.base == target.base:
                first.append(Copy(aside := self._reserve("WORKSPACE", nbytes), source, nbytes))
                source = aside
            (second if target.base == "WEIGHTS" else first).append(Copy(target, source, nbytes))
        self.after = first + second

    def _reserve(self, base: str, nbytes: int) -> Address:
        address = Address(base, self.sizes[base])
        self.sizes[base] += padded(max(nbytes, 1))
        return address

    def address(self, argument: Argument) -> Address:
        if argument.region is Region.ARENA:
            return Address("WORKSPACE", argument.offset)
        start = (self.inputs if argument.region is Region.INPUT else self._outputs)[argument.index]
        return Address(start.base, start.offset + argument.offset)
