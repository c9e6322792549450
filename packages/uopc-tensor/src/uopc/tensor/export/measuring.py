"""The C that an export with lengths has besides: it measures arrays, and refuses bad lengths."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from typing import Final

from uopc.ir.abi import Program
from uopc.ir.abi.runtime import SizeList
from uopc.ir.sizes import Dim, Size, capacity, lowest, resized
from uopc.tensor.export.capture import Captured
from uopc.tensor.export.generalising import as_requirement
from uopc.tensor.export.spelling import arrays_of, filled, table

# No size may come near what C's arithmetic holds, at any lengths within their capacities.
MAX_SIZE: Final = 1 << 62
_COMMENT_COLUMNS: Final = 96


def length_fields(
    fields: Mapping[str, str], captured: Captured, program: Program, sizes: SizeList, nbytes: Size
) -> dict[str, str]:
    """What templates need beyond `fields`. `sizes` has the plan's, and `nbytes` its workspace."""
    name, lengths, position = fields["name"], captured.lengths, sizes.position
    inputs, outputs = arrays_of(captured)
    arrays = inputs + outputs
    conditions = _conditions(captured, program)
    if any(max(capacity(x), -lowest(x)) >= MAX_SIZE for x in (nbytes, *conditions)):
        most = max(length.capacity for length in lengths)
        raise ValueError(
            f"export: at a capacity of {most}, sizes outgrow 64 bits; give a lower one"
        )
    tables = [
        table("struct { int64_t most; }", "capacities", [[x.capacity] for x in lengths]),
        table("Position", "conditions", [[position(x)] for x in conditions]),
        table("Position", "elements", [[position(x.kind.size)] for x in arrays]),
        f"enum {{ ALL_WORKSPACE = {position(nbytes)} }};",
    ]
    measures, measuring = [], []
    for array in arrays:
        shape, member = array.kind.shape, f"    measured->{array.name}"
        axes = f", shape[{len(shape)}]" if shape else ""
        measures.append(f"    struct {{ size_t size{axes}; }} {array.name}; /* {array.kind} */")
        measuring.append(f"{member}.size = sizes[{position(array.kind.size)}];")
        measuring += [f"{member}.shape[{at}] = sizes[{position(x)}];" for at, x in enumerate(shape)]
    formulas = [formula.replace("//", "/") for formula in sizes.formulas()]
    requirements = "".join(
        f"\n *     {line}"
        for x in conditions
        for line in textwrap.wrap(as_requirement(x), _COMMENT_COLUMNS, subsequent_indent="    ")
    )
    header = {
        "length_names": ", ".join(map(repr, lengths)),
        "capacities": "\n".join(
            f"#define {f'{name}_{x}_capacity'.upper()} {x.capacity}" for x in lengths
        ),
        "measures": "\n".join(measures),
        "requirements": requirements and f" These must hold too:{requirements}\n",
    }
    return {
        "sizes": filled({**fields, **header}, "lengths.h").rstrip(),
        "length_tables": "\n".join([*tables, f"enum {{ SIZES = {len(formulas)} }};"]),
        "length_values": ", ".join(f"lengths.{x}" for x in lengths),
        "formulas": "\n".join(f"    sizes[{at}] = {x};" for at, x in enumerate(formulas)),
        "measuring": "\n".join(measuring),
    }


def _conditions(captured: Captured, program: Program) -> list[Dim]:
    """Each thing that must not be negative. Lowering may have made some into tighter bounds."""
    own = {repr(length): length for length in captured.lengths}
    bounds = [y for x in program.lengths for y in (own[repr(x)] - x.low, x.capacity - own[repr(x)])]
    tight = {repr(length): length for length in program.lengths}
    others = [*captured.conditions, *resized(program.conditions, own)]
    every = [*bounds, *[x for x in others if lowest(resized(x, tight)) < 0]]
    return list(dict.fromkeys([x for x in every if isinstance(x, Dim) and x.low < 0]))


def example_with_lengths(captured: Captured) -> dict[str, str]:
    """The fields of main_with_lengths.c."""
    (inputs, outputs), names = arrays_of(captured), list(map(repr, captured.lengths))
    arrays = inputs + outputs
    paths = [f"has_files ? argv[{1 + len(names) + at}] : NULL" for at in range(len(inputs))]
    counts = {x.name: f"sizes.{x.name}.size" for x in arrays}
    return {
        "inputs": str(len(inputs)),
        "length_count": str(len(names)),
        "usage": f"[{' '.join(names).upper()} [{' '.join(f'{x.name}.bin' for x in inputs)}]]",
        "example_lengths": ", ".join(str(captured.example[name]) for name in names),
        "given_lengths": ", ".join(f"number(argv[{1 + at}])" for at in range(len(names))),
        "arrays": "\n".join(
            f"    {x.element} *{x.name} = array({counts[x.name]}, sizeof *{x.name}, {path});"
            for x, path in zip(arrays, [*paths, *["NULL"] * len(outputs)])
        ),
        "arguments": ", ".join(["instance", "lengths", *counts]),
        "printing": "\n".join(
            line for x in outputs for line in x.printed(f"(long long){counts[x.name]}", "    ")
        ),
        "freeing": "\n".join(f"    free({x.name});" for x in arrays),
    }
