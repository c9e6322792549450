"""`uopc export`: an ONNX model as C, for input shapes that the file or the flags give."""

from __future__ import annotations

import importlib
import re
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path

from uopc.cli.terminal import escaped
from uopc.tensor import Tensor, export
from uopc.tensor.devices.targets import TARGET_NAMES

SUMMARY = "Write an ONNX model as C that needs neither Python nor uopc."


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx")
    add("--out", type=Path, default=Path(), metavar="DIR", help="the folder (default: this one)")
    add("--name", default="model", help="of the files and the C functions (default: model)")
    add("--target", choices=TARGET_NAMES, default="host", help="the CPU (default: host)")
    add(
        "--shape",
        type=_named_shape,
        action="append",
        default=[],
        metavar="INPUT=N,N,...",
        help="the shape of an input that has free sizes; may be repeated",
    )


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not re.fullmatch(r"([0-9]{1,9}(, ?[0-9]{1,9})*)?", sizes):
        raise ArgumentTypeError(f"expected a name and sizes, like x=1,3,224,224, got {text!r}")
    return name, tuple(map(int, sizes.split(","))) if sizes else ()


def run(arguments: Namespace) -> None:
    given, outputs = dict(arguments.shape), {}
    try:
        model = importlib.import_module("uopc.onnx").load(arguments.model)  # It needs an extra.
        if unknown := given.keys() - model.inputs.keys():
            raise ValueError(f"there is no input {min(unknown)!r}, only {', '.join(model.inputs)}")
        inputs = {
            name: Tensor.zeros(
                given[name] if name in given else _fixed(name, port.shape), dtype=port.dtype
            )
            for name, port in model.inputs.items()
        }

        def call(*tensors: Tensor) -> list[Tensor]:
            results = model(*tensors)
            outputs.update({name: result._value.kind for name, result in results.items()})
            return list(results.values())

        export(call, list(inputs.values()), arguments.out, arguments.name, target=arguments.target)
    except (RuntimeError, TypeError, IndexError) as error:  # What the model does is bad input too.
        raise ValueError(str(error)) from None
    stem = escaped(str(arguments.out / arguments.name))
    print(f"wrote {stem}.c, .h and .safetensors for {arguments.target}")
    kinds = {name: tensor._value.kind for name, tensor in inputs.items()}
    for role, ports in (("input", kinds), ("output", outputs)):
        for position, (name, kind) in enumerate(ports.items()):
            print(f"{role}{position}: {escaped(name)}, {kind}")


def _fixed(name: str, shape: Sequence[int | str | None] | None) -> tuple[int, ...]:
    declared = [None] if shape is None else shape
    sizes = [size if isinstance(size, int) else None for size in declared]
    if None in sizes:
        example = ",".join(str(size or 1) for size in sizes)
        flag = shlex.quote(f"{name}={example}")  # It is there to be pasted into a shell.
        raise ValueError(f"the input {name!r} has free sizes; fix them, as in --shape {flag}")
    return tuple(size for size in sizes if size is not None)
