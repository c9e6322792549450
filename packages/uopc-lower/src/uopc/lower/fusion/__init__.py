"""From a graph to kernels: materialize, cut, fuse, order, extract, and plan the arena."""
