"""A GPU on the CPU. It runs the same CUDA text, and reports what a GPU would let pass."""
