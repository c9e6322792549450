"""Lowering: a pure function from a graph of UOps to a `Program` of C kernels."""

from uopc.lower.options import Options
from uopc.lower.pipeline import lower

__all__ = ["Options", "lower"]
