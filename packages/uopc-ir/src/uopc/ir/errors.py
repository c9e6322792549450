"""The exception that a malformed node or graph raises."""


class UOpError(ValueError):
    """A node or a graph breaks a rule of the IR."""
