"""The operators mean what they mean in PyTorch, where the samples of `opinfo.py` do not look."""

import math

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

from uopc.tensor.context.config import Changes  # noqa: E402

EXACTLY = {"rtol": 0, "atol": 0}


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function):
    return torch.compile(function, backend="uopc", dynamic=False, options={"strict": True})


def agree(function, *inputs, **tolerances):
    """The results are eager's, and so are the gradients of the first one."""
    wanted, found = [x for x in inputs if x.requires_grad], []
    for results in (compiled(function)(*inputs), function(*inputs)):
        gradients = torch.autograd.grad(results[0].sin().sum(), wanted) if wanted else ()
        found.append((results, gradients))
    torch.testing.assert_close(*found, equal_nan=True, **tolerances)


def pairs(values, dtype):
    return torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).T.contiguous()


def test_functions_take_zeros_infinities_and_nan():
    def f(a, b):
        signed = a.copysign(b), a.signbit(), a.sign(), a.atan2(b), a.nextafter(b), a.hypot(b)
        return *signed, a.clamp(b, 2 * b), a.fmax(b), a.round(), a.erfc(), a.lgamma(), a.digamma()

    values = [0.0, -0.0, 1.0, -2.0, 2.5, -3.5, 9.0, 1e-30, 3e30, math.inf, -math.inf, math.nan]
    agree(f, *pairs(values, torch.float32), rtol=1e-6, atol=0)


def test_integers_wrap_around_in_their_own_width():
    def f(a, b):
        quotients = a // b, a.div(b, rounding_mode="trunc"), a % b, a.fmod(b)
        return *quotients, a * b + 200, a**b, a << b, a.byte() == 257, (a.float() * 2).byte()

    agree(f, *pairs([1, -1, 2, -3, 7, 8, 127, -127], torch.int8))


def test_a_number_is_rounded_to_16_bits_only_where_eager_rounds_it():
    def f(x, scalar):
        return x + 0.37, x * 0.37, x / scalar, scalar * x, x % 0.37, x * 0 + 0.37 == scalar

    agree(f, torch.randn(64).bfloat16(), torch.tensor(0.37, dtype=torch.float64), **EXACTLY)


def test_ties_and_nan_give_eagers_indices():
    def f(x):
        pooled = functional.max_pool1d(x, 3, 1, 1, return_indices=True)
        return *pooled, *x.max(1), *x.cummin(1), *x.median(1), *x.sort(descending=True, stable=True)

    rows = [[1, math.nan, 3, math.nan, 3], [2, 2, -math.inf, 5, 5], [-math.inf] * 5]
    agree(f, torch.tensor(rows), **EXACTLY)


def test_an_index_counts_from_the_end_or_fails_as_in_eager():
    def f(x, at):
        return x.index_fill(1, at[0], 7), x.gather(1, at[1:2]), functional.embedding(at[2], x)

    x, run = torch.randn(3, 4), compiled(f)
    for at, error in (
        ([0, -1, 0], RuntimeError),
        ([0, 0, -1], IndexError),
        ([4, 0, 0], IndexError),
    ):
        for function in (f, run):
            with pytest.raises(error):
                function(x, torch.tensor(at)[:, None])
    agree(f, x, torch.tensor([[-1], [3], [2]]))


def test_a_number_that_does_not_fit_is_left_to_pytorchs_error():
    clamp = torch.compile(lambda x: x.clamp(max=300), backend="uopc")
    with pytest.warns(UserWarning, match="clamp"), pytest.raises(RuntimeError, match="overflow"):
        clamp(torch.tensor([100], dtype=torch.uint8))


def test_writes_through_a_mask_need_no_count():
    def f(x, mask, rows):
        written = x.index_put((mask,), rows[:2]) + x.index_put((mask,), rows[0], accumulate=True)
        return written, x.masked_scatter(mask[:, None], rows)

    x, rows = torch.randn(4, 3), torch.randn(3, 3)
    agree(f, x, torch.tensor([False, True, False, True]), rows)
    with pytest.raises(RuntimeError, match="count"):
        compiled(f)(x, torch.tensor([True, True, False, True]), rows)


def test_attention_shares_heads_and_gives_zeros_to_a_query_that_sees_nothing():
    def f(q, k, v, mask):
        return (functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),)

    q, k, v = (torch.randn(2, heads, 5, 8, requires_grad=True) for heads in (4, 2, 2))
    agree(f, q, k, v, torch.ones(5, 5, dtype=torch.bool).tril(-1))


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_encoder_layer_is_taken_apart(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, norm_first=norm_first).eval()

    def f(x, hidden):
        return layer(x, src_key_padding_mask=hidden), layer.self_attn(x, x, x, hidden)

    with torch.no_grad():
        agree(f, torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]]))


def test_grouped_products_take_groups_of_any_size():
    def f(x, matrices, ends):
        return (torch._grouped_mm(x, matrices, ends),)

    x, matrices = (
        torch.randint(-2, 3, shape).bfloat16().requires_grad_() for shape in ((40, 8), (4, 8, 16))
    )
    for ends in ([0, 33, 33, 40], [9, 10, 31, 40]):
        agree(f, x, matrices, torch.tensor(ends, dtype=torch.int32))


def test_a_window_larger_than_its_input_costs_only_the_input():
    runs = []
    with Changes(watcher=runs.append):
        agree(nn.AvgPool2d(1000, ceil_mode=True), torch.randn(2, 3, 4, 4))
    assert sum(kernel.flops for run in runs for kernel in run.program.kernels) < 1000


def test_random_operators_have_their_distributions_and_streams_of_their_own():
    def f(x):
        drawn = torch.rand_like(x), torch.rand_like(x), x.clone().normal_(3, 2), x.bernoulli()
        return torch.stack([*drawn, torch.randint_like(x, 2, 5), functional.dropout(x, 0.75)])

    drawn = compiled(f)(torch.full((40_000,), 0.25))
    means, variances = [0.5, 0.5, 3, 0.25, 3, 0.25], [1 / 12, 1 / 12, 4, 3 / 16, 2 / 3, 3 / 16]
    torch.testing.assert_close(drawn.mean(1), torch.tensor(means), rtol=0.04, atol=0)
    torch.testing.assert_close(drawn.var(1), torch.tensor(variances), rtol=0.04, atol=0)
    torch.testing.assert_close(drawn.corrcoef(), torch.eye(6), rtol=0, atol=0.03)
