"""The operators that PyTorch rewrites in terms of others, before the table sees them.

An entry in the table wins over a decomposition. An operator has one if it cannot be decomposed, if
its decomposition lowers badly or drops a check, or if it is common: tracing one takes milliseconds.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Final

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from uopc.pytorch.operators.conversion import entry_of

# PyTorch has decompositions of these too, outside its core set.
_BEYOND_CORE: Final = """
    _adaptive_avg_pool2d _batch_norm_no_update _batch_norm_with_update_functional
    addmv batch_norm_backward dist grid_sampler_2d narrow_copy permute_copy
    tril_indices triu_indices unbind_copy upsample_bicubic2d upsample_bilinear2d
    upsample_nearest2d upsample_trilinear3d view_copy
"""


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """The table to give `aot_autograd`."""
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _BEYOND_CORE.split()])
    every = {**core_aten_decompositions(), **more}
    return {target: function for target, function in every.items() if entry_of(target) is None}
