"""Which axes of an exported function's arguments are lengths, told from examples that differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from uopc.ir import Shape
from uopc.ir.sizes import Dim
from uopc.tensor.jit import trees
from uopc.tensor.lazy.handle import Handle, current_kind
from uopc.tensor.lazy.values import Kind
from uopc.tensor.plans.policy import length_for

MAX_CAPACITY: Final = 1 << 40  # No memory holds a longer axis.


class FreeShapes(NamedTuple):
    """The shape of each tensor argument, in terms of `lengths`.

    `examples` give the lengths values that the export must allow. It is traced at the last.
    """

    shapes: list[Shape]
    lengths: list[Dim]
    examples: list[dict[str, int]]


def exported_length(number: int, size: int, capacity: int | None) -> Dim:
    """The length that C knows by this number, which is typically `size`."""
    usual = length_for(f"length{number}", size)
    if capacity is None:
        return usual
    return Dim(repr(usual), capacity, hint=min(usual.hint, capacity))


def by_size(examples: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
    """Examples that differ only in sizes, the largest last, since a 0 or a 1 is often special."""
    for number, example in enumerate(examples[1:]):
        if _outline(example) != _outline(examples[0]):
            raise ValueError(
                f"export: more_examples[{number}] differs from example_args in more than sizes: "
                f"it has {_kinds(example)} for {_kinds(examples[0])}, or other constants"
            )
    return sorted(examples, key=lambda example: sum(kind.size for kind in _kinds(example)))


def free_shapes(examples: Sequence[Sequence[Any]], capacity: int | None) -> FreeShapes:
    """Axes that are equal in every example are one length.

    No other relation is guessed, since two examples would fit too many. One that the function
    needs, such as that an axis is another plus 1, comes out of its trace as a condition.
    """
    shapes = [[tuple(map(int, kind.shape)) for kind in _kinds(example)] for example in examples]
    rows = [tuple([size for shape in each for size in shape]) for each in shapes]
    histories = list(zip(*rows))
    changing = [history for history in dict.fromkeys(histories) if len(set(history)) > 1]
    if not changing:
        raise ValueError("export: the examples all have the same sizes, so no axis is a length")
    if capacity is not None and (largest := max(map(max, changing))) > capacity:
        raise ValueError(f"export: an example has a length of {largest}, above the capacity")
    lengths = {x: exported_length(at, max(x), capacity) for at, x in enumerate(changing)}
    sizes = iter([lengths.get(history, history[0]) for history in histories])
    return FreeShapes(
        [tuple([next(sizes) for _ in shape]) for shape in shapes[0]],
        list(lengths.values()),
        [dict(zip(map(repr, lengths.values()), values)) for values in zip(*changing)],
    )


def _kinds(example: Sequence[Any]) -> list[Kind]:
    return [current_kind(tensor) for tensor in trees.leaves(tuple(example), Handle)]


def _outline(example: Sequence[Any]) -> object:
    def without_sizes(tensor: Handle) -> str:
        return f"{tensor._value.kind.dtype} of rank {len(tensor._value.kind.shape)}"

    return trees.replace(tuple(example), Handle, without_sizes)
