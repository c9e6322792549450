"""`eval_mode` and `no_grad` in generators, coroutines and threads."""

import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from uopc import nn
from uopc.tensor import Tensor, eval_mode, is_training, no_grad, train_mode

WEIGHT = Tensor([1.0], requires_grad=True)
ON, OFF = (True, True), (False, False)


def seen():
    return is_training(), (WEIGHT * 2).requires_grad


def test_a_decorated_generator_has_the_mode_and_its_caller_does_not():
    log = []

    @eval_mode()
    @no_grad()
    def stream():
        try:
            log.append((yield seen()))
            with train_mode():
                yield seen()
                yield seen()
            yield seen()
        except KeyError:
            yield seen()
        finally:
            log.append(seen())
        return "done"

    assert inspect.isgeneratorfunction(stream)
    body = stream()
    assert (next(body), seen()) == (OFF, ON)
    assert (body.send("sent"), seen()) == ((True, False), ON)
    with eval_mode():
        assert (next(body), seen()) == ((True, False), (False, True))
    assert (next(body), body.throw(KeyError()), seen()) == (OFF, OFF, ON)
    with pytest.raises(StopIteration, match="done"):
        next(body)
    next(body := stream())
    body.close()
    assert (log, seen()) == (["sent", OFF, OFF], ON)


def test_a_generator_that_a_decorated_function_returns_has_the_mode():
    assert list(eval_mode()(lambda: (is_training() for _ in range(2)))()) == [False, False]


def test_a_coroutine_or_stream_behind_another_decorator_has_the_mode():
    async def evaluate():
        await asyncio.sleep(0)
        return is_training()

    async def stream():
        yield await evaluate()

    async def both():
        first, second = (eval_mode()(lambda f=f: f())() for f in (evaluate, stream))
        return await asyncio.create_task(first), [(x, is_training()) async for x in second]

    assert asyncio.run(both()) == (False, [(False, True)])


def test_blocks_can_end_in_any_order():
    def stream():
        with eval_mode(), no_grad():
            yield seen()
            yield seen()

    first, second = stream(), stream()
    assert (next(first), next(second)) == (OFF, OFF)
    assert (list(first), list(second), seen()) == ([OFF], [OFF], ON)


def test_a_decorated_coroutine_or_stream_has_the_mode_and_other_tasks_do_not():
    closed = []

    @eval_mode()
    @no_grad()
    async def evaluate():
        await asyncio.sleep(0)
        return seen(), await asyncio.to_thread(seen)

    @eval_mode()
    @no_grad()
    async def stream():
        try:
            for _ in range(2):
                await asyncio.sleep(0)
                yield seen()
        finally:
            closed.append(seen())

    async def train():
        await anext(unfinished := stream())
        await unfinished.aclose()
        return [(inner, seen()) async for inner in stream()]

    async def both():
        return await asyncio.gather(evaluate(), train())

    assert inspect.iscoroutinefunction(evaluate) and inspect.isasyncgenfunction(stream)
    assert asyncio.run(both()) == [(OFF, OFF), [(OFF, ON)] * 2]
    assert closed == [OFF, OFF]


@pytest.mark.parametrize("block_has_ended", [False, True])
def test_a_worker_never_trains_on_what_it_was_given_to_evaluate(block_has_ended):
    norm, go = nn.BatchNorm(2), threading.Event()

    def work():
        go.wait()
        return norm(Tensor([[10.0, 10.0], [12.0, 12.0]]))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(is_training).result()
        with eval_mode():
            future = pool.submit(work)
            if not block_has_ended:
                go.set()
                future.exception()
        go.set()
        with pytest.raises(RuntimeError, match=r"within eval_mode\(\) or train_mode\(\)"):
            future.result()
        assert pool.submit(eval_mode()(work)).result().shape == (2, 2)
        assert pool.submit(train_mode()(is_training)).result()
    assert norm.running_mean.tolist() == [0, 0]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(is_training).result()


def test_a_worker_that_evaluates_puts_only_its_own_workers_in_doubt():
    @eval_mode()
    def evaluate():
        with ThreadPoolExecutor(1) as own:
            return own.submit(is_training).exception(), peer.submit(is_training).result()

    with ThreadPoolExecutor(1) as peer, ThreadPoolExecutor(1) as pool:
        assert peer.submit(is_training).result()
        error, peer_trains = pool.submit(evaluate).result()
        assert isinstance(error, RuntimeError) and peer_trains and is_training()
