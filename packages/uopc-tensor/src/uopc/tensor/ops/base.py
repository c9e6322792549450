"""What the operations of `Tensor` are made with.

An operation is a method that hands `_apply` a pure, module-level function from UOps to a UOp. The
function runs on PARAM placeholders, once for each combination of shapes, dtypes and static
arguments. So an error in it surfaces at the user's line, a repeated operation costs a dictionary
lookup, and its gradient is derived from the graph it returns.

A Python number among the operands arrives as a scalar PARAM too, and the plan later makes it a
constant or a run-time argument. Its dtype comes from `promotion.number_dtype`, so it never widens
the tensors beside it; `Scalar` names another. A number that shapes the graph is a static argument.

A size in a shape or in a static argument may be a `Dim`, and the function then runs under
`assuming`. `==` compares formulas, so where a size's value decides the meaning, ask with `equal` or
`<`. Each such question that the bounds leave open narrows the sizes that the plan serves.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from uopc.ir import DType, Number, Shape, dtypes
from uopc.tensor.autograd import ignored
from uopc.tensor.context.modes import GRADIENTS
from uopc.tensor.devices.registry import device_name
from uopc.tensor.lazy import arrays
from uopc.tensor.lazy.handle import (
    TRACE,
    Handle,
    Tracer,
    assign,
    current_kind,
    local,
    mark_view,
    viewed,
)
from uopc.tensor.lazy.lengths import SYMBOLIC, LazyFloat, raw, wrapped
from uopc.tensor.lazy.operations import Function, apply
from uopc.tensor.lazy.pending import PENDING, settle
from uopc.tensor.lazy.values import DERIVED, LEAF, Value, number_value
from uopc.tensor.ops.promotion import number_dtype, promote
from uopc.tensor.random import counter


class Scalar(NamedTuple):
    """A number as an operand of exactly this dtype. An integer that does not fit is an error."""

    value: Number
    dtype: DType


Operand: TypeAlias = "TensorBase | Number | Scalar"


class TensorBase(Handle):
    """The part of `Tensor` that the operation families build on. `Tensor` adds its public rest."""

    __slots__ = ()

    def __init__(
        self,
        data: Any,
        dtype: DType | None = None,
        requires_grad: bool = False,
        device: str | None = None,
    ) -> None:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        if PENDING:
            settle(self._value)
        if (trace := TRACE.get()) is None:
            return self._value.kind.shape  # type: ignore[return-value]
        return wrapped(trace.kind(self).shape)  # type: ignore[no-any-return]

    @property
    def _sizes(self) -> Shape:
        """The shape as the functions of UOps see it: a run-time length is a Dim."""
        if PENDING:
            settle(self._value)
        trace = TRACE.get()
        return (self._value.kind if trace is None else trace.kind(self)).shape

    @property
    def dtype(self) -> DType:
        return self._value.kind.dtype

    @property
    def ndim(self) -> int:
        return len(self._value.kind.shape)

    @property
    def device(self) -> str:
        return self._value.kind.device

    @property
    def requires_grad(self) -> bool:
        raise NotImplementedError

    def clone(self) -> Self:
        raise NotImplementedError

    def numpy(self) -> NDArray[Any]:
        raise NotImplementedError

    def _apply(self, fn: Function, /, *others: Operand, **static: Hashable) -> Self:
        """The tensor `fn(self, *others, **static)`. Arrays and lists become tensors first."""
        trace = TRACE.get()
        operands = _values((self, *others), self._value.kind.device, trace)
        if trace is not None:
            static = _without_lengths(static)
        return self._of(apply(fn, operands, static, tracked=GRADIENTS.get()))

    def _view(self, fn: Function, /, *others: Operand, **static: Hashable) -> Self:
        """`_apply`, for a result that in PyTorch would share this tensor's memory."""
        return mark_view(self._apply(fn, *others, **static), self)

    @classmethod
    def _create(
        cls,
        fn: Function,
        /,
        *operands: Operand | Value,
        device: str | None = None,
        requires_grad: bool = False,
        **static: Hashable,
    ) -> Self:
        """The tensor `fn(*operands, **static)` on a device. No operand need be a tensor."""
        device = device_name(device)
        values = _values(operands, device, trace := TRACE.get())
        if trace is not None:
            static = _without_lengths(static)
        value = apply(fn, values, static, tracked=GRADIENTS.get(), device=device)
        return cls._of(as_leaf(value) if requires_grad else value)

    @classmethod
    def _draw(
        cls, fn: Function, /, *operands: Any, device: str | None = None, **static: Any
    ) -> Self:
        """The tensor `fn(key, *operands, **static)`, for a key that is new at every call.

        The functions of `uopc.tensor.random.sampling` turn the key into random elements.
        """
        beside = [operand.device for operand in operands if isinstance(operand, TensorBase)]
        device = beside[0] if beside and device is None else device_name(device)
        return cls._create(fn, counter.draw(), *operands, device=device, **static)

    def _assign(self, value: Self) -> Self:
        """Become `value`, of this shape and dtype, as `x[i] = v` and `x += v` do.

        Gradients flow through to `value`, unless this tensor is a leaf that requires one.
        """
        target, source = local(self), local(value)._value
        if source.kind is not (own := target._value.kind):
            raise ValueError(f"assign: a tensor of {own} cannot become {source.kind}")
        if source.role and target._value.role != LEAF:
            target._value = source.alias(DERIVED)
        else:
            assign(target, source, urgent=target._value.role == LEAF)
        if self._bases is not None:
            ignored.note_write(self)
        return self

    def _elements(self, name: str, data: Any) -> Self:
        """Numbers, lists or an array as a tensor to write into this one. They have to fit it."""
        # Beside u64, NumPy would take a list of large and small integers for floats.
        if not self.dtype.is_float and _array_dtype(data, {self.dtype}) is None:
            array = np.asarray(data)
            if array.size and (array.dtype.kind == "f" or array.dtype.name == "bfloat16"):
                raise TypeError(
                    f"{name}: cannot put a float into {current_kind(self)}; cast it first"
                )
        return type(self)(data, self.dtype, device=self.device)

    def _require_own(self, name: str) -> None:
        """Refuse a write to a view of a tensor that is still alive, and would not get it."""
        if self._bases is not None and viewed(self) and ignored.stack_shown_by(self) is None:
            raise RuntimeError(
                f"{name}: this is a view of another tensor, which would not change; index that "
                "one once, as in x[0, 1] = v, or clone() this one to change it alone"
            )


