"""The CPU runtime: builds a `Program` with the C compiler and runs it on a pool of threads."""

from uopc.runtime.cpu.device import CPUDevice

__all__ = ["CPUDevice"]
