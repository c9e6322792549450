"""Between PyTorch's strided tensors and uopc's flat buffers. Strides become views of the buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from uopc.ir import UOp
from uopc.ir.sizes import Size


class Arrangement(NamedTuple):
    """How strides lay a tensor out, whatever its sizes.

    `order` has the axes from the outermost in memory to the innermost. Those in `repeated` have a
    stride of 0. Unless `is_dense`, the others leave gaps or overlap.
    """

    order: tuple[int, ...]
    repeated: tuple[int, ...]
    is_dense: bool

    @property
    def is_plain(self) -> bool:
        """Whether each element of its memory is just one element of the tensor."""
        return self.is_dense and not self.repeated


def arrangement(shape: Sequence[int], strides: Sequence[int]) -> Arrangement:
    order = list(range(len(shape)))
    if 0 in shape:
        return Arrangement(tuple(order), (), True)
    # The stride of an axis of size 1 means nothing, so such an axis stays where it is.
    moving = [axis for axis in order if shape[axis] > 1 and strides[axis]]
    inside, is_dense = 1, True
    for place, axis in zip(moving[::-1], sorted(moving, key=strides.__getitem__)):
        order[place], is_dense = axis, is_dense and strides[axis] == inside
        inside *= shape[axis]
    repeated = [axis for axis, size in enumerate(shape) if size > 1 and not strides[axis]]
    return Arrangement(tuple(order), tuple(repeated), is_dense)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, inside = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], inside = inside, inside * max(shape[axis], 1)
    return tuple(strides)


def span(shape: Sequence[Size], strides: Sequence[Size]) -> Size:
    """How many elements lie from a tensor's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum([(size - 1) * stride for size, stride in zip(shape, strides)])


def stored_size(shape: Sequence[Size], strides: Sequence[Size], layout: Arrangement) -> Size:
    """`span`, which for a dense tensor needs no strides."""
    if layout.is_dense:
        return math.prod([size for axis, size in enumerate(shape) if axis not in layout.repeated])
    return span(shape, strides)


def viewed(flat: UOp, shape: Sequence[Size], strides: Sequence[Size], layout: Arrangement) -> UOp:
    """The tensor whose memory, from its first element to its last, is `flat`."""
    sizes = [1 if axis in layout.repeated else shape[axis] for axis in layout.order]
    if not layout.is_dense:
        # Each axis in turn slides a window, as long as the axes inside it span, along the rest.
        steps = [(n, strides[axis]) for n, axis in zip(sizes, layout.order) if n != 1]
        for done, (_, stride) in enumerate(steps):
            inside = steps[done + 1 :]
            flat = flat.window(done, span([n for n, _ in inside], [k for _, k in inside]), stride)
    places = [layout.order.index(axis) for axis in range(len(shape))]
    return flat.reshape(tuple(sizes)).permute(places).expand(tuple(shape))
