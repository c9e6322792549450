"""State dicts and checkpoints."""

import collections
import random
from pathlib import Path

import numpy as np
import pytest
import released_run

from uopc import nn
from uopc.tensor import Tensor, dtypes, get_rng_state, jit

pytest.importorskip("safetensors")


class Net:
    def __init__(self, width=3):
        self.layers = [nn.Linear(2, width), nn.Linear(width, 1)]

    def __call__(self, x):
        return self.layers[1](self.layers[0](x).relu())


class Run:
    """A model, its optimizer and schedule, and a step that draws random numbers."""

    def __init__(self, seed, width=3):
        Tensor.manual_seed(seed)
        self.model = model = Net(width)
        self.optimizer = optimizer = nn.AdamW(nn.parameters(model), lr=0.1)
        self.schedule = nn.StepLR(optimizer, 2, 0.5)
        self.parts = {"optimizer": optimizer, "schedule": self.schedule}

        @jit
        def step():
            loss = (model(Tensor.uniform(4, 2)) - 1).square().sum()
            optimizer.zero_grad()
            loss.backward(optimizer.params)
            optimizer.step(loss)
            return loss

        self.step = step

    def train(self, steps):
        for _ in range(steps):
            self.step()
            self.schedule.step()
        return self

    def bits(self):
        states = [nn.state_dict(self.model), *(part.state_dict() for part in self.parts.values())]
        return [bits(state) for state in states], get_rng_state().tolist()


