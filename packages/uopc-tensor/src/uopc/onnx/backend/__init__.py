"""ONNX's standard backend interface, on NumPy arrays. This module itself is the backend."""

from uopc.onnx.backend.functions import is_compatible, prepare, run_model, run_node, supports_device

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]
