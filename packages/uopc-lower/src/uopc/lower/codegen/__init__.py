"""From a scheduled program to C: accumulate, partition, vectorize, expand, linearize, render."""
