"""Small programs of the kinds that tensor compilers get wrong, at both levels of tuning."""

import gc
import itertools
import pickle
from math import inf, nan

import numpy as np
import pytest

from uopc.tensor import Tensor, dtypes, jit, settings


@pytest.fixture(autouse=True, params=[0, 1], ids=["plain", "tuned"])
def level(request):
    with settings(opt=request.param):
        yield


def parameter(data):
    return Tensor(data, requires_grad=True)


def close(got, want, rtol=1e-5, atol=0):
    assert np.shape(got) == np.shape(want)
    np.testing.assert_allclose(np.asarray(got), want, rtol=rtol, atol=atol)


def test_equal_parameters_stay_two_parameters():
    a, b = Tensor.ones(2), Tensor.ones(2)
    a.requires_grad = b.requires_grad = True
    (2 * a + 3 * b).sum().backward([a, b])
    assert (a.grad.tolist(), b.grad.tolist()) == ([2, 2], [3, 3])


def test_equal_intermediates_have_their_own_gradients():
    x = parameter([1.0, 2.0])
    u, v = x * 2, x * 2
    (u + 3 * v).sum().backward([u, v])
    assert (u.grad.tolist(), v.grad.tolist()) == ([1, 1], [3, 3])


def test_looking_at_an_intermediate_keeps_its_gradient():
    x = parameter([1.0, 2.0])
    h = x * x
    h.numpy()
    (h + x).sum().backward([x])
    assert x.grad.tolist() == [3, 5]


def test_looking_at_the_loss_keeps_its_gradient():
    x = parameter([1.0, 2.0])
    loss = (x * x).sum()
    loss.item()
    loss.backward([x])
    assert x.grad.tolist() == [2, 4]


@pytest.mark.parametrize("look", [False, True])
def test_a_loss_from_before_an_assign_is_refused(look):
    w = parameter([1.0, 2.0])
    loss = (w * w).sum()
    if look:
        loss.item()
    w.assign(Tensor([5.0, 5.0])).realize()
    with pytest.raises(RuntimeError, match="before a parameter was assigned"):
        loss.backward([w])
    assert loss.item() == 5


def test_gradients_accumulate():
    x = parameter([1.0, 2.0])
    for _ in range(2):
        (x * x).sum().backward([x])
    assert x.grad.tolist() == [4, 8]


def test_the_slope_of_gelu_far_out():
    x = parameter([-12.0, 12.0])
    x.gelu().sum().backward([x])
    close(x.grad, [0, 1], rtol=0, atol=1e-6)


def test_tied_maxima_share_the_gradient():
    x = parameter([3.0, 3.0, 1.0])
    x.max().backward([x])
    assert x.grad.tolist() == [0.5, 0.5, 0]


def test_an_assign_changes_no_earlier_expression():
    x = Tensor([1.0, 2.0]).realize()
    y = x * 2
    x.assign(x + 10).realize()
    assert (y.tolist(), x.tolist()) == ([2, 4], [11, 12])


def test_assigning_a_transpose_of_itself():
    x = Tensor([[1.0, 2.0], [3.0, 4.0]]).realize()
    x.assign(x.T + 0.5).realize()
    assert x.tolist() == [[1.5, 3.5], [2.5, 4.5]]


def test_the_array_is_copied():
    array = np.ones(3, "f")
    y = Tensor(array) * 2
    array[:] = 7
    assert y.tolist() == [2, 2, 2]


def test_a_pickle_outlives_its_tensor():
    blob = pickle.dumps(Tensor([1.0, 2.0]))
    gc.collect(0)
    assert pickle.loads(blob).tolist() == [1, 2]


def test_replayed_outputs_are_fresh():
    f = jit(lambda x: x * 3)
    outputs = [f(Tensor([float(i)]).realize()) for i in range(5)]
    assert [output.item() for output in outputs] == [0, 3, 6, 9, 12]


def test_a_replay_follows_a_python_argument():
    f = jit(lambda x, s: x * s)
    assert [f(Tensor([1.0]).realize(), float(s)).item() for s in range(2, 7)] == [2, 3, 4, 5, 6]


def test_branching_on_a_value_in_a_trace_is_refused():
    f = jit(lambda x: x * 2 if x.item() > 0 else x * 5)
    with pytest.raises(RuntimeError, match="read during a trace"):
        f(Tensor([1.0]))


def test_a_number_over_itself_is_one():
    v = [41.0, 47.0, 55.0]
    assert (Tensor(v) / Tensor(v)).cast(dtypes.i32).tolist() == [1, 1, 1]


def test_tanh_near_zero():
    close(Tensor([1e-8, 1e-5]).tanh(), [1e-8, 1e-5])


def test_exp_near_overflow():
    close(Tensor([70.0, 80.0, 88.0]).exp(), [2.5154387e30, 5.5406224e34, 1.6516363e38], 5e-7)


def test_softmax_of_huge_scores():
    assert (Tensor([1.1, 2.3, 3.7]) * 1e10).softmax().tolist() == [0, 0, 1]


def test_sums_of_floats_are_not_regrouped():
    assert ((Tensor([1.5]) + 1e8) - 1e8).tolist() == [0]


def test_a_long_sum_is_blocked():
    close(Tensor(np.full((2**19, 2), 0.1, "f")).sum(0), [52428.8, 52428.8], 1e-4)


