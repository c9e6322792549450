"""A training program for the first release, which saved `checkpoint_v1_run.safetensors`.

That release ran this file as a script. Never redo the checkpoint.
"""

import sys

from uopc import nn
from uopc.tensor import Tensor


class Tally:
    def __init__(self):
        self.count = Tensor(0)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count.assign(state["count"])


class Run:
    """Two optimizers as parts, and a third, with its schedule, inside the model."""

    def __init__(self):
        Tensor.manual_seed(3)
        mask, unseen = Tensor([1.0, 0.5, 2.0]), nn.Linear(3, 3)
        first, norm, head = nn.Linear(2, 3), nn.BatchNorm(3), nn.Linear(3, 1)
        self.net = nn.Sequential(first, norm, lambda x: unseen(x * mask), head)
        gain = Tensor([1.0], requires_grad=True)
        inner = nn.AdamW([gain], lr=0.02)
        self.model = {"net": self.net, "order": Tensor([2, 0, 1]), "gain": gain}
        self.model["schedule"] = nn.StepLR(inner, 1000)
        groups = [{"params": [first.weight], "wd": 0.1}, {"params": [first.bias, head.weight]}]
        adam, sgd = nn.AdamW(groups, lr=0.05), nn.SGD(nn.parameters(norm), 0.05, momentum=0.9)
        self.optimizers, self.tally = (adam, sgd, inner), Tally()
        self.schedules = nn.CosineAnnealingLR(adam, 20), nn.LambdaLR(sgd, lambda k: 1 / (1 + k))
        self.parts = {"adam": adam, "sgd": sgd, "tally": self.tally}
        self.parts |= dict(zip(("cosine", "inverse"), self.schedules))

    def step(self):
        x = Tensor.randn(8, 2)
        loss = (self.net(x) * self.model["gain"] - x[:, :1]).square().mean()
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        loss.backward([param for optimizer in self.optimizers for param in optimizer.params])
        for each in (*self.optimizers, *self.schedules):
            each.step()
        self.tally.count.assign(self.tally.count + 1)
        return loss.item()


if __name__ == "__main__":
    unbroken = Run()
    losses = [unbroken.step() for _ in range(12)]
    run = Run()
    assert [run.step() for _ in range(7)] == losses[:7]
    nn.save_checkpoint(sys.argv[1], run.model, info={"next losses": losses[7:]}, **run.parts)
