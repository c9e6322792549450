"""Lowering: a pure function from a graph of UOps to a `Program` of C kernels."""

from uopc.lower.options import Options
from uopc.lower.opts import KernelInfo, Opts
from uopc.lower.pipeline import lower
from uopc.lower.search import Measure

__all__ = ["KernelInfo", "Measure", "Options", "Opts", "lower"]
