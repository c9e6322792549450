"""`jit`: trace a function into a recording, and replay that as one plan."""

from uopc.tensor.context import hooks
from uopc.tensor.jit.passes import watched

hooks.watched = watched
