"""The memory of a loop program: addresses, views of them, and checked reads and writes."""

from __future__ import annotations

from typing import Final, NamedTuple

import numpy as np

from uopc.ir.interpreter.arithmetic import NUMPY_TYPES, Array
from uopc.ir.interpreter.arrays import VIEW_FUNCTIONS
from uopc.ir.node import UOp

_NOWHERE: Final = -(1 << 62)  # The offset of an index outside a view: wrong whatever is added.


class Memory(NamedTuple):
    """The elements of `data` at `offsets`, or all of them in order if that is None.

    An offset may be out of range: that is an error only for an access that no gate switches off.
    """

    root: UOp
    data: Array
    offsets: Array | None = None

    def view(self, node: UOp) -> Memory:
        """The view that `node` takes of this memory."""
        return Memory(self.root, self.data, VIEW_FUNCTIONS[node.op](self._places(None), node))

    def select(self, *indices: Array) -> Memory:
        """The addresses that INDEX selects."""
        if self.offsets is None:
            return Memory(self.root, self.data, indices[0].astype(np.int64))
        shape = self.offsets.shape
        inside = np.logical_and.reduce(
            [(index >= 0) & (index < size) for index, size in zip(indices, shape, strict=False)]
        )
        offsets = np.full(indices[0].shape + shape[len(indices) :], _NOWHERE)
        if inside.any():
            offsets[inside] = self.offsets[tuple(np.asarray(index)[inside] for index in indices)]
        return Memory(self.root, self.data, offsets)

    def load(self, lanes: int | None = None, gate: Array | None = None) -> Array:
        """A copy of the elements, with zeros where `gate` is false."""
        places = self._places(lanes)
        if gate is None:
            return self.data[self._checked("load", places)]
        gate = np.broadcast_to(gate, places.shape)
        result = np.zeros(places.shape, self.data.dtype)
        result[gate] = self.data[self._checked("load", np.asarray(places)[gate])]
        return result

    def store(self, lanes: int | None, value: Array, gate: Array | None = None) -> None:
        """Write the elements where `gate` is true."""
        places = self._places(lanes)
        if gate is not None:
            gate = np.broadcast_to(gate, places.shape)
            places, value = np.asarray(places)[gate], np.asarray(value)[gate]
        self.data[self._checked("store", places)] = value

    def _places(self, lanes: int | None) -> Array:
        offsets = np.arange(self.data.size) if self.offsets is None else self.offsets
        return offsets if lanes is None else offsets + np.arange(lanes)

    def _checked(self, action: str, places: Array) -> Array:
        if places.size:
            low, high = (places.min(), places.max()) if places.ndim else (places, places)
            if low < 0 or high >= self.data.size:
                wrong = low if low < 0 else high
                what = "an index into a view" if wrong < _NOWHERE // 2 else f"index {wrong}"
                name = f"{self.root.op.name.lower()} {self.root.arg.slot}"
                raise IndexError(
                    f"{action}: {what} is out of range for {name} of size {self.data.size}"
                )
        return places


def scratch(node: UOp) -> Memory:
    """The memory of an ALLOC, filled so that using it before a STORE shows in the result."""
    dtype = node.dtype
    poison = np.nan if dtype.is_float else dtype.max // 3 if dtype.is_int else True
    return Memory(node, np.full(node.shape, poison, NUMPY_TYPES[dtype]))
