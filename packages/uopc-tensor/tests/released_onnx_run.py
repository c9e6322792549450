"""A training program for the first release, which saved `checkpoint_v1_onnx.safetensors`.

That release ran this file as a script. Never redo the checkpoint. It trained `half` and not `gain`
or `inner`, where today it is the other way round.
"""

import sys

from onnx import parser

from uopc import nn
from uopc.onnx import load
from uopc.tensor import Tensor

TEXT = """<ir_version: 10, opset_import: ["" : 21]>
graph (float[1, 2] x) => (float[1, 4] y)
<float gain = {1.5}, float[2] w = {1, -2}, float[1] half = {1}, float[2] b = {0.5, 0},
 bool on = {1}>
{
    double = Constant<value_floats=[2.0]>()
    scales = Concat<axis=0>(half, double)
    scaled = Mul(x, gain)
    product = Mul(scaled, w)
    sum = Add(product, b)
    chosen = If(on) <
        then_branch = yes () => (float[1, 2] a) <float[2] inner = {2, 3}> { a = Mul(sum, inner) },
        else_branch = no () => (float[1, 2] c) { c = Neg(sum) }
    >
    y = Resize(chosen, "", scales)
}"""


class Run:
    def __init__(self):
        self.net = load(parser.parse_model(TEXT), trainable=True)
        self.model = {"net": self.net, "shift": Tensor([0.25], requires_grad=True)}
        self.optimizer = nn.AdamW(nn.parameters(self.model), lr=0.05)

    def step(self):
        loss = (self.net(Tensor.randn(1, 2))["y"] + self.model["shift"]).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step(loss)
        return loss.item()


if __name__ == "__main__":
    Tensor.manual_seed(3)
    unbroken = Run()
    losses = [unbroken.step() for _ in range(8)]
    Tensor.manual_seed(3)
    run = Run()
    assert [run.step() for _ in range(4)] == losses[:4]
    info = {"next losses": losses[4:]}
    nn.save_checkpoint(sys.argv[1], run.model, info=info, optimizer=run.optimizer)
