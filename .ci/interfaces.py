"""Checks that each package uses only what its siblings promise. `nox -s lint` runs it.

A module is public if it has an `__all__`, and it promises those names. Only the source is read, so
an underscore attribute is told by its name: a sibling defines it, and this package does not.
"""

from __future__ import annotations

import ast
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Module(NamedTuple):
    package: str
    path: Path
    nodes: list[ast.AST]
    exports: list[str] | None


def read_modules(root: Path) -> dict[str, Module]:
    modules = {}
    for path in sorted(root.glob("packages/*/src/**/*.py")):
        _, package, _, *parts = path.relative_to(root).with_suffix("").parts
        tree, exports = ast.parse(path.read_bytes()), None
        for line in tree.body:
            if isinstance(line, ast.Assign) and ast.unparse(line.targets[0]) == "__all__":
                exports = ast.literal_eval(line.value)
        name = ".".join(parts).removesuffix(".__init__")
        modules[name] = Module(package, path.relative_to(root), list(ast.walk(tree)), exports)
    return modules


def used_names(module: Module) -> Iterator[tuple[int, str]]:
    """The line and the dotted name of all that a module imports, or reaches through an import."""
    imported = {}
    for node in module.nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                imported[alias.asname or alias.name] = prefix + alias.name
                yield node.lineno, prefix + alias.name
    for node in module.nodes:
        if isinstance(node, ast.Attribute | ast.Call):
            text = re.sub(r"^(?:importlib\.)?import_module\('(.*?)'\)", r"\1", ast.unparse(node))
            if re.fullmatch(r"[\w.]+", text):
                first, dot, rest = text.partition(".")
                yield node.lineno, imported.get(first, first) + dot + rest


def private_names(module: Module, modules: dict[str, Module]) -> Iterator[tuple[int, str]]:
    for line, name in used_names(module):
        owner, inside = name, ""
        while owner and owner not in modules:
            owner, _, inside = owner.rpartition(".")
        if owner and modules[owner].package != module.package:
            exports = modules[owner].exports
            if exports is None or inside not in ("", "__path__", *exports):
                yield line, f"{name} is private to {modules[owner].package}"


def underscore_attributes(module: Module) -> Iterator[tuple[int, str, bool]]:
    """The line and name of each, and whether the module defines it there."""
    for node in module.nodes:
        match node:
            case ast.Attribute(value, name, context):
                is_own = isinstance(context, ast.Store) and ast.unparse(value) in ("self", "cls")
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                is_own = True
            case ast.Call(ast.Name("getattr" | "setattr"), [_, ast.Constant(str(name)), *_]):
                is_own = False
            case _:
                continue
        if re.fullmatch(r"_[^_]\w*", name):
            yield node.lineno, name, is_own


def source_problems(root: Path) -> Iterator[str]:
    modules = read_modules(root)
    owners: dict[str, set[str]] = {}
    for module in modules.values():
        for _, name, is_own in underscore_attributes(module):
            if is_own:
                owners.setdefault(name, set()).add(module.package)
    for module in modules.values():
        found = set(private_names(module, modules))
        for line, name, _ in underscore_attributes(module):
            if name in owners and module.package not in owners[name]:
                found.add((line, f"{name} is private to {min(owners[name])}"))
        for node in module.nodes if module.exports else ():
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                found.add((node.lineno, f"a public module only re-exports; move {node.name}"))
        yield from (f"{module.path}:{line}: {problem}" for line, problem in sorted(found))


def range_problems(root: Path) -> Iterator[str]:
    """A sibling's range holds its version here, and ends where its next break may come."""
    paths = sorted(root.glob("packages/*/pyproject.toml"))
    projects = [tomllib.loads(path.read_text(encoding="utf-8"))["project"] for path in paths]
    versions = {project["name"]: _numbers(project["version"]) for project in projects}
    for project in projects:
        groups = [project["dependencies"], *project.get("optional-dependencies", {}).values()]
        for requirement in (each for group in groups for each in group):
            if (name := re.split(r"[^\w-]", requirement)[0]) in versions:
                major, minor, _ = version = versions[name]
                low = f"{major}.0" if major else f"0.{minor}"
                high = f"{major + 1}" if major else f"0.{minor + 1}"
                found = re.fullmatch(rf"{name}>=([\d.]+),<{re.escape(high)}", requirement)
                if not found or not _numbers(low) <= _numbers(found[1]) <= version:
                    yield f"{project['name']}: {requirement} should be like {name}>={low},<{high}"


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:3]))


if __name__ == "__main__":
    sys.exit("\n".join([*source_problems(ROOT), *range_problems(ROOT)]) or None)
