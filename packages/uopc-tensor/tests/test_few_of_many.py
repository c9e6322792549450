"""Work on a few elements of many costs what those do: `topk`, and the update of an embedding."""

import numpy as np
import pytest

from uopc import nn
from uopc.ir import dtypes
from uopc.tensor import Tensor, jit, plan
from uopc.tensor.autograd import listed
from uopc.tensor.plans.plan import Plan


@pytest.mark.parametrize("seed", range(4))
def test_topk_of_long_rows_is_the_start_of_a_stable_sort(seed):
    random = np.random.default_rng(seed)
    length, k, largest = int(random.integers(300, 9000)), int(random.integers(2, 70)), seed % 2
    x = random.integers(-3, 3 + length // 2 * (seed > 1), (3, length)).astype("f")
    x[0, random.integers(length, size=k)] = random.choice([np.nan, np.inf, -np.inf, -0.0], k)
    x[1] = -np.inf if largest else np.nan  # These tie with what fills the last group.
    keys = np.where(np.isnan(x), 2e9, x.astype("d").clip(-1e9, 1e9))
    expected = np.argsort(-keys if largest else keys, kind="stable")[:, :k]
    values, indices = Tensor(x).topk(k, largest=largest)
    np.testing.assert_array_equal(indices.numpy(), expected)
    np.testing.assert_array_equal(values.numpy(), np.take_along_axis(x, expected, 1))


def test_topk_of_a_vocabulary_stores_little_and_routing_is_one_kernel():
    assert plan(*Tensor.zeros(150_001).realize().topk(50)).arena_bytes < 150_001 // 4
    assert len(plan(*Tensor.zeros(512, 8).realize().topk(2)).kernels) == 1


READS = {
    "embedding": lambda table, i: i.embedding(table, padding_idx=3),
    "twice": lambda table, i: table[i] * table.index_select(0, i[:1]),
}


def trained(read, dtype, count):
    """The table and its last gradient after three steps, with weight decay in the last."""
    random = np.random.default_rng(0)
    table = Tensor(random.standard_normal((4096, 64), "f"), dtype, requires_grad=True)
    optimizer = nn.SGD([table], lr=0.5)

    @jit
    def step(i):
        optimizer.zero_grad()
        read(table, i).square().sum().backward()
        optimizer.step()

    for wd in (0, 0, 0.25):
        optimizer.wd = wd
        step(Tensor(random.integers(0, 40, count) ** 2 % 4096 + 3))
    return table.numpy(), table.grad.numpy()


@pytest.mark.parametrize(
    "name, dtype, count", [("embedding", dtypes.f16, 30), ("twice", dtypes.f32, 300)]
)
def test_updating_rows_gives_what_updating_the_table_does(monkeypatch, name, dtype, count):
    def read(table, i):
        return READS[name](table, i) / 16

    by_rows = trained(read, dtype, count)
    monkeypatch.setattr(listed, "_MIN_ELEMENTS", 1 << 40)
    for got, wanted in zip(by_rows, trained(lambda *x: read(*x) * 1, dtype, count), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


def test_a_step_of_plain_sgd_touches_no_other_rows(monkeypatch):
    table = Tensor(np.ones((50_000, 16), "f"), requires_grad=True)
    optimizer, plans, run = nn.SGD([table], lr=0.5), [], Plan._run
    monkeypatch.setattr(Plan, "_run", lambda *given: (plans.append(given[0]), run(*given))[1])
    Tensor([7, 7, 49_999]).embedding(table).sum().backward()
    optimizer.step()
    (step,) = plans
    large = [x for x in step._build.program.outputs if x.layout.size > 1000]
    assert [x.reuses is not None for x in large] == [True] and step.arena_bytes < 4000
    assert sum(kernel.operations for kernel in step.kernels) < 10_000
    assert table.numpy()[[6, 7, -1], 0].tolist() == [1, 0, 0.5]
    assert table.grad.numpy()[[6, 7, -1], 0].tolist() == [0, 2, 1]


def test_a_listed_gradient_is_like_any_other():
    table, i = Tensor(np.ones((50_000, 16), "f"), requires_grad=True), Tensor([5, 5, 9])
    (table[i] ** 3).sum().backward()
    first, table.grad = table.grad, None
    first.sum().backward()  # The second derivative
    assert table.grad[:10, 0].tolist()[5::4] == [12, 6]
    table[i].sum().backward()
    assert table.grad[:10, 0].tolist()[5::4] == [14, 7]
    table.grad = None
    table[i].sum().backward()
    table.grad[0] = 4
    nn.SGD([table], lr=1).step()
    assert table.numpy()[[0, 5, 9], 0].tolist() == [-3, -1, 0]


def test_a_loaded_weight_decay_reaches_every_row():
    table = Tensor(np.ones((50_000, 16), "f"), requires_grad=True)
    optimizer = nn.SGD([table], lr=1)
    optimizer.load_state_dict(nn.SGD([table], lr=1, wd=0.5).state_dict())
    table[Tensor([1])].sum().backward()
    optimizer.step()
    assert table.numpy()[:2, 0].tolist() == [0.5, -0.5]
