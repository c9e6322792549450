"""Graphs as text: the `.uir` format in both directions, and Graphviz."""
