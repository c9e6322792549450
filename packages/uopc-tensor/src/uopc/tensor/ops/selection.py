"""The graphs behind `x[key]` and `x[key] = value`, for a key that `indexing` has taken apart.

Fixed slices are views. To read, the axes that are indexed at run time move to the front, where one
INDEX takes them all. To write, one SCATTER lists places in `x` as it lies, which needs no copy.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Final, NamedTuple

from uopc.ir import Ops, Shape, UOp
from uopc.ir.sizes import Size
from uopc.tensor.ops.alignment import broadcast_shape, stored_as, stretched
from uopc.tensor.ops.arguments import described
from uopc.tensor.ops.axes import along, checked_index, confined, padded, position_dtype

NEW_AXIS: Final = "new axis"
ARRAY: Final = "array"  # an axis indexed by the next operand


class Span(NamedTuple):
    """`taken` places, `step` apart. The lowest is `low`, or if that is None the next operand."""

    low: Size | None
    taken: Size
    step: int = 1
    dropped: bool = False  # as by an integer

    @property
    def width(self) -> Size:
        return 0 if self.taken == 0 else (self.taken - 1) * abs(self.step) + 1

    def simplified(self) -> Span:
        """The same places. Fewer than two have no step, and none have no offset."""
        if self.taken not in (0, 1):
            return self
        return self._replace(
            low=0 if self.taken == 0 and self.low is not None else self.low, step=1
        )


class Key(NamedTuple):
    """An entry for each axis and each new axis, and before which the arrays' axes appear."""

    entries: tuple[Span | str, ...]
    arrays_at: int


class _Selection:
    """Where the selected elements are, and how they are arranged in the result."""

    def __init__(
        self, name: str, old: Shape, key: Key, operands: Sequence[UOp], writes: bool
    ) -> None:
        remaining = iter(operands)
        arrays: dict[int, UOp] = {}
        runs: dict[int, UOp] = {}
        self.fixed: dict[int, Span] = {}
        axes = [x.simplified() if isinstance(x, Span) else x for x in key.entries if x != NEW_AXIS]
        scattered = _scattered_axes(axes, old) if writes else 0
        self.spans: list[tuple[Size, Size]] = [(0, length) for length in old]
        for axis, (entry, length) in enumerate(zip(axes, old, strict=True)):
            if not isinstance(entry, Span):
                arrays[axis] = checked_index(name, next(remaining), length, wraps=True)
            elif entry.low is None:
                runs[axis] = _run(next(remaining), entry, length)
            elif axis < scattered:
                runs[axis] = _run(UOp.const(entry.low, position_dtype(length)), entry, length)
            else:
                self.fixed[axis], self.spans[axis] = entry, (entry.low, entry.low + entry.width)
        shared = broadcast_shape(name, (), *[index.shape for index in arrays.values()])
        joint = shared + tuple([run.shape[0] for run in runs.values()])
        self.indices = [
            stretched(name, index, shared).reshape(shared + (1,) * len(runs)).expand(joint)
            for index in arrays.values()
        ] + [along(run, axis, joint) for axis, run in enumerate(runs.values(), len(shared))]
        self.indexed_first = [*arrays, *runs, *self.fixed]
        # Each axis has a label: its number in the source, or its place among the arrays' axes.
        gathered: list[Hashable] = [(ARRAY, axis) for axis in range(len(shared))]
        labels: list[Hashable] = []
        self.shape: Shape = ()
        numbers = iter(range(len(old)))
        for position, entry in enumerate(key.entries):
            if position == key.arrays_at:
                labels, self.shape = labels + gathered, self.shape + shared
            if entry == NEW_AXIS:
                self.shape += (1,)
            elif isinstance(entry, Span):
                labels.append(next(numbers))
                self.shape += () if entry.dropped else (entry.taken,)
            else:
                next(numbers)
        self.gathered_shape = joint + tuple([span.taken for span in self.fixed.values()])
        self.order = [[*gathered, *runs, *self.fixed].index(label) for label in labels]


def _scattered_axes(entries: Sequence[Span | str], shape: Shape) -> int:
    """In how many leading axes a write lists its places. A plain block needs no list."""
    if all(isinstance(x, Span) and x.low is not None and x.step == 1 for x in entries):
        return 0
    partial = [axis for axis, length in enumerate(shape) if entries[axis] != Span(0, length)]
    return partial[-1] + 1


def _run(low: UOp, span: Span, length: Size) -> UOp:
    """The places of a span that starts at `low`, and is known to lie within `length`."""
    if isinstance(length, int) and isinstance(span.width, int):
        low = confined(low, length - span.width + 1)
    first = 0 if span.step > 0 else span.width - 1
    places = UOp.arange(span.taken, low.dtype) * span.step + (low + first).expand((span.taken,))
    return confined(places, length)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def getitem(x: UOp, *operands: UOp, key: Key) -> UOp:
    """`x[key]`."""
    selection = _Selection("index", x.shape, key, operands, writes=False)
    x = x.shrink(selection.spans).flip([a for a, span in selection.fixed.items() if span.step < 0])
    for axis, span in selection.fixed.items():
        if abs(span.step) > 1:
            windows = x.window(axis, 1, abs(span.step))
            x = windows.reshape(windows.shape[:-1])
    x = x.permute(selection.indexed_first).index(*selection.indices)
    return x.permute(selection.order).reshape(selection.shape)


def written(name: str, value: UOp, into: UOp, shape: Shape) -> UOp:
    """`value` in the dtype of `into`, broadcast to `shape`."""
    if value.dtype.is_float and not into.dtype.is_float:
        raise TypeError(
            f"{name}: cannot put {described(value)} into {described(into)}; cast it first"
        )
    extra = max(len(value.shape) - len(shape), 0)
    if set(value.shape[:extra]) == {1}:
        value = value.reshape(value.shape[extra:])
    return stretched(name, stored_as(name, value, into.dtype), shape)


def setitem(x: UOp, value: UOp, *operands: UOp, key: Key) -> UOp:
    """What `x[key] = value` makes of `x`."""
    name = "index assignment"
    selection = _Selection(name, x.shape, key, operands, writes=True)
    block = written(name, value, x, selection.shape)
    block = block.reshape([selection.gathered_shape[axis] for axis in selection.order])
    block = block.permute(_inverse(selection.order))
    if selection.indices:
        by_axis = dict(zip(selection.indexed_first, selection.indices))
        return UOp(Ops.SCATTER, (x, block, *[by_axis[axis] for axis in sorted(by_axis)]))
    margins = [(start, n - stop) for (start, stop), n in zip(selection.spans, x.shape, strict=True)]
    return padded(block, margins, x)
