"""How an operation was made, so that it can be made again with other sizes.

An `Outline` takes a recipe apart into its sizes and the rest. Two graphs with the same rest differ
only in sizes, and `rebuilt` makes a third, with Dims in their place.

An int in a static argument is a size only if its annotation allows a Dim, as `Size` and `Shape` do.
So an axis never becomes a length, and a function gets a Dim only where it was written to take one.
"""

from __future__ import annotations

import functools
import typing
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Final, NamedTuple, Protocol

from uopc.ir import Ops, UOp
from uopc.ir.sizes import Dim, Size, unmet
from uopc.tensor.lazy.graph import Entries
from uopc.tensor.lazy.operations import Applied, apply
from uopc.tensor.lazy.values import (
    Kind,
    Operation,
    Outline,
    Pick,
    Step,
    Value,
    interned,
    kind_of,
)

# What an outline has in place of a size, and of a negative one, which it lists without its sign.
_SIZE: Final = object()
_NEGATED: Final = object()


class Composed(NamedTuple):
    """The recipe `function(entries, *arguments)`: a SINK whose PARAMs stand for the entries.

    `read` are the slots of those that it uses. They are the operation's operands.
    """

    function: Callable[..., UOp]
    entries: Entries
    arguments: tuple[Hashable, ...]
    read: tuple[int, ...]


class Resized(NamedTuple):
    """The recipe of a symbolic operation, with `values` for its `lengths`."""

    operation: Operation
    conditions: tuple[Dim, ...]
    lengths: tuple[Dim, ...]
    values: tuple[int, ...]


class Fit(Protocol):
    """Chooses what stands for the sizes of an outline, which it knows by their positions."""

    def sizes(self, start: int, count: int, beside: Sequence[Kind]) -> list[Size]:
        """Formulas for some sizes of an operation, whose other operands are `beside`."""

    def found(self, start: int, shape: Sequence[Size]) -> None:
        """Be told the formulas that a result turned out to have."""


def composed(
    name: str, function: Callable[..., UOp], entries: Entries, *arguments: Hashable, device: str
) -> tuple[Operation, tuple[int, ...]]:
    """The operation `function(entries, *arguments)`, and the slots of the PARAMs that it reads."""

    def make() -> Operation:
        body = function(entries, *arguments)
        read = tuple(sorted([x.arg.slot for x in _params(body)]))
        recipe = Composed(function, entries, arguments, read)
        return Operation(name, on_slots(body, read), device, recipe)

    operation = interned((function, entries, arguments, device), make)
    assert isinstance(operation.recipe, Composed)
    return operation, operation.recipe.read


def on_slots(body: UOp, slots: Sequence[int]) -> UOp:
    """The body with its PARAMs numbered by their places among `slots`, which must list them all."""
    places = {slot: place for place, slot in enumerate(slots)}
    return body.substitute(
        {old: UOp.param(places[old.arg.slot], old.dtype, old.shape) for old in _params(body)}
    )


def _params(body: UOp) -> list[UOp]:
    return [node for node in body.toposort(enter_calls=False) if node.op is Ops.PARAM]


def resized_operation(
    operation: Operation, lengths: Mapping[Dim, int], conditions: tuple[Dim, ...]
) -> Operation:
    """A symbolic operation at one size. Its body is built only if a plan is compiled from it."""
    recipe = Resized(operation, conditions, tuple(lengths), tuple(lengths.values()))

    def make() -> Operation:
        named = {repr(length): value for length, value in lengths.items()}
        results = [kind.at(named) for kind in operation.kinds] or operation.kind.at(named)
        body = functools.partial(operation.body.resized, named)
        return Operation(operation.name, body, operation.kind.device, recipe, results)

    return interned(recipe, make)


# Taking apart.


def outline(entries: Entries) -> Outline:
    """The sizes are those of each input, and of each operation's recipe and then its results."""
    rest: list[Hashable] = []
    sizes: list[Any] = []
    for entry in entries:
        if type(entry) is Kind:
            rest.append((entry.dtype, len(entry.shape), entry.device))
            sizes += entry.shape
        elif type(step := entry[0]) is Operation:
            own = step.outline or _operation_outline(step)
            rest.append((own.rest, *entry[1:]))
            sizes += own.sizes
        else:
            rest.append(entry)
    return Outline(tuple(rest), tuple(sizes))


def _operation_outline(operation: Operation) -> Outline:
    recipe, sizes = operation.recipe, list[int]()
    rest: Hashable
    if isinstance(recipe, Applied):
        rest = (recipe.function, recipe.device, _static_outline(recipe, sizes))
    elif isinstance(recipe, Composed):
        inner = outline(recipe.entries)
        rest = (recipe.function, inner.rest, recipe.arguments, recipe.read)
        sizes += inner.sizes
    elif isinstance(recipe, Resized):
        rest = recipe[:-1]
        sizes += recipe.values
    else:
        rest = operation.body
    results = outline(tuple(operation.kinds or [operation.kind]))
    operation.outline = Outline((rest, results.rest), (*sizes, *results.sizes))
    return operation.outline


def _static_outline(recipe: Applied, sizes: list[int]) -> Hashable:
    """The static arguments without their sizes, which it adds to `sizes`."""

    def taken(leaf: Any, is_size: bool) -> object:
        if not is_size:
            # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
            return repr(leaf) if type(leaf) is float else (type(leaf), leaf)
        sizes.append(abs(leaf))
        return _NEGATED if leaf < 0 else _SIZE

    return tuple(_static_mapped(recipe, taken).items())


