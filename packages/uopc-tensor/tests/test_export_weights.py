"""Weights and optimizer state pass between Python and exported C by name, and damage shows."""

import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from exported_programs import CROSS, TARGET, build, execute, outputs

from uopc import nn
from uopc.tensor import Tensor, export, jit

library = pytest.importorskip("safetensors.numpy")

WEIGHTS = Path("model.safetensors")
OLD = Path(__file__).with_name("export_v1.safetensors")
X = np.float32([[1, 2]])


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Net:
    def __init__(self):
        self.first, self.last, self.unused = nn.Linear(2, 3), nn.Linear(3, 1), nn.Linear(1, 1)

    def __call__(self, x):
        return self.last(self.first(x).tanh())

    def doubled(self, x):
        return self(x) * 2


class Run:
    """A step that draws random numbers, and takes its learning rate as an input."""

    def __init__(self, seed, order=1):
        Tensor.manual_seed(seed)
        self.model = model = Net()
        self.optimizer = optimizer = nn.AdamW(nn.parameters(model)[::order], eps=1e-4)

        def step(x, lr):
            optimizer.lr = lr
            loss = model(x + Tensor.uniform(1, 2)).square().sum()
            optimizer.zero_grad()
            loss.backward(optimizer.params)
            optimizer.step(loss)
            return loss

        self.step = step

    def export(self):
        export(self.step, (Tensor(X), Tensor(0.0)), ".", target=TARGET)

    def losses(self, rates):
        return [self.step(Tensor(X), Tensor(rate)).item() for rate in rates]


def losses_in_c(rates):
    return np.concatenate(outputs(*[(X, np.float32(rate)) for rate in rates]))


def is_refused():
    return "the weights are damaged" in execute().stderr


def bits(state):
    return {name: tensor.numpy().tobytes() for name, tensor in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: lambda x: model(x).softmax(),
        lambda model: jit(lambda x: model(x) + 1),
        lambda model: model.doubled,
        lambda model: partial(lambda net, x: net(x), model),
    ],
    ids=["itself", "lambda", "jit", "method", "partial"],
)
def test_weights_have_the_names_that_the_model_gives_them(wrap):
    model = Net()
    export(wrap(model), Tensor(X), ".")
    used = {name: x for name, x in nn.state_dict(model).items() if "unused" not in name}
    assert bits(nn.load(WEIGHTS)) == bits(used)


def test_several_layers_are_named_after_their_variables():
    first, last = nn.Linear(2, 2), nn.Linear(2, 2)
    params = nn.parameters([first, last])
    export(lambda x: (params[0] * 0, last(first(x))), Tensor(X), ".")
    assert bits(nn.load(WEIGHTS)) == bits(nn.state_dict({"first": first, "last": last}))


def test_c_opens_the_weights_of_the_same_model_whoever_wrote_them():
    model, mean = Net(), Tensor([0.5, 0.25])

    def predict(x):
        return model(x - mean) * Tensor(np.float32([3, 5]))

    export(predict, Tensor(X), ".", target=TARGET)
    build("-O0")
    writers = [
        lambda: nn.save(nn.state_dict(model), WEIGHTS),
        lambda: nn.save_checkpoint(WEIGHTS, model, opt=nn.AdamW(nn.parameters(model)), info="é"),
        lambda: library.save_file({k: x.numpy() for k, x in nn.state_dict(model).items()}, WEIGHTS),
    ]
    for write in writers:
        nn.load_state_dict(model, nn.state_dict(Net()))
        write()
        np.testing.assert_allclose(outputs([X])[0], predict(Tensor(X)).numpy()[0], atol=1e-5)

    state = nn.state_dict(model)
    for other in (
        {name: x for name, x in state.items() if name != "last.bias"},
        state | {"deeper.bias": Tensor([0.0])},
        state | {"first.weight": state["first.weight"].T},
        state | {"last.bias": state["last.bias"].int()},
    ):
        nn.save(other, WEIGHTS)
        assert is_refused()


