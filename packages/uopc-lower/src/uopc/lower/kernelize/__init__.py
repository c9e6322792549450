"""From one shaped graph to a sequence of kernels: prepare, cut, fuse, order."""
