"""`custom_op`: a user's function of UOps, beside the built-in operations."""

import math

import numpy as np
import pytest
from jit_checks import counted

from uopc.ir import Ops, UOp, UOpError, dtypes
from uopc.tensor import Tensor, custom_op, jit, plan

each_way = pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["plain", "jit"])


@custom_op
def softsign(x):
    return x / (x.maximum(-x) + 1)


@custom_op
def row_means(x):
    return x.reduce(Ops.ADD, 1) / x.shape[-1]


def test_it_fuses_with_its_neighbours():
    x = Tensor([0.0, 2.0]).realize()
    assert len(plan(softsign(x + 1).relu()).kernels) == 1
    assert softsign(x + 1).relu().tolist() == [0.5, 0.75]


@each_way
def test_it_has_first_and_second_derivatives(wrap):
    x = Tensor([1.0, -3.0], requires_grad=True)

    @wrap
    def derivatives():
        x.grad = None
        softsign(x).sum().backward()
        first, x.grad = x.grad, None
        first.sum().backward()
        return first, x.grad

    assert [each.tolist() for each in derivatives()] == [[1 / 4, 1 / 16], [-1 / 4, 1 / 32]]


def test_numbers_are_scalars_and_keywords_are_passed_as_they_are(compiles):
    @custom_op
    def split(x, scale, *, at):
        scaled = x * scale.expand(x.shape)
        return scaled.shrink([(0, at[0])]), scaled.shrink([(at[0], x.shape[0])]) > 0

    x = Tensor([1.0, 2.0, -3.0])
    for scale in (2.0, 3.0, 4.0, 5.0):
        head, rest = split(x, scale, at=[1])
        Tensor.realize_all(head, rest)
        assert (head.tolist(), rest.tolist()) == ([scale], [True, False])
    assert len(compiles) == 2


@each_way
def test_it_follows_the_python_state_that_it_reads(wrap):
    state = {}
    changing = custom_op(lambda x: x.apply(state["op"], state["number"]))
    x, run = Tensor([2.0]), wrap(changing)
    for op, number, expected in [
        *[(Ops.MUL, number, 2 * number) for number in (3.0, 3.0, 4.0, 0.5, 0.0, -0.0)],
        (Ops.ADD, 3.0, 5.0),
    ]:
        state.update(op=op, number=number)
        assert repr(run(x).item()) == repr(expected)


def test_jit_replays_it():
    run, traces = counted(lambda x: row_means(softsign(x).cast(dtypes.f32)), check=True)
    assert [run(Tensor([[x, x]])).item() for x in (1.0, 3.0, 0.0)] == [0.5, 0.75, 0]
    assert len(traces) == 1


@each_way
def test_changing_sizes_share_a_plan(wrap, compiles):
    run = wrap(lambda x: row_means(softsign(x)))
    for size in range(10, 18):
        x = np.arange(3 * size, dtype="f").reshape(3, size)
        np.testing.assert_allclose(run(Tensor(x)).numpy(), (x / (x + 1)).mean(1), rtol=1e-6)
    assert len(compiles) == 2


@each_way
def test_it_may_branch_on_a_size_or_on_the_count_of_a_mask(wrap):
    odd = custom_op(lambda x: x + 0.5 if x.shape[0] == 13 else x - 0.5)
    run, masked = wrap(lambda x: odd(x).max()), wrap(lambda x, n: odd(x[x < n]).min())
    for size in range(10, 15):
        expected = 0.5 if size == 13 else -0.5
        assert run(Tensor(np.zeros(size, "f"))).item() == expected
        assert masked(Tensor(np.arange(16, dtype="f")), Tensor(size)).item() == expected


def test_it_may_call_a_body_or_return_an_argument():
    square = UOp.param(0, dtypes.f32, (2,)) * UOp.param(0, dtypes.f32, (2,))
    both = custom_op(lambda x, y: (square.call(y), x, x.const_like(math.inf)))
    results = both(Tensor([1.0, 2.0]), Tensor([3.0, 4.0]))
    assert [x.tolist() for x in results] == [[9, 16], [1, 2], [math.inf] * 2]


@pytest.mark.parametrize(
    ("function", "error", "cause"),
    [
        (lambda x: None, TypeError, "returns a UOp or a tuple"),
        (lambda x: Tensor(1.0), TypeError, "returns a UOp or a tuple"),
        (lambda x: x + UOp.buffer(0, dtypes.f32, 1), UOpError, "not one of its arguments"),
        (lambda x: x + UOp.param(1, dtypes.f32, (1,)), UOpError, "not one of its arguments"),
        (lambda x: UOp.alloc(0, dtypes.f32, 1), UOpError, "belongs in a loop program"),
    ],
)
def test_a_bad_result_is_refused_at_the_call(function, error, cause):
    with pytest.raises(error, match=f"<lambda>: .*{cause}"):
        custom_op(function)(Tensor([1.0]))


def test_tensors_go_by_position():
    with pytest.raises(TypeError, match="softsign: at least one argument must be a tensor"):
        softsign(1.0)
    with pytest.raises(TypeError, match="softsign: pass the tensor y by position"):
        softsign(Tensor(1.0), y=Tensor(1.0))