def test_weights_without_names_fit_only_a_function_of_the_same_shapes():
    def export_sum(*arrays):
        export(lambda x: sum(map(Tensor, arrays), x), Tensor(X), ".", target=TARGET)

    export_sum(X)
    build("-O0")
    export_sum(X + 1)
    assert outputs()[0].tolist() == [2, 3]
    export_sum(X, X)
    assert is_refused()


def test_a_trainers_step_gives_a_checkpoint_of_its_model_and_optimizer():
    class Trainer(Run):
        def train(self, x):
            self.optimizer.zero_grad()
            self.model(x).sum().backward(self.optimizer.params)
            self.optimizer.step()

    first, second = Trainer(0), Run(1)
    export(first.train, Tensor(X), ".")
    nn.load_checkpoint(WEIGHTS, second.model, optimizer=second.optimizer)
    assert bits(nn.state_dict(second.model)) == bits(nn.state_dict(first.model))


def test_training_moves_from_python_to_c_and_back():
    rates = [0.1, 0.03, 0.0, 0.2, 0.05, 0.1, 0.07]
    want = Run(0).losses(rates)
    Run(1).export()
    build("-O0")

    first = Run(0)
    found = first.losses(rates[:2])
    nn.save_checkpoint(WEIGHTS, first.model, any_name=first.optimizer)
    found += losses_in_c(rates[2:5]).tolist()
    last = Run(2, order=-1)
    nn.load_checkpoint("model.after.safetensors", last.model, optimizer=last.optimizer)
    np.testing.assert_allclose(found + last.losses(rates[5:]), want, rtol=1e-4)
    assert bits(nn.state_dict(last.model.unused)) == bits(nn.state_dict(first.model.unused))

    Path("rate.bin").write_bytes(np.float32(-1).tobytes())
    Path("x.bin").write_bytes(X.tobytes())
    assert "a value is outside" in execute("x.bin", "rate.bin").stderr
    nn.save(nn.state_dict(last.model), WEIGHTS)
    assert is_refused()  # It would begin with another optimizer's state.
    nn.save_checkpoint(WEIGHTS, last.model, optimizer=last.optimizer)
    assert is_refused()  # Its parameters would get each other's counts of steps.

    export(last.model, Tensor(X), "inference", target=TARGET)
    os.replace("model.after.safetensors", WEIGHTS)
    build("-O0", files=("inference/model.c", "inference/main.c"))
    nn.load_checkpoint(WEIGHTS, last.model)
    np.testing.assert_allclose(outputs([X])[0], last.model(Tensor(X)).numpy()[0], atol=1e-5)


def test_c_refuses_state_that_its_optimizer_would_drop():
    model = nn.Linear(2, 1)
    optimizer = nn.SGD(nn.parameters(model))

    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    export(step, Tensor(X), ".", target=TARGET)
    build("-O0")
    for momentum in (0.0, 0.9):
        other = nn.SGD(nn.parameters(model), momentum=momentum)
        nn.save_checkpoint(WEIGHTS, model, sgd=other, schedule=nn.StepLR(other, 2))
        assert is_refused() == bool(momentum)


def test_an_optimizer_can_be_named_as_part_of_the_model():
    run, other = Run(0), Run(1)
    run.losses([0.1])
    tensors = nn.named_tensors({"net": run.model, "adam": run.optimizer})
    export(run.step, (Tensor(X), Tensor(0.0)), ".", tensors=tensors)
    whole = {"net": other.model, "adam": other.optimizer}
    assert nn.load_state_dict(whole, nn.load(WEIGHTS), strict=False) == ([], ["random_state"])
    assert bits(nn.state_dict(whole)) == bits(tensors)


