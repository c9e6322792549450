"""The uopc intermediate representation: one node type, and rewriting over it."""

from uopc.ir.algebra import simplify
from uopc.ir.autodiff import gradient
from uopc.ir.bounds import vmax, vmin
from uopc.ir.dtype import DType, dtypes
from uopc.ir.errors import RewriteError, UOpError
from uopc.ir.evaluation import run, to_python
from uopc.ir.node import UOp, range_, sink
from uopc.ir.ops import AddrSpace, AxisType, CallArg, Ops, ParamArg, RangeArg
from uopc.ir.pattern import UPat
from uopc.ir.rewrite import PatternMatcher, graph_rewrite
from uopc.ir.text.graphviz import to_dot
from uopc.ir.text.parser import parse
from uopc.ir.text.printer import to_uir
from uopc.ir.text.syntax import ParseError
from uopc.ir.verifier import verify

__all__ = [
    "AddrSpace",
    "AxisType",
    "CallArg",
    "DType",
    "Ops",
    "ParamArg",
    "ParseError",
    "PatternMatcher",
    "RangeArg",
    "RewriteError",
    "UOp",
    "UOpError",
    "UPat",
    "dtypes",
    "gradient",
    "graph_rewrite",
    "parse",
    "range_",
    "run",
    "simplify",
    "sink",
    "to_dot",
    "to_python",
    "to_uir",
    "verify",
    "vmax",
    "vmin",
]
