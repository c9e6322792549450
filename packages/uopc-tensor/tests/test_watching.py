"""The NaN check, the profile, and what a recompile or a new trace says."""

import itertools
import json
import math
import os
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest

from uopc import nn
from uopc.tensor import Tensor, dtypes, eval_mode, jit, no_grad, settings
from uopc.tensor.plans import cache


def complaint(function, *arguments):
    with settings(check_nan=True), pytest.raises(FloatingPointError) as caught:
        function(*arguments).realize()
    return str(caught.value)


@pytest.mark.parametrize("dtype", [dtypes.f32, dtypes.bf16])
@pytest.mark.parametrize("wrap", [jit, lambda function: function], ids=["jit", "plain"])
def test_the_first_operation_to_make_a_nan_is_named_with_its_line(wrap, dtype):
    def function(x):
        masked = (x > 0).where(x.sqrt(), 0)
        bad = x.log()
        return (masked + bad + (x / 2).sqrt()).sum()

    line = function.__code__.co_firstlineno + 2
    assert complaint(wrap(function), Tensor([1.0, -1.0], dtype)) == (
        f"check_nan: log made a NaN at {__file__}:{line}, `bad = x.log()`"
    )


def test_a_masked_nan_and_an_infinity_are_no_errors():
    x = Tensor([1.0, -1.0, 0.0])
    with settings(check_nan=True):
        assert (x >= 0).where(x.log(), 2).tolist() == [0, 2, -math.inf]


def test_an_empty_tensor_does_not_hinder_the_blame():
    assert "mean made a NaN" in complaint(lambda x: x[:0].mean(), Tensor([1.0]))


def test_a_gradient_is_blamed_on_its_forward_line_and_so_is_the_infinity_before_it():
    def function(x):
        square = x * x
        length = square.sum().sqrt()
        length.backward()
        return x.grad

    first, second = complaint(function, Tensor([0.0, 0.0], requires_grad=True)).split("; ")
    assert "the gradient of mul made a NaN" in first and first.endswith("`square = x * x`")
    assert "the gradient of sqrt made an infinity" in second and "`length = " in second


def test_a_nan_from_outside_is_told_apart():
    assert "already in a tensor of f32[1] that exp reads" in complaint(Tensor([math.nan]).exp)
    assert "already in a number that add" in complaint(lambda: Tensor([1.0]) + math.nan)
    assert "an input before it holds an infinity" in complaint(Tensor([math.inf]).sin)
    early = Tensor([-1.0]).sqrt()
    assert "sqrt made a NaN on a line that ran before" in complaint(lambda: early + 1)


@pytest.mark.parametrize("jitted", [False, True])
def test_a_step_that_would_make_a_nan_is_not_taken(jitted):
    weight, total = Tensor([1.0], requires_grad=True), Tensor([0.0])
    optimizer = nn.SGD([weight], lr=0.5, momentum=0.5)

    def step(x):
        loss = (weight * x.sqrt()).sum()
        optimizer.zero_grad()
        loss.backward()
        total.assign(total + x.sqrt())
        optimizer.step(loss)
        return loss

    step = jit(step) if jitted else step
    step(Tensor([1.0]))
    with settings(check_nan=True):
        step(Tensor([0.0]))
        assert "sqrt made a NaN" in complaint(step, Tensor([-1.0]))
        assert (weight.item(), total.item()) == (0.25, 1)
        step(Tensor([4.0]))
    assert (weight.item(), total.item()) == (-0.875, 3)


def test_a_profile_is_a_chrome_trace_after_every_run(tmp_path, monkeypatch):
    cache.forget_plans()
    path, x = tmp_path / "trace.json", Tensor([[1.0, 2.0]])
    path.write_text('[\n{"name": "an earlier profile"}\n]\n')
    os.utime(path, (0, 0))
    with settings(profile=path, opt=0):
        for runs in (1, 2):
            x.softmax().realize()
            events = json.loads(path.read_text())
            assert [e["cat"] for e in events] == ["compile"] + (["plan"] + ["kernel"] * 3) * runs
    x.exp().realize()
    assert json.loads(path.read_text()) == events
    compiled, run, *kernels = events[:5]
    assert compiled["args"] == {"reason": "a new graph"} and run["name"] == "3 kernels"
    assert all((event["ph"], event["pid"]) == ("X", os.getpid()) for event in events)
    edges = [compiled["ts"] + compiled["dur"], run["ts"]]
    edges += [at for e in kernels for at in (e["ts"], e["ts"] + e["dur"])]
    edges = [round(at, 2) for at in (*edges, run["ts"] + run["dur"])]
    assert all(a <= b + 0.011 for a, b in itertools.pairwise(edges))


