"""The passes from a kernel's loops to C."""

from __future__ import annotations

from uopc.ir import UOp
from uopc.ir.abi import Target
from uopc.lower.cpu.partition import partition
from uopc.lower.cpu.prefetch import prefetch
from uopc.lower.cpu.render import render
from uopc.lower.cpu.transpose import transpose
from uopc.lower.cpu.vectorize import vectorize
from uopc.lower.emit.accumulate import accumulate
from uopc.lower.emit.expand import expand
from uopc.lower.emit.writer import Source
from uopc.lower.fusion.extract import ShapedKernel
from uopc.lower.options import Options
from uopc.lower.passes import Passes


def to_c(
    kernel: ShapedKernel,
    program: UOp,
    names: tuple[str, str],
    target: Target,
    options: Options,
    passes: Passes,
) -> Source:
    """The source for a kernel, given its scheduled `program`, its name and its heading."""
    program = passes.done("accumulate", accumulate(program, fma=target.fma and options.opt > 0))
    if options.opt > 0 and kernel.name is None:
        program = passes.done("transpose", transpose(program))
        program = passes.done("prefetch", prefetch(program, target))
    if options.opt > 0:
        program = passes.done("partition", partition(program))
    program = passes.done("vectorize", vectorize(program))
    program = passes.done("expand", expand(program, fma=target.fma))
    source = render(program, target, *names)
    passes.done("render", program)
    return source
