"""A buffer that has no memory until a kernel needs it, since its bytes can be made again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from uopc.runtime.cpu.memory import CPUBuffer


class DeferredBuffer(CPUBuffer):
    """Reading or copying it takes memory only for that time. Any other use takes it for good."""

    __slots__ = ("_made", "_make")

    def __init__(self, nbytes: int, make: Callable[[], Any]) -> None:
        self.nbytes = nbytes
        self._make: Callable[[], Any] | None = make
        self._made: list[CPUBuffer] = []  # Threads may each add one. All use the first.

    def __getattr__(self, name: str) -> Any:
        if name not in ("record", "_pointer"):
            raise AttributeError(name)
        self._made.append(self._present())
        del self._made[1:]
        self.record, self._pointer, self._make = self._made[0].record, self._made[0]._pointer, None
        return getattr(self, name)

    def _present(self) -> CPUBuffer:
        """The buffer that it has become, or else a new one."""
        make = self._make
        return self._made[0] if self._made or make is None else make()

    def copy(self) -> CPUBuffer:
        """A new buffer with the same bytes."""
        present = self._present()
        return present.copy() if present in self._made else present

    def read(self, into: memoryview) -> None:
        """Copy the buffer to `nbytes` contiguous bytes."""
        self._present().read(into)

    def view(self) -> memoryview:
        """Its bytes, to be read, which last as long as the view does."""
        return self._present().view().toreadonly()
