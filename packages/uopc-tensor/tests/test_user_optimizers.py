"""Subclasses of `nn.Optimizer`, written with public names only."""

import numpy as np
import pytest
from jit_checks import counted

from uopc import nn
from uopc.tensor import Tensor, dtypes, jit

each_way = pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["plain", "jit"])


class Lion(nn.Optimizer):
    kept = ("mean",)

    def __init__(self, params, lr=0.25, b1=0.9, b2=0.99):
        super().__init__(params, lr=lr, b1=b1, b2=b2)

    def rule(self, group, param, grad, mean):
        direction = (group.b1 * mean + (1 - group.b1) * grad).sign()
        return param - group.lr * direction, group.b2 * mean + (1 - group.b2) * grad


class Ruled(nn.Optimizer):
    def __init__(self, params, function):
        super().__init__(params, lr=1.0)
        self.function = function

    def rule(self, group, param, grad):
        return self.function(group, param, grad)


def parameter(dtype=dtypes.f32):
    return Tensor([1.0, -2.0], dtype, requires_grad=True)


def stepper(opt):
    def step():
        opt.zero_grad()
        sum((x * x).sum() for x in opt.params if x.requires_grad).backward()
        opt.step()

    return step


def test_lion_is_replayed_under_a_schedule(compiles):
    opt = Lion([parameter()])
    (step, traces), schedule = counted(stepper(opt)), nn.StepLR(opt, 1, 0.5)
    param, mean = np.array([1.0, -2.0]), 0
    for count in range(5):
        step()
        schedule.step()
        direction, mean = np.sign(0.9 * mean + 0.2 * param), 0.99 * mean + 0.02 * param
        param -= 0.25 * 0.5**count * direction
    assert opt.params[0].tolist() == param.tolist()
    np.testing.assert_allclose(opt.state_dict()["lion.mean.#0"].numpy(), mean, rtol=1e-5)
    assert (len(traces), len(compiles)) == (1, 1)


@each_way
def test_a_resumed_run_is_the_unbroken_one(wrap, tmp_path):
    def run(before, steps, after):
        model = {"w": parameter(dtypes.bf16)}
        opt = Lion(nn.parameters(model), lr=0.75)
        step, schedule = wrap(stepper(opt)), nn.StepLR(opt, 2, 0.5)
        if before:
            nn.load_checkpoint(tmp_path / before, model, optimizer=opt, schedule=schedule)
        for _ in range(steps):
            step()
            schedule.step()
        nn.save_checkpoint(tmp_path / after, model, optimizer=opt, schedule=schedule)
        return {name: x.tolist() for name, x in (model | opt.state_dict()).items()}

    run(None, 3, "half")
    resumed = run("half", 3, "resumed")
    assert resumed == run(None, 6, "whole") and resumed["lion.steps.0"] == [6]


@each_way
def test_each_parameter_counts_its_own_steps(wrap):
    first, second = parameter(), parameter()
    step = wrap(stepper(Ruled([first, second], lambda group, x, _: x * 0 + group.steps)))
    for second.requires_grad in (False, False, True):
        step()
    assert (first.tolist(), second.tolist()) == ([3, 3], [1, 1])


@each_way
def test_a_rule_follows_python_state_and_may_write_to_its_arguments(wrap):
    state = {}

    def function(group, param, grad):
        param += state["shift"]
        return param

    opt = Ruled([parameter()], function)
    step = wrap(stepper(opt))
    for state["shift"] in (1.0, 1.0, 3.0):
        step()
    assert opt.params[0].tolist() == [6, 3] and opt.params[0].is_leaf


@pytest.mark.parametrize(
    ("function", "error", "cause"),
    [
        (lambda _, x, g: (x, g), TypeError, r"expected the new tensors \(param\), got \(Tensor, T"),
        (lambda _, x, g: None, TypeError, r"expected the new tensors \(param\), got \(NoneType"),
        (lambda _, x, g: x.sum(), ValueError, r"the new param must have the shape \(2,\), got"),
    ],
)
def test_a_bad_rule_is_named_and_changes_nothing(function, error, cause):
    opt = Ruled([parameter()], function)
    with pytest.raises(error, match=f"Ruled.rule: {cause}"):
        stepper(opt)()
    assert (opt.params[0].tolist(), opt.state_dict()["ruled.steps.0"].tolist()) == ([1, -2], [0])


@pytest.mark.parametrize(
    ("kept", "defaults", "cause"),
    [
        ((), {}, "needs the hyperparameter lr"),
        ((), {"lr": 1, "steps": 1}, "'steps' is taken"),
        ("mean", {"lr": 1}, "kept must be a tuple"),
        (("value",), {"lr": 1}, "kept must be a tuple"),
        (("mean", "mean"), {"lr": 1}, "kept must be a tuple"),
    ],
)
def test_names_that_would_clash_are_refused(kept, defaults, cause):
    with pytest.raises(TypeError, match=f"Mine: .*{cause}"):
        type("Mine", (nn.Optimizer,), {"kept": kept})([parameter()], **defaults)


def test_a_rule_is_neither_missed_nor_ignored():
    with pytest.raises(NotImplementedError, match="needs a rule"):
        stepper(nn.Optimizer([parameter()], lr=1))()
    with pytest.raises(TypeError, match=r"derive it from nn\.Optimizer"):
        type("Mine", (nn.SGD,), {"rule": Lion.rule})([parameter()])
