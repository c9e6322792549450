"""The CUDA runtime: runs a `Program` on an NVIDIA GPU, or in a simulator of one."""

from uopc.runtime.cuda.device import CUDADevice
from uopc.runtime.cuda.simulator.device import CUDASimulator

__all__ = ["CUDADevice", "CUDASimulator"]
