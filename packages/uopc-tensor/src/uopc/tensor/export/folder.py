"""`export`, and writing its files without destroying any that are the user's."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

from uopc.ir.abi.storage import replacing
from uopc.lower import lower
from uopc.tensor.context import hooks
from uopc.tensor.context.config import current
from uopc.tensor.devices.targets import target_named
from uopc.tensor.export.capture import Captured, capture
from uopc.tensor.export.generalising import generalised
from uopc.tensor.export.lengths import MAX_CAPACITY, FreeShapes, by_size, free_shapes
from uopc.tensor.export.names import find_names
from uopc.tensor.export.sources import MARK, sources
from uopc.tensor.export.weights import is_exported, weights_file
from uopc.tensor.lazy.graph import slots_read
from uopc.tensor.plans.passes import rewritten
from uopc.tensor.plans.schedules import options_for
from uopc.tensor.tensor import Tensor, require_tensors
from uopc.tensor.weights import file_format

_EXAMPLE: Final = "main.c"
_DIGEST_DIGITS: Final = 8


def export(
    fn: Callable[..., Any],
    example_args: Sequence[Any] | Tensor,
    folder: str | os.PathLike[str],
    name: str = "model",
    *,
    target: str = "host",
    tensors: Mapping[str, Tensor] | None = None,
    more_examples: Sequence[Sequence[Any] | Tensor] = (),
    capacity: int | None = None,
) -> None:
    """Write `fn` as C: NAME.c, NAME.h, NAME.safetensors with its weights, and an example main.c.

    `fn` is traced as by `jit`, for the shapes and dtypes of `example_args`, and is not run. What it
    assigns to is state, which the C code keeps from call to call. `target` is "host", "sse2" (any
    x86-64), "avx2", "avx512", "neon" or "generic". Weights have the names that they have in the
    model which `fn` runs. `tensors`, such as `nn.named_tensors(model)`, says which model that is.

    `more_examples` are other arguments, of other sizes. Each axis on which they differ becomes a
    length, which the C caller chooses at each call, up to `capacity`. That is by default 8 times
    the largest example's, rounded up to a power of two, and at least 512.
    """
    if not callable(fn):
        raise TypeError(f"export: expected a function, got a {type(fn).__name__}")
    if not isinstance(more_examples, tuple | list):
        given = type(more_examples).__name__
        raise TypeError(f"export: more_examples must be a list of examples, got a {given}")
    if capacity is not None and not (type(capacity) is int and 0 < capacity <= MAX_CAPACITY):
        raise ValueError(f"export: capacity must be from 1 to {MAX_CAPACITY}, got {capacity!r}")
    if capacity is not None and not more_examples:
        raise ValueError("export: a capacity is for lengths; show which they are by more_examples")
    examples = by_size([_arguments(example) for example in (example_args, *more_examples)])
    free = free_shapes(examples, capacity) if more_examples else None
    write_export(
        fn, examples[-1], free, Path(folder), name, target, {} if tensors is None else tensors
    )


def write_export(
    fn: Callable[..., Any],
    examples: Sequence[Any],
    free: FreeShapes | None,
    folder: Path,
    name: str,
    target: str,
    tensors: Mapping[str, Tensor],
) -> Captured:
    """`export`, given the shapes that the examples may stand for."""
    if not isinstance(name, str) or not re.fullmatch("(?!(?i:main)$)[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError(f"export: the name must be a C identifier other than main, got {name!r}")
    model = _checked_names(tensors)
    machine = target_named(target, is_portable=True)
    if folder.is_file():
        raise NotADirectoryError(f"export: {folder} is a file; name a folder to write into")
    for path in (folder / f"{name}.{suffix}" for suffix in ("c", "h", "safetensors")):
        if path.exists() and not _is_ours(path):
            raise FileExistsError(f"export: {path} exists, and is not from an export; move it")

    captured, chosen = capture(fn, examples), current()
    if free is not None:
        captured = generalised(fn, examples, captured, free)
    graph = rewritten(captured.graph, chosen.passes)
    nodes = graph.toposort(enter_calls=False)
    if hooks.ranks.are_summed(nodes):
        raise ValueError("export: the function averages over the ranks; export it without mpiexec")
    options = replace(options_for(chosen), opt=min(chosen.opt, 1))
    donated = slots_read(nodes).intersection(captured.writes)
    program = lower(graph, machine, options, donated=donated, constants=captured.constants)
    used = {id(holder) for holder in captured.holders if holder is not None}
    weights = weights_file(captured, find_names(fn, examples, used, model))
    texts = sources(name, captured._replace(weights=[*weights.values.values()]), program, weights)
    files: dict[str, Iterable[bytes | memoryview]] = {
        file: [text.encode()] for file, text in texts.items() if file != _EXAMPLE
    }
    files[f"{name}.safetensors"] = file_format.encode(weights.values, weights.fields(saved=False))
    example = folder / _EXAMPLE
    if not example.exists() or _sealed(old := example.read_bytes()) == old:  # It is unedited.
        files[_EXAMPLE] = [_sealed(texts[_EXAMPLE].encode())]
    _write(folder, files)
    return captured


def _arguments(example: Sequence[Any] | Tensor) -> Sequence[Any]:
    arguments = [example] if isinstance(example, Tensor) else example
    if not isinstance(arguments, tuple | list):
        raise TypeError(
            f"export: expected a tuple of example arguments, got a {type(arguments).__name__}"
        )
    return arguments


def _checked_names(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise TypeError("export: tensors must be a dictionary, such as nn.named_tensors(model)")
    if "__metadata__" in tensors:
        raise ValueError("export: safetensors reserves the name __metadata__")
    require_tensors("export", tensors.values())
    return tensors


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(256)
    return start.startswith(f"/* {MARK}".encode()) or is_exported(start)


def _sealed(text: bytes) -> bytes:
    """The text, with a digest of its other lines at the end of its first."""
    rest = text.partition(b"\n")[2]
    return f"/* {MARK} {hashlib.sha256(rest).hexdigest()[:_DIGEST_DIGITS]}\n".encode() + rest


def _write(folder: Path, files: Mapping[str, Iterable[bytes | memoryview]]) -> None:
    """No file is replaced until all are written."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        for name, parts in files.items():
            file = stack.enter_context(replacing(folder / name))
            file.writelines(parts)
            file.flush()
