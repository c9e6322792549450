"""The back end of `torch.compile(model, backend="uopc")`. Nothing else in uopc imports PyTorch.

PyTorch finds `backend.compile_graph` through an entry point, so there is nothing to import.
"""
