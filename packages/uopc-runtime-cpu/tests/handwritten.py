"""Programs made of hand-written C, and a way to run a script that uses them in a new process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from uopc.ir.abi import Argument, Kernel, Layout, Output, Program, Region, Target, dtypes

OUT, IN, ARENA = Argument(Region.OUTPUT), Argument(Region.INPUT), Argument(Region.ARENA)


def kernel(body, *arguments, symbol="body", element="int", **fields):
    """A kernel whose body sees its arguments as pointers named a, b, c, and so on."""
    names = "".join(
        f"{element} *{name} = arguments[{slot}];"
        for slot, name in enumerate("abcdef"[: len(arguments)])
    )
    head = f"void {symbol}(void *const *arguments, char *scratch, long long chunk)"
    source = f"{head} {{ {names} {body} }}"
    return Kernel(name=symbol, symbol=symbol, src=source, arguments=arguments, **fields)


def program(*kernels, size=1, dtype=dtypes.i32, inputs=0, reuses=None, **fields):
    """A program with one output and some inputs, all of one layout."""
    layout = Layout(dtype, size)
    fields = {"target": Target(), "scalars": (), "arena_bytes": 0} | fields
    outputs = (Output(layout, reuses),)
    return Program(kernels=kernels, inputs=(layout,) * inputs, outputs=outputs, **fields)


def constant(value):
    return program(kernel(f"*a = {value};", OUT))


def squares(size):
    return program(kernel("a[chunk] = chunk * chunk;", OUT, chunks=size), size=size)


PRELUDE = """
import os, sys, time
from handwritten import *
from uopc.ir.abi import *
from uopc.runtime.cpu import CPUDevice
def make_device(**options):
    return CPUDevice(DeviceOptions(cache=sys.argv[1], **options))
"""


def start(script, cache, **environment):
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script), str(cache)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """A script's status, output and errors. One that hangs is ended."""
    with process:
        try:
            output, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    return process.returncode, output.strip(), errors


def output_of(script, cache, **environment):
    status, output, errors = finish(start(script, cache, **environment))
    assert status == 0, errors
    return output
