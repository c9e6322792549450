"""`uopc run`: a `.uir` program on `.npy` inputs."""

from __future__ import annotations

import io
import os
import tokenize
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from uopc.cli.compile import add_length_flag, given_lengths, read_program
from uopc.ir import DType, Ops, UOp, dtypes
from uopc.ir.abi import CHECK_ERRORS, Layout, Number, Program
from uopc.ir.abi.storage import replacing
from uopc.ir.analysis import find_lengths, lengths_of, limit, memory_root, steps
from uopc.lower import Options
from uopc.tensor.context.config import current
from uopc.tensor.devices.registry import device_name, open_device
from uopc.tensor.lazy import arrays
from uopc.tensor.lazy.values import Value, kind_of
from uopc.tensor.plans.builds import Build

SUMMARY = "Run a .uir program on .npy arrays."

_MAX_STEPS: Final = 10**12  # A product of two 8192 × 8192 matrices takes about half as many.
_STEPS: Final = "steps, which are terms of sums and passes of loops"
_BOOLS: Final = {"true": True, "false": False, "1": True, "0": False}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a .uir file, or - for standard input")
    # With nargs="*", argparse would refuse inputs that come after a flag.
    each = "for each buffer, a .npy file or the word zeros"
    add("inputs", metavar="INPUT", nargs="+", default=[], help=each).required = False
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--param", metavar="NUMBER", help="once for each scalar param, by slot", **repeated)
    add("--output", metavar="FILE", type=Path, help="save a result here; once for each", **repeated)
    add_length_flag(parser, "the value of a length that the inputs do not tell; once for each")


def run(arguments: Namespace) -> None:
    graph, name = read_program(arguments.file), device_name(None)
    if not lengths_of(graph):
        limit(steps(graph), _MAX_STEPS, _STEPS)
    device = open_device(name)
    build = Build(graph, device, Options(opt=current().opt), frozenset())
    scalars = build.program.scalars[: len(build.program.scalars) - len(build.program.lengths)]
    if lengths := _lengths(graph, build.program, arguments):
        graph, build = graph.resized(lengths), build.at(lengths)
    program = build.program
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit(_host_bytes(program), memory, "bytes, which is all of this machine's memory")
    layouts = {slot: layout for slot, layout in enumerate(program.inputs) if layout}
    params = {slot: dtype for slot, dtype in enumerate(scalars) if dtype}
    _require_count("input", [_type(x) for x in layouts.values()], arguments.inputs)
    _require_count("--param", list(map(str, params.values())), arguments.param)
    if arguments.output:
        _require_count("--output", [_type(x.layout) for x in program.outputs], arguments.output)
    if len({path.resolve() for path in arguments.output}) < len(arguments.output):
        raise ValueError("--output names one file twice, which would lose a result")

    given = {
        slot: _load(file, layouts[slot], name) for slot, file in zip(layouts, arguments.inputs)
    }
    inputs = [given[slot].data if slot in given else None for slot in range(len(program.inputs))]
    numbers: list[Number] = [0] * len(scalars)
    for slot, text in zip(params, arguments.param):
        numbers[slot] = _number(text, params[slot])
    limit(steps(_with_inputs(graph, given, numbers)), _MAX_STEPS, _STEPS)
    results = []
    for position, output in enumerate(program.outputs):
        if output.reuses is None:
            kind = kind_of(output.layout.dtype, graph.src[position].shape, name)
            results.append(Value(kind, data=device.allocate(int(kind.nbytes))))
        else:
            results.append(given[output.reuses])
    try:
        build.executable(inputs, numbers).run(inputs, [x.data for x in results], numbers)  # type: ignore[arg-type]
    except tuple(CHECK_ERRORS.values()) as error:
        raise ValueError(f"the program failed: {error}") from None
    for position, result in enumerate(map(arrays.download, results)):
        if arguments.output:
            np.save(stream := io.BytesIO(), result)
            with replacing(arguments.output[position]) as file:
                file.write(stream.getbuffer())
        else:
            print(result)


