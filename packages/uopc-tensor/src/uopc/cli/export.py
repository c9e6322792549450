"""`uopc export`: an ONNX model as C, whose free sizes are lengths unless a flag fixes them."""

from __future__ import annotations

import importlib
import re
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Final

from uopc.cli.terminal import escaped
from uopc.ir import Shape
from uopc.ir.sizes import Dim, Size, resized
from uopc.tensor import Tensor
from uopc.tensor.devices.targets import TARGET_NAMES
from uopc.tensor.export.folder import write_export
from uopc.tensor.export.lengths import FreeShapes, exported_length

SUMMARY = "Write an ONNX model as C that needs neither Python nor uopc."
# A model is traced with this for each free size. It suits most strides and tables of positions.
_TYPICAL_SIZE: Final = 64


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
        help="fix the free sizes of an input; may be repeated",
    )
    add(
        "--capacity",
        type=_capacity,
        metavar="N",
        help="the most that a free size can be (default: 512)",
    )


def _capacity(text: str) -> int:
    if not re.fullmatch("[1-9][0-9]{0,8}", text):
        raise ArgumentTypeError(f"expected a whole number from 1 to 999999999, got {text!r}")
    return int(text)


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not re.fullmatch(r"([0-9]{1,9}(, ?[0-9]{1,9})*)?", sizes):
        raise ArgumentTypeError(f"expected a name and sizes, like x=1,3,224,224, got {text!r}")
    return name, tuple(map(int, sizes.split(","))) if sizes else ()


def run(arguments: Namespace) -> None:
    given, outputs, advice = dict(arguments.shape), list[str](), ""
    try:
        model = importlib.import_module("uopc.onnx").load(arguments.model)  # It needs an extra.
        if unknown := given.keys() - model.inputs.keys():
            raise ValueError(f"there is no input {min(unknown)!r}, only {', '.join(model.inputs)}")
        declared = {name: port.shape for name, port in model.inputs.items()}
        shapes, lengths = _shapes(declared, given, arguments.capacity)
        flags = [_flag(name, x) for name, x in zip(declared, shapes) if Dim in map(type, x)]
        values = {repr(length): length.hint for length in lengths}
        inputs = [
            Tensor.zeros(tuple(map(int, resized(shape, values))), dtype=port.dtype)
            for shape, port in zip(shapes, model.inputs.values())
        ]

        def call(*tensors: Tensor) -> list[Tensor]:
            nonlocal advice  # From here on, the free sizes may be what goes wrong.
            advice = f"; to fix the free sizes, give {' '.join(flags)} or the like" if flags else ""
            results = model(*tensors)
            outputs[:] = results
            return list(results.values())

        free = FreeShapes(shapes, list(lengths), [values]) if lengths else None
        captured = write_export(
            call, inputs, free, arguments.out, arguments.name, arguments.target, {}
        )
    except (RuntimeError, TypeError, IndexError, ValueError) as error:
        # What the model does is bad input too.
        raise ValueError(f"{error}{advice}") from None
    stem = escaped(str(arguments.out / arguments.name))
    print(f"wrote {stem}.c, .h and .safetensors for {arguments.target}")
    for length, meaning in lengths.items():
        print(f"{length}: {escaped(meaning)}, at most {length.capacity}")
    ports = (("input", model.inputs, captured.arguments), ("output", outputs, captured.results))
    for role, names, kinds in ports:
        for position, (name, kind) in enumerate(zip(names, kinds)):
            print(f"{role}{position}: {escaped(name)}, {kind}")


def _shapes(
    declared: Mapping[str, Sequence[int | str | None] | None],
    given: Mapping[str, tuple[int, ...]],
    capacity: int | None,
) -> tuple[list[Shape], dict[Dim, str]]:
    """The inputs' shapes, and what each length stands for. A named size is one in every input."""
    sizes: dict[str, Size] = {}
    for name, fixed in given.items():
        sizes |= {x: size for x, size in zip(declared[name] or (), fixed) if isinstance(x, str)}
    shapes, lengths = list[Shape](), dict[Dim, str]()

    def free(meaning: str) -> Size:
        if meaning not in sizes:
            sizes[meaning] = length = exported_length(len(lengths), _TYPICAL_SIZE, capacity)
            lengths[length] = meaning
        return sizes[meaning]

    for name, shape in declared.items():
        if name in given:
            shapes.append(given[name])
        elif shape is None:
            raise ValueError(f"the input {name!r} has no shape; give one, as in {_flag(name, [1])}")
        else:
            axes = enumerate(shape)
            shapes.append(
                tuple(
                    [
                        x if isinstance(x, int) else free(x or f"axis {at} of {name}")
                        for at, x in axes
                    ]
                )
            )
    return shapes, lengths


def _flag(name: str, shape: Sequence[Size]) -> str:
    """It is there to be pasted into a shell."""
    sizes = ",".join(str(size if isinstance(size, int) else 1) for size in shape)
    return f"--shape {shlex.quote(f'{name}={sizes}')}"
