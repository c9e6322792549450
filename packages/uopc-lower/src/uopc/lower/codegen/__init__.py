"""From a scheduled loop program to C: accumulate, partition, vectorize, expand, linearize, render."""
