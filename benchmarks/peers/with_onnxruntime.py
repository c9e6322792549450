"""The published models in onnxruntime, with all of its graph optimizations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import onnxruntime

from benchmarks.peers import published
from benchmarks.workloads import Array, Workload
from uopc.runtime.cpu import CPUDevice


def function(workload: Workload, compiled: bool) -> Callable[..., Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CPUDevice().target.threads  # By default it ignores quotas.
    with published.onnx_file(workload) as path:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = list(published.inputs(workload))
    return lambda *inputs: session.run(None, dict(zip(names, inputs)))[0]


def build(workload: Workload, compiled: bool) -> Callable[[], Any]:
    return partial(function(workload, compiled), *published.inputs(workload).values())


def from_numpy(array: Array) -> Array:
    return array


def to_numpy(result: Array) -> Array:
    return result
