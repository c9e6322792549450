"""The reference interpreter: what a graph means, computed slowly with NumPy.

It shares no code with lowering, so each can be tested against the other. It needs NumPy, which
`import uopc.ir` never loads.
"""

from uopc.ir.interpreter.machine import interpret

__all__ = ["interpret"]