def as_leaf(value: Value) -> Value:
    """Make a parameter of a value that nothing else refers to."""
    if not value.kind.dtype.is_float:
        raise TypeError(f"requires_grad: only floats have gradients, not {value.kind.dtype}")
    value.role = LEAF
    return value


def operand_values(operands: Sequence[Any], device: str) -> list[Value]:
    """The value of each operand. A Python number takes its dtype from the tensors beside it."""
    return _values(operands, device, TRACE.get())


def _values(operands: Sequence[Any], device: str, trace: Tracer | None) -> list[Value]:
    values: list[Any] = []
    numbers, listed = [], []
    for operand in operands:
        if isinstance(operand, TensorBase):
            values.append((operand if trace is None else trace.local(operand))._value)
        elif isinstance(operand, Scalar):
            values.append(_exact_number(*operand))
        elif isinstance(operand, int | float | np.integer | np.floating | np.bool_):
            numbers.append(len(values))
            values.append(operand.item() if isinstance(operand, np.generic) else operand)
        elif isinstance(operand, list | tuple | range) or hasattr(operand, "__array__"):
            listed.append(len(values))
            values.append(operand)
        elif type(operand) is Value:
            values.append(operand)
        else:
            raise TypeError(f"expected a tensor or a number, got a {type(operand).__name__}")
    if listed:
        types = {value.kind.dtype for value in values if type(value) is Value and value.kind.device}
        for at in listed:
            values[at] = arrays.upload(values[at], _array_dtype(values[at], types), device)
    if numbers:
        tensors = [value for value in values if type(value) is Value and value.kind.device]
        beside = promote(*[tensor.kind.dtype for tensor in tensors])
        for at in numbers:
            values[at] = number_value(values[at], number_dtype(values[at], beside))
    return values


def _without_lengths(static: dict[str, Hashable]) -> dict[str, Hashable]:
    """No operation takes a formula for a float, so one is pinned."""
    return {name: float(x) if type(x) is LazyFloat else raw(x) for name, x in static.items()}


def _array_dtype(data: Any, beside: set[DType]) -> DType | None:
    """The dtype of an array or a list beside tensors, where its default would not do."""
    if dtypes.f64 in beside and np.asarray(data).dtype == np.float64:
        return dtypes.f64
    if dtypes.u64 in beside and isinstance(data, list | tuple | range):
        elements = np.asarray(data, object).flat
        return dtypes.u64 if all(type(x) is int and x >= 0 for x in elements) else None
    return None


def _exact_number(number: Any, dtype: DType) -> Value:
    if isinstance(number, np.generic):
        number = number.item()
    if not isinstance(number, int | float):
        raise TypeError(f"expected a number, got a {type(number).__name__}")
    if dtype.is_float:
        return number_value(number, dtype)
    if dtype.is_int and not dtype.min - 1 < number < dtype.max + 1:
        raise OverflowError(f"the number {number} does not fit {dtype}")
    if dtype.is_int and type(number) in SYMBOLIC and isinstance(number, int):
        return number_value(number, dtype)
    return number_value(int(number) if dtype.is_int else bool(number), dtype)
