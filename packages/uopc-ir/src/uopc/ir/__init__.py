"""The uopc intermediate representation: one node type, and rewriting over it."""

from uopc.ir.bounds import vmax, vmin
from uopc.ir.dtype import DType, dtypes
from uopc.ir.errors import UOpError
from uopc.ir.node import UOp, range_, sink
from uopc.ir.ops import AddrSpace, AxisType, CallArg, Ops, ParamArg, RangeArg

__all__ = [
    "AddrSpace",
    "AxisType",
    "CallArg",
    "DType",
    "Ops",
    "ParamArg",
    "RangeArg",
    "UOp",
    "UOpError",
    "dtypes",
    "range_",
    "sink",
    "vmax",
    "vmin",
]
