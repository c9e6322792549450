"""The random state as a tensor, so that it can be saved with the others."""

from __future__ import annotations

from uopc.ir import dtypes
from uopc.tensor.lazy.handle import TRACE
from uopc.tensor.random import counter
from uopc.tensor.tensor import Tensor, require_tensors


def get_rng_state() -> Tensor:
    """The random state, for `set_rng_state`."""
    if TRACE.get() is not None:
        raise RuntimeError("jit: the random state was read during a trace; read it outside")
    return Tensor([counter.COUNTER.state], dtypes.u64)


def set_rng_state(state: Tensor) -> None:
    """Go on drawing random numbers from a state that `get_rng_state` gave."""
    require_tensors("set_rng_state", [state])
    if state.dtype is not dtypes.u64 or state.shape != (1,):
        raise ValueError(f"set_rng_state: the state must be u64[1], got {state._value.kind}")
    counter.set_state(state.item())
