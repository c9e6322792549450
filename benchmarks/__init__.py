"""Times uopc beside its peers. `python -m benchmarks --help` lists what it can measure."""
