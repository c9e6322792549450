"""The exceptions that a malformed graph, or a set of rules that never settles, raises."""


class UOpError(ValueError):
    """A node or a graph breaks a rule of the IR."""


class RewriteError(RuntimeError):
    """Rewriting does not reach a fixed point. The message names the rules involved."""