def test_any_text_can_be_a_name():
    names = ['"*/ ??/\\', "line\nbreak\x00", "größe 🙂", "$name", "x" * 200]
    model = {name: Tensor([float(at)]) for at, name in enumerate(names)}
    export(lambda x: Tensor.cat([x, *model.values()], 0), Tensor([0.0]), ".", target=TARGET)
    build("-O0", "-std=c11")
    nn.save({name: tensor + 1 for name, tensor in model.items()}, WEIGHTS)
    assert outputs()[0].tolist() == [0, 1, 2, 3, 4, 5]


def test_c_opens_an_export_of_version_1():
    model = {"w": Tensor([[0.0, 0.0]]), "größe": Tensor([0], nn.load(OLD)["größe"].dtype)}
    export(lambda x: x + model["w"] * model["größe"], Tensor(X), ".", target=TARGET)
    build("-O0")
    shutil.copy(OLD, WEIGHTS)
    assert outputs()[0].tolist() == [10.5, -14]
    export(Tensor.square, Tensor(X), ".")  # It is an export's own, so one may replace it.


DAMAGE = r"""
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"

static char bytes[4096];
static int opened(size_t size) {
    model_instance *instance;
    char *exact = memcpy(malloc(size + !size), bytes, size);
    int code = model_open_memory(&instance, exact, size, 1);
    model_close(instance);
    free(exact);
    return code;
}

int main(int argc, char **argv) {
    FILE *file = fopen(argv[argc - 1], "rb");
    size_t size = fread(bytes, 1, sizeof bytes, file);
    assert(opened(size) == MODEL_OK && opened(size + 1) == MODEL_WRONG_WEIGHTS);
    for (size_t at = 0; at < size; at++) {
        assert(opened(at) == MODEL_WRONG_WEIGHTS);
        for (int bit = 0; bit < 8; bit++) {
            bytes[at] ^= 1 << bit;
            assert(opened(size) == MODEL_WRONG_WEIGHTS);
            bytes[at] ^= 1 << bit;
        }
    }
    return fclose(file);
}
"""


def test_every_truncation_and_every_flipped_bit_is_noticed():
    model = nn.Linear(2, 1)
    export(model, Tensor(X), ".", target=TARGET)
    nn.save(nn.state_dict(model), "plain")
    nn.save_checkpoint("checkpoint", model, opt=nn.SGD(nn.parameters(model)), info="\\🙂")
    Path("damage.c").write_text(DAMAGE)
    checks = [] if CROSS else ["-fsanitize=undefined", "-fno-sanitize-recover"]
    build("-O1", *checks, files=("model.c", "damage.c"))
    for name in (WEIGHTS, "plain", "checkpoint"):
        done = execute(name)
        assert not done.returncode, done.stderr


def test_python_notices_damage_to_what_an_export_or_c_wrote():
    total = Tensor([0.0])
    export(lambda x: total.assign(total + x), Tensor([1.0]), ".", target=TARGET)
    build("-O0")
    outputs([np.float32([5])])
    for path, value in ((WEIGHTS, 0), (Path("model.after.safetensors"), 5)):
        assert nn.load(path)["total"].item() == value
        path.write_bytes(path.read_bytes()[:-1] + b"\x01")
        with pytest.raises(ValueError, match="does not match its checksum"):
            nn.load(path)


def test_an_export_and_c_keep_permissions_and_links():
    total = Tensor([0.0])
    again = partial(export, lambda x: total.assign(total + x), Tensor([1.0]), ".", target=TARGET)
    again()
    Path("private").mkdir()
    Path("model.after.safetensors").touch()
    files = [Path(name) for name in ("model.c", "model.safetensors", "model.after.safetensors")]
    for file in files:
        file.chmod(0o640)
        file.symlink_to(file.replace("private" / file))
    again()
    build("-O0", "-I.")
    outputs([np.float32([5])])
    assert all(file.is_symlink() and file.stat().st_mode & 0o777 == 0o640 for file in files)
    assert nn.load("private" / files[2])["total"].item() == 5
    assert len(os.listdir("private")) == 3
