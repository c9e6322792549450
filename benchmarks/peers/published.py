"""The ONNX files of the published models, and their inputs by name, in order."""

from __future__ import annotations

import contextlib
import functools
import importlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.workloads import Array, Workload, operands

MINILM = "Xenova/all-MiniLM-L6-v2"
MINILM_VOCABULARY = 30522


@functools.cache
def minilm_file() -> str:
    download = importlib.import_module("huggingface_hub").hf_hub_download
    return str(download(MINILM, "onnx/model.onnx"))


@contextlib.contextmanager
def onnx_file(workload: Workload) -> Iterator[str]:
    """The path of the model. MiniLM is published as such, and the others are exported."""
    if workload.kind == "minilm":
        yield minilm_file()
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        if workload.kind == "resnet":
            importlib.import_module("benchmarks.peers.resnet").export(path)
        else:
            importlib.import_module("benchmarks.peers.architectures").export(workload, path)
        yield str(path)


def inputs(workload: Workload) -> dict[str, Array]:
    """Random images, or random tokens with padding in all rows but the first."""
    if workload.kind != "minilm":
        return {"images": next(operands(workload))}
    [(batch, length)] = workload.shapes
    random = np.random.default_rng(workload.seed)
    lengths = np.linspace(length, length // 2, batch)
    return {
        "input_ids": random.integers(MINILM_VOCABULARY, size=(batch, length)),
        "attention_mask": (np.arange(length) < lengths[:, None]).astype(np.int64),
        "token_type_ids": random.integers(2, size=(batch, length)),
    }
