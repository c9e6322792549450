"""The table of operators, and what an entry is given.

An entry is a function of a `Call` and then of the operator's arguments, in the order of its schema
and with the defaults filled in. A tensor is a UOp. A number is a Python number, a `Dim`, or a
scalar UOp. Arguments that only describe the result, such as `dtype` and `device`, are left out,
since the `Call` has the shapes and dtypes that PyTorch worked out.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, TypeAlias, TypeVar

import torch
from torch.fx.node import map_arg

from uopc.ir import HALVES, Dim, DType, Number, Shape, UOp, convert, dtypes, gradient
from uopc.ir.sizes import Size
from uopc.tensor.ops.alignment import stretched

Operand: TypeAlias = UOp | Dim | Number
Entry: TypeAlias = Callable[..., Any]
_Function = TypeVar("_Function", bound=Entry)

DTYPES: Final[dict[Any, DType]] = {
    torch.bool: dtypes.bool,
    torch.int8: dtypes.i8,
    torch.uint8: dtypes.u8,
    torch.int16: dtypes.i16,
    torch.uint16: dtypes.u16,
    torch.int32: dtypes.i32,
    torch.uint32: dtypes.u32,
    torch.int64: dtypes.i64,
    torch.uint64: dtypes.u64,
    torch.float16: dtypes.f16,
    torch.bfloat16: dtypes.bf16,
    torch.float32: dtypes.f32,
    torch.float64: dtypes.f64,
}
_NUMBERS: Final = {torch.SymBool: True, torch.SymInt: 1, torch.SymFloat: 1.0}  # They promote alike.
# Keyed by an operator's name, such as "add", or by that of one overload, such as "add.Tensor".
OPERATORS: Final[dict[str, Entry]] = {}


class Unsupported(Exception):  # noqa: N818 - it is an answer, and no failure
    """uopc cannot compute this node as PyTorch would."""


class Result(NamedTuple):
    """What PyTorch expects of one result."""

    dtype: DType
    shape: Shape


@dataclass(frozen=True)
class Call:
    """A node of an fx graph, being converted. `dtype` and `shape` are its first result's."""

    node: Any
    results: Sequence[Result]
    values: Mapping[Any, Any]
    size: Callable[[Any], Size]
    seed: Callable[[], UOp]

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def wide(self) -> DType:
        """The dtype to compute in."""
        return wide_dtype(self.dtype)

    def operand(self, x: Operand, dtype: DType | None = None) -> UOp:
        """`x` broadcast to the result, promoted to `dtype` or the result's, and then widened.

        A number goes straight to the wide dtype.
        """
        dtype = dtype or self.dtype
        return filled(cast(x, dtype) if isinstance(x, UOp) else x, wide_dtype(dtype), self.shape)

    def promoted(self) -> DType:
        """The dtype in which the first two arguments meet, where it is not the result's."""
        fakes = map_arg(self.node.args[:2], lambda node: node.meta["val"])
        return DTYPES[torch.result_type(*[_NUMBERS.get(type(x), x) for x in fakes])]

    def key(self) -> UOp:
        """A random key that differs from node to node, and from run to run."""
        return self.seed() + zlib.crc32(self.node.name.encode())


def operator(*names: str) -> Callable[[_Function], _Function]:
    """Register a function as the entry of these operators."""

    def register(function: _Function) -> _Function:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def pointwise(*names: str) -> Callable[[_Function], _Function]:
    """Register a formula. It gets no `Call`, and `Call.operand` of each tensor and number."""

    def register(formula: _Function) -> _Function:
        def entry(call: Call, *arguments: Any) -> Any:
            return formula(*[call.operand(x) if isinstance(x, Operand) else x for x in arguments])

        operator(*names)(entry)
        return formula

    return register


def wide_dtype(dtype: DType) -> DType:
    """PyTorch computes with 16-bit floats in f32, and with integers in their own width."""
    return dtypes.f32 if dtype in HALVES else dtype


def widened(x: UOp) -> UOp:
    return x.cast(wide_dtype(x.dtype))


def cast(x: Operand, dtype: DType) -> UOp:
    """A tensor or a number as `dtype`. PyTorch reaches a narrow type by way of 32 bits."""
    if not isinstance(x, UOp | Dim):
        return UOp.const(convert(x, wide_dtype(dtype)), dtype)
    x = x if isinstance(x, UOp) else UOp.const(x)
    if x.dtype.is_float and dtype.is_int and dtype.itemsize < 4:
        x = x.cast(dtypes.i32)
    return x if x.dtype is dtype else x.cast(wide_dtype(dtype)).cast(dtype)


def filled(x: Operand, dtype: DType, shape: Shape) -> UOp:
    """A tensor or a number as `dtype`, broadcast to `shape`."""
    return stretched("broadcast", cast(x, dtype), shape)


def fitting(value: Operand, dtype: DType) -> Operand:
    """A value to fill in. PyTorch has its own errors and exceptions for one that does not fit."""
    if isinstance(value, UOp | Dim) or dtype is dtypes.bool:
        return value
    overflows = math.isfinite(value) and math.isinf(convert(value, dtype))
    lowest = dtype.min or -dtype.max  # A negative number wraps around into an unsigned type.
    if overflows if dtype.is_float else not lowest <= value <= dtype.max:
        raise Unsupported(f"{value} does not fit {dtype}")
    return value


def axis_of(x: UOp, dim: int) -> int:
    """An axis counted from the front. A scalar accepts 0 and -1."""
    return dim % max(len(x.shape), 1)


def axes_of(x: UOp, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """The axes to reduce, ascending. None and [] both stand for all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return tuple(sorted({axis_of(x, dim) for dim in listed})) if x.shape else ()


def pulled_back(function: Callable[..., UOp], grad: UOp, *operands: UOp) -> list[UOp]:
    """The gradient of each operand of `function`, given that of its result."""
    given = [widened(x) for x in (grad, *operands)]
    seed, *params = [UOp.param(slot, x.dtype, x.shape) for slot, x in enumerate(given)]
    result = function(*params)
    found = gradient(result, params, stretched("gradient", seed, result.shape))
    return [x.substitute(dict(zip((seed, *params), given, strict=True))) for x in found]
