"""Patterns, the engine that applies rules to a graph, and the inlining of calls."""
