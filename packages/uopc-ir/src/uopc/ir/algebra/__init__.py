"""The rules that simplify a graph, and those that evaluate one."""
