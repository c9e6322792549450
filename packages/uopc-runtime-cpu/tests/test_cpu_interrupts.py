"""Ctrl-C in kernels that would never end. Each test has a process of its own."""

import pytest
from handwritten import output_of

PRELUDE = """
    import signal, threading
    signal.signal(signal.SIGINT, signal.default_int_handler)
    INCLUDES = ("#include <signal.h>", "#include <unistd.h>")
    PRESS, FOREVER = "kill(getpid(), SIGINT);", "for (volatile int ever = 1; ever;) {}"

    def attempt(loaded, nbytes=4):
        "How the run ended, whether it finished, and the first element of its buffer."
        buffer, data = device.allocate(nbytes), memoryview(bytearray(nbytes)).cast("i")
        buffer.write(data)
        finished, end = bytearray(1), "returned"
        try:
            loaded.run([buffer], [buffer], finished=finished)
        except KeyboardInterrupt:
            end = "interrupted"
        buffer.read(data)
        return f"{end} {finished[0]} {data[0]}"
"""


def lines_of(text, cache):
    return output_of(PRELUDE + text, cache).splitlines()


@pytest.mark.parametrize(("threads", "chunks"), [(1, 1), (1, 1000), (4, 4), (4, 1000)])
def test_every_thread_stops_time_after_time_and_the_next_run_works(kernel_cache, threads, chunks):
    text = f"""
    device = make_device(threads={threads})
    last = "__atomic_add_fetch(a, 1, __ATOMIC_SEQ_CST) == {threads}"
    body = f"if ({{last}}) {{PRESS}} {{FOREVER}}"
    endless = kernel(body, OUT, chunks={chunks}, declarations=INCLUDES)
    loaded = device.load(program(endless, inputs=1, reuses=0))
    print({{(attempt(loaded), device.run(squares(99))[0][98]) for _ in range(10)}})
    print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
    """
    assert lines_of(text, kernel_cache) == ["{('interrupted 0 0', 9604)}", "set()"]


def test_the_signal_may_land_in_another_thread(kernel_cache):
    text = """
    device, (reader, writer) = make_device(), os.pipe()
    body = f"if (write({writer}, a, 1)) {FOREVER}"
    loaded = device.load(program(kernel(body, OUT, declarations=INCLUDES)))
    threading.Thread(target=lambda: os.read(reader, 1) and signal.raise_signal(2)).start()
    print(attempt(loaded))
    """
    assert lines_of(text, kernel_cache) == ["interrupted 0 0"]


def test_an_update_is_taken_back_or_else_finished(kernel_cache):
    text = """
    device = make_device()
    add, read = kernel("++*a;", OUT, symbol="add"), kernel("(void)*a;", IN, symbol="look")
    press = kernel("raise(SIGINT);", symbol="press", declarations=INCLUDES)
    as_input = kernel("++*a;", IN, symbol="add")
    heavy = kernel("++*a;", OUT, symbol="add", operations=10**13)
    for size, kernels in [
        (1, [add, press, add]),
        (1, [as_input, press, as_input]),
        (1 << 23, [read, press, add]),
        (1 << 23, [add, press, add]),
        (1 << 23, [as_input, press, as_input]),
        (1 << 23, [heavy, press, add]),
    ]:
        print(attempt(device.load(program(*kernels, size=size, inputs=1, reuses=0)), 4 * size))
    """
    undone, done = "interrupted 0 0", "interrupted 1 2"
    assert lines_of(text, kernel_cache) == [undone, undone, undone, done, done, undone]


def test_only_a_run_that_was_slow_is_backed_up_again(kernel_cache):
    text = """
    from types import SimpleNamespace
    from uopc.runtime.cpu import executable
    device = make_device()
    body = "++*a; if (getenv(\\"PRESS\\")) raise(SIGINT);"
    update = kernel(body, OUT, declarations=(*INCLUDES, "#include <stdlib.h>"))
    for seconds in (0.01, 10):
        loaded = device.load(program(update, size=1 << 20, inputs=1, reuses=0))
        executable.time = SimpleNamespace(perf_counter=iter([0, seconds, 0]).__next__)
        attempt(loaded, 4 << 20)
        os.environ["PRESS"] = "1"
        print(attempt(loaded, 4 << 20))
        del os.environ["PRESS"]
    """
    assert lines_of(text, kernel_cache) == ["interrupted 1 1", "interrupted 0 0"]


def test_a_handler_that_raises_nothing_gets_each_signal_and_the_result_is_right(kernel_cache):
    text = """
    device, seen = make_device(), []
    update = kernel("++*a; raise(SIGINT); ++*a;", OUT, declarations=INCLUDES)
    loaded = device.load(program(update, inputs=1, reuses=0))
    for handler in (lambda *_: seen.append(1), signal.SIG_IGN):
        signal.signal(signal.SIGINT, handler)
        print(attempt(loaded), len(seen))
    """
    assert lines_of(text, kernel_cache) == ["returned 1 2 4"] * 2


def test_a_handler_that_was_saved_during_a_run_may_come_back_after_it(kernel_cache):
    """C's `system` does that, if another thread calls it meanwhile."""
    text = """
    import ctypes
    device, saved, libc = make_device(), ctypes.create_string_buffer(1024), ctypes.CDLL(None)
    def load(body):
        return device.load(program(kernel(body, OUT, declarations=INCLUDES)))
    attempt(load(f"sigaction(SIGINT, 0, (void *){ctypes.addressof(saved)});"))
    libc.signal(signal.SIGINT, ctypes.c_void_p(signal.SIG_IGN))
    attempt(load(""))
    libc.sigaction(signal.SIGINT, saved, None)
    print(attempt(load(PRESS + FOREVER)))
    """
    assert lines_of(text, kernel_cache) == ["interrupted 0 0"]


def test_a_stop_within_another_signals_handler_leaves_that_signal_unblocked(kernel_cache):
    text = """
    handler = "static void slow(int number) { " + PRESS + FOREVER + " }"
    body = "signal(SIGUSR1, slow); raise(SIGUSR1);"
    made = program(kernel(body, OUT, declarations=(*INCLUDES, handler)))
    device = make_device()
    print(attempt(device.load(made)), signal.pthread_sigmask(signal.SIG_BLOCK, []))
    """
    assert lines_of(text, kernel_cache) == ["interrupted 0 0 set()"]


def test_a_run_in_another_thread_goes_on_and_may_fork(kernel_cache):
    text = """
    device, (reader, writer), (waiting, release) = make_device(threads=2), os.pipe(), os.pipe()
    def load(body):
        return device.load(program(kernel(body, OUT, declarations=INCLUDES), inputs=1, reuses=0))
    other = load(f"*a = write({writer}, a, 1); while (read({waiting}, &chunk, 1) < 1); ++*a;")
    own, pressing = load(f"if (write({writer}, a, 1)) {FOREVER}"), load(PRESS + FOREVER)
    def fork_and_press():
        os.read(reader, 1), os.read(reader, 1)
        if not (child := os.fork()):
            os._exit(attempt(pressing) != "interrupted 0 0")
        print("child", os.waitpid(child, 0)[1])
        os.kill(os.getpid(), signal.SIGINT)
    threading.Thread(target=lambda: print(attempt(other))).start()
    threading.Thread(target=fork_and_press).start()
    print(attempt(own))
    os.write(release, b"x")
    """
    assert lines_of(text, kernel_cache) == ["child 0", "interrupted 0 0", "returned 1 2"]
