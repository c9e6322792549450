"""The example models train as on the CPU, and NVRTC builds their steps for real GPUs."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cuda_text import DEVICE

from uopc import nn
from uopc.examples.gpt import GPT
from uopc.examples.mnist import CNN, MLP
from uopc.ir.abi import Target
from uopc.ir.abi.storage import DiskCache
from uopc.runtime.cuda import CUDASimulator
from uopc.runtime.cuda.compiler import Compiler
from uopc.tensor import Tensor, dtypes, jit, settings

PAGE = Path(__file__).resolve().parents[3] / "docs" / "gpus.md"
TARGETS = {
    "sm_80": Target(isa="sm_80", fma=True, threads=108, shared_bytes=163 << 10),
    "sm_90": Target(isa="sm_90", fma=True, threads=132, shared_bytes=227 << 10),
}
# A model and the shape of a batch: small ones to simulate, and those of the benchmarks to build.
SMALL = {
    "mlp": (MLP, (16, 784)),
    "cnn": (CNN, (2, 784)),
    "gpt": (lambda: GPT(10, dim=16, heads=2, layers=1, context=16), (2, 16)),
}
FULL = {
    "mlp": (MLP, (128, 784)),
    "cnn": (CNN, (64, 784)),
    "gpt": (lambda: GPT(65, dim=64, heads=4, layers=2, context=64), (16, 64)),
}


def require_cpu_runtime():
    """A machine with a GPU may have no cffi or no C compiler. Anywhere else that is a failure."""
    if DEVICE == "cuda":
        try:
            Tensor([1.0], device="cpu").exp().realize()
        except (ImportError, RuntimeError) as error:
            pytest.skip(f"needs the CPU runtime: {error}")


def training(build, shape, dtype=dtypes.f32):
    """A function that takes one step. Parameters and activations are in `dtype`."""
    Tensor.manual_seed(0)
    model, random = build(), np.random.default_rng(0)
    if dtype is not dtypes.f32:
        retype(model, dtype)
    optimizer = nn.AdamW(nn.parameters(model), lr=2e-3)
    if isinstance(model, GPT):
        x, count = Tensor(random.integers(10, size=shape)), shape[0] * shape[1]
    else:
        x, count = Tensor(random.random(shape, "f"), dtype), shape[0]
    labels = Tensor(random.integers(10, size=count))

    @jit
    def step():
        loss = model(x).reshape(count, -1).cross_entropy(labels)
        optimizer.zero_grad()
        loss.backward(optimizer.params)
        optimizer.step(loss)
        return loss

    return step


def retype(layer, dtype):
    for name, part in vars(layer).items():
        if isinstance(part, Tensor):
            setattr(layer, name, Tensor(np.ones(part.shape, "f"), dtype, requires_grad=True))
        for inner in part if isinstance(part, list) else [part]:
            if callable(inner) and not isinstance(inner, Tensor):
                retype(inner, dtype)


@pytest.mark.parametrize("name", SMALL)
def test_losses_follow_those_of_the_cpu(name):
    require_cpu_runtime()
    losses = {}
    for device in ("cpu", DEVICE):
        with settings(device=device):
            step = training(*SMALL[name])
            losses[device] = [step().item() for _ in range(5)]
    assert losses[DEVICE] == pytest.approx(losses["cpu"], rel=1e-4)
    assert losses[DEVICE][-1] < 0.95 * losses[DEVICE][0]


def kernels_of_a_step(name, isa, dtype, monkeypatch):
    """The distinct kernels, lowered but not run."""
    require_cpu_runtime()
    programs = []

    def run(inputs, outputs, scalars, finished):
        if finished is not None:
            finished[0] = 1

    def load(self, program):
        programs.append(program)
        return SimpleNamespace(compiled=0, run=run)

    monkeypatch.setattr(CUDASimulator, "target", TARGETS[isa])
    monkeypatch.setattr(CUDASimulator, "load", load)
    with settings(device="cuda-sim", cflags=f"-DNOT_RUN={isa}"):
        training(*FULL[name], dtype)()
    return list({kernel.symbol: kernel for kernel in programs[-1].kernels}.values())


def nvrtc(isa):
    pytest.importorskip("cuda.bindings")
    return Compiler(isa, DiskCache(None, "unused"))


def require_no_spill(kernel, built):
    usage = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", built.log)
    assert set(usage) == {"0"}, f"{kernel.src}\n{built.log}"


def is_contraction(kernel):
    """Only a product uses each element that it moves so often."""
    return "sum of" in kernel.src.splitlines()[0] and kernel.flops >= 4 * kernel.bytes_moved


@pytest.mark.parametrize("isa", TARGETS)
@pytest.mark.parametrize("name", FULL)
def test_nvrtc_builds_every_kernel_without_spills(name, isa, monkeypatch):
    compiler, kernels = nvrtc(isa), kernels_of_a_step(name, isa, dtypes.f32, monkeypatch)
    assert sum(map(is_contraction, kernels)) >= 2
    for kernel in kernels:
        require_no_spill(kernel, compiler.build(kernel))


@pytest.mark.parametrize(("isa", "dtype"), [("sm_80", dtypes.f16), ("sm_90", dtypes.bf16)], ids=str)
@pytest.mark.parametrize("name", FULL)
def test_16_bit_contractions_use_tensor_cores_without_spills(name, isa, dtype, monkeypatch):
    compiler, kernels = nvrtc(isa), kernels_of_a_step(name, isa, dtype, monkeypatch)
    # The gradients of attention's keys and values, batched by head, each have an operand in f32.
    mixed = re.compile(r"// r_16_4_\w+: cast, mul, sum of 64 -> f32")
    contractions = [x for x in kernels if is_contraction(x) and not mixed.match(x.src)]
    assert len(contractions) >= 2
    for kernel in contractions:
        require_no_spill(kernel, built := compiler.build(kernel))
        assert f"mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32" in built.ptx, kernel.src


@pytest.mark.skipif(not PAGE.exists(), reason="the docs come only with a checkout")
def test_the_examples_in_the_manual_hold():
    require_cpu_runtime()
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    assert any("BARRIER" in example for example in examples)
    exec(compile("\n".join(examples), PAGE.name, "exec"), {})
