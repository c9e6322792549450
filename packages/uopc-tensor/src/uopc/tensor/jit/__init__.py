"""`jit`: trace a function into a recording, and replay that as one plan."""
