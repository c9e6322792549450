"""What a program must keep to, on a GPU and in the simulator alike."""

from __future__ import annotations

from typing import Final

from uopc.ir.abi import Argument, CompileError, Program, Region, Target

MAX_BLOCKS: Final = (1 << 31) - 1
MAX_BLOCK_THREADS: Final = 1024
MAX_THREAD_BYTES: Final = 512 << 10


def nbytes_behind(program: Program, argument: Argument) -> int:
    """The size of the buffer that an argument points into, or -1 if the program has none such."""
    region, index = argument.region, argument.index
    if region is Region.ARENA:
        return program.arena_bytes
    if region is Region.SCALAR:
        dtype = program.scalars[index] if index in range(len(program.scalars)) else None
        return dtype.itemsize if dtype else -1
    layouts = program.inputs if region is Region.INPUT else [x.layout for x in program.outputs]
    layout = layouts[index] if index in range(len(layouts)) else None
    return layout.nbytes if layout else -1


def require_launchable(program: Program, target: Target) -> None:
    """Refuse a program for another kind of machine, or with a launch that this GPU would refuse."""
    if not program.target.shared_bytes:
        raise CompileError(
            f"a program for {program.target.isa} cannot run on this {target.isa} device; "
            "lower it for the device's target"
        )
    for kernel in program.kernels:
        for what, value, least, most in (
            ("blocks", kernel.chunks, 1, MAX_BLOCKS),
            ("threads in a block", kernel.block_threads, 1, MAX_BLOCK_THREADS),
            ("bytes of shared memory", kernel.shared_bytes, 0, target.shared_bytes),
            ("bytes for each thread", kernel.scratch_bytes, 0, MAX_THREAD_BYTES),
        ):
            if not least <= value <= most:
                raise CompileError(
                    f"kernel {kernel.name} asks for {value:,} {what}, "
                    f"but this GPU allows {least} to {most:,}"
                )
        if kernel.check and not kernel.arguments:
            raise ValueError(f"load: kernel {kernel.name} has a check but no argument")
        for argument in kernel.arguments:
            if not 0 <= argument.offset <= nbytes_behind(program, argument):
                raise ValueError(
                    f"load: kernel {kernel.name} takes byte {argument.offset} of "
                    f"{argument.region.value} {argument.index}, which the program does not have"
                )
