"""`explain`: call a function, and write a page on every plan that it ran."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from uopc.tensor import config
from uopc.tensor.handle import TRACE, Handle
from uopc.tensor.inspecting import page, sites
from uopc.tensor.inspecting.runs import Run, Trial
from uopc.tensor.jitting import trees
from uopc.tensor.realize import realize
from uopc.tensor.stages import Stages


def explain(
    function: Callable[..., Any], /, *args: Any, path: str | os.PathLike[str] = "explain.html"
) -> Path:
    """Call `function(*args)` once, compute what it returns, and describe that work in a web page.

    The page needs no other file and no network. It shows the kernels and why each value between
    them went to memory; each kernel's Python lines, passes, loops, source and time; a roofline
    plot; and the arena. The call has its usual effects, such as a training step. Returns `path`.
    """
    if not callable(function):
        raise TypeError(f"explain: expected a function, got a {type(function).__name__}")
    if TRACE.get() is not None:
        raise RuntimeError("explain: nothing runs in a jit trace; explain the jitted function")
    _require_writable(file := Path(path))
    name = getattr(function, "__name__", type(function).__name__)
    seen: dict[int, page.Observation] = {}  # by the id of the program, which each one holds

    def watch(run: Run) -> None:
        if isinstance(run.executable, Stages):
            raise RuntimeError("explain: this plan sums over ranks; run it without mpiexec")
        if (key := id(run.program)) not in seen:
            graph, seconds = run.graph, Trial(run).best_seconds()
            notes = sites.notes(graph.order)
            observed = (tuple(graph.entries), notes, run.recipe, run.device, run.program, seconds)
            seen[key] = page.Observation(*observed)
        seen[key].runs += 1

    _compute(args)
    with config.changed(watcher=watch):
        _compute(function(*args))
    if not seen:
        raise ValueError(
            f"explain: {name} ran no kernel; have it return the tensors that it makes, "
            "alone or in tuples, lists and dicts"
        )
    file.write_text(page.render(str(name), list(seen.values())), encoding="utf-8")
    return file


def _compute(tree: Any) -> None:
    tensors: list[Handle] = []
    trees.replace(tree, Handle, tensors.append)
    realize(tensors)


def _require_writable(file: Path) -> None:
    """Fail now, rather than after the call has had its effects."""
    if file.is_dir() or not file.parent.is_dir():
        code = errno.EISDIR if file.is_dir() else errno.ENOENT
    elif not os.access(file if file.exists() else file.parent, os.W_OK):
        code = errno.EACCES
    else:
        return
    raise OSError(code, os.strerror(code), str(file))
