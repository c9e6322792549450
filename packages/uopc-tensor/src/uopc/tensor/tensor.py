"""`Tensor`: making one, reading it, changing it and differentiating it.

Its operations are in `uopc.tensor.ops`, one file for each family.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from uopc.ir import DType, Number, Shape, UOp, dtypes
from uopc.tensor.autograd import gradients
from uopc.tensor.autograd.transfers import copied
from uopc.tensor.context.modes import GRADIENTS
from uopc.tensor.devices.registry import device_name
from uopc.tensor.lazy import arrays
from uopc.tensor.lazy.graph import expression
from uopc.tensor.lazy.handle import (
    TRACE,
    Handle,
    assign,
    gradient_of,
    local,
    mark_view,
    set_gradient,
    viewed,
)
from uopc.tensor.lazy.operations import Function, apply
from uopc.tensor.lazy.ownership import is_temporary
from uopc.tensor.lazy.values import CONSTANT, DERIVED, LEAF, LOCK, Value, number_value
from uopc.tensor.ops import Operations
from uopc.tensor.ops.base import Operand, Scalar
from uopc.tensor.ops.interop import Interop
from uopc.tensor.ops.promotion import number_dtype, promote
from uopc.tensor.plans.realize import realize
from uopc.tensor.random import counter


class Tensor(Handle, Interop, Operations):
    """A lazy array: operations record what to compute, and reading a result compiles and runs it.

    `data` is copied. Unless `dtype` says otherwise, an array keeps its type, Python's ints are
    i64, and Python's floats and float64 become f32. A number that does not fit is an error.
    """

    __slots__ = ()

    def __init__(
        self,
        data: Any,
        dtype: DType | None = None,
        requires_grad: bool = False,
        device: str | None = None,
    ) -> None:
        if isinstance(data, Tensor):
            same = data.detach().cast(dtype or data.dtype).to(device or data.device)
            value = local(same)._value
        else:
            value = arrays.upload(data, dtype, device_name(device))
        self._start(_as_leaf(value) if requires_grad else value)

    @property
    def shape(self) -> Shape:
        return self._value.kind.shape

    @property
    def dtype(self) -> DType:
        return self._value.kind.dtype

    @property
    def ndim(self) -> int:
        return len(self._value.kind.shape)

    @property
    def device(self) -> str:
        return self._value.kind.device

    def numel(self) -> int:
        """The number of elements."""
        return self._value.kind.size

    @property
    def uop(self) -> UOp:
        """The graph that would compute this tensor. What is already computed is a BUFFER in it."""
        with LOCK:
            return expression(local(self)._value)

    # Computing and reading.

    def realize(self) -> Self:
        """Compute this tensor now, and return it."""
        self.realize_all(self)
        return self

    @staticmethod
    def realize_all(*tensors: Tensor) -> None:
        """Compute these tensors in one plan, so that they share their work."""
        require_tensors("realize_all", tensors)
        if (trace := TRACE.get()) is None:
            realize(tensors)
        else:
            trace.kept += [trace.local(tensor)._value for tensor in tensors]

    def _computed(self) -> Value:
        if (trace := TRACE.get()) is not None:
            trace.look_at(self)
        while True:
            with LOCK:  # It waits for a plan that is overwriting the elements in another thread.
                if self._value.data is not None:
                    return self._value
            realize([self])

    def numpy(self) -> NDArray[Any]:
        """The elements, as a new array. bf16 becomes f32."""
        return arrays.download(self._computed())

    def tolist(self) -> Any:
        """The elements, as nested lists of Python numbers."""
        return self.numpy().tolist()

    def item(self) -> Any:
        """The one element, as a Python number."""
        if self._value.kind.size != 1:
            raise ValueError(f"item: needs a tensor of one element, got the shape {self.shape}")
        return self.numpy().item()

    def to(self, device: str | DType) -> Self:
        """The elements on a device, or in a dtype. Gradients pass back through the copy.

        A parameter that is moved gives a new parameter, and one that is there already itself.
        """
        if isinstance(device, DType):
            return self.cast(device)
        if device_name(device) == self.device:
            return self if local(self)._value.role == LEAF else self.clone()
        return self._of(copied(self._computed(), device, tracked=GRADIENTS.get()))

    # Changing.

    def assign(self, value: Any) -> Self:
        """Take the elements of `value`, broadcast to this shape. No gradient passes to `value`.

        Expressions that were built from this tensor keep its old elements.
        """
        if self._bases is not None and is_temporary(self):
            self._require_own("assign")  # As in `x[0].assign(v)`, nobody could see the change.
        if not isinstance(value, Tensor):
            value = self._elements("assign", value)
        if value._value.kind is not self._value.kind:
            fits = all(n in (1, m) for n, m in zip(value.shape[::-1], self.shape[::-1]))
            if not fits or value.ndim > self.ndim or value.dtype is not self.dtype:
                new, own = value._value.kind, self._value.kind
                raise ValueError(f"assign: a tensor of {own} cannot take a value of {new}")
            value = value.detach().to(self.device).broadcast_to(self.shape)
        assign(local(self), local(value)._value)
        return self

    def _assign(self, value: Self) -> Self:
        target, source = local(self), local(value)._value
        if source.kind is not target._value.kind:
            raise ValueError(f"assign: a tensor of {self._value.kind} cannot become {source.kind}")
        if source.role and target._value.role != LEAF:
            target._value = source.alias(DERIVED)
        else:
            assign(target, source, urgent=target._value.role == LEAF)
        return self

    def _elements(self, name: str, data: Any) -> Self:
        # Beside u64, NumPy would take a list of large and small integers for floats.
        if not self.dtype.is_float and _array_dtype(data, {self.dtype}) is None:
            array = np.asarray(data)
            if array.size and (array.dtype.kind == "f" or array.dtype.name == "bfloat16"):
                raise TypeError(
                    f"{name}: cannot put a float into {self._value.kind}; cast it first"
                )
        return type(self)(data, self.dtype, device=self.device)

    def _require_own(self, name: str) -> None:
        if self._bases is not None and viewed(self):
            raise RuntimeError(
                f"{name}: this is a view of another tensor, which would not change; index that "
                "one once, as in x[0, 1] = v, or clone() this one to change it alone"
            )

    def detach(self) -> Self:
        """The same elements, through which no gradient passes."""
        return mark_view(self._of(local(self)._value.alias()), self)

    def clone(self) -> Self:
        """The same elements in a tensor of its own, through which gradients pass."""
        value = local(self)._value
        return self._of(value.alias(DERIVED if value.role and GRADIENTS.get() else CONSTANT))

    @staticmethod
    def manual_seed(seed: int) -> None:
        """Restart the random numbers. A process starts as if seeded with 0."""
        counter.seed(seed)

    # Gradients.

    @property
    def requires_grad(self) -> bool:
        """Whether this is a parameter, or was computed from one."""
        return bool(local(self)._value.role)

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        target = local(self)
        if bool(required) != bool(target._value.role):
            value, gradient = target._value.alias(), target._grad
            target._start(_as_leaf(value) if required else value)
            target._grad = gradient

    @property
    def is_leaf(self) -> bool:
        """Whether gradients go no further back than this tensor."""
        return local(self)._value.role != DERIVED

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad`, and return this tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> Self | None:
        """The sum of the gradients that `backward` has found, or None."""
        gradient = gradient_of(self)
        if gradient is None or gradient._value.kind is self._value.kind:
            return gradient
        return mark_view(gradient.sum(0), gradient)  # Zeros, which an optimizer does not see.

    @grad.setter
    def grad(self, gradient: Self | None) -> None:
        if gradient is not None:
            self._require_alike("grad", gradient)
        set_gradient(self, gradient)

    def backward(
        self,
        params: Iterable[Tensor] | None = None,
        *,
        gradient: Tensor | None = None,
        create_graph: bool = True,
        retain_graph: bool = True,
    ) -> None:
        """Add this scalar's lazy gradient to `p.grad`, for each of `params` that requires one.

        Without `params`, to every parameter that it depends on. A tensor of another shape needs
        its own `gradient`. Unless `create_graph` is false, the results can be differentiated again.
        `retain_graph` has no effect: a history lasts until one of its parameters is assigned.
        """
        if gradient is not None:
            self._require_alike("backward", gradient)
        elif self.numel() != 1:
            raise ValueError(
                f"backward: needs one element, got the shape {self.shape}; "
                "reduce it first, or give gradient="
            )
        if params is not None:
            params = [params] if isinstance(params, Tensor) else list(params)
            require_tensors("backward", params)
        gradients.backward(self, params, gradient, create_graph)

    def _require_alike(self, name: str, other: Tensor) -> None:
        require_tensors(name, [other])
        if (given := other._value.kind) is not (own := self._value.kind):
            raise ValueError(
                f"{name}: the gradient must be {own} on {own.device}, got {given} on {given.device}"
            )

    # What operations build on: see `TensorBase`.

    def _apply(self, fn: Function, /, *others: Operand, **static: Hashable) -> Self:
        operands = operand_values((self, *others), self._value.kind.device)
        return self._of(apply(fn, operands, static, tracked=GRADIENTS.get()))

    def _view(self, fn: Function, /, *others: Operand, **static: Hashable) -> Self:
        return mark_view(self._apply(fn, *others, **static), self)

    @classmethod
    def _create(
        cls,
        fn: Function,
        /,
        *numbers: Number | Scalar,
        device: str | None = None,
        requires_grad: bool = False,
        **static: Hashable,
    ) -> Self:
        device = device_name(device)
        value = apply(fn, operand_values(numbers, device), static, tracked=False, device=device)
        return cls._of(_as_leaf(value) if requires_grad else value)

    @classmethod
    def _draw(
        cls,
        fn: Function,
        /,
        *operands: Operand,
        device: str | None = None,
        requires_grad: bool = False,
        **static: Hashable,
    ) -> Self:
        beside = [operand.device for operand in operands if isinstance(operand, Tensor)]
        device = beside[0] if beside and device is None else device_name(device)
        values = [counter.draw(), *operand_values(operands, device)]
        value = apply(fn, values, static, tracked=GRADIENTS.get(), device=device)
        return cls._of(_as_leaf(value) if requires_grad else value)

    # Python's protocols.

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len: a tensor of shape () has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        if self.numel() != 1:
            raise ValueError(
                f"bool: a tensor of shape {self.shape} is ambiguous; use any() or all()"
            )
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if not self.dtype.is_int or self.numel() != 1:
            raise TypeError(f"only a tensor of one integer is an index, not {self._value.kind}")
        return operator.index(self.item())

    def __repr__(self) -> str:
        if TRACE.get() is not None:
            return f"<Tensor {self._value.kind} in a jit trace>"
        notes = [np.array2string(self.numpy(), separator=", ", prefix="Tensor(")]
        notes += [f"shape={self.shape}"] * (self.numel() == 0)
        notes += [f"dtype={self.dtype!r}"] * (
            self.dtype not in (dtypes.f32, dtypes.i64, dtypes.bool)
        )
        notes += ["requires_grad=True"] * self.requires_grad
        notes += [f"device={self.device!r}"] * (self.device != "cpu")
        return f"Tensor({', '.join(notes)})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __copy__(self) -> Self:
        value = local(self)._value
        return self._of(value.alias(LEAF if value.role == LEAF else CONSTANT))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()

    def __getstate__(self) -> tuple[Any, ...]:
        value = self._computed()
        return arrays.fetch(value), self.dtype, value.role == LEAF, self.device

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        array, dtype, requires_grad, device = state
        value = arrays.store(np.asarray(array, arrays.STORED_AS[dtype]), dtype, device_name(device))
        self._start(_as_leaf(value) if requires_grad else value)


def _as_leaf(value: Value) -> Value:
    """Make a parameter of a value that nothing else refers to."""
    if not value.kind.dtype.is_float:
        raise TypeError(f"requires_grad: only floats have gradients, not {value.kind.dtype}")
    value.role = LEAF
    return value


def require_tensors(name: str, given: Iterable[object]) -> None:
    for tensor in given:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: expected a Tensor, got a {type(tensor).__name__}")


def operand_values(operands: Sequence[Any], device: str) -> list[Value]:
    """The value of each operand. A Python number takes its dtype from the tensors beside it."""
    trace = TRACE.get()
    values: list[Any] = []
    numbers, listed = [], []
    for operand in operands:
        if isinstance(operand, Tensor):
            values.append((operand if trace is None else trace.local(operand))._value)
        elif isinstance(operand, Scalar):
            values.append(_exact_number(*operand))
        elif isinstance(operand, int | float | np.integer | np.floating | np.bool_):
            numbers.append(len(values))
            values.append(operand.item() if isinstance(operand, np.generic) else operand)
        elif isinstance(operand, list | tuple | range) or hasattr(operand, "__array__"):
            listed.append(len(values))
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
    return number_value(int(number) if dtype.is_int else bool(number), dtype)
