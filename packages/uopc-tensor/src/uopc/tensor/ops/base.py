"""What an operation may ask of the core of `Tensor`.

An operation is a method that hands `_apply` a pure, module-level function from UOps to a UOp. The
function runs on PARAM placeholders, once for each combination of shapes, dtypes and static
arguments. So an error in it surfaces at the user's line, a repeated operation costs a dictionary
lookup, and its gradient is derived from the graph it returns.

A Python number among the operands arrives as a scalar PARAM too, and the plan later makes it a
constant or a run-time argument. Its dtype comes from `promotion.number_dtype`, so it never widens
the tensors beside it; `Scalar` names another. A number that shapes the graph is a static argument.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple, Self, TypeAlias

from uopc.ir import DType, Number, Shape
from uopc.tensor.lazy.operations import Function


class Scalar(NamedTuple):
    """A number as an operand of exactly this dtype. An integer that does not fit is an error."""

    value: Number
    dtype: DType


Operand: TypeAlias = "TensorBase | Number | Scalar"


class TensorBase:
    """The part of `Tensor` that the operation families build on. `Tensor` implements it."""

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
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        raise NotImplementedError

    @property
    def device(self) -> str:
        raise NotImplementedError

    @property
    def requires_grad(self) -> bool:
        raise NotImplementedError

    def numel(self) -> int:
        raise NotImplementedError

    def detach(self) -> Self:
        raise NotImplementedError

    def clone(self) -> Self:
        raise NotImplementedError

    def tolist(self) -> Any:
        raise NotImplementedError

    def _apply(self, fn: Function, /, *others: Operand, **static: Hashable) -> Self:
        """The tensor `fn(self, *others, **static)`. Arrays and lists become tensors first."""
        raise NotImplementedError

    def _view(self, fn: Function, /, *others: Operand, **static: Hashable) -> Self:
        """`_apply`, for a result that in PyTorch would share this tensor's memory."""
        raise NotImplementedError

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
        """The tensor `fn(*numbers, **static)`, which has no tensor among its operands."""
        raise NotImplementedError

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
        """The tensor `fn(key, *operands, **static)`, for a key that is new at every call.

        The functions of `uopc.tensor.random.sampling` turn the key into random elements.
        """
        raise NotImplementedError

    def _assign(self, value: Self) -> Self:
        """Become `value`, of this shape and dtype, as `x[i] = v` and `x += v` do.

        Gradients flow through to `value`, unless this tensor is a leaf that requires one.
        """
        raise NotImplementedError

    def _elements(self, name: str, data: Any) -> Self:
        """Numbers, lists or an array as a tensor to write into this one. They have to fit it."""
        raise NotImplementedError

    def _require_own(self, name: str) -> None:
        """Refuse a write to a view of a tensor that is still alive, and would not get it."""
        raise NotImplementedError
