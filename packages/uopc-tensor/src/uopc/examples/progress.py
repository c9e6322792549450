"""What a training loop prints: a bar on a terminal, some of the losses, and the time per step."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tqdm import tqdm

from uopc.tensor import Tensor, explain

_LINES = 6  # Losses printed after the first.


def run_steps(
    step: Callable[[], Tensor], steps: int, done: int = 0, page: Path | None = None
) -> Iterator[int]:
    """Call `step`, which returns a loss, until `steps` are done. Yields the count after each.

    `page` explains the second step, if there is one, since the first also initializes the model.
    """
    seconds = []
    with tqdm(total=steps, initial=done, unit="step", leave=False, disable=None) as bar:
        for count in range(done + 1, steps + 1):
            start = time.perf_counter()
            if page is not None and count == min(done + 2, steps):
                loss = _explained(step, page).item()
            else:
                loss = step().item()
                seconds.append(time.perf_counter() - start)
            if not math.isfinite(loss):
                raise ValueError(
                    f"training diverged: the loss at step {count} is {loss}; lower --lr"
                )
            if count in (done + 1, steps) or count % math.ceil(steps / _LINES) == 0:
                with bar.external_write_mode():
                    print(f"step {count:{len(str(steps))}}  loss {loss:.4f}", flush=True)
            bar.update()
            yield count
    if seconds:
        median = 1000 * statistics.median(seconds)
        print(f"{median:.2f} ms per step (first step {seconds[0]:.2f} s)")


def _explained(step: Callable[[], Tensor], page: Path) -> Tensor:
    losses = []

    def training_step() -> list[Tensor]:
        losses.append(step())
        return losses

    explain(training_step, path=page)
    return losses[0]
