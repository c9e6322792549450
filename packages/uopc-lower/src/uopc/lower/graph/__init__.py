"""Passes over the whole graph, before it has kernels: prepare, crop, recompute, spread, casts."""
