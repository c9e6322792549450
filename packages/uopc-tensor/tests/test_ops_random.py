"""Each sampler has its distribution. Seeds are fixed, and limits are five standard errors."""

import math

import numpy as np
import pytest

from uopc.tensor import Tensor, dtypes, eval_mode, jit

COUNT = 100_003


@pytest.fixture(autouse=True)
def seed():
    Tensor.manual_seed(1)


def assert_shares(samples, shares):
    found = np.bincount(samples.ravel(), minlength=len(shares)) / samples.size
    errors = np.sqrt(np.multiply(shares, np.subtract(1, shares)) / samples.size)
    assert (np.abs(found - shares) <= 5 * errors).all(), found


@pytest.mark.parametrize("dtype", [dtypes.f32, dtypes.f64, dtypes.f16])
def test_uniform_fills_its_half_open_range_evenly(dtype):
    x = Tensor.uniform(COUNT, low=-1, high=3, dtype=dtype)
    assert x.dtype is dtype
    assert_shares(np.floor(x.numpy()).astype(int) + 1, [0.25] * 4)


@pytest.mark.parametrize("dtype", [dtypes.f32, dtypes.f64])
def test_normal_has_the_normal_quantiles(dtype):
    z = (Tensor.normal(COUNT, mean=3, std=2, dtype=dtype).numpy() - 3) / 2
    edges = [-3, -2, -1, 0, 1, 2, 3]
    below = [(1 + math.erf(edge / math.sqrt(2))) / 2 for edge in edges]
    assert_shares(np.digitize(z, edges), np.diff([0, *below, 1]))


def test_draws_are_independent_of_their_neighbours_and_of_each_other():
    a, b = Tensor.randn(COUNT).numpy(), Tensor.randn(COUNT).numpy()
    assert max(abs((a * b).mean()), abs((a[1:] * a[:-1]).mean())) < 5 / math.sqrt(COUNT)


def test_kaiming_has_a_variance_of_two_over_the_fan_in():
    assert Tensor.kaiming(50, 2000).numpy().var() == pytest.approx(2 / 50, rel=0.02)
    assert Tensor.kaiming(4000, 3, 3, 3).numpy().var() == pytest.approx(2 / 27, rel=0.02)


def test_randint_covers_its_range_evenly():
    assert_shares(Tensor.randint(-2, 5, (COUNT,)).numpy() + 2, [1 / 7] * 7)
    assert_shares(Tensor.randint(256, (COUNT,), dtype=dtypes.u8).numpy(), [1 / 256] * 256)


def test_randperm_is_a_shuffle():
    order = Tensor.randperm(301).tolist()
    assert order != sorted(order) == list(range(301))


def test_multinomial_follows_the_weights():
    weights, shares = Tensor([0.0, 1.0, 0.0, 3.0, 4.0, 0.0]), [0, 1 / 8, 0, 3 / 8, 1 / 2, 0]
    assert_shares(weights.expand(COUNT, 6).multinomial(1).numpy(), shares)
    assert_shares(weights.multinomial(COUNT, replacement=True).numpy(), shares)
    distinct = weights.expand(COUNT, 6).multinomial(3).numpy()
    assert (np.sort(distinct) == [1, 3, 4]).all()
    assert_shares(distinct[:, 0], shares)


def test_dropout_scales_what_it_keeps_and_its_gradient_alike():
    x = Tensor.ones(COUNT, requires_grad=True)
    y = x.dropout(0.75)
    y.sum().backward()
    assert_shares(y.numpy().astype(int), [0.75, 0, 0, 0, 0.25])
    np.testing.assert_array_equal(x.grad.numpy(), y.numpy())


def test_dropout_of_everything_gives_zeros_and_of_nothing_the_input():
    x = Tensor([math.inf, 1.0], requires_grad=True)
    x.dropout(1).sum().backward()
    assert x.dropout(1).tolist() == x.grad.tolist() == [0, 0]
    with eval_mode():
        assert x.dropout(1).tolist() == x.dropout(0, training=True).tolist() == [math.inf, 1]


def test_attention_dropout_keeps_the_mean():
    q, v = Tensor.zeros(COUNT, 1), Tensor.ones(2, 1)
    out = q.scaled_dot_product_attention(v, v, dropout_p=0.5).numpy()
    assert_shares(out.astype(int), [0.25, 0.5, 0.25])


def test_jit_draws_the_same_numbers():
    def draw(x):
        return x.dropout() + Tensor.randn(7) + Tensor.randint(9, (7,)) + x.multinomial(1)

    runs = []
    for function in (draw, jit(draw)):
        Tensor.manual_seed(5)
        runs.append([function(Tensor([1.0] * 7)).tolist() for _ in range(3)])
    assert runs[0] == runs[1]
    assert runs[0][1] != runs[0][2]
