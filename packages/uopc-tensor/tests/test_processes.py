"""Tensors in a real process: threads, fork, Ctrl-C, and long runs."""

import contextlib
import gc
import os
import signal
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from uopc import nn
from uopc.tensor import Tensor, jit, settings

each_way = pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["plain", "jit"])


@pytest.fixture
def threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(3) as pool:
        yield pool
    sys.setswitchinterval(interval)


@each_way
def test_threads_get_their_own_values(threads, wrap):
    f = wrap(lambda x, w: (x @ w).relu().sum())

    def work(n):
        x, w = Tensor(np.full((32, 32), n, "f")), Tensor(np.ones((32, 32), "f"))
        return {f(x, w).item() for _ in range(200)}

    assert list(threads.map(work, [1, 2, 3])) == [{n * 32**3} for n in (1, 2, 3)]


def test_threads_that_read_one_lazy_update_apply_it_once(threads):
    x = Tensor(np.zeros(1 << 14, "f"))
    for count in range(1, 100):
        x.assign(x + 1)
        assert set(threads.map(lambda _: x.numpy().mean(), range(3))) == {count}


@each_way
def test_a_reader_never_sees_half_an_update(threads, wrap):
    x = Tensor(np.zeros(1 << 16, "f"))
    bump = wrap(lambda: x.assign(x + 1).realize() is None)
    writer = threads.submit(lambda: [bump() for _ in range(300)])
    spreads = {np.ptp(x.numpy())}
    while not writer.done():
        spreads |= {np.ptp(x.numpy()), np.ptp((x * 2).numpy())}
    assert (len(writer.result()), spreads, x.numpy()[0]) == (300, {0}, 300)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_goes_on_after_a_fork():
    x = Tensor(np.ones((256, 256), "f"))
    with settings(threads=2):
        assert (x @ x).numpy().min() == 256
        if not (child := os.fork()):
            status = 1
            try:
                signal.alarm(60)
                status = int((x @ x).numpy().min() != 256 or (x.sum(0) * 3).numpy().min() != 768)
            finally:
                os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@each_way
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # In a finalizer.
def test_an_interrupted_step_happens_wholly_or_not_at_all(wrap):
    big = Tensor(np.zeros(1 << 18, "f"), requires_grad=True)
    square = Tensor(np.zeros((2, 2), "f"), requires_grad=True)
    opt = nn.SGD([big, square], lr=1.0)

    @wrap
    def step():
        opt.zero_grad()
        (big.sum() + square.sum()).backward()
        opt.step()

    def interrupt(*_):
        fired.append(True)
        raise KeyboardInterrupt

    step()
    fired, previous = [], signal.signal(signal.SIGALRM, interrupt)
    try:
        for attempt in range(150):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + attempt * 7e-6)
                while len(fired) == attempt:
                    step()
            assert len({*np.unique(big.numpy()), *square.numpy().flat}) == 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@each_way
def test_keeping_each_loss_keeps_only_scalars(wrap):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm(4), nn.Dropout(0.5))
    opt = nn.AdamW(nn.parameters(model))

    @wrap
    def step(x):
        loss = model(x).square().mean()
        opt.zero_grad()
        loss.backward(opt.params)
        opt.step()
        return loss

    losses, seen = [], []
    for _ in range(20):
        batch = Tensor(np.ones((2, 4), "f"))
        losses.append(step(batch))
        held = [batch, *nn.named_tensors(model).values()]
        seen += [weakref.ref(tensor._value.data) for tensor in held]
    assert len({id(ref()) for ref in seen if ref() is not None}) < 2 * len(held)

    tracemalloc.start()
    try:
        sizes = []
        for _ in range(4):
            for _ in range(100):
                step(batch)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    # A leak shows in every interval, whereas a table that earlier tests filled is rebuilt in one.
    assert np.diff(sizes).min() < 100 * 32
