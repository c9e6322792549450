"""State dicts, safetensors files and checkpoints."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from uopc import nn
from uopc.nn import storage
from uopc.tensor import Tensor, dtypes, get_rng_state, jit

safetensors = pytest.importorskip("safetensors.numpy")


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


def test_every_dtype_and_shape_survives_a_file(path):
    kinds = [kind for name, kind in vars(dtypes).items() if name[0] not in "_v"]
    odd = [-0.0, 1.5, np.inf, np.nan]
    state = {
        str(kind): Tensor(odd if kind.is_float else [kind.min, kind.max], kind) for kind in kinds
    }
    state |= {"scalar": Tensor(2.0), "empty": Tensor(np.zeros((0, 3))), "naïve name": Tensor([1])}
    nn.save(state, path)
    assert bits(nn.load(path)) == bits(state)


def test_files_pass_to_and_from_the_library(path):
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    nn.save({"w": Tensor(array).T}, path)
    assert safetensors.load_file(path)["w"].tolist() == array.T.tolist()
    safetensors.save_file({"w": array, "n": np.int64([1 << 40])}, path, {"format": "pt"})
    loaded = nn.load(path)
    assert (loaded["w"].tolist(), loaded["n"].tolist()) == (array.tolist(), [1 << 40])


def test_bf16_is_stored_as_two_bytes(path):
    nn.save({"w": Tensor([1.0, -2.5], dtypes.bf16)}, path)
    assert b'"BF16"' in path.read_bytes()
    assert path.read_bytes().endswith(bytes.fromhex("803f20c0"))


def test_a_dtype_that_uopc_lacks_is_named(path):
    safetensors.save_file({"z": np.complex64([1j])}, path)
    with pytest.raises(ValueError, match="z has dtype C64"):
        nn.load(path)


def test_no_truncation_or_flipped_bit_gives_wrong_values(path):
    state = {"w": Tensor([[1.0, 2.0]]), "n": Tensor([3])}
    nn.save(state, path)
    good = path.read_bytes()
    damaged = [good[:size] for size in range(len(good))] + [good + b"\n"]
    damaged += [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    for data in damaged:
        path.write_bytes(data)
        try:
            assert bits(nn.load(path)) == bits(state)
        except ValueError as error:
            assert str(path) in str(error)


def test_a_later_format_is_refused(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "VERSION", 2)
        nn.save({}, path)
    with pytest.raises(ValueError, match="format version 2; upgrade"):
        nn.load(path)


def test_a_failed_write_keeps_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    nn.save({"w": Tensor([1.0])}, path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=f"No space left.*{path.name}"):
        nn.save({"w": Tensor([2.0])}, path)
    assert nn.load(path)["w"].item() == 1
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_a_symlink_and_permissions(path):
    path.touch(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    nn.save({"w": Tensor([1.0])}, link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert nn.load(path)["w"].item() == 1


def test_wrong_arguments_say_what_is_expected(path, monkeypatch):
    with pytest.raises(TypeError, match="tensors by name, got a Net"):
        nn.save(Net(), path)
    with pytest.raises(TypeError, match="pass plain values in info"):
        nn.save_checkpoint(path, Net(), step=3)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match="pip install"):
        nn.save({}, path)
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
