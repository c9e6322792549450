"""Running a program with some kernels exchanged, without a trace on the caller's buffers.

A candidate runs in its default's place, on what the kernels before it really computed. Made-up data
would not do: a kernel may take an index unchecked because an earlier one bounded it. It also meets
the caches as it would in earnest.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from uopc.ir import DType, dtypes
from uopc.ir.abi import Argument, Buffer, Device, Executable, Kernel, Layout, Program, Region
from uopc.tensor.lazy import arrays

# What a candidate does not write holds this byte. Repeated, it is an ordinary number in any dtype.
_UNWRITTEN: Final = 0x3C
# How far reordering a sum may move it, as a share of its own size plus its tensor's mean size.
_TOLERANCES: Final = {dtypes.f64: 1e-11, dtypes.f32: 1e-4, dtypes.f16: 2e-3, dtypes.bf16: 2e-2}


class Rehearsal:
    """A program and its arguments. Programs of one kernel stand in for its kernels, by symbol.

    `defaults` has such a program for each kernel that may be exchanged, and tells which of a
    candidate's inputs is which of the kernel's arguments.
    """

    def __init__(
        self,
        device: Device,
        program: Program,
        defaults: Mapping[str, Program],
        inputs: Sequence[Buffer],
        numbers: Sequence[Any],
    ) -> None:
        self._device, self._program, self._defaults = device, program, defaults
        self._inputs, self._numbers = list(inputs[: len(program.inputs)]), numbers
        self._outputs = [
            device.allocate(int(output.layout.nbytes)) if output.reuses is None else None
            for output in program.outputs
        ]
        # A kernel is checked once for each way in which its launches update in place.
        self.launches: dict[str, dict[tuple[int, ...], int]] = {}
        for position, kernel in enumerate(program.kernels):
            places = list(map(self._place, kernel.arguments))
            sharing = tuple(map(places.index, places))
            self.launches.setdefault(kernel.symbol, {}).setdefault(sharing, position)

    def load(self, chosen: Mapping[str, Program]) -> Executable:
        """The program with these candidates in place of their defaults."""
        kernels = [
            _bound(chosen[kernel.symbol], self._arguments(kernel), kernel)
            if kernel.symbol in chosen
            else kernel
            for kernel in self._program.kernels
        ]
        return self._device.load(replace(self._program, kernels=tuple(kernels)))

    def seconds(self, executable: Executable) -> dict[str, float]:
        """The time of one run, by the symbol of the default kernel."""
        totals = dict.fromkeys(self.launches, 0.0)
        for kernel, took in zip(self._program.kernels, self._run(executable, []), strict=True):
            totals[kernel.symbol] += took
        return totals

    def wrong(self, chosen: Mapping[str, Program]) -> set[str]:
        """The symbols whose candidate does not write what the default does.

        Both run just before the real launch and write to spare buffers, which nothing reads.
        """
        checked = {at for symbol in chosen for at in self.launches[symbol].values()}
        kernels: list[Kernel] = []
        spares: list[tuple[Layout, Buffer]] = []
        pairs: list[tuple[str, int, int]] = []
        for position, kernel in enumerate(self._program.kernels[: max(checked, default=-1) + 1]):
            if position in checked:
                first = len(spares)
                kernels.append(self._diverted(self._defaults[kernel.symbol], kernel, spares))
                count = len(spares) - first
                kernels.append(self._diverted(chosen[kernel.symbol], kernel, spares))
                pairs += [(kernel.symbol, at, at + count) for at in range(first, first + count)]
            kernels.append(kernel)
        layouts = (*self._program.inputs, *[layout for layout, _ in spares])
        program = replace(self._program, kernels=tuple(kernels), inputs=layouts)
        self._run(self._device.load(program), [buffer for _, buffer in spares])
        return {
            symbol
            for symbol, want, got in pairs
            if not _agree(_read(*spares[want]), _read(*spares[got]), spares[want][0].dtype)
        }

    def _place(self, argument: Argument) -> Argument:
        """An argument, named as the input that it overwrites if it does."""
        if argument.region is Region.OUTPUT:
            slot = self._program.outputs[argument.index].reuses
            if slot is not None:
                return replace(argument, region=Region.INPUT, index=slot)
        return argument

    def _arguments(self, launch: Kernel) -> dict[int, Argument]:
        """What a launch passes for each input of its candidates."""
        slots = [each.index for each in self._defaults[launch.symbol].kernels[0].arguments]
        return dict(zip(slots, launch.arguments, strict=True))

    def _diverted(
        self, candidate: Program, launch: Kernel, spares: list[tuple[Layout, Buffer]]
    ) -> Kernel:
        """A candidate for a launch that writes to new spares. An update in place stays one."""
        arguments = {slot: self._place(each) for slot, each in self._arguments(launch).items()}
        moved = {}
        for output in self._defaults[launch.symbol].outputs:
            if (place := arguments.get(-1 if output.reuses is None else output.reuses)) is None:
                continue
            moved[place] = Argument(Region.INPUT, len(self._inputs) + len(spares))
            if place.region is Region.INPUT and (layout := self._program.inputs[place.index]):
                moved[place] = replace(moved[place], offset=place.offset)
                spares.append((layout, self._inputs[place.index].copy()))
            else:
                buffer = self._device.allocate(int(output.layout.nbytes))
                buffer.write(np.full(buffer.nbytes, _UNWRITTEN, np.uint8).data)
                spares.append((output.layout, buffer))
        arguments = {slot: moved.get(place, place) for slot, place in arguments.items()}
        return replace(_bound(candidate, arguments, launch), check=None)

    def _run(self, executable: Executable, spares: list[Buffer]) -> list[float]:
        inputs, outputs = self._inputs + spares, []
        for output, buffer in zip(self._program.outputs, self._outputs):
            if output.reuses is not None:
                buffer = inputs[output.reuses] = inputs[output.reuses].copy()
            assert buffer is not None
            outputs.append(buffer)
        return executable.profile(inputs, outputs, self._numbers)


def _bound(candidate: Program, arguments: Mapping[int, Argument], launch: Kernel) -> Kernel:
    (kernel,) = candidate.kernels
    given = tuple([arguments[argument.index] for argument in kernel.arguments])
    return replace(kernel, arguments=given, check=launch.check)


def _read(layout: Layout, buffer: Buffer) -> NDArray[Any]:
    return arrays.read(buffer, dtypes.u8 if layout.dtype is dtypes.bool else layout.dtype)


def _agree(want: NDArray[Any], got: NDArray[Any], dtype: DType) -> bool:
    if np.array_equal(want, got):
        return True
    finite = np.isfinite(want)
    if not dtype.is_float or not np.array_equal(want[~finite], got[~finite], equal_nan=True):
        return False
    want, got = want[finite].astype(np.float64), got[finite]
    with np.errstate(over="ignore", invalid="ignore"):
        sizes = np.abs(want)
        typical = (sizes / max(sizes.size, 1)).sum()
        return bool((np.abs(got - want) <= _TOLERANCES[dtype] * (sizes + typical)).all())
