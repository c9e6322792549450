"""Operations that are made of many others, such as `backward`, without building them at each size.

A general plan never reads the body of such an operation, only which operands it has. Building it
once with Dims proves that for every size that its pattern covers.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Final, NamedTuple

from uopc.ir import UOp
from uopc.tensor.lazy.graph import Entries
from uopc.tensor.lazy.recipes import Composed, composed, on_slots, outline
from uopc.tensor.lazy.values import Operation, interned
from uopc.tensor.plans.families import Family, family_for

# The proof costs as much as building two sizes, so a program that has only two is spared it.
_SIZES_BUILT: Final = 3


class _Twin(NamedTuple):
    """The operation with Dims, and the slots that it reads."""

    operation: Operation
    read: tuple[int, ...]


_FAMILIES: Final[dict[Hashable, Family[_Twin]]] = {}


def deferred(
    name: str, function: Callable[..., UOp], entries: Entries, *arguments: Hashable, device: str
) -> tuple[Operation, tuple[int, ...]]:
    """`composed`, for entries of fixed sizes. The body may be left until it is asked for."""

    def make() -> Operation:
        rest, row = outline(entries)
        family = family_for(_FAMILIES, (function, rest, arguments), Family)
        for pattern, twin in family.members:
            if (lengths := pattern.match(row)) is not None:
                recipe = Composed(function, entries, arguments, twin.read)
                body = functools.partial(_body, recipe, twin.operation, lengths)
                results = [kind.at(lengths) for kind in twin.operation.kinds]
                return Operation(name, body, device, recipe, results)
        operation, read = composed(name, function, entries, *arguments, device=device)
        family.note(row)
        if len(family.rows) >= _SIZES_BUILT:
            with contextlib.suppress(Exception):  # It is then built at each size.
                general, pattern = family.generalised(entries, row)
                made = Operation(name, on_slots(function(general, *arguments), read), device)
                family.add(pattern, _Twin(made, read))
        return operation

    operation = interned((function, entries, arguments, device), make)
    assert isinstance(operation.recipe, Composed)
    return operation, operation.recipe.read


def _body(recipe: Composed, twin: Operation, lengths: dict[str, int]) -> UOp:
    """What fixed sizes would have given, unless that reads an operand that the twin does not."""
    try:
        return on_slots(recipe.function(recipe.entries, *recipe.arguments), recipe.read)
    except KeyError:
        return twin.body.resized(lengths)
