"""Optimizers, clipping and schedules, against their formulas in NumPy."""

import math

import numpy as np
import pytest

from uopc import nn
from uopc.tensor import Tensor, dtypes, jit

each_way = pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["plain", "jit"])
START = np.array([1.0, -2.0, 0.5])


def parameter(dtype=dtypes.f32):
    return Tensor(START, dtype, requires_grad=True)


def stepper(opt, wrap=lambda f: f):
    """Each call takes a step on the sum of the cubes of the parameters."""

    @wrap
    def step():
        opt.zero_grad()
        sum((p * p * p).sum() for p in opt.params).backward()
        opt.step()

    return step


def adamw(rates, b1=0.9, b2=0.999, eps=1e-8, wd=0.0):
    p, m, v = START, 0, 0
    for t, lr in enumerate(rates, 1):
        g = 3 * p**2
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
        p = p * (1 - lr * wd) - lr * m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps)
    return p


@each_way
@pytest.mark.parametrize(("momentum", "wd"), [(0, 0), (0.9, 0.1)])
def test_sgd_follows_its_formula(wrap, momentum, wd):
    opt = nn.SGD([parameter()], 0.01, momentum, wd)
    step, p, v = stepper(opt, wrap), START, 0
    for _ in range(5):
        step()
        gradient = 3 * p**2
        v = momentum * v + gradient + wd * p
        p = p - 0.01 * v
    np.testing.assert_allclose(opt.params[0].numpy(), p, rtol=1e-6)
    np.testing.assert_allclose(opt.params[0].grad.numpy(), gradient, rtol=1e-6)


@each_way
def test_adamw_follows_its_formula_in_each_group(wrap):
    first, second = parameter(), parameter(dtypes.f64)
    own = {"b1": 0.5, "b2": 0.9, "eps": 0.1, "wd": 0.0}
    opt = nn.AdamW([{"params": [first]}, {"params": [second], "lr": 0.2, **own}], 0.1, wd=0.3)
    step = stepper(opt, wrap)
    for count in range(5):
        if count == 3:
            opt.param_groups[1]["lr"] = 0.05
        step()
    np.testing.assert_allclose(first.numpy(), adamw([0.1] * 5, wd=0.3), rtol=1e-5)
    np.testing.assert_allclose(second.numpy(), adamw([0.2] * 3 + [0.05] * 2, **own), rtol=1e-12)


def test_16_bit_parameters_have_f32_state():
    p = Tensor([1.0], dtypes.f16, requires_grad=True)
    opt = nn.AdamW([p], lr=0.25)
    (p * 1e-4).sum().backward()
    opt.step()
    assert (p.dtype, p.item()) == (dtypes.f16, 0.75)


def test_a_rate_can_be_an_argument_of_a_jitted_step():
    opt = nn.AdamW([parameter()])
    plain = stepper(opt)

    @jit
    def step(lr):
        opt.lr = lr
        plain()

    for lr in (rates := [0.1, 0.2, 0.1, 0.3]):
        step(lr)
        assert opt.lr == lr
    np.testing.assert_allclose(opt.params[0].numpy(), adamw(rates), rtol=1e-5)


def test_any_float_tensor_becomes_a_parameter_and_one_without_a_gradient_stays():
    plain, derived, idle = Tensor([1.0]), parameter() * 2, parameter()
    opt = nn.SGD([plain, derived, idle, plain], lr=1.0, wd=0.5)
    (plain.sum() + derived.sum()).backward()
    opt.step()
    assert [p.tolist() for p in opt.params] == [[-0.5], [0, -3, -0.5], START.tolist()]


@each_way
def test_a_failed_step_changes_nothing(wrap):
    layer = nn.Linear(2, 2)
    opt = nn.AdamW(nn.parameters(layer))

    @wrap
    def step(label):
        opt.zero_grad()
        layer(Tensor([[1.0, 2.0]])).cross_entropy(label).backward()
        opt.step()

    def state():
        return [x.tolist() for x in (*opt.params, *opt.state_dict().values())]

    step(Tensor([0]))
    before = state()
    with pytest.raises(IndexError, match="label"):
        step(Tensor([2]))
    assert state() == before
    step(Tensor([1]))
    assert state() != before


@each_way
@pytest.mark.parametrize(("limit", "want"), [(1.0, [-0.6, -0.8]), (10.0, [-3, -4])])
def test_clipping_bounds_the_joint_norm(wrap, limit, want):
    a, b = Tensor(0.0), Tensor(0.0)
    opt = nn.SGD([a, b], lr=1.0)

    @wrap
    def step():
        (3 * a + 4 * b).backward()
        norm = nn.clip_grad_norm_(opt.params, limit)
        opt.step(norm)
        return norm

    assert step().item() == 5
    assert [a.item(), b.item()] == pytest.approx(want)


@pytest.mark.parametrize(
    ("make", "want"),
    [
        (lambda opt: nn.StepLR(opt, 2, 0.5), [1, 1, 0.5, 0.5]),
        (lambda opt: nn.CosineAnnealingLR(opt, 3), [1, 0.75, 0.25, 0]),
        (lambda opt: nn.LambdaLR(opt, lambda steps: min(1, steps / 2)), [0, 0.5, 1, 1]),
    ],
)
def test_a_schedule_scales_each_group(make, want):
    opt = nn.SGD([{"params": parameter()}, {"params": parameter(), "lr": 4.0}], lr=2.0)
    schedule = make(opt)
    for factor in want:
        assert [group["lr"] for group in opt.param_groups] == pytest.approx(
            [2 * factor, 4 * factor]
        )
        schedule.step()
    with pytest.raises(RuntimeError, match="step it outside"):
        jit(schedule.step)()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda p: nn.SGD([]), "no parameters"),
        (nn.SGD, "a list of tensors"),
        (lambda p: nn.SGD([1.0]), "expected tensors, got a float"),
        (lambda p: nn.SGD([Tensor([1])]), "only floats"),
        (lambda p: nn.SGD([p], lr=math.nan), "lr must be at least 0"),
        (lambda p: nn.AdamW([p], b2=1), "b2 must be at least 0 and below 1"),
        (lambda p: nn.AdamW([{"params": [p], "weight_decay": 0}]), "use wd"),
        (lambda p: nn.AdamW([{"params": [p]}, {"params": [p]}]), "more than one group"),
        (lambda p: nn.SGD([p]).step(), r"call backward\(\) first"),
        (lambda p: nn.SGD([p]).param_groups[0].__setitem__("momentum", 0.9), "start with a mom"),
        (lambda p: nn.AdamW([p]).load_state_dict(nn.SGD([p]).state_dict()), "does not fit"),
    ],
)
def test_a_mistake_is_named(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse(parameter())
