"""Random keys select and assign what they do in NumPy."""

import numpy as np
import pytest

from uopc.tensor import Tensor, dtypes, jit, plan

SHAPES = [(3, 4, 5), (11, 2), (2, 13, 1, 3), (7,), (3, 0, 2), ()]


def random_item(random, length, array_shape):
    kind = random.integers(5) if length else 0
    if kind < 2:
        start, stop = (None if random.random() < 0.3 else random.integers(-6, 9) for _ in range(2))
        return slice(start, stop, random.choice([None, 1, 2, 3, -1, -2]))
    if kind == 2:
        return int(random.integers(-length, length))
    if kind == 3 or array_shape is None:
        return random.integers(-length, length, array_shape or (1,))
    return random.integers(-length, length, array_shape[-1:]).tolist()


def random_key(random, shape):
    array_shape = [(2,), (2, 3), None][random.integers(3)]
    key = [random_item(random, length, array_shape) for length in shape]
    if array_shape is None and shape and random.random() < 0.5:
        axis = random.integers(len(shape))
        key[axis] = random.random(shape[axis]) < 0.6
    start, stop = sorted(random.integers(len(shape) + 1, size=2))
    if random.random() < 0.5:
        key[start:stop] = [...]
    if random.random() < 0.4:
        key.insert(random.integers(len(key) + 1), None)
    return tuple(key)


@pytest.mark.parametrize("seed", range(2))
def test_random_keys_agree_with_numpy(seed):
    random, cases = np.random.default_rng(seed), []
    for shape in SHAPES * 10:
        array, key = random.random(shape, np.float32), random_key(random, shape)
        x, changed = Tensor(array), array.copy()
        cases.append((key, x[key], array[key]))
        value = random.random(array[key].shape[random.integers(2) :], np.float32)
        x[key], changed[key] = value, value
        cases.append((key, x, changed))
    Tensor.realize_all(*[got for _, got, _ in cases])
    for key, got, want in cases:
        assert got.shape == want.shape, key
        np.testing.assert_array_equal(got.numpy(), want, err_msg=str(key))


def test_moving_data_keeps_every_bit():
    array = np.float32([np.inf, -0.0, np.nan, -np.inf, 1.0])
    x, written = Tensor(array), Tensor.ones(9)
    written[::2] = x
    pairs = [
        (x[::-2], array[::-2]),
        (x[[1, 2, 0]], array[[1, 2, 0]]),
        (written[::2], array),
        (x.pad([(1, 1)], 7.0), np.pad(array, 1, constant_values=7)),
        (Tensor.cat([x, x]), np.tile(array, 2)),
        (Tensor.stack([x, x, x]), np.stack([array] * 3)),
        (x.expand(5, 5).tril(), np.tril(np.tile(array, (5, 1)))),
        (Tensor([1, 0]).embedding(x[:, None]), array[[1, 0], None]),
        (x.sort().values, np.sort(array)),
    ]
    Tensor.realize_all(*[got for got, _ in pairs])
    for got, want in pairs:
        assert got.numpy().tobytes() == want.tobytes()


def test_assignment_passes_gradients_to_what_remains():
    x, v = Tensor([1.0, 2.0, 3.0, 4.0], requires_grad=True), Tensor([5.0, 6.0], requires_grad=True)
    y = x * 2
    y[[3, 3]] = v
    y[:1] += v[0]
    (y * y).sum().backward()
    assert (y.tolist(), x.grad.tolist(), v.grad.tolist()) == (
        [7, 4, 6, 6],
        [28, 16, 24, 0],
        [14, 12],
    )


def test_a_selection_is_no_alias():
    x = Tensor([1, 2, 3])
    before = x[:2]
    x[0] = 9
    before += Tensor([0, 5])
    assert (x.tolist(), before.tolist()) == ([9, 2, 3], [1, 7])


def test_filling_by_a_mask_works_under_jit():
    @jit
    def keep_top_two(logits):
        logits = logits * 1
        logits[logits < logits.topk(2).values[:, [-1]]] = -np.inf
        return logits

    assert keep_top_two(Tensor([[1.0, 3.0, 2.0]])).tolist() == [[-np.inf, 3, 2]]
    assert keep_top_two(Tensor([[5.0, 3.0, 4.0]])).tolist() == [[5, -np.inf, 4]]


def test_the_batches_of_a_data_set_share_a_plan():
    array = np.arange(300, dtype=np.float32).reshape(100, 3)
    data, plans = Tensor(array), []
    for start in range(0, 100, 10):
        total = data[start : start + 10].sum()
        plans.append(plan(total))
        assert total.item() == array[start : start + 10].sum()
    assert all(later is plans[2] for later in plans[3:])


def test_a_tensor_of_over_two_billion_elements_indexes_correctly():
    x = Tensor.arange(2**31 + 9, dtype=dtypes.i64)
    picks = [x[-1], x[2**31 + 1 :: 4], x[Tensor([2**31 + 2, -3], dtypes.i64)]]
    assert [(pick - 2**31).tolist() for pick in picks] == [8, [1, 5], [2, 6]]


def test_iteration_gives_the_rows():
    assert [row.tolist() for row in Tensor([[1, 2], [3, 4]])] == [[1, 2], [3, 4]]
