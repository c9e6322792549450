"""When plans are compiled, what they hold, and what the debug setting says of them."""

import math
import re
import weakref

import numpy as np
import pytest

import uopc.lower
from uopc import nn
from uopc.examples.mnist import MLP
from uopc.tensor import Tensor, jit, plan, settings
from uopc.tensor.plans import cache


def ones(*shape):
    return Tensor(np.ones(shape, "f"))


def test_a_plan_serves_any_tensors_of_its_shapes(compiles):
    assert [(Tensor([x]) * Tensor([x]) + 1).item() for x in (2.0, 3.0, 4.0)] == [5, 10, 17]
    assert len(compiles) == 1


def test_one_tensor_twice_is_not_two_tensors():
    a, b = Tensor([5.0]), Tensor([3.0])
    assert [(x - y).item() for x, y in ((a, a), (a, b), (b, a), (b, b))] == [0, 2, -2, 0]


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("kind", [float, int])
def test_a_changing_number_costs_one_recompile(compiles, jitted, kind):
    def f(x, number):
        return x * number + 1

    f = jit(f) if jitted else f
    assert [f(Tensor([kind(2)]), kind(n)).item() for n in range(20)] == list(range(1, 41, 2))
    assert len(compiles) == 2


@pytest.mark.parametrize(
    ("ours", "numpy"),
    [
        (lambda x, k: x.var(correction=k), lambda x, k: x.var(ddof=k)),
        (lambda x, k: x.norm(k), np.linalg.norm),
        (lambda x, k: x.normalize(k, 0), lambda x, k: x / np.linalg.norm(x, k)),
    ],
)
def test_so_does_a_changing_setting_of_a_statistic(compiles, ours, numpy):
    x = np.float32([1, -2, 5])
    for number in (1.1, 1.2, 1.3, 1.4):
        np.testing.assert_allclose(ours(Tensor(x), number).numpy(), numpy(x, number), rtol=1e-6)
    assert len(compiles) == 2


def test_numbers_are_told_apart_by_their_bits(compiles):
    x = Tensor([1.0])
    assert all(math.isnan((x * float("nan")).item()) for _ in range(2)) and len(compiles) == 1
    assert [math.copysign(1, (-x * zero).item()) for zero in (0.0, -0.0, 0.0)] == [-1, 1, -1]


def test_a_number_rounds_the_same_as_a_constant_and_as_an_argument(compiles):
    x = Tensor(np.linspace(0.1, 9, 64))
    results = [(x / number + number).numpy().tobytes() for number in (0.3, 0.7, 0.3)]
    assert results[0] == results[2] and len(compiles) == 2


@pytest.mark.parametrize("jitted", [False, True])
def test_training_with_a_changing_rate_compiles_nothing_after_the_first_step(compiles, jitted):
    w = Tensor([0.0], requires_grad=True)
    opt = nn.SGD([w])

    def step():
        loss = (w * Tensor.uniform(1, low=1, high=1)).sum()
        opt.zero_grad()
        loss.backward(opt.params)
        opt.step(loss)

    step, snapshots = jit(step) if jitted else step, []
    for rate in range(100):
        opt.lr = rate
        step()
        snapshots += [w.detach()] * (rate % 3 == 0)
    assert (w.item(), snapshots[1].item(), len(compiles)) == (-4950, -6, 1)


def test_the_cache_is_bounded_and_holds_no_tensor(compiles, monkeypatch):
    monkeypatch.setattr(cache, "MAX_PLANS", 3)
    made = []
    for size in range(1, 7):
        x = ones(size)
        made += weakref.ref(plan(x + 1)), weakref.ref((x + 1).realize()._value.data)
        made.append(weakref.ref(x._value.data))
    del x
    alive = [reference() for reference in made if reference() is not None]
    assert alive == list(cache._PLANS.values()) and len(alive) == 3


def test_a_lowered_program_is_found_on_disk_unless_damaged(compiles, monkeypatch, tmp_path):
    lowered, original = [], uopc.lower.lower

    def run(**changes):
        cache.forget_plans()
        with settings(cache=tmp_path, **changes):
            assert (ones(2) * 3).tolist() == [3, 3]
        return len(lowered)

    monkeypatch.setattr(uopc.lower, "lower", lambda *a, **k: lowered.append(0) or original(*a, **k))
    assert [run(), run(), run(opt=0), run(opt=0)] == [1, 1, 2, 2]
    for path in tmp_path.rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:-1])
    assert [run(), run()] == [3, 3]


def test_plan_compiles_without_running():
    failing = Tensor([1]) // Tensor([0])
    made = plan(failing)
    assert made.kernels and all(k.src and k.flops >= 0 for k in made.kernels)
    assert plan(ones(2)).kernels == plan(ones(2).reshape(2, 1).detach()).kernels == ()


def test_an_elementwise_chain_is_one_kernel():
    x = ones(64, 32)
    assert [k.name for k in plan(((x + 1) * x).relu().exp().sqrt()).kernels] == ["e_64_32"]


@pytest.mark.parametrize(("opt", "count"), [(0, 3), (1, 1)])
def test_the_kernels_of_softmax(opt, count):
    with settings(opt=opt):
        assert len(plan(ones(64, 256).softmax()).kernels) == count


def test_a_chain_of_products_does_cubic_work_unless_forced_into_one_kernel():
    a, b, c = (ones(32, 32) for _ in range(3))
    made = plan(a @ b @ c)
    assert sum(k.flops for k in made.kernels) <= 5 * 32**3 and made.arena_bytes >= 4 * 32**2
    with settings(fuse_reduce=True):
        assert len(plan(a @ b @ c).kernels) == 1
        assert (a @ b @ c).numpy().min() == 32 * 32


def test_the_mlp_trains_in_one_plan_of_at_most_14_kernels(capsys):
    model = MLP()
    opt = nn.AdamW(nn.parameters(model))
    with settings(debug=1):
        loss = model(ones(128, 784)).cross_entropy(Tensor([0] * 128))
        loss.backward(opt.params)
        opt.step(loss)
        assert loss.item() > 0 and all(p.grad.numpy().any() for p in opt.params)
    (count,) = re.findall(r"(\d+) kernels?", capsys.readouterr().err)
    assert int(count) <= 14


def test_debug_says_why_it_compiled(compiles, capsys):
    def line(tensor, **changes):
        with settings(debug=1, **changes):
            tensor.realize()
        return capsys.readouterr().err

    assert re.fullmatch(r"uopc: 1 kernel, .* \(a new graph\), ran in .*s\n", line(ones(2) * 2))
    assert "1 kernel, cached, ran in" in line(ones(2) * 2)
    assert "the number 2 became 3" in line(ones(2) * 3)
    assert "an input was f32[2] and is now f32[3]" in line(ones(3) * 3)
    assert "the setting opt was 1 and is now 0" in line(ones(3) * 3, opt=0)
    line(ones(2, 2).sum(0))
    assert "an argument of " in line(ones(2, 2).sum(1))


@pytest.mark.parametrize("level", range(5))
def test_each_debug_level_adds_detail_and_changes_no_result(compiles, capsys, level):
    x = ones(4)
    with settings(debug=level):
        x.assign(x + 1).realize()
    output = capsys.readouterr()
    marks = ["ran in", "GFLOP/s", "warm", "void "]
    assert [mark in output.err for mark in marks] == [k < level for k in range(4)]
    assert (x.tolist(), output.out) == ([2] * 4, "")
