"""Reads the public API from the source, with griffe. It imports no uopc.

    python docs/api.py                  writes api.md, from the docstrings
    python docs/api.py check PACKAGE    fails if the package differs from its api.txt
    python docs/api.py accept PACKAGE   writes its api.txt, once the changelog names each break

A module is public if it has an `__all__`. releasing.md says what that promises.
"""

from __future__ import annotations

import argparse
import ast
import difflib
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
FIRST = ("tensor", "nn", "models", "onnx", "distributed")  # On the page, before the compiler's.
# Special methods that serve Python, and give a program no operator to use.
PLUMBING = re.compile(
    r"__(\w*init|new|slots|repr|str|format|hash|\w*copy|reduce\w*|\w+state|\w+attr|array_\w+)__"
)
# Results that are used as a mapping and as a context manager. Their own members serve uopc.
OPAQUE = ("Group", "Scope")
WIDTH = 100

# Each public module, with its public objects by name.
Api = dict[Any, dict[str, Any]]


class Unpacking(griffe.Extension):
    """Finds the attributes that griffe misses, those assigned as in `self.a, self.b = 1, 2`."""

    def on_class_members(self, *, node: Any, cls: griffe.Class, **_: Any) -> None:
        in_body = [line.targets[0] for line in node.body if isinstance(line, ast.Assign)]
        for group in ast.walk(node):
            if isinstance(group, ast.Tuple) and isinstance(group.ctx, ast.Store):
                for target in map(ast.unparse, group.elts):
                    found = re.fullmatch(r"(\w+)" if group in in_body else r"self\.(\w+)", target)
                    if found and found[1] not in cls.members:
                        cls.set_member(found[1], griffe.Attribute(found[1]))


def read() -> Api:
    """What each module exports, and then the classes that users get from those and never import."""
    sources = [ROOT / "packages" / name / "src" for name in PACKAGES]
    extensions = griffe.load_extensions(Unpacking())
    top = griffe.load("uopc", search_paths=sources, allow_inspection=False, extensions=extensions)
    api: Api = {}
    for module in sorted(_public_modules(top), key=_place):
        names = sorted(map(str, module.exports), key=lambda each: (each[0].islower(), each.lower()))
        api[module] = {name: _exported(module, name) for name in names}
    known = {each.path for objects in api.values() for each in objects.values()}
    for objects in api.values():
        pending = list(objects.values())
        for each in pending:
            for result in _results(each):
                if result.path not in known:
                    known.add(result.path)
                    pending.append(result)
                    objects[result.name] = result
    return api


def _public_modules(module: Any) -> Iterator[Any]:
    if module.exports:
        yield module
    for member in module.members.values():
        if not member.is_alias and member.is_module:
            yield from _public_modules(member)


def _place(module: Any) -> tuple[int, str]:
    top = module.path.split(".")[1]
    return (*FIRST, top).index(top), module.path


def _exported(module: Any, name: str) -> Any:
    """What importing a name gives. Griffe would take the folder `jit` for the function `jit`."""
    return _defined(module.modules_collection[module.imports.get(name, f"{module.path}.{name}")])


def _defined(member: Any) -> Any:
    return member.final_target if member.is_alias else member


def _results(member: Any) -> Iterator[Any]:
    """The classes of uopc that a function returns, an attribute holds, or a class's members do."""
    if member.is_class:
        for each in _members(member).values():
            yield from _results(each)
    elif isinstance(annotation := member.annotation, griffe.Expr):
        for part in annotation.iterate(flat=True):
            if isinstance(part, griffe.ExprName) and part.canonical_path.startswith("uopc."):
                result = _defined(member.modules_collection[part.canonical_path])
                if result.is_class and result.name[0] != "_" and result.name not in OPAQUE:
                    yield result


def _members(owner: Any) -> dict[str, Any]:
    """The public attributes, methods and operators of a class, its bases' included."""
    return {
        name: _defined(member)
        for name, member in owner.all_members.items()
        if name[0] != "_" or (name.endswith("__") and not PLUMBING.fullmatch(name))
    }


def _signature(name: str, member: Any) -> str:
    """A function's or a constructor's parameters with their defaults. Anything else is its name."""
    if member.is_class and "NamedTuple" in map(str, member.bases):
        fields = [each for each in member.members.values() if "instance-attribute" in each.labels]
        return f"{name}({', '.join(_parameter(each.name, each.value) for each in fields)})"
    if member.is_class:
        member = member.all_members.get("__init__") or member.all_members.get("__new__") or member
    is_operator = name.endswith("__") and member.name != "__call__"
    if is_operator or not member.is_function:
        return name
    words: list[str] = []
    kinds = griffe.ParameterKind
    parameters = [each for each in member.parameters if each.name not in ("self", "cls")]
    for each in parameters:
        if each.kind is kinds.keyword_only and not any(word[0] == "*" for word in words):
            words.append("*")
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        words.append(stars + each.name if stars else _parameter(each.name, each.default))
    if positional := sum(each.kind is kinds.positional_only for each in parameters):
        words.insert(positional, "/")
    return f"{name}({', '.join(words)})"


def _parameter(name: str, default: Any) -> str:
    return name if default is None else f"{name}={default}"


# The page.