def bits(state):
    return {name: (x.dtype, x.shape, x.numpy().tobytes()) for name, x in state.items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


def test_a_state_dict_names_tensors_by_their_paths():
    names = ["layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias"]
    assert list(nn.state_dict(Net())) == names


def test_a_state_dict_is_a_snapshot():
    run = Run(0)
    best = nn.state_dict(run.model)
    before = bits(nn.state_dict(run.model))
    assert bits(nn.state_dict(run.train(3).model)) != before
    nn.load_state_dict(run.model, best)
    assert bits(nn.state_dict(run.train(0).model)) == before
    run.train(3)
    assert bits(best) == before


def test_loading_a_models_own_tensors_swaps_them():
    model = {"a": Tensor([1.0]), "b": Tensor([2.0])}
    nn.load_state_dict(model, {"a": model["b"], "b": model["a"]})
    assert (model["a"].item(), model["b"].item()) == (2, 1)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({}, "b is missing"),
        ({"b": np.float32([0]), "c": np.float32([0])}, "c is not in the model"),
        ({"b": np.float32([0, 0])}, r"b is f32\[2\], but the model's is f32\[1\]"),
        ({"b": np.int32([0])}, r"b is i32\[1\], but the model's is f32\[1\]"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(other, message):
    model = {"a": Tensor([1.0]), "b": Tensor([2.0])}
    with pytest.raises(ValueError, match=message):
        nn.load_state_dict(model, {"a": Tensor([0.0])} | {k: Tensor(v) for k, v in other.items()})
    assert (model["a"].item(), model["b"].item()) == (1, 2)


def test_loading_does_not_hide_that_a_tensor_is_tied():
    table = Tensor([[1.0, 2.0]], requires_grad=True)
    model = {"table": table, "head": table.T}
    nn.load_state_dict(model, {"table": Tensor([[3.0, 4.0]]), "head": Tensor([[3.0], [4.0]])})
    assert (model["table"] @ model["head"]).item() == 25
    with pytest.raises(ValueError, match="head is computed from another"):
        nn.SGD(nn.parameters(model))
    with pytest.raises(RuntimeError, match="before a parameter was assigned"):
        (model["table"] @ model["head"]).sum().backward()


def test_loading_without_strict_takes_the_shared_names():
    model = {"a": Tensor([1.0]), "b": Tensor([2.0])}
    unmatched = nn.load_state_dict(model, {"a": Tensor([5.0]), "c": Tensor([6.0])}, strict=False)
    assert (unmatched.missing_keys, unmatched.unexpected_keys) == (["b"], ["c"])
    for state in ({}, {"module.a": Tensor([7.0])}):
        with pytest.raises(ValueError, match=r"no name matches; .* the model has a, b"):
            nn.load_state_dict(model, state, strict=False)
    assert (model["a"].item(), model["b"].item()) == (5, 2)


def test_wrong_arguments_say_what_is_expected(path):
    with pytest.raises(TypeError, match="tensors by name, got a Net"):
        nn.save(Net(), path)
    with pytest.raises(TypeError, match="pass plain values in info"):
        nn.save_checkpoint(path, Net(), step=3)
    assert not path.exists()


def test_a_resumed_run_ends_with_the_same_bits(path):
    first = Run(0).train(3)
    nn.save_checkpoint(path, first.model, info={"step": 3}, **first.parts)
    want = first.train(4).bits()
    second = Run(1).train(2)
    assert nn.load_checkpoint(path, second.model, **second.parts) == {"step": 3}
    assert second.train(4).bits() == want
    assert nn.checkpoint_info(path) == {"step": 3}


@pytest.mark.parametrize("fault", ["model", "last part", "missing part", "plain", "damaged"])
def test_a_bad_checkpoint_is_named_and_changes_nothing(path, fault):
    source = Run(0, width=4 if fault == "model" else 3)
    parts = dict(source.parts)
    if fault == "last part":
        parts["schedule"] = source.optimizer
    elif fault == "missing part":
        del parts["schedule"]
    nn.save_checkpoint(path, source.model, **parts)
    if fault == "plain":
        nn.save(nn.state_dict(source.model), path)
    elif fault == "damaged":
        path.write_bytes(path.read_bytes()[:-4] + b"oops")
    run = Run(1).train(2)
    before = run.bits()
    with pytest.raises(ValueError, match=path.name):
        nn.load_checkpoint(path, run.model, **run.parts)
    assert run.bits() == before


def test_a_version_1_checkpoint_still_loads():
    """Saved after one step of the loop below, from [1, 2] with seed 7. Never redo the file."""
    model = {"w": Tensor([0.0, 0.0], requires_grad=True), "h": Tensor([0.0], dtypes.bf16)}
    optimizer = nn.AdamW([model["w"]], lr=1.0)
    schedule = nn.StepLR(optimizer, 2, 0.5)
    frozen = Path(__file__).with_name("checkpoint_v1.safetensors")
    info = nn.load_checkpoint(frozen, model, optimizer=optimizer, schedule=schedule)
    assert (info, model["h"].tolist()) == ({"step": 1}, [1.5])
    assert model["w"].tolist() == pytest.approx([0.9, 1.9])
    restored = get_rng_state().tolist()
    Tensor.manual_seed(7)
    assert restored == get_rng_state().tolist()
    for _ in range(2):
        optimizer.zero_grad()
        model["w"].square().sum().backward()
        optimizer.step()
        schedule.step()
    assert model["w"].tolist() == pytest.approx([0.7509993, 1.7503949])  # As in PyTorch.


def test_a_version_1_run_goes_on_as_it_would_have():
    run, frozen = released_run.Run(), Path(__file__).with_name("checkpoint_v1_run.safetensors")
    with pytest.warns(UserWarning, match=r"did not save net\.layers\.2\.unseen\.weight"):
        info = nn.load_checkpoint(frozen, run.model, **run.parts)
    assert [run.step() for _ in range(5)] == pytest.approx(info["next losses"], rel=1e-4)
    assert (run.tally.count.item(), run.model["order"].dtype) == (12, dtypes.i64)
    assert run.parts["adam"].state_dict()["adamw.steps.1"].tolist() == [12, 12]


@pytest.mark.parametrize(
    ("bases", "powers", "count"),
    [
        ((0.9, 0.999), (1, 1), 0),
        ((0.9, 0.999), (5e-324, 0.999**50_000), 50_000),
        ((0.5, 0.999), (0.9**3 * 0.5**4, 0.999**7), 7),
        ((0.9, 0.5), (0.9**7, 0.999**3 * 0.5**4), 7),
        ((0, 0), (0, 0), 1),
        ((0.9, 0.999), (0, 0), 690_430),
    ],
)
def test_version_1_powers_become_counts(bases, powers, count):
    state = {"groups.0": Tensor([0.1, *bases, 1e-8, 0], dtypes.f64)}
    state |= {
        "powers.0": Tensor(powers, dtypes.f64),
        "mean.0": Tensor(1.0),
        "square.0": Tensor(1.0),
    }
    optimizer = nn.AdamW([Tensor(0.0, requires_grad=True)])
    optimizer.load_state_dict({f"adamw.{name}": tensor for name, tensor in state.items()})
    assert optimizer.state_dict()["adamw.steps.0"].tolist() == [count]


def test_a_checkpoint_of_a_jitted_model_is_that_of_the_model(path):
    first, second = Net(), Net()
    nn.save_checkpoint(path, jit(first))
    nn.load_checkpoint(path, second)
    assert bits(nn.state_dict(second)) == bits(nn.state_dict(first))
    with pytest.raises(ValueError, match="found no tensors in the type that is the model"):
        nn.save_checkpoint(path, Net)


class Holder:
    """A part of the user's own."""

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Wrapper:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def state_dict(self):
        return {"inner": self.optimizer.state_dict(), "skipped": 0}

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state["inner"])


@pytest.mark.parametrize("way", ["part", "groups", "wrapped", "in the model", "alone"])
def test_optimizer_state_follows_its_parameter_in_any_order(path, way):
    def make(names):
        model = {name: Tensor([1.0], requires_grad=True) for name in names}
        groups = [{"params": model[name], "lr": ord(name) / 1000} for name in names]
        return model, nn.AdamW(groups if way == "groups" else nn.parameters(model), lr=0.1)

    def step(model, optimizer, names):
        optimizer.zero_grad()
        sum((ord(name) - 96) ** 4 * model[name].square().sum() for name in names).backward()
        optimizer.step()
        return {name: tensor.item() for name, tensor in model.items()}

    def whole(model, optimizer):
        parts = {"optimizer": Wrapper(optimizer) if way == "wrapped" else optimizer}
        return ({"net": model} | parts, {}) if way == "in the model" else (model, parts)

    old, new = make("abc"), make("cab")
    for names in ("a", "ab", "abc"):
        step(*old, names)
    if way == "alone":
        nn.load_state_dict(new[0], nn.state_dict(old[0]))
        new[1].load_state_dict(old[1].state_dict())
    else:
        for function, run in ((nn.save_checkpoint, old), (nn.load_checkpoint, new)):
            model, parts = whole(*run)
            function(path, model, **parts)
    assert step(*new, "abc") == step(*old, "abc")


@pytest.mark.parametrize(
    ("groups", "message"),
    [(["a", "c"], "mean.c is missing"), (["a"], "b is not in the AdamW"), (["ab"], "two groups")],
)
def test_state_for_other_parameters_or_groups_is_refused(path, groups, message):
    model = {name: Tensor([1.0], requires_grad=True) for name in "abc"}

    def optimizer(groups):
        return nn.AdamW([{"params": [model[name] for name in names]} for names in groups])

    nn.save_checkpoint(path, model, optimizer=optimizer(["a", "b"]))
    with pytest.raises(ValueError, match=message):
        nn.load_checkpoint(path, model, optimizer=optimizer(groups))


def test_a_parameter_that_only_the_optimizer_has_is_saved(path):
    model, outside = Net(), Tensor([1.0], requires_grad=True)
    optimizer = nn.SGD([outside, *nn.parameters(model)])
    nn.save_checkpoint(path, model, optimizer=optimizer)
    outside.assign(5)
    nn.load_checkpoint(path, model, optimizer=optimizer)
    assert outside.item() == 1


def test_a_part_may_hold_nested_plain_values_and_arrays(path):
    state = {
        "numbers": [7, -0.0, 0.1, float("inf"), 1 << 100, True, None, "text", b"\0\xff"],
        "keys": {1: Tensor([1.0]), "1": Tensor([2.0]), (2, "a"): {}, "dict": [], "a.b": ()},
        "numpy": [np.float64(0.1), np.arange(3.0) / 3, np.random.RandomState(0).get_state()],
        "generators": [random.Random(0).getstate(), np.random.default_rng(0).bit_generator.state],
    }
    nn.save_checkpoint(path, Net(), own=Holder(state), bare=Holder(3))
    nn.load_checkpoint(path, Net(), own=(own := Holder({})), bare=(bare := Holder(0)))
    assert (repr(own.state), bare.state) == (repr(state), 3)
    assert own.state["numpy"][1].tolist() == [0, 1 / 3, 2 / 3]


def test_a_part_that_cannot_be_saved_is_named(path):
    with pytest.raises(TypeError, match=r"own\.recent is a deque"):
        nn.save_checkpoint(path, Net(), own=Holder({"recent": collections.deque()}))
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="own nests deeper than the limit of 64"):
        nn.save_checkpoint(path, Net(), own=Holder(loop))
    assert not path.exists()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_diverged_parameters_never_replace_a_checkpoint(path, value):
    model = {"w": Tensor([1.0, -np.inf], requires_grad=True), "best": Tensor(np.inf)}
    for _ in range(2):
        nn.save_checkpoint(path, model)
    before = path.read_bytes()
    model["w"].assign([1.0, value])
    with pytest.raises(ValueError, match="training diverged: w holds NaN or inf"):
        nn.save_checkpoint(path, model)
    assert path.read_bytes() == before
    nn.save_checkpoint(path.with_name("diverged"), model)
