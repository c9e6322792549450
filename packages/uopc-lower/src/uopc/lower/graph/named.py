"""Values whose axes have names, for passes that build contractions out of other contractions."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from uopc.ir import Ops, UOp
from uopc.ir.sizes import Size
from uopc.lower.costs import is_long
from uopc.lower.graph.shapes import varies


class Named(NamedTuple):
    """A value with a name for each axis. An axis of a contraction's term is named by its number."""

    node: UOp
    names: tuple[Hashable, ...]

    @staticmethod
    def of(factor: UOp) -> Named:
        """A factor without the axes along which it repeats."""
        sizes = {axis: n for axis, n in enumerate(factor.shape) if varies(factor, axis)}
        corner = factor.shrink([(0, sizes.get(axis, 1)) for axis in range(len(factor.shape))])
        return Named(corner.reshape([*sizes.values()]), tuple(sizes))

    @property
    def sizes(self) -> dict[Hashable, Size]:
        return dict(zip(self.names, self.node.shape, strict=True))

    def renamed(self, old: Hashable, new: Hashable) -> Named:
        return Named(self.node, tuple([new if x == old else x for x in self.names]))

    def ordered(self, order: Iterable[Hashable]) -> Named:
        """With its axes in the order that they have in a longer list."""
        names = tuple([x for x in order if x in self.names])
        return Named(self.node.permute([self.names.index(x) for x in names]), names)

    def broadcast(self, sizes: Mapping[Hashable, Size]) -> UOp:
        """With exactly these axes, repeated along those that it lacks."""
        node = self.ordered(sizes).node.reshape([self.sizes.get(x, 1) for x in sizes])
        return node.expand([*sizes.values()])

    def contracted(
        self, other: Named, summed: Sequence[Hashable], order: Iterable[Hashable]
    ) -> Named:
        """The product of the two, summed over some axes, with the others in this order."""
        sizes = self.sizes | other.sizes
        kept = tuple([x for x in order if x in sizes and x not in summed])
        sizes = {x: sizes[x] for x in (*kept, *summed)}
        terms = self.broadcast(sizes) * other.broadcast(sizes)
        return Named(terms.reduce(Ops.ADD, len(summed)) if summed else terms, kept)


def under_windows(factor: UOp, most: int) -> tuple[Named, dict[int, int]]:
    """What a factor shows through up to `most` dense sliding windows, and the axes of those.

    Element `[place, tap]` of the factor is element `place + tap` of the value, whose axis is named
    `place`. The dictionary maps each such place to its tap.
    """
    shape, node = factor.shape, factor
    image = Named.of(factor)
    taps: dict[int, int] = {}
    # For each axis of the node, the axes of the factor that it is split into.
    parts: list[list[int]] | None = [[axis] * is_long(n) for axis, n in enumerate(shape)]
    while parts is not None and node.src and len(taps) < most:
        old = node.src[0].shape
        if node.op is Ops.PERMUTE:
            parts = [parts[node.arg.index(axis)] for axis in range(len(old))]
        elif node.op is Ops.EXPAND and not taps:
            parts = [part if is_long(n) else [] for part, n in zip(parts, old, strict=True)]
        elif node.op is Ops.RESHAPE and not taps:
            parts = _regrouped([axis for part in parts for axis in part], shape, old)
        elif node.op is Ops.WINDOW and node.arg.step == node.arg.dilation == 1:
            places, within = parts[node.arg.axis], parts.pop()
            if len(places) != 1 or len(within) != 1 or not taps.keys().isdisjoint(places + within):
                break
            taps[places[0]] = within[0]
            pairs = zip(parts, old, strict=True)
            sizes = {x: n if len(part) == 1 else shape[x] for part, n in pairs for x in part}
            image = Named(node.src[0].reshape([*sizes.values()]), tuple(sizes))
        else:
            break
        node = node.src[0]
    return image, dict(sorted(taps.items()))


def _regrouped(
    axes: list[int], shape: Sequence[Size], merged: Sequence[Size]
) -> list[list[int]] | None:
    """The axes in runs whose sizes multiply to those of `merged`, if there are such runs."""
    parts = []
    for length in merged:
        products = [math.prod([shape[x] for x in axes[:count]]) for count in range(len(axes) + 1)]
        if length not in products:
            return None
        count = products.index(length)
        parts.append(axes[:count])
        axes = axes[count:]
    return parts
