"""`explain`: call a function, and write a page on every plan that it ran."""

from __future__ import annotations

import errno
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

from uopc.ir.abi import Program
from uopc.ir.abi.storage import replacing
from uopc.tensor.context import config, hooks
from uopc.tensor.debug import page, sites
from uopc.tensor.debug.trials import Trial
from uopc.tensor.jit import trees
from uopc.tensor.lazy.handle import TRACE, Handle
from uopc.tensor.plans.builds import Build
from uopc.tensor.plans.realize import realize
from uopc.tensor.plans.runs import Run

# Small whole numbers and halves shape kernels, as divisors and powers do, and give nothing away.
_LARGEST_SHOWN: Final = 16


def explain(
    function: Callable[..., Any], /, *args: Any, path: str | os.PathLike[str] = "explain.html"
) -> Path:
    """Call `function(*args)` once, compute what it returns, and describe that work in a web page.

    The page needs no other file and no network. It shows the kernels and why each value between
    them went to memory; each kernel's Python lines, schedule, passes, source, assembly and time; a
    roofline plot; and the arena. The call has its usual effects, such as a training step. The page
    holds no weights and no data. Returns `path`.
    """
    if not callable(function):
        raise TypeError(f"explain: expected a function, got a {type(function).__name__}")
    if TRACE.get() is not None:
        raise RuntimeError("explain: nothing runs in a jit trace; explain the jitted function")
    require_writable(file := Path(path))
    name = getattr(function, "__name__", type(function).__name__)
    seen: dict[int, page.Observation] = {}
    programs: list[Program] = []  # Holding each keeps its id, the key in `seen`, from being reused.

    def watch(run: Run) -> None:
        if (key := id(run.program)) not in seen:
            if hooks.ranks.are_summed(run.recipe.graph().toposort(enter_calls=False)):
                raise RuntimeError("explain: this plan sums over ranks; run it without mpiexec")
            programs.append(run.program)
            run = _without_data(run)
            notes, seconds = sites.notes(run.graph.order), Trial(run).best_seconds()
            seen[key] = page.Observation(notes, run.recipe, run.device, run.program, seconds)
        seen[key].runs += 1

    realize(trees.leaves(args, Handle))
    with config.Changes(watcher=watch):
        realize(trees.leaves(function(*args), Handle))
    if not seen:
        raise ValueError(
            f"explain: {name} ran no kernel; have it return the tensors that it makes, "
            "alone or in tuples, lists and dicts"
        )
    with replacing(file) as stream:
        stream.write(page.render(str(name), list(seen.values())).encode())
    return file


def _without_data(run: Run) -> Run:
    """The same run, by a program that takes as arguments the numbers that may be weights or data.

    So neither they nor what the compiler would work out from them can be in any of its stages.
    """
    constants = {slot: x for slot, x in run.recipe.constants.items() if _is_plain(x)}
    if len(constants) == len(run.recipe.constants):
        return run
    recipe = run.recipe._replace(constants=constants)
    built = Build(recipe.graph(), run.device, recipe.options, *recipe.slots)
    executable = built.executable(run.inputs, run.numbers)
    return run._replace(recipe=recipe, executable=executable, program=built.program)


def _is_plain(number: float) -> bool:
    return not math.isfinite(number) or (abs(number) <= _LARGEST_SHOWN and number % 0.5 == 0)


def require_writable(file: Path) -> None:
    """Fail now, rather than after the call has had its effects."""
    folder = file.resolve().parent  # A file is replaced by a rename there.
    changed = [file, folder] if file.is_file() else [file if file.exists() else folder]
    if file.is_dir() or not file.parent.is_dir():
        code = errno.EISDIR if file.is_dir() else errno.ENOENT
    elif not all(os.access(x, os.W_OK) for x in changed):
        code = errno.EACCES
    else:
        return
    raise OSError(code, os.strerror(code), str(file))
