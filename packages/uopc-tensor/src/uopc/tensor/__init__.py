"""Lazy tensors, whose expressions and gradients are compiled into generated kernels."""

from uopc.ir import dtypes
from uopc.tensor.context.config import settings
from uopc.tensor.context.modes import eval_mode, is_training, no_grad, train_mode
from uopc.tensor.custom.gradients import custom_vjp
from uopc.tensor.custom.operations import custom_op
from uopc.tensor.debug.explain import explain
from uopc.tensor.export.folder import export
from uopc.tensor.jit.decorator import jit
from uopc.tensor.kernels import custom_kernel, plan
from uopc.tensor.tensor import Tensor, get_rng_state, set_rng_state

__all__ = [
    "Tensor",
    "custom_kernel",
    "custom_op",
    "custom_vjp",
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
