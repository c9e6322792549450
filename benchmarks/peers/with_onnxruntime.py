"""The published models in onnxruntime, with all of its graph optimizations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnxruntime

from benchmarks.peers import published
from benchmarks.workloads import Array, Workload
from uopc.runtime.cpu import CPUDevice


def build(workload: Workload, compiled: bool) -> Callable[[], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CPUDevice().target.threads  # By default it ignores quotas.
    with published.onnx_file(workload) as path:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    inputs = published.inputs(workload)
    return lambda: session.run(None, inputs)[0]


def to_numpy(result: Array) -> Array:
    return result
