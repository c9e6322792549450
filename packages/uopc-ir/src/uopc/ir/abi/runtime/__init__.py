"""What every runtime does alike: checking programs and buffers, and passing numbers and arrays."""

from uopc.ir.abi.runtime.elements import SCALAR_BYTES, ScalarPacker, check_transfer, run_on_arrays
from uopc.ir.abi.runtime.ieee import ieee_source
from uopc.ir.abi.runtime.validation import (
    buffer_sizes,
    checked_buffers,
    nbytes_behind,
    require_consistent,
    wrong_target,
)

__all__ = [
    "SCALAR_BYTES",
    "ScalarPacker",
    "buffer_sizes",
    "check_transfer",
    "checked_buffers",
    "ieee_source",
    "nbytes_behind",
    "require_consistent",
    "run_on_arrays",
    "wrong_target",
]
