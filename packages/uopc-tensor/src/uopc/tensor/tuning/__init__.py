"""The timed search of `opt=2`, which runs on the inputs of a plan's first run."""
