"""How Python numbers and arrays are laid out as a program's dtypes."""

from __future__ import annotations

import math
import operator
import struct
import sys
from collections.abc import Sequence
from typing import Any

from uopc.ir.abi.program import Layout
from uopc.ir.dtype import DType, Number, convert, dtypes
from uopc.ir.folding import fold
from uopc.ir.ops import Ops

SCALAR_BYTES = 8  # Each scalar has a cell of the widest type's size.

# The codes of the struct module. It has none for bf16, which travels as its bits.
CODES = {
    "bool": "?",
    "i8": "b",
    "u8": "B",
    "i16": "h",
    "u16": "H",
    "i32": "i",
    "u32": "I",
    "i64": "q",
    "u64": "Q",
    "f16": "e",
    "bf16": "H",
    "f32": "f",
    "f64": "d",
}
NATIVE_ORDER = "@=<" if sys.byteorder == "little" else "@=>!"


class ScalarPacker:
    """Packs the scalars that a program uses into `nbytes` bytes, each at its slot's offset."""

    def __init__(self, scalars: Sequence[DType | None]) -> None:
        self._dtypes = {slot: dtype for slot, dtype in enumerate(scalars) if dtype is not None}
        self.offsets = {slot: cell * SCALAR_BYTES for cell, slot in enumerate(self._dtypes)}
        self.nbytes = SCALAR_BYTES * len(self.offsets)
        used = self._dtypes.values()
        cells = (f"{CODES[dtype.name]}{SCALAR_BYTES - dtype.itemsize}x" for dtype in used)
        self._pack = struct.Struct("=" + "".join(cells)).pack
        self._direct = dtypes.bf16 not in used

    def pack(self, values: Sequence[Number]) -> bytes:
        if self._direct:
            try:
                return self._pack(*map(values.__getitem__, self._dtypes))
            except (IndexError, OverflowError, struct.error):
                pass
        if len(values) <= max(self._dtypes):
            raise ValueError(f"run: needs {max(self._dtypes) + 1} scalars, got {len(values)}")
        return self._pack(*[_fit(values[slot], self._dtypes[slot], slot) for slot in self._dtypes])


def _fit(value: Any, dtype: DType, slot: int) -> Number:
    """A value that the struct module packs as the nearest one of `dtype`."""
    if dtype is dtypes.bool:
        return bool(value)
    if not hasattr(value, "__float__" if dtype.is_float else "__index__"):
        raise TypeError(f"run: scalar {slot} must be {dtype}, not {value!r}")
    if dtype.is_int:
        if not dtype.min <= value <= dtype.max:
            raise OverflowError(f"run: scalar {slot} is {value}, which does not fit {dtype}")
        return operator.index(value)
    try:
        if dtype is dtypes.bf16:
            return fold(Ops.BITCAST, dtypes.u16, [convert(float(value), dtype)], dtype)
        struct.pack("=" + CODES[dtype.name], float(value))
    except OverflowError:
        return _fit(math.inf if value > 0 else -math.inf, dtype, slot)
    return float(value)


def check_transfer(action: str, view: memoryview, nbytes: int) -> None:
    """Refuse memory that a buffer of `nbytes` cannot "read" into or "write" from."""
    if view.nbytes != nbytes:
        raise ValueError(f"{action}: the buffer has {nbytes} bytes, not {view.nbytes}")
    if not view.c_contiguous:
        raise ValueError(f"{action}: the memory is not contiguous")
    if action == "read" and view.readonly:
        raise ValueError("read: the destination is read-only")


def typed_view(array: Any, dtype: DType, slot: int) -> memoryview:
    """The memory of an array, once it is known to have the dtype of input `slot`."""
    try:
        view = memoryview(array)
    except (TypeError, ValueError):
        raise TypeError(f"run: input {slot} must be an array, not {type(array).__name__}") from None
    code = view.format.lstrip(NATIVE_ORDER)
    if code in ("l", "L", "n", "N"):
        code = CODES[f"{'i' if code.islower() else 'u'}{8 * view.itemsize}"]
    if code != CODES[dtype.name]:
        found = next((name for name in CODES if CODES[name] == code), f"format {view.format!r}")
        raise TypeError(f"run: input {slot} must be {dtype}, not {found}")
    return view


def checked_view(array: Any, layout: Layout, slot: int, *, written: bool) -> memoryview:
    """The memory of an array, once it is known to be what input `slot` needs."""
    view = typed_view(array, layout.dtype, slot)
    if view.nbytes != layout.nbytes:
        size = view.nbytes // view.itemsize
        raise ValueError(f"run: input {slot} must have {layout.size} elements, not {size}")
    if not view.c_contiguous:
        raise ValueError(f"run: input {slot} is not contiguous; pass a C-ordered copy")
    if written and view.readonly:
        raise ValueError(f"run: input {slot} is read-only, but the program writes to it")
    return view


def empty_view(layout: Layout) -> memoryview:
    """New typed memory. A memoryview cannot hold 16-bit floats, so it holds their bits."""
    code: Any = CODES[layout.dtype.name].replace("e", "H")
    view: memoryview = memoryview(bytearray(int(layout.nbytes))).cast(code)
    return view
