"""NumPy's functions and operators, given tensors."""

import operator

import numpy as np
import pytest

from uopc.tensor import Tensor, dtypes, jit

ARRAY = np.float32([[1, 5, 2], [7, 3, 4]])


@pytest.mark.parametrize(
    "function",
    [
        *[np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min, np.any, np.all, np.median],
        *[np.argmax, np.argsort, np.sort, np.cumsum, np.round, np.transpose, np.squeeze, np.ravel],
        *[np.shape, np.ndim, np.size, np.nonzero, np.exp, np.isnan, np.add.reduce, np.linalg.norm],
        lambda x: np.sum(x, axis=1, keepdims=True),
        lambda x: np.std(x, ddof=1),
        lambda x: np.size(x, 1),
        lambda x: np.clip(x, 2, 4),
        lambda x: np.repeat(x, 2),
        lambda x: np.reshape(x, (3, 2), order="F"),
        lambda x: np.concatenate([x, ARRAY]),
        lambda x: np.maximum(3, x),
        lambda x: np.add(x, ARRAY),
        lambda x: np.where(x > 2, x, 0),
        lambda x: np.sum(ARRAY, where=x > 2),
    ],
)
def test_a_numpy_function_gives_what_it_gives_for_an_array(function):
    got, want = function(Tensor(ARRAY)), function(ARRAY)
    assert type(got) is type(want)
    np.testing.assert_array_equal(got, want, strict=True)
    assert not isinstance(got, np.ndarray) or got.flags.writeable


def test_several_views_can_be_written_to_as_well():
    assert all(part.flags.writeable for part in np.split(Tensor(ARRAY), 2))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "floordiv", "mod", "pow", "or", "lshift"])
def test_an_operator_gives_a_tensor_and_its_in_place_form_changes_the_array(name):
    array, other = np.array([[7, 9], [2, 3]]), np.array([[2, 1], [3, 2]])
    plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"i{name}")
    want, got = plain(array, other).tolist(), plain(array, Tensor(other))
    assert isinstance(got, Tensor) and got.tolist() == want
    assert in_place(array, Tensor(other)) is array and array.tolist() == want


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge", "matmul", "truediv"])
def test_an_array_or_a_scalar_on_the_left_is_an_operand(name):
    function, right = getattr(operator, name), np.float16([1, 2, 4])
    for left in (ARRAY, np.float64(2))[: 1 if name == "matmul" else 2]:
        got = function(left, Tensor(right))
        assert isinstance(got, Tensor) and got.tolist() == function(left, right).tolist()
    assert (np.float64(2) * Tensor(right)).dtype is dtypes.f16


@pytest.mark.parametrize(
    "write",
    [
        lambda x: np.add(ARRAY, 1, out=x),
        lambda x: np.add.at(x, 0, 1),
        lambda x: np.copyto(x, 0),
        lambda x: np.fill_diagonal(x, 0),
        lambda x: np.cumsum(ARRAY, 0, out=x),
    ],
)
def test_numpy_cannot_write_to_a_tensor(write):
    with pytest.raises((TypeError, ValueError), match=r"cannot write|read-only"):
        write(Tensor(ARRAY))


def test_the_shape_is_known_without_the_elements():
    assert jit(lambda x: x * np.size(x) + np.ndim(x))(Tensor([1, 2])).tolist() == [3, 5]


@pytest.mark.parametrize("operand", [np.array([0.1, 1e60]), [0.1, 1e60], np.array(0.1)])
def test_float64_data_beside_an_f64_tensor_is_not_rounded(operand):
    x, want = Tensor([1.0, 3.0], dtypes.f64), np.array([1.0, 3.0])
    assert (x * operand).tolist() == (operand * x).tolist() == (want * operand).tolist()
    assert x.minimum(operand).tolist() == np.minimum(want, operand).tolist()
    x[:] = want[:] = operand
    assert x.tolist() == want.tolist() and (x == operand).all()
