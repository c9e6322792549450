"""The exceptions that a malformed graph, or a set of rules that never settles, raises."""


class UOpError(ValueError):
    """A node or a graph breaks a rule of the IR."""


class RewriteError(RuntimeError):
    """Rewriting does not reach a fixed point. The message names the rules involved."""


def limit(count: int, most: int, what: str) -> None:
    """Raise `UOpError`, in the words that every limit has, if the count is above the most."""
    if count > most:
        raise UOpError(f"the program is over the limit of {most:,} {what}")
