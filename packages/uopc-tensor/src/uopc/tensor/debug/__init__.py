"""Seeing inside: Python lines, the NaN check, profiles and the page that `explain` writes."""

from uopc.tensor.context import hooks
from uopc.tensor.debug.recompiles import plan_difference
from uopc.tensor.debug.sites import note
from uopc.tensor.debug.watching import run_watched

hooks.debugger = hooks.Debugger(note, plan_difference, run_watched)
