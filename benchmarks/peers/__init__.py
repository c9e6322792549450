"""The contestants. Each module has `build(workload, compiled)` and `to_numpy(result)`.

`build` returns a function that runs the workload once, to its end, and returns the result. For
shapes that change, some also have `function(workload, compiled)`, whose result takes the inputs as
arguments, and `from_numpy(array)`, which makes one.
"""

from __future__ import annotations

from typing import NamedTuple

from benchmarks.workloads import ONNX_KINDS


class Peer(NamedTuple):
    """`library` is what it imports, and `kinds` what it can run if that is not everything."""

    library: str
    compiled: bool
    kinds: tuple[str, ...] = ()
    settings: tuple[tuple[str, str], ...] = ()  # Variables of its environment.


PEERS = {
    "uopc": Peer("uopc", compiled=True),
    "uopc-eager": Peer("uopc", compiled=False),
    "uopc-opt2": Peer("uopc", compiled=True),
    "uopc-fast": Peer("uopc", compiled=True, settings=(("UOPC_PRECISION", "fast"),)),
    "uopc-bf16": Peer("uopc", compiled=True, settings=(("UOPC_PRECISION", "bf16"),)),
    "torch": Peer("torch", compiled=False),
    "torch.compile": Peer("torch", compiled=True),
    "jax": Peer("jax", compiled=True),
    "numpy": Peer("numpy", compiled=False, kinds=("matmul",)),
    "tinygrad": Peer("tinygrad", compiled=True),
    "onnxruntime": Peer("onnxruntime", compiled=True, kinds=ONNX_KINDS),
}
# onnxruntime runs only files, so it has a column in no other section than theirs.
RIVALS = tuple(name for name, peer in PEERS.items() if peer.library not in ("uopc", "onnxruntime"))