def page(api: Api) -> str:
    """The text of api.md."""
    links = [f"[`{module.path}`](#{module.path.replace('.', '')})" for module in api]
    parts = [
        "# API reference",
        "`python docs/api.py` writes this page from the docstrings. Any other name is private.",
        textwrap.fill(", ".join(links), WIDTH),
    ]
    for module, objects in api.items():
        parts += f"## `{module.path}`", _text(module)
        for name, member in objects.items():
            parts.append(f"### `{name}`")
            if member.is_attribute:
                parts.append(f"`{name} = {member.value}`")
            elif name not in module.exports:
                parts.append("This class is a result, and is not imported.")
            elif (signature := _signature(name, member)) != name:
                parts.append(f"`{signature}`")
            parts += _text(member), *(_tables(member) if member.is_class else ())
    return "\n\n".join(filter(None, parts)) + "\n"


def _tables(owner: Any) -> Iterator[str]:
    """The members with no docstring; then a table of the rest, or for a large class several."""
    families: dict[str, list[str]] = {}
    others = []
    for name, member in _members(owner).items():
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


def _text(member: Any) -> str:
    """A docstring as Markdown. Outside code, what would start emphasis or a tag is escaped."""
    text = str(member.docstring.value) if member.docstring else ""
    code_or_mark = r"(?m)(^    .*|`[^`]*`)|([*<])(?=\S)"
    return re.sub(code_or_mark, lambda found: found[1] or "\\" + found[2], text)


# The listings.


def listing(api: Api, package: str) -> list[str]:
    """The lines of a package's api.txt. Unlike the page, they stay when code only moves."""
    folder, lines = ROOT / "packages" / package, []
    for module, objects in api.items():
        for name, member in objects.items() if module.filepath.is_relative_to(folder) else ():
            path = f"{module.path}.{name}"
            lines.append(_signature(path, member) if name in module.exports else path)
            for inner, each in _members(member).items() if member.is_class else ():
                lines.append(_signature(f"{path}.{inner}", each))
    return sorted(lines)


def breaks(old: list[str], new: list[str]) -> list[str]:
    """The old lines that a program can no longer rely on."""
    today = {line.partition("(")[0]: line for line in new}
    return [line for line in old if not _accepts(today.get(line.partition("(")[0]), line)]


def _accepts(new: str | None, old: str) -> bool:
    """Whether each call of the old signature means the same to the new one."""
    if new is None or "(" not in new or "(" not in old:
        return new == old
    (positional, named), (new_positional, new_named) = _parameters(old), _parameters(new)
    added = {*new_positional[len(positional) :], *new_named} - named
    return (
        new_positional[: len(positional)] == positional
        and named <= {*new_positional, *new_named}
        and all("=" in word or word[0] == "*" for word in added)
    )


def _parameters(line: str) -> tuple[list[str], set[str]]:
    """Those that a call can give by position, and those that it gives by name alone."""
    function: Any = ast.parse(f"def f({line.partition('(')[2]}: ...").body[0]
    arguments = function.args
    defaults = [None] * (len(arguments.posonlyargs + arguments.args) - len(arguments.defaults))
    defaults += arguments.defaults + arguments.kw_defaults
    words = [
        each.arg + (f"={ast.unparse(default)}" if default else "")
        for each, default in zip(
            arguments.posonlyargs + arguments.args + arguments.kwonlyargs, defaults, strict=True
        )
    ]
    count = len(words) - len(arguments.kwonlyargs)
    for at in range(len(arguments.posonlyargs)):  # No call can use the names of these.
        words[at] = re.sub(r"^\w+", "_", words[at])
    positional = words[:count] + ["*"] * bool(arguments.vararg)
    return positional, {*words[count:], *["**"] * bool(arguments.kwarg)}


def unannounced(lines: list[str], changelog: str) -> list[str]:
    """The lines whose name is not in the changelog's first section, as code."""
    code = " ".join(re.findall(r"`[^`]*`", changelog.split("\n## ")[1]))
    named = set(re.findall(r"\w+", code))
    return [line for line in lines if line.partition("(")[0].split(".")[-1] not in named]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("action", nargs="?", choices=("check", "accept"))
    parser.add_argument("package", nargs="?", choices=PACKAGES)
    arguments = parser.parse_args()
    if not arguments.action:
        (ROOT / "docs" / "api.md").write_text(page(read()), encoding="utf-8")
        return
    package = arguments.package or parser.error(f"{arguments.action} needs a package")
    path = ROOT / "packages" / package / "api.txt"
    old, new = path.read_text(encoding="utf-8").splitlines(), listing(read(), package)
    if arguments.action == "check" and old != new:
        changes = difflib.unified_diff(old, new, "api.txt", "the source", n=0, lineterm="")
        remedy = f"If that is meant, run `python docs/api.py accept {package}`."
        sys.exit("\n".join([f"The public API of {package} has changed.", *changes, remedy]))
    if arguments.action == "accept":
        changelog = (ROOT / "docs" / "changelog.md").read_text(encoding="utf-8")
        if silent := unannounced(breaks(old, new), changelog):
            remedy = "Name each in docs/changelog.md, or if no release had it, delete its line."
            sys.exit("\n".join(["A program that uses these would break.", *silent, remedy]))
        path.write_text("".join(line + "\n" for line in new), encoding="utf-8")


if __name__ == "__main__":
    main()
