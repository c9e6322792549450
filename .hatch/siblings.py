"""Gives the root distribution its dependencies and its extras: the packages in this repository.

In a wheel or an sdist they are today's versions or later patches. When pip installs from a checkout
they are direct references to it, so that pip never asks an index for a uopc name. uv uses the
workspace instead.
"""

from __future__ import annotations

import os
import subprocess
import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class Siblings(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root).resolve()
        metadata["dependencies"] = [
            requirement + _source(root, requirement.partition("[")[0])
            for requirement in self.config["packages"]
        ]
        metadata["optional-dependencies"] = {
            extra: [f"{name}[{extra}]{_source(root, name)}"]
            for extra, name in self.config.get("extras", {}).items()
        }


def _source(root: Path, name: str) -> str:
    """What follows a package's name in its requirement."""
    if "PIP_BUILD_TRACKER" not in os.environ or (root / "PKG-INFO").exists():
        text = (root / "packages" / name / "pyproject.toml").read_text(encoding="utf-8")
        return f"~={tomllib.loads(text)['project']['version']}"
    cloned = root.name.startswith("pip-req-build-") or root.parent.name.startswith("pip-")
    if cloned and (root / ".git").exists():
        # pip may cache this wheel, and it deletes its clone, so name where the clone came from.
        origin = _git(root, "remote", "get-url", "origin").replace("file:///", "file://localhost/")
        return f" @ git+{origin}@{_git(root, 'rev-parse', 'HEAD')}#subdirectory=packages/{name}"
    # pip 23.2 takes a path that ends in "uopc-ir" for a release, and would cache a stale wheel.
    return f" @ {(root / 'packages').as_uri()}#subdirectory={name}"


def _git(root: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=root, text=True).strip()
