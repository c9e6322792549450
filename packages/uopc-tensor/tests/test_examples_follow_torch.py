"""From equal weights and batches, each example model follows PyTorch's losses for 20 steps."""

import numpy as np
import pytest

from uopc import nn
from uopc.examples.digits import read_sample
from uopc.examples.gpt import GPT
from uopc.examples.mnist import CNN, MLP
from uopc.tensor import Tensor, jit

torch = pytest.importorskip("torch")
F = torch.nn.functional

STEPS = 20


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def norm(weights, name, x):
    return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])


def torch_mlp(weights, x):
    return linear(weights, "head", linear(weights, "hidden", x.flatten(1)).relu())


def torch_cnn(weights, x):
    x = x[:, None]
    for name in ("first", "second"):
        x = F.conv2d(x, weights[f"{name}.weight"], weights[f"{name}.bias"], padding=1)
        x = F.max_pool2d(x.relu(), 2)
    return linear(weights, "head", x.flatten(1))


def torch_gpt(weights, tokens):
    x = weights["tokens.weight"][tokens] + weights["positions.weight"]
    for block in ("blocks.0", "blocks.1"):
        qkv = linear(weights, f"{block}.qkv", norm(weights, f"{block}.attention_norm", x))
        q, k, v = (part.unflatten(2, (4, -1)).transpose(1, 2) for part in qkv.chunk(3, 2))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(weights, f"{block}.project", attended.transpose(1, 2).flatten(2))
        hidden = linear(weights, f"{block}.up", norm(weights, f"{block}.mlp_norm", x))
        x = x + linear(weights, f"{block}.down", F.gelu(hidden, approximate="tanh"))
    return linear(weights, "head", norm(weights, "norm", x))


def assert_follows(model, reference, batches, lr, decay):
    state = nn.state_dict(model)
    weights = {name: torch.tensor(state[name].numpy(), requires_grad=True) for name in state}
    theirs = torch.optim.AdamW(weights.values(), lr=lr, weight_decay=decay)
    ours = nn.AdamW(nn.parameters(model), lr=lr, wd=decay)

    @jit
    def step(x, y):
        logits = model(x)
        loss = logits.reshape(-1, logits.shape[-1]).cross_entropy(y.flatten())
        ours.zero_grad()
        loss.backward(ours.params)
        ours.step(loss)
        return loss

    got, want = [], []
    for x, y in batches:
        got.append(step(Tensor(x), Tensor(y)).item())
        logits = reference(weights, torch.tensor(x))
        loss = F.cross_entropy(logits.flatten(0, -2), torch.tensor(y).flatten())
        theirs.zero_grad()
        loss.backward()
        theirs.step()
        want.append(loss.item())
    assert want[-1] < 0.8 * want[0]
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("build", "reference", "batch"), [(MLP, torch_mlp, 128), (CNN, torch_cnn, 64)]
)
def test_the_digit_models_follow_torch(build, reference, batch):
    images, labels = read_sample()[0]
    rows = np.arange(STEPS * batch).reshape(STEPS, batch)
    Tensor.manual_seed(0)
    batches = zip(np.float32(images[rows] / 255), np.int64(labels[rows]))
    assert_follows(build(), reference, batches, lr=1e-3, decay=0.0)


def test_the_gpt_follows_torch():
    windows = np.random.default_rng(0).integers(1, 4, (STEPS, 16, 65)).cumsum(-1) % 65
    Tensor.manual_seed(0)
    batches = zip(windows[..., :-1], windows[..., 1:])
    assert_follows(GPT(65, 64, 4, 2, 64), torch_gpt, batches, lr=3e-3, decay=0.01)
