"""State dicts and checkpoints."""

from pathlib import Path

import numpy as np
import pytest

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


def test_loading_without_strict_takes_the_shared_names():
    model = {"a": Tensor([1.0]), "b": Tensor([2.0])}
    nn.load_state_dict(model, {"a": Tensor([5.0]), "c": Tensor([6.0])}, strict=False)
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
