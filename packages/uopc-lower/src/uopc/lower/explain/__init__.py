"""What lowering did and why, for people: an account of its decisions, and loops in outline."""

from uopc.lower.explain.decisions import Block, KernelAccount, Stage, account
from uopc.lower.explain.outlines import outline

__all__ = ["Block", "KernelAccount", "Stage", "account", "outline"]
