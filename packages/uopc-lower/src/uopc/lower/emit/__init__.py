"""From loops to source, as far as C and CUDA are alike: accumulate, expand, linearize, write."""