def _static_mapped(recipe: Applied, change: Callable[[Any, bool], Any]) -> dict[str, Any]:
    """The static arguments with `change(leaf, is_size)` for each leaf of their nested tuples."""

    def mapped(value: Any, takes_sizes: bool) -> Any:
        if not isinstance(value, tuple):
            return change(value, takes_sizes and type(value) is int)
        if (fields := getattr(value, "_fields", None)) is None:
            return tuple([mapped(part, takes_sizes) for part in value])
        sized = _sized_names(type(value))
        parts = [mapped(part, name in sized) for name, part in zip(fields, value)]
        return tuple.__new__(type(value), parts)

    names = _sized_names(recipe.function) if recipe.static else ()
    return {name: mapped(value, name in names) for name, value in recipe.static.items()}


@functools.lru_cache(maxsize=1024)
def _sized_names(annotated: Any) -> frozenset[str]:
    """The parameters of a function, or the fields of a named tuple, that may hold Dims."""

    def allows_dim(hint: object) -> bool:
        return hint is Dim or any(map(allows_dim, typing.get_args(hint)))

    try:
        hints = typing.get_type_hints(annotated, None, {"Dim": Dim, "Size": int | Dim})
    except (NameError, TypeError):
        return frozenset()
    return frozenset([name for name, hint in hints.items() if allows_dim(hint)])


def size_named(entries: Entries, position: int) -> str:
    """What the size at a position in the entries' outline is, for a message."""
    for entry in entries:
        if position < (count := len(outline((entry,)).sizes)):
            break
        position -= count
    if isinstance(entry, Kind):
        return f"axis {position} of {entry}"
    if isinstance(recipe := entry[0].recipe, Composed):
        return size_named(recipe.entries, position)
    return f"an argument of {entry[0].name}"


# Putting together.


def rebuilt(entries: Entries, fit: Fit, start: int = 0, beside: Sequence[Kind] = ()) -> Entries:
    """The entries with the formulas that `fit` chooses. Call it within `symbolic`.

    An input is fitted when it is first read, since the operands beside it tell what it can be.
    """
    made, waiting = list(entries), dict[int, int]()

    def fit_inputs(positions: Sequence[int], others: Sequence[Kind]) -> None:
        for at in positions:
            if at in waiting:
                kind = made[at]
                shape = tuple(fit.sizes(waiting.pop(at), len(kind.shape), others))
                made[at] = kind if shape == kind.shape else kind_of(kind.dtype, shape, kind.device)

    def kinds(positions: Sequence[int]) -> list[Kind]:
        return [kind_at(made, at) for at in positions if at not in waiting]

    for at, entry in enumerate(entries):
        if type(entry) is Kind:
            waiting[at] = start
            start += len(entry.shape)
            continue
        step, *sources = entry
        if type(step) is Operation:
            others = [*kinds(sources), *beside]
            if isinstance(step.recipe, Composed):
                step = _recomposed(step, step.recipe, fit, start, others)
            fit_inputs(sources, others)
            if step is entry[0]:
                step = _remade(step, kinds(sources), fit, start)
            start = _results_found(entry[0], step, fit, start)
            made[at] = (step, *sources)
        else:
            fit_inputs(sources[:1], beside)
    fit_inputs(list(waiting), beside)
    return tuple(made)


def kind_at(entries: Sequence[Any], at: int) -> Kind:
    """The kind of one of the entries."""
    while type(entry := entries[at]) is not Kind:
        step: Step = entry[0]
        if isinstance(step, Operation):
            return step.kind
        if isinstance(step, Pick):
            whole: Operation = entries[entry[1]][0]
            return whole.kinds[step.index]
        at = entry[1]
    return entry


def _recomposed(
    old: Operation, recipe: Composed, fit: Fit, start: int, beside: Sequence[Kind]
) -> Operation:
    entries = rebuilt(recipe.entries, fit, start, beside)
    if entries == recipe.entries:
        return old
    body = on_slots(recipe.function(entries, *recipe.arguments), recipe.read)
    return Operation(old.name, body, old.kind.device)


def _remade(old: Operation, operands: list[Kind], fit: Fit, start: int) -> Operation:
    recipe = old.recipe
    if isinstance(recipe, Applied):
        _static_outline(recipe, listed := list[int]())
        formulas = iter(fit.sizes(start, len(listed), operands))

        def given(leaf: Any, is_size: bool) -> Any:
            return leaf if not is_size else -next(formulas) if leaf < 0 else next(formulas)

        static = _static_mapped(recipe, given)
        values = [Value(kind) for kind in operands]
        new = apply(recipe.function, values, static, tracked=False, device=recipe.device).step
        assert isinstance(new, Operation)
        return new
    if isinstance(recipe, Resized):
        sizes = fit.sizes(start, len(recipe.values), operands)
        named = dict(zip(map(repr, recipe.lengths), sizes, strict=True))
        within = [x.low <= size <= x.capacity for x, size in zip(recipe.lengths, sizes)]
        if not all(within) or unmet(recipe.conditions, named) is not None:
            raise ValueError(f"{old.name} was traced for other sizes")
        return Operation(old.name, recipe.operation.body.resized(named), old.kind.device)
    if any(x.shape != operands[x.arg.slot].shape for x in _params(old.body)):
        raise ValueError(f"{old.name} was built for one size")
    return old


def _results_found(old: Operation, new: Operation, fit: Fit, start: int) -> int:
    """Show `fit` the new results. Returns the position after the operation's sizes."""
    before, after = (outline(tuple(x.kinds or [x.kind])) for x in (old, new))
    if before.rest != after.rest:
        raise ValueError(f"the result of {old.name} would have another dtype or rank")
    end = start + len((old.outline or _operation_outline(old)).sizes)
    fit.found(end - len(after.sizes), after.sizes)
    return end
