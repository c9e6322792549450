"""Write api.md from the docstrings: `python docs/api.py`. It needs griffe, and imports no uopc."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

PAGE = Path(__file__).with_suffix(".md")
SOURCES = sorted(PAGE.resolve().parents[1].glob("packages/*/src"))
MODULES = (
    *("tensor", "nn", "models", "onnx", "onnx.backend", "distributed"),
    *("ir", "ir.analysis", "ir.interpreter", "ir.abi", "ir.abi.runtime", "ir.abi.storage"),
    *("lower", "lower.explain", "runtime.cpu", "runtime.cuda"),
)
# Classes that users get from a function, and never make or import.
RETURNED = {"tensor": ["plans.cache.Plan"]}
WIDTH = 100


def page() -> str:
    """The text of the page."""
    package = griffe.load("uopc", search_paths=SOURCES, allow_inspection=False)
    links = [f"[`uopc.{name}`](#uopc{name.replace('.', '')})" for name in MODULES]
    parts = [
        "# API reference",
        "`python docs/api.py` writes this page from the docstrings. Any other name is private.",
        textwrap.fill(", ".join(links), WIDTH),
    ]
    for name in MODULES:
        module = package[name]
        parts += f"## `uopc.{name}`", _text(module)
        names = sorted(map(str, module.exports), key=lambda each: (each[0].islower(), each.lower()))
        for member in (*names, *RETURNED.get(name, ())):
            parts += _entry(_exported(module, member), is_made=member in names)
    return "\n\n".join(filter(None, parts)) + "\n"


def _exported(module: Any, name: str) -> Any:
    """What importing a name gives. Griffe would take the folder `jit` for the function `jit`."""
    return module.modules_collection[module.imports.get(name, f"{module.path}.{name}")]


def _entry(member: Any, *, is_made: bool) -> Iterator[str]:
    yield f"### `{member.name}`"
    if member.is_attribute:
        yield f"`{member.name} = {member.value}`"
    elif member.is_function:
        yield f"`{_signature(member.name, member)}`"
    elif "__init__" in member.all_members and is_made:
        yield f"`{_signature(member.name, member.all_members['__init__'])}`"
    yield _text(member)
    if member.is_class:
        yield from _members(member)


def _members(owner: Any) -> Iterator[str]:
    """A table of the documented ones, or for a large class one for each mixin; then the rest."""
    families: dict[str, list[str]] = {}
    others = []
    for name, member in owner.all_members.items():
        member = member.final_target if member.is_alias else member
        is_field = "dataclass" in member.parent.labels
        is_state = member.labels == {"instance-attribute"} and member.value is not None
        if (is_state and not is_field) or (name[0] == "_" and name != "__call__"):
            continue
        name = f"{owner.name}.{name}" if member.labels & {"staticmethod", "classmethod"} else name
        if text := " ".join(_text(member).split()).replace("|", r"\|"):
            row = f"| `{_signature(name, member)}` | {text} |"
            families.setdefault(member.parent.name, []).append(row)
        else:
            others.append(f"`{_signature(name, member)}`")
    if others:
        yield textwrap.fill(f"Has {', '.join(others)}.", WIDTH)
    if len(families) <= 2 and families:
        families = {"Member": [row for rows in families.values() for row in rows]}
    for family in sorted(families, key=lambda family: (family != owner.name, family)):
        yield "\n".join([f"| {family} | Meaning |", "|---|---|", *families[family]])


def _signature(name: str, member: Any) -> str:
    """A function's parameters with their defaults. Types would double the page's length."""
    if not member.is_function:
        return name
    words: list[str] = []
    kinds = griffe.ParameterKind
    parameters = [each for each in member.parameters if each.name not in ("self", "cls")]
    for each in parameters:
        if each.kind is kinds.keyword_only and not any(word[0] == "*" for word in words):
            words.append("*")
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        words.append(
            stars + each.name + f"={each.default}" * (not stars and each.default is not None)
        )
    return f"{name}({', '.join(words)})"


def _text(member: Any) -> str:
    """A docstring as Markdown. Outside code, what would start emphasis or a tag is escaped."""
    text = str(member.docstring.value) if member.docstring else ""
    code_or_mark = r"(?m)(^    .*|`[^`]*`)|([*<])(?=\S)"
    return re.sub(code_or_mark, lambda found: found[1] or "\\" + found[2], text)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
