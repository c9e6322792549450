"""How arrays and tables are spelled in C."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import NamedTuple

from uopc.ir import DType, dtypes
from uopc.tensor.export.capture import Captured
from uopc.tensor.lazy.values import Kind


class Array(NamedTuple):
    """A parameter of the function that runs the model."""

    name: str
    kind: Kind
    written: bool

    @property
    def element(self) -> str:
        return _element(self.kind.dtype)

    def printed(self, count: str, indent: str) -> list[str]:
        """The lines that print `count` of its elements on one line."""
        formats = {"float": '"%.9g ", ', "double": '"%.17g ", '}
        unsigned = self.kind.dtype is dtypes.u64
        whole = '"%llu ", (unsigned long long)' if unsigned else '"%lld ", (long long)'
        return [
            f"{indent}for (long long at = 0; at < {count}; at++)",
            f"{indent}    printf({formats.get(self.element, whole)}{self.name}[at]);",
            f'{indent}printf("\\n");',
        ]


def arrays_of(captured: Captured) -> tuple[list[Array], list[Array]]:
    """The inputs and the outputs."""
    inputs = [
        Array(f"input{slot}", kind, slot in captured.writes)
        for slot, kind in enumerate(captured.arguments)
    ]
    return inputs, [Array(f"output{at}", kind, True) for at, kind in enumerate(captured.results)]


def _element(dtype: DType) -> str:
    """C has no portable 16-bit floats, so they travel as their bits."""
    named = {dtypes.bool: "bool", dtypes.f32: "float", dtypes.f64: "double"}
    return named.get(dtype) or f"{'u' * (dtype.name[0] != 'i')}int{8 * dtype.itemsize}_t"


def table(kind: str, name: str, rows: Sequence[Iterable[object]]) -> str:
    """A constant array of structs, and its number of rows under its name in capitals."""
    listed = rows or [[0]]  # No array is empty in C.
    lines = [f"    {{{', '.join(map(str, row))}}},\n" for row in listed]
    counted = f"enum {{ {name.upper()} = {len(rows)} }};\n"
    return f"{counted}static const {kind} {name}[] = {{\n{''.join(lines)}}};\n"


def filled(fields: Mapping[str, str], *templates: str) -> str:
    """The text of some templates, one after another."""
    folder = Path(__file__).with_name("templates")
    text = "".join((folder / template).read_text(encoding="utf-8") for template in templates)
    return Template(text).substitute(fields)