def _lengths(graph: UOp, program: Program, arguments: Namespace) -> dict[str, int]:
    """The value of each length, from the flags and the shapes of the inputs."""
    names, shapes = list(map(repr, lengths_of(graph))), {}
    if names:
        layouts = {slot: layout for slot, layout in enumerate(program.inputs) if layout}
        _require_count("input", [_type(x) for x in layouts.values()], arguments.inputs)
        files = zip(layouts, arguments.inputs, strict=True)
        shapes = {slot: _read_array(file).shape for slot, file in files if file != "zeros"}
    found = find_lengths(graph, given_lengths(arguments), shapes, {})
    if missing := [name for name in names if name not in found]:
        flags = " ".join(f"--length {name}=NUMBER" for name in missing)
        raise ValueError(f"no input tells {' or '.join(missing)}; add {flags}")
    return found


def _with_inputs(graph: UOp, given: dict[int, Value], numbers: list[Number]) -> UOp:
    """The program with its params, and the bounds of its integer inputs, for counting loops."""
    nodes = graph.toposort(enter_calls=False)
    written = {memory_root(node) for node in nodes if node.op is Ops.STORE}
    known, bounds = {}, {}
    for node in (x for x in nodes if x.dtype.is_int and x not in written):
        if node.op is Ops.PARAM and node.arg.slot < len(numbers):
            known[node] = node.const_like(numbers[node.arg.slot])
        elif node.op is Ops.BUFFER and node.arg.slot in given and all(node.shape):
            array = arrays.download(given[node.arg.slot])
            bounds[node] = int(array.min()), int(array.max())
        elif node.op is Ops.LOAD and len(node.src) == 1 and memory_root(node) in bounds:
            low, high = bounds[memory_root(node)]
            known[node] = node.maximum(low).minimum(high)
    return graph.substitute(known)


def _host_bytes(program: Program) -> int:
    layouts = [*program.inputs, *[x.layout for x in program.outputs if x.reuses is None]]
    scratch = max([kernel.scratch_bytes for kernel in program.kernels], default=0)
    working = 0 if program.target.kind == "gpu" else program.arena_bytes + scratch
    return int(working + sum([layout.nbytes for layout in layouts if layout]))


def _type(layout: Layout) -> str:
    return f"{layout.dtype}[{layout.size}]"


def _require_count(what: str, wanted: list[str], given: list[Any]) -> None:
    if len(given) != len(wanted):
        types = f" ({', '.join(wanted)})" * bool(wanted)
        plural = "s" * (len(wanted) != 1)
        raise ValueError(f"the program takes {len(wanted)} {what}{plural}{types}, got {len(given)}")


def _load(file: str, layout: Layout, device: str) -> Value:
    array = np.zeros(layout.size, bool) if file == "zeros" else _read_array(file)
    # Floats may be rounded, as `Tensor` rounds them. No other value may change.
    kinds = "biuf" if layout.dtype.is_float else "biu" if layout.dtype.is_int else "b"
    if array.size != layout.size or array.dtype.kind not in kinds:
        found = f"{array.dtype.name}{list(array.shape)}"
        raise ValueError(f"{file} holds {found}, but its buffer is {_type(layout)}")
    try:
        return arrays.upload(array, layout.dtype, device)
    except OverflowError:
        raise ValueError(f"{file} holds a number that does not fit {layout.dtype}") from None


def _read_array(file: str) -> NDArray[Any]:
    """The array, mapped, so that nothing is read or allocated for one of the wrong size."""
    try:
        with np.errstate(over="raise"):
            return np.asarray(np.lib.format.open_memmap(file, mode="r"))
    except (ValueError, EOFError, ArithmeticError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"{file} is not a .npy array of numbers ({error})") from None


def _number(text: str, dtype: DType) -> Number:
    try:
        if dtype is dtypes.bool:
            return _BOOLS[text.lower()]
        if dtype.is_float:
            return float(text)
        if dtype.min <= int(text) <= dtype.max:
            return int(text)
    except (KeyError, ValueError):
        pass
    raise ValueError(f"--param {text} is not a value of {dtype}")
