"""What flows along a graph's edges: a lazy `Tensor`, or a small `Constant` whose value is known."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from uopc.ir import DType
from uopc.tensor import Tensor, dtypes

# Shapes, pads and the sizes of a split fit in this many elements. Anything larger is data.
MAX_KNOWN: Final = 256

DTYPES: Final[dict[int, DType]] = {
    TensorProto.BOOL: dtypes.bool,
    TensorProto.INT8: dtypes.i8,
    TensorProto.UINT8: dtypes.u8,
    TensorProto.INT16: dtypes.i16,
    TensorProto.UINT16: dtypes.u16,
    TensorProto.INT32: dtypes.i32,
    TensorProto.UINT32: dtypes.u32,
    TensorProto.INT64: dtypes.i64,
    TensorProto.UINT64: dtypes.u64,
    TensorProto.FLOAT16: dtypes.f16,
    TensorProto.BFLOAT16: dtypes.bf16,
    TensorProto.FLOAT: dtypes.f32,
    TensorProto.DOUBLE: dtypes.f64,
}
CODES: Final = {dtype: code for code, dtype in DTYPES.items()}
NUMPY_TYPES: Final = {dtype: helper.tensor_dtype_to_np_dtype(code) for dtype, code in CODES.items()}


@dataclass(frozen=True)
class Constant:
    """A few elements that no input's value affects. Equal constants have equal bits."""

    dtype: DType
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, data: Any, dtype: DType) -> Constant:
        array = np.asarray(data, NUMPY_TYPES[dtype])
        return cls(dtype, array.shape, array.tobytes())

    def numpy(self) -> NDArray[Any]:
        """The elements. As from a tensor, bf16 becomes f32."""
        array = np.frombuffer(self.data, NUMPY_TYPES[self.dtype]).reshape(self.shape)
        return array.astype(np.float32) if self.dtype is dtypes.bf16 else array


Value: TypeAlias = Tensor | Constant


def dtype_of(code: int) -> DType:
    """The dtype of an ONNX element type."""
    if code not in DTYPES:
        known = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code).lower() if known else code
        raise NotImplementedError(f"the type {name}")
    return DTYPES[code]


def stored(proto: TensorProto) -> Value:
    """The value of a tensor in a file."""
    if proto.data_location == TensorProto.EXTERNAL:
        raise ValueError(f"the data of {proto.name!r} is in another file; load the model by path")
    dtype, array = dtype_of(proto.data_type), numpy_helper.to_array(proto)
    return Constant.of(array, dtype) if array.size <= MAX_KNOWN else Tensor(array, dtype)


def as_tensor(value: Value) -> Tensor:
    """The value as an operand. A single number is compiled into the kernels that read it."""
    if isinstance(value, Tensor):
        return value
    array = value.numpy()
    if array.size == 1:
        return Tensor.full(value.shape, array.item(), value.dtype)
    return Tensor(array, value.dtype)


def elements(value: Value) -> list[Any]:
    """All elements, as Python numbers. A tensor is computed for this, which `jit` may refuse."""
    numbers: list[Any] = value.numpy().ravel().tolist()
    return numbers


def only_element(value: Value) -> Any:
    """The one element, as a Python number."""
    if len(numbers := elements(value)) != 1:
        raise ValueError(f"expected one element, got the shape {value.shape}")
    return numbers[0]
