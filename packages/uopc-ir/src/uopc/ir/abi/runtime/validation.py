"""What every runtime refuses alike: a program at odds with itself, and buffers that do not fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

from uopc.ir.abi.device import Buffer, CompileError
from uopc.ir.abi.program import Argument, Layout, Program, Region, Target
from uopc.ir.dtype import Number, dtypes
from uopc.ir.sizes import Size

_Buffer = TypeVar("_Buffer", bound=Buffer)

Sizes = Mapping[tuple[Region, int], int]


def buffer_layouts(program: Program) -> dict[tuple[Region, int], Layout]:
    """The layout of each input in use and then of each output, by region and slot."""
    inputs = {(Region.INPUT, slot): x for slot, x in enumerate(program.inputs) if x}
    return inputs | {(Region.OUTPUT, slot): x.layout for slot, x in enumerate(program.outputs)}


def buffer_sizes(program: Program) -> Sizes:
    """The bytes of each input in use and then of each output, by region and slot."""
    return {place: int(layout.nbytes) for place, layout in buffer_layouts(program).items()}


def nbytes_behind(program: Program, argument: Argument) -> Size:
    """The size of the buffer that an argument points into, or -1 if the program has none such."""
    region, index = argument.region, argument.index
    if region is Region.ARENA:
        return program.arena_bytes
    if region is Region.SCALAR:
        dtype = program.scalars[index] if index in range(len(program.scalars)) else None
        return dtype.itemsize if dtype else -1
    if region is Region.OUTPUT:
        return program.outputs[index].layout.nbytes if index in range(len(program.outputs)) else -1
    layout = program.inputs[index] if index in range(len(program.inputs)) else None
    return layout.nbytes if layout else -1


def require_loadable(program: Program, target: Target, *, is_supported: bool) -> None:
    """Refuse a program for a target that is not supported, or that names memory which it lacks."""
    if not is_supported:
        raise CompileError(
            f"a program for {program.target.isa} cannot run on this {target.isa} device; "
            "lower it for the device's target"
        )
    for slot in (output.reuses for output in program.outputs):
        if slot is not None and nbytes_behind(program, Argument(Region.INPUT, slot)) == -1:
            raise ValueError(f"load: an output reuses input {slot}, which is unused")
    count = len(program.lengths or program.length_values)
    if count and program.scalars[-count:] != (dtypes.i64,) * count:
        raise ValueError(f"load: the last {count} scalars are the lengths, and must be i64")
    for kernel in program.kernels:
        if kernel.check and not kernel.arguments:
            raise ValueError(f"load: kernel {kernel.name} has a check but no argument")
        for argument in kernel.arguments:
            nbytes = nbytes_behind(program, argument)
            splits_a_scalar = argument.region is Region.SCALAR and argument.offset != 0
            # At some lengths a view has no elements, and then it may start beyond its buffer.
            if splits_a_scalar or nbytes == -1 or not (count or 0 <= argument.offset <= nbytes):
                raise ValueError(
                    f"load: kernel {kernel.name} takes byte {argument.offset} of "
                    f"{argument.region.value} {argument.index}, which the program does not have"
                )


def require_lengths(program: Program, scalars: Sequence[Number]) -> None:
    """Refuse a run whose kernels would be told other lengths than its buffers are laid out for."""
    count, expected = len(program.scalars), program.length_values
    if (given := tuple(scalars[count - len(expected) : count])) != expected:
        raise ValueError(
            f"run: the program's {count} scalars must end with its lengths, {expected}, not {given}"
        )


def checked_buffers(
    program: Program,
    sizes: Sizes,
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    kind: type[_Buffer],
) -> list[_Buffer]:
    """A run's buffers in the order of `sizes`, once each is known to be a `kind` that fits."""
    buffers = []
    for (region, slot), nbytes in sizes.items():
        given = inputs if region is Region.INPUT else outputs
        reuses = program.outputs[slot].reuses if region is Region.OUTPUT else None
        if slot >= len(given):
            raise ValueError(f"run: {region.value} {slot} is missing")
        if not isinstance(buffer := given[slot], kind):
            device, found = kind.__name__.removesuffix("Buffer"), type(buffer).__name__
            raise TypeError(f"run: {region.value} {slot} must be a {device} buffer, not {found}")
        if buffer.nbytes != nbytes:
            problem = f"must have {nbytes} bytes, not {buffer.nbytes}"
            raise ValueError(f"run: {region.value} {slot} {problem}")
        if reuses is not None and buffer is not inputs[reuses]:
            raise ValueError(f"run: output {slot} must be the same buffer as input {reuses}")
        buffers.append(buffer)
    return buffers
