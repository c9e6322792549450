"""For NVIDIA GPUs: schedules over the same loop IR, and CUDA. `kernels` lists the passes."""
