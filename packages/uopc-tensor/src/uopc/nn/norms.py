"""Normalization layers. Each `weight` starts at one and each `bias` at zero."""

from __future__ import annotations

from uopc.tensor import Tensor, dtypes, is_training
from uopc.tensor.ops.arguments import Sizes, new_shape, probability
from uopc.tensor.ops.promotion import promote
from uopc.tensor.ops.reductions import centre
from uopc.tensor.updates import assign_because


class LayerNorm:
    """(x - mean) / sqrt(var + eps) * weight + bias, over last axes of the shape `n`."""

    def __init__(self, n: Sizes, eps: float = 1e-5, *, bias: bool = True) -> None:
        self.weight = Tensor.ones(new_shape("LayerNorm", (n,)), requires_grad=True)
        self.bias = Tensor.zeros(n, requires_grad=True) if bias else None
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return x.layer_norm(self.weight.shape, self.weight, self.bias, self.eps)


class RMSNorm:
    """x / sqrt(mean(x²) + eps) * weight, over last axes of the shape `n`."""

    def __init__(self, n: Sizes, eps: float = 1e-6) -> None:
        self.weight = Tensor.ones(new_shape("RMSNorm", (n,)), requires_grad=True)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return x.rms_norm(self.weight.shape, self.weight, self.eps)


class GroupNorm:
    """`LayerNorm` over each of `groups` groups of the `n` channels of (batch, n, ...)."""

    def __init__(self, groups: int, n: int, eps: float = 1e-5) -> None:
        groups, n = new_shape("GroupNorm", (groups, n))
        if not groups or n % groups:
            raise ValueError(f"GroupNorm: {n} channels do not form {groups} groups")
        self.weight = Tensor.ones(n, requires_grad=True)
        self.bias = Tensor.zeros(n, requires_grad=True)
        self.groups, self.eps = groups, eps

    def __call__(self, x: Tensor) -> Tensor:
        return x.group_norm(self.groups, self.weight, self.bias, self.eps)


class BatchNorm:
    """Normalizes each of the `n` channels of (batch, n, ...) over all the other axes.

    In training it uses the batch's mean and variance, and moves `running_mean` and `running_var`
    the share `momentum` of the way towards them. Within `eval_mode` it uses the running ones.
    A run that fails, as on a bad label, leaves them as they were.
    """

    def __init__(self, n: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        self.weight = Tensor.ones(new_shape("BatchNorm", (n,)), requires_grad=True)
        self.bias = Tensor.zeros(n, requires_grad=True)
        self.running_mean = Tensor.zeros(n)
        self.running_var = Tensor.ones(n)
        self.eps = eps
        self.momentum = probability("BatchNorm", "momentum", momentum, dtypes.f64).value

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[1:2] != self.weight.shape:
            raise ValueError(f"BatchNorm: needs (batch, {len(self.weight)}, ...), got {x.shape}")
        mean, var = self._learn(x) if is_training() else (self.running_mean, self.running_var)
        return x.batch_norm(mean, var, self.weight, self.bias, eps=self.eps)

    def _learn(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The statistics of a batch, which the running ones then move towards."""
        count = x.numel() // max(x.shape[1], 1)
        if count < 2:
            raise ValueError(
                f"BatchNorm: training needs two values for each channel, got {x.shape}"
            )
        wide, axes = x.cast(promote(x.dtype, dtypes.f32)), (0, *range(2, x.ndim))
        mean, var = wide._along(centre, axes, False), wide.var(axes)
        unbiased = var.detach() * (count / (count - 1))
        for running, new in ((self.running_mean, mean.detach()), (self.running_var, unbiased)):
            moved = running * (1 - self.momentum) + new * self.momentum
            assign_because(running, moved.cast(running.dtype), mean)
        return mean, var
