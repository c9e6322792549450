"""What is timed under `torch.compile`: models of transformers' classes, on three back ends."""

from __future__ import annotations

import dataclasses

import numpy as np

from benchmarks.lengths import Job
from benchmarks.race import Remote
from benchmarks.workloads import Workload

# The peers' names, and the titles of their columns.
TITLES = {"uopc": "uopc", "torch": "eager", "torch.compile": "Inductor"}
IMAGES = (4, 3, 160, 160)

LIVE = [
    Workload("bert-8x128", "bert", ((8, 128),)),
    Workload("bert-1x24", "bert", ((1, 24),)),
    Workload("llama-4x256", "llama", ((4, 256),)),
    Workload("t5-4x128", "t5", ((4, 128),)),
    Workload("vit-4x224", "vit", ((4, 3, 224, 224),)),
    Workload("resnet18-4x160", "resnet", (IMAGES,)),
    Workload("mobilenetv2-4x160", "mobilenet", (IMAGES,)),
    Workload("convnext-4x160", "convnext", (IMAGES,)),
]
FROZEN = [dataclasses.replace(x, options={"freeze": True}) for x in LIVE]
IN_BF16 = [Workload("llama-4x256-bf16", "llama", ((4, 256),), dtype="bf16")]
STEPS = [
    Workload("bert-8x128-step", "bert", ((8, 128),), {"trains": True}),
    Workload("resnet18-4x160-step", "resnet", (IMAGES,), {"trains": True}),
]


class RemoteBackend(Remote):
    module = "benchmarks.peers.backends"


def freezing(is_frozen: bool) -> dict[str, str]:
    """The environment that makes Inductor freeze the weights, or not."""
    return {"TORCHINDUCTOR_FREEZING": str(int(is_frozen))}


def batches(seed: int) -> Job:
    shapes = np.random.default_rng(seed).integers((1, 8), (8, 128), (100, 2), endpoint=True)
    calls = [Workload("bert", "bert", (tuple(x),), seed=at) for at, x in enumerate(shapes.tolist())]
    return Job("bert-100-batches", "torch.compile", calls)