def test_a_profile_holds_no_data(tmp_path):
    x, path = Tensor([1.0, 2.0, 3.0, 4.0, 5.0]), tmp_path / "trace.json"
    with settings(profile=path):
        for mean in (271.828, 314.159):
            (x.flip(0) - mean).realize()
    reasons = [event["args"].get("reason") for event in json.loads(path.read_text())]
    assert "a number changed, and is now a run-time argument" in reasons
    assert "271" not in str(reasons) and "314" not in str(reasons)


def test_a_profile_that_cannot_be_written_stops_the_run_before_it_starts(tmp_path):
    weight = Tensor([1.0], requires_grad=True)
    optimizer = nn.SGD([weight], lr=1.0)
    weight.sum().backward()
    with settings(profile=tmp_path / "no" / "trace.json"), pytest.raises(FileNotFoundError):
        optimizer.step()
    assert weight.item() == 1


def test_a_profile_stays_in_one_file_when_the_folder_changes(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    with settings(profile="trace.json"):
        monkeypatch.chdir("other")
        Tensor([1.0]).exp().realize()
    assert list(tmp_path.rglob("*.json")) == [tmp_path / "trace.json"]
    with settings(profile=os.devnull), pytest.raises(ValueError, match="not a regular file"):
        Tensor([1.0]).exp().realize()


def test_the_variables_turn_both_on(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from uopc.tensor import Tensor\nx = -Tensor([1.0])\nx.item()\nx.log().item()"
    )
    variables = {"UOPC_CHECK_NAN": "1", "UOPC_PROFILE": str(tmp_path / "trace.json")}
    command = [sys.executable, script]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, check=False)
    assert done.stderr.decode().endswith(f"log made a NaN at {script}:4, `x.log().item()`\n")
    assert json.loads((tmp_path / "trace.json").read_text())[-1]["name"] == "e_1"


Pair = namedtuple("Pair", "first second")
X, Y = Tensor([1.0]), Tensor([1.0, 2.0])


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ((X, 1), (Y, 1), "argument 1 was f32[1] and is now f32[2]"),
        ((X, 0.5), (X, "a"), "argument 2 was 0.5 and is now 'a'"),
        ((np.float32(1),), (np.float32(2),), "argument 1 was 1.0 and is now 2.0"),
        ((), (X,), "the number of positional arguments was 0 and is now 1"),
        (([X, {"k": X}],), ([X, {"k": Y}],), "argument 1[1]['k'] was f32[1] and is now f32[2]"),
        (({"k": 1},), ({"j": 1},), "argument 1 was ('k',) and is now ('j',)"),
        (([X],), ([X, X],), "the length of argument 1 was 1 and is now 2"),
        ((Pair(1, X),), (Pair(1, Y),), "argument 1[1] was f32[1] and is now f32[2]"),
        ((slice(1),), (slice(2),), "was (None, 1, None) and is now (None, 2, None)"),
        ((nn.Linear,), (nn.Conv2d,), "argument 1 is another object"),
        ((X, X + 1), (X, X), "two objects that it uses are now one"),
    ],
)
def test_a_new_trace_says_which_argument_changed(capsys, before, after, reason):
    function = jit(lambda *arguments: len([*arguments]))
    with settings(debug=1):
        function(*before), function(*after)
    first, second = [line for line in capsys.readouterr().err.splitlines() if "traced" in line]
    assert first == "uopc: <lambda> is traced, since this is its first call" and reason in second


def test_a_new_trace_says_which_mode_or_state_changed(capsys):
    weight = Tensor([1.0], requires_grad=True)
    function = jit(lambda scale=1: weight.grad)

    def reason(scope, **arguments):
        with settings(debug=1), scope:
            function(**arguments)
        return capsys.readouterr().err

    function()
    assert "it is now in eval mode" in reason(eval_mode())
    assert "gradients are now off" in reason(no_grad())
    assert "the setting opt was 1 and is now 0" in reason(settings(opt=0))
    assert "is now ('scale',)" in reason(settings(), scale=2)
    weight.grad = Tensor([1.0])
    assert "the tensor weight now has a gradient" in reason(settings())


def test_a_new_graph_is_compared_with_the_nearest_plan(capsys, monkeypatch):
    cache.forget_plans()
    with settings(debug=1):
        Y.exp().sin().cos().realize(), Y.exp().sin().tanh().realize()
    assert "a new graph, with tanh in place of cos at step 4 of 4" in capsys.readouterr().err