def test_so_is_the_gradient_of_a_row_that_is_read_very_often():
    table = parameter([[1.0, 1.0], [2.0, 2.0]])
    (table[Tensor(np.zeros(2**19, "i"))] * 0.1).sum().backward()
    close(table.grad, [[52428.8, 52428.8], [0, 0]])


def test_nan_wins_a_maximum_from_any_place():
    rows = [nan, 1.0, 2.0], [1.0, nan, 2.0], [1.0, 2.0, nan]
    close([Tensor(row).max().item() for row in rows], [nan] * 3)


def test_nan_passes_through_relu():
    close(Tensor([nan, -1.0]).relu(), [nan, 0])


def test_flip_moves_an_infinity():
    assert Tensor([1.0, 2.0, -inf]).flip(0).tolist() == [-inf, 2, 1]


def test_cross_entropy_with_a_masked_class():
    close(Tensor([[0.0, -inf, 0.0]]).cross_entropy(Tensor([0])), 0.6931472)


def test_logsumexp_of_a_masked_row():
    close(Tensor([[0.0, 0.0], [-inf, -inf]]).logsumexp(1), [0.6931472, -inf])


def test_softmax_of_a_masked_row():
    close(Tensor([[0.0, -inf], [-inf, -inf]]).softmax(), [[1, 0], [nan, nan]])


def test_booleans_are_counted():
    assert Tensor([1, 2, 3]).eq(Tensor([1, 2, 3])).sum().item() == 3


def test_integers_meet_floats_as_floats():
    assert (Tensor([1, 2]) - 0.5).tolist() == [0.5, 1.5]
    assert (Tensor([1, 2]) / 2).tolist() == [0.5, 1]
    assert (Tensor([1, 2]) + Tensor([0.5, 0.5])).tolist() == [1.5, 2.5]


def test_integers_are_as_wide_as_they_were_given():
    assert Tensor(np.array([2**40 + 5])).tolist() == [2**40 + 5]
    for x in (Tensor(np.array([50_000, 100_000])), Tensor.arange(50_000, 100_001, 50_000)):
        assert (x * x).sum().item() == 12_500_000_000
    made = Tensor([1]), Tensor.full((1,), 1), Tensor.randint(5, (1,)), Tensor.randperm(2)
    assert {x.dtype for x in (*made, Tensor([True]) + 1, Tensor([True]) ** 2)} == {dtypes.i64}


def test_integers_are_summed_in_i64():
    assert Tensor([2**31 - 1, 2**31 - 1], dtypes.i32).sum().item() == 2**32 - 2


def test_integer_division_by_zero_is_an_error():
    with pytest.raises(ZeroDivisionError, match="division by zero"):
        (Tensor([7], dtypes.i32) // Tensor([0], dtypes.i32)).tolist()


def test_integer_division_floors():
    x, y = Tensor([-7, 7]), Tensor([2, -2])
    assert ((x // y).tolist(), (x % y).tolist()) == ([-4, -4], [1, -1])


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(IndexError, match="4"):
        Tensor([1.0, 2.0, 3.0])[4]


def test_iteration_ends():
    assert len(list(itertools.islice(Tensor([1.0, 2.0, 3.0]), 10))) == 3


def test_a_product_does_not_broadcast_its_inner_axis():
    with pytest.raises(ValueError, match=r"matmul.*\(2, 1\).*\(3, 2\)"):
        Tensor.ones(2, 1) @ Tensor.ones(3, 2)


def test_a_label_out_of_range_is_an_error():
    with pytest.raises(IndexError, match="label"):
        Tensor([[1.0, 2.0]]).cross_entropy(Tensor([2])).item()


def test_comparisons_give_their_elements():
    assert bool(Tensor(3.0) < 1) is False
    assert (Tensor([1, 2]) == Tensor([1, 5])).tolist() == [True, False]


def test_empty_tensors_work_as_in_numpy():
    assert Tensor([5.0, 6.0, 7.0])[1:1].sum().item() == 0
    assert (Tensor(np.zeros((0, 3), "f")) + 1).numpy().shape == (0, 3)
    with pytest.raises(ValueError, match=r"max.*empty"):
        Tensor([5.0, 6.0])[:0].max()


def test_a_tail_adds_nothing_to_a_maximum():
    maxima = [Tensor(-np.arange(1, n + 1, dtype="f")).max().item() for n in (1, 7, 9, 17, 33)]
    assert maxima == [-1] * 5


def test_padding_never_wins_a_pool():
    pooled = (Tensor.ones(1, 1, 2, 2) * -3).max_pool2d(2, padding=1)
    assert pooled.tolist() == [[[[-3, -3], [-3, -3]]]]


def test_a_chain_of_views():
    x = Tensor(np.arange(12)).reshape(3, 4).T.reshape(2, 6).flip(1).reshape(4, 3)
    assert x[1:3].T.reshape(-1).tolist() == [8, 11, 4, 7, 0, 3]


def test_a_long_chain_of_operations():
    x = Tensor([0.0])
    for _ in range(1200):
        x = x * 1.0 + 1
    assert x.tolist() == [1200]


def test_a_flip_beyond_sixteen_bits():
    assert Tensor(np.arange(40000, dtype="f")).flip(0)[-2:].tolist() == [1, 0]


def test_a_cat_of_many_tensors():
    assert Tensor.cat([Tensor([float(i)]) for i in range(1500)]).tolist() == list(range(1500))
