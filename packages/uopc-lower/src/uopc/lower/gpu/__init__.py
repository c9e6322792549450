"""For NVIDIA GPUs: schedules over the same loop IR, and CUDA. `rows` picks a schedule."""
