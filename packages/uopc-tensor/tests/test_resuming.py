"""A random training run, stopped at a random step, resumes to the bits of the unbroken one."""

import random

import pytest

from uopc import nn
from uopc.tensor import Tensor, get_rng_state, jit

pytest.importorskip("safetensors")

STEPS = 12
SCHEDULES = [
    lambda optimizer: nn.StepLR(optimizer, 3, 0.5),
    lambda optimizer: nn.CosineAnnealingLR(optimizer, 7, 1e-4),
    lambda optimizer: nn.LambdaLR(optimizer, lambda steps: min(1, (steps + 1) / 4)),
]
HIDINGS = [lambda layer: layer, lambda layer: lambda x: x + layer(x), lambda layer: layer.__call__]


class Average:
    """A part with a counter, nested tensors and a generator of its own."""

    def __init__(self, model, seed):
        self.updates, self.random = 0, random.Random(seed)
        self.shadow = nn.state_dict(model["first"])

    def update(self, model):
        self.updates += 1
        share = Tensor(self.random.random() / self.updates)
        for name, tensor in nn.state_dict(model["first"]).items():
            self.shadow[name] = (self.shadow[name] * (1 - share) + tensor * share).realize()

    def state_dict(self):
        return {"updates": self.updates, "shadow": self.shadow, "random": self.random.getstate()}

    def load_state_dict(self, state):
        self.updates, self.shadow = state["updates"], state["shadow"]
        self.random.setstate(state["random"])


class Run:
    """`seed` chooses the program. `start` chooses its first weights, and its layers' order."""

    def __init__(self, seed, start):
        choose = random.Random(seed)
        Tensor.manual_seed(start)
        layers = {"first": nn.Linear(3, 3), "norm": nn.BatchNorm(3), "head": nn.Linear(3, 1)}
        layers["late"] = choose.choice(HIDINGS)(nn.Linear(3, 3, bias=False))
        order = random.Random(start).sample(list(layers), len(layers))
        self.model = model = {name: layers[name] for name in order}
        self.kind = choose.choice([nn.AdamW, nn.AdamW, nn.SGD])
        early = nn.parameters({name: model[name] for name in order if name != "head"})
        self.optimizer = optimizer = self.kind(early, lr=0.05)
        self.schedules = [make(optimizer) for make in choose.sample(SCHEDULES, choose.randrange(3))]
        self.average = Average(model, start)
        self.parts = {f"schedule{k}": schedule for k, schedule in enumerate(self.schedules)}
        self.parts["average"] = self.average
        self.whole = {"net": model}
        choose.choice([self.whole, self.parts])["optimizer"] = optimizer
        self.begins, self.grows, self.changes = (choose.randrange(STEPS) for _ in range(3))

        def step(is_late):
            x = model["norm"](model["first"](Tensor.randn(4, 3))).dropout(0.25)
            loss = (model["head"](model["late"](x) if is_late else x) - 1).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step(loss)
            return loss

        self.step = jit(step) if choose.random() < 0.5 else step

    def grow(self):
        self.optimizer.add_param_group({"params": nn.parameters(self.model["head"]), "lr": 0.01})

    def train(self, steps):
        losses = []
        for count in steps:
            if count == self.grows:
                self.grow()
            if count == self.changes:
                setattr(self.optimizer, "b1" if self.kind is nn.AdamW else "momentum", 0.5)
                self.optimizer.lr, self.optimizer.wd = 0.03, 0.1
            losses.append(self.step(count >= self.begins).item())
            self.average.update(self.model)
            for schedule in self.schedules:
                schedule.step()
        return losses

    def bits(self):
        tensors = nn.state_dict([self.model, self.average.shadow, get_rng_state()])
        return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


@pytest.mark.parametrize("seed", range(8))
def test_a_run_resumes_to_the_same_bits(tmp_path, seed):
    unbroken = Run(seed, start=0)
    want = unbroken.train(range(STEPS)), unbroken.bits()

    stopped, stop = Run(seed, start=0), random.Random(-seed).randrange(STEPS)
    losses = stopped.train(range(stop))
    nn.save_checkpoint(tmp_path / "run", stopped.whole, info=stop, **stopped.parts)

    resumed = Run(seed, start=1 + seed % 3)
    if nn.checkpoint_info(tmp_path / "run") > resumed.grows:
        resumed.grow()
    done = nn.load_checkpoint(tmp_path / "run", resumed.whole, **resumed.parts)
    assert (losses + resumed.train(range(done, STEPS)), resumed.bits()) == want
