"""Lazy tensors, whose expressions and gradients are compiled into generated kernels."""

from uopc.ir import dtypes
from uopc.tensor.config import settings
from uopc.tensor.exporting.folder import export
from uopc.tensor.inspecting.explain import explain
from uopc.tensor.jitting.decorator import jit
from uopc.tensor.modes import eval_mode, is_training, no_grad, train_mode
from uopc.tensor.tensor import Tensor, custom_kernel, get_rng_state, plan, set_rng_state

__all__ = [
    "Tensor",
    "custom_kernel",
    "dtypes",
    "eval_mode",
    "explain",
    "export",
    "get_rng_state",
    "is_training",
    "jit",
    "no_grad",
    "plan",
    "set_rng_state",
    "settings",
    "train_mode",
]
