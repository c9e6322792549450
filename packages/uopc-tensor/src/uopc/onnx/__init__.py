"""Run ONNX models: `load` turns a file into a function of tensors."""

import importlib.util

if importlib.util.find_spec("onnx") is None:
    raise ModuleNotFoundError("uopc.onnx needs the onnx package: pip install onnx", name="onnx")

from uopc.onnx.model import Model, load

__all__ = ["Model", "load"]
