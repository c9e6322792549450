"""Exported functions build in an empty folder, and give what uopc gives."""

import functools
import itertools
import logging
import os
import platform
import random
import re
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from exported_programs import COMPILERS, CROSS, TARGET, build, execute, outputs

from uopc import nn
from uopc.cli import main
from uopc.examples import digits
from uopc.examples.mnist import CNN, MLP
from uopc.tensor import Tensor, dtypes, eval_mode, export, jit, settings
from uopc.tensor.devices.targets import target_named


@pytest.fixture(autouse=True)
def two_threads_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with settings(threads=2):
        yield


def batches(count, size):
    sample, _ = digits.read_sample()
    rows = np.random.default_rng(0).permutation(len(sample.labels))[: count * size]
    return [(sample.images[at], sample.labels[at].astype("i4")) for at in rows.reshape(count, size)]


def test_mnist_inference_matches():
    model, ((images, _),) = CNN(), batches(1, 3)

    def classify(images):
        logits = model(images.float() / 255)
        return {"logits": logits, "digit": logits.argmax()}

    export(classify, [Tensor(images * 0)], ".", target=TARGET)
    assert sorted(os.listdir()) == ["main.c", "model.c", "model.h", "model.safetensors"]
    want = classify(Tensor(images))
    Tensor.realize_all(*want.values())
    for compiler in COMPILERS:
        build(compiler=compiler)
        logits, digit = outputs([images])
        np.testing.assert_allclose(logits, want["logits"].numpy().ravel(), rtol=1e-5, atol=1e-6)
        assert digit.tolist() == want["digit"].tolist()


@pytest.mark.parametrize("more", [[], [[Tensor.zeros(9, 256)]]], ids=["fixed", "lengths"])
def test_weights_are_packed_when_opened_and_saved_as_they_were(more):
    first, second, norm = nn.Linear(256, 330), nn.Linear(330, 32), Tensor.rand(330).realize()
    calls = Tensor.zeros(()).realize()  # With state, the example saves.

    def run(x):
        calls.assign(calls + 1)
        return second(first(x) * norm.sqrt())

    x = Tensor.randn(3, 256).realize()
    export(run, [x], ".", target=TARGET, more_examples=more)
    assert "PACKING = 4 " in (source := Path("model.c").read_text()) and "UNPACKING = 2 " in source
    for compiler in COMPILERS:
        build(compiler=compiler)
        if more:
            assert not execute().returncode
        else:
            (got,) = outputs([x.numpy()])
            np.testing.assert_allclose(got, run(x).numpy().ravel(), rtol=1e-4, atol=1e-5)
        before, after = nn.load("model.safetensors"), nn.load("model.after.safetensors")
        matrices = [name for name in before if before[name].ndim == 2]
        assert len(matrices) == 2
        assert all((before[name].numpy() == after[name].numpy()).all() for name in matrices)


def test_a_quantized_layer_matches():
    pairs, scales = (Tensor.rand(20, 2, 16) * 256).cast(dtypes.u8), Tensor.rand(20, 2).half()
    pairs, scales, x = pairs.realize(), scales.realize(), Tensor.randn(3, 64).realize()

    def layer(x):
        return x.quantized_linear(Tensor.cat([pairs & 15, pairs >> 4], -1), scales)

    export(layer, [x], ".", target=TARGET)
    for compiler in COMPILERS:
        build(compiler=compiler)
        np.testing.assert_allclose(outputs([x.numpy()])[0], layer(x).numpy().ravel(), atol=1e-3)


def test_a_training_step_matches_and_its_weights_come_back():
    model, dropout, calls = MLP(), nn.Dropout(0.2), batches(6, 16)
    opt = nn.AdamW(nn.parameters(model), eps=1e-4)

    @jit
    def step(images, labels):
        loss = model(dropout(images.float() / 255)).cross_entropy(labels)
        opt.zero_grad()
        loss.backward(opt.params)
        opt.step(loss)
        return loss

    step(*map(Tensor, calls[0]))  # The export goes on from the state as it is.
    export(step, list(map(Tensor, calls[0])), ".", target=TARGET, tensors=nn.named_tensors(model))
    want = [step(*map(Tensor, call)).item() for call in calls]
    for compiler in COMPILERS:
        build(compiler=compiler)
        np.testing.assert_allclose(np.concatenate(outputs(*calls)), want, rtol=1e-5)
    pytest.importorskip("safetensors")
    saved = nn.load("model.after.safetensors")
    for name, tensor in nn.named_tensors(model).items():
        np.testing.assert_allclose(saved[name].numpy(), tensor.numpy(), atol=1e-6)


def test_a_step_that_skips_rows_refuses_a_checkpoint_with_weight_decay():
    model, tokens = nn.Embedding(4096, 64), np.array([3, 7], "i4")
    opt = nn.SGD(nn.parameters(model))

    def step(tokens):
        loss = model(tokens).sum()
        opt.zero_grad()
        loss.backward()
        opt.step(loss)
        return loss

    export(step, Tensor(tokens), ".", target=TARGET, tensors=nn.named_tensors(model))
    build()
    assert len(outputs([tokens])) == 1
    opt.wd = 0.5
    nn.save_checkpoint("model.safetensors", model, optimizer=opt)
    assert "outside what an operation accepts" in execute("0.bin").stderr


@pytest.mark.skipif(CROSS or platform.machine() != "x86_64", reason="needs x86-64")
@pytest.mark.parametrize("target", ["sse2", "avx2", "avx512", "generic"])
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_named_targets_need_no_flags_and_no_threads(target, compiler):
    weight, x = Tensor.randn(19, 21).realize(), np.linspace(-2, 2, 57, dtype="f").reshape(3, 19)

    def layer(x):
        return (x @ weight).cast(dtypes.f16).contiguous().float().softmax()

    export(layer, Tensor(x), ".", target=target)
    build("-DUOPC_NO_THREADS", compiler=compiler, libraries=())
    order = ["generic", "sse2", "avx2", "avx512"]
    if order.index(target) > order.index(target_named("host").isa):
        assert f"this CPU lacks {target}" in execute().stderr
    else:
        np.testing.assert_allclose(outputs([x])[0], layer(Tensor(x)).numpy().ravel(), rtol=1e-2)


def test_state_can_swap_accumulate_and_be_returned():
    a, b, w = Tensor([1.0, 2.0]), Tensor([3.0, 4.0]), Tensor([5.0, 6.0], requires_grad=True)
    w.grad = Tensor([1.0, 1.0])

    def step(x, y, empty, scale):
        old = a + 0
        a.assign(b + x)
        b.assign(old * scale)
        (w * y).sum().backward([w])
        return old, a, x, x, w.grad, empty + 1, (x > 1).cast(dtypes.i64) << 40, x > 1, "ignored"

    one, nothing = Tensor([0.0, 0.0]), np.zeros((0, 3), "f")
    export(step, (one, one, Tensor(nothing), 2), ".", target=TARGET)
    build()
    calls = [(np.array([k, 2], "f"), np.array([7, k], "f"), nothing) for k in range(3)]
    want = [x.numpy().ravel().tolist() for call in calls for x in step(*map(Tensor, call), 2)[:-1]]
    assert [line.tolist() for line in outputs(*calls)] == want


CALLER = r"""
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include "count.h"
#include "sums.h"

static char bytes[4096];
static void *sum_often(void *instance) {
    _Thread_local static float x[SUMS_INPUT0_SIZE + 1], y[SUMS_OUTPUT0_SIZE];
    for (int turn = 0; turn < 20; turn++) {
        for (int at = 0; at < SUMS_INPUT0_SIZE; at++) x[at + 1] = turn + at / 512;
        assert(sums_run(instance, x + 1, y) == SUMS_OK);
        for (int at = 0; at < SUMS_OUTPUT0_SIZE; at++) assert(y[at] == 512 * (turn + at));
    }
    return NULL;
}

int main(void) {
    count_instance *a, *b;
    assert(count_open(&a, "missing", 0) == COUNT_FILE_ERROR && !a);
    assert(count_open(&a, "sums.safetensors", 0) == COUNT_WRONG_WEIGHTS);
    assert(count_open(NULL, "count.safetensors", 0) == COUNT_NULL_ARGUMENT);
    size_t size = fread(bytes, 1, sizeof bytes, fopen("count.safetensors", "rb"));
    assert(count_open_memory(&a, bytes, size - 1, 0) == COUNT_WRONG_WEIGHTS);
    assert(count_open_memory(&a, bytes, size + 1, 0) == COUNT_WRONG_WEIGHTS);
    for (size_t at = 0; at < size; at++) {
        bytes[at] ^= 1;
        assert(count_open_memory(&a, bytes, size, 0) == COUNT_WRONG_WEIGHTS);
        bytes[at] ^= 1;
    }
    assert(count_open_memory(&a, bytes, size, 0) == COUNT_OK);

    int64_t index = 3, divisor = 1, total = -1;
    assert(count_run(a, &index, &divisor, &total) == COUNT_INDEX_ERROR);
    index = 2, divisor = 0;
    assert(count_run(a, &index, &divisor, &total) == COUNT_DIVISION_ERROR && total == -1);
    assert(count_run(a, &index, NULL, &total) == COUNT_NULL_ARGUMENT && divisor == 0);
    divisor = 2;
    assert(count_run(a, &index, &divisor, &total) == COUNT_OK && total == 15 && divisor == 3);
    assert(count_save(a, "missing/state") == COUNT_FILE_ERROR && !count_save(a, "state"));
    assert(count_open(&b, "state", 0) == COUNT_OK);
    assert(count_run(a, &index, &divisor, &total) == COUNT_OK && total == 25);
    assert(count_run(b, &index, &divisor, &index) == COUNT_OK && index == 22);
    assert(strstr(count_message(COUNT_INDEX_ERROR), "out of range"));
    count_close(a), count_close(b), count_close(NULL);

    sums_instance *shared;
    pthread_t other;
    assert(sums_open(&shared, "sums.safetensors", 3) == SUMS_OK);
    assert(!pthread_create(&other, NULL, sum_often, shared));
    sum_often(shared);
    pthread_join(other, NULL);
    sums_close(shared);
    return 0;
}
"""


def test_the_interface_reports_errors_and_serves_many_callers():
    total, table = Tensor(0), Tensor([10, 20, 30])

    def count(index, divisor):
        total.assign(total + table[index] // divisor)
        divisor.assign(divisor + 1)
        return total

    export(count, (Tensor(0), Tensor(1)), ".", "count", target=TARGET)
    export(lambda x: x.sum(1), Tensor.zeros(1024, 512), ".", "sums", target=TARGET)
    assert "MAX_THREADS = 1 " not in Path("sums.c").read_text()
    Path("caller.c").write_text(CALLER)
    build(files=("count.c", "sums.c", "caller.c"))
    done = execute()
    assert not done.returncode, done.stderr


def varying():
    count, rare, generator = itertools.count(), {"steps": 0}, np.random.default_rng(0)
    batches, last = (np.full(2, k, "f") for k in range(9)), iter([Tensor.ones(2)])

    def every_tenth(x):
        print("a step")
        rare["steps"] += 1
        return x * 2 if rare["steps"] % 10 == 0 else x + 0

    return {
        "counter": every_tenth,
        "count": lambda x: x * (next(count) > 5),
        "arrays": lambda x: x + next(batches),
        "last batch": lambda x: x + next(last),
        "random": lambda x: x * (random.random() < 2),
        "numpy": lambda x: x * float(np.random.rand() < 2),
        "generator": lambda x: x * float(generator.random() < 2),
        "clock": lambda x: x * (time.perf_counter_ns() % 10**9),
    }


@pytest.mark.parametrize("kind", varying())
@pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["plain", "jit"])
def test_python_state_that_varies_is_refused(kind, wrap):
    with pytest.raises(ValueError, match="C would repeat the function's first call"):
        export(wrap(varying()[kind]), Tensor.zeros(2), ".", target=TARGET)
    assert not os.listdir()


def test_printing_and_filling_a_cache_do_not_vary(capsys):
    tables, scale = {}, functools.cache(lambda: 3.0)

    def loud(x):
        print("traced")
        return x * 2

    def cached(x):
        logging.getLogger("export").debug("traced")
        print("to a file", file=sys.stderr)
        return x + tables.setdefault(len(x), np.arange(2, dtype="f")) * scale()

    export(loud, Tensor.zeros(2), ".", target=TARGET)
    assert capsys.readouterr().out == "traced\n"
    export(cached, Tensor.zeros(2), ".", target=TARGET)
    build()
    assert outputs([np.ones(2, "f")])[0].tolist() == [1, 4]


def test_the_mode_is_fixed():
    with eval_mode():
        export(nn.Dropout(0.5), Tensor.zeros(40), ".", target=TARGET)
    build()
    assert outputs([np.ones(40, "f")])[0].tolist() == [1] * 40


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    "flags",
    [
        "-funsafe-math-optimizations",
        "-O3 -ffast-math -fno-finite-math-only",
        "-Ofast -fno-fast-math",
        "-ffp-contract=fast",
    ],
)
def test_unsafe_math_is_refused_or_changes_no_bit(compiler, flags):
    def function(x):
        return x.sin(), (x + 1e8) - 1e8, x / 3, x * x - 1, x * 1e-30 * 1e-10 * 1e30

    x = np.linspace(-5, 5, 16, dtype="f")
    export(function, Tensor(x), ".", target=TARGET)
    try:
        build("-w", *flags.split(), compiler=compiler)
        found = outputs([x])
    except AssertionError as error:
        assert "need IEEE arithmetic" in str(error)
    else:
        want = [result.tolist() for result in function(Tensor(x))]
        assert [line.astype("f").tolist() for line in found] == want


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("flag", ["-fwrapv", "-fno-strict-aliasing"])
def test_a_build_that_lacks_a_flag_is_refused_or_right(compiler, flag, monkeypatch):
    export(lambda x: (x + 1 > x).int(), Tensor([0], dtypes.i32), ".", target=TARGET)
    monkeypatch.setattr("exported_programs.FLAGS", ["-O2", flag])
    build(compiler=compiler)
    if compiler == "clang":
        assert "-fwrapv -fno-strict-aliasing" in execute().stderr
    else:
        assert outputs([np.array([2**31 - 1], "i4")])[0].tolist() == [0]


@pytest.mark.skipif(CROSS or platform.machine() != "x86_64", reason="needs x86-64")
def test_no_kernel_keeps_arrays_below_the_stack_pointer():
    """There gcc 12 can misalign them."""
    export(lambda x: x.flip(1) * x.sum(1, keepdim=True), Tensor.zeros(102, 13), ".", target="avx2")
    build("-S", files=["model.c"], libraries=())
    kernels = re.findall(r"(?ms)^\w+_[0-9a-f]{12}[\w.]*:$(.*?)\.size", Path("model.s").read_text())
    assert "(%rsp)" in "".join(kernels) and not re.search(r"-\d+\(%rsp", "".join(kernels))


def test_files_that_are_the_users_are_kept():
    for size in (2, 3):
        export(Tensor.square, Tensor.zeros(size), "a/b")
        assert f"{{input0, {4 * size}," in Path("a/b/main.c").read_text()
    edited = Path("a/b/main.c").read_text() + "/* Mine. */\n"
    Path("a/b/main.c").write_text(edited)
    export(Tensor.square, Tensor.zeros(4), "a/b")
    assert Path("a/b/main.c").read_text() == edited
    Path("model.safetensors").write_text("a checkpoint")
    with pytest.raises(FileExistsError, match=r"model\.safetensors exists, and is not from"):
        export(Tensor.square, Tensor.zeros(4), ".")
    with pytest.raises(NotADirectoryError, match="is a file; name a folder"):
        export(Tensor.square, Tensor.zeros(4), "model.safetensors")
    assert sorted(os.listdir()) == ["a", "model.safetensors"]


def test_an_export_keeps_weights_that_c_has_saved():
    total = Tensor([0.0])
    export(total.assign, Tensor([1.0]), ".", target=TARGET)
    build("-O0")
    outputs([np.array([5], "f")])
    trained = Path("model.after.safetensors").replace("model.safetensors").read_bytes()
    with pytest.raises(FileExistsError, match="is not from an export"):
        export(total.assign, Tensor([1.0]), ".", target=TARGET)
    assert Path("model.safetensors").read_bytes() == trained


KEPT = []


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"fn": 3}, TypeError, "expected a function"),
        ({"example_args": 3}, TypeError, "tuple of example arguments"),
        ({"example_args": [np.ones(2)]}, TypeError, "give Tensor"),
        ({"name": "my-model"}, ValueError, "C identifier"),
        ({"name": "main"}, ValueError, "other than main"),
        ({"target": "m1"}, ValueError, "no target 'm1'; use one of host"),
        ({"tensors": [1]}, TypeError, "must be a dictionary"),
        ({"fn": lambda x: None}, ValueError, "neither returns a tensor nor changes one"),
        ({"fn": lambda x: KEPT.append(x + 1)}, ValueError, "keeps a tensor"),
        ({"fn": lambda x: x * x.sum().item()}, RuntimeError, "read during a trace"),
    ],
)
def test_mistakes_are_named_and_write_nothing(changes, error, message):
    given = {"fn": Tensor.square, "example_args": Tensor([1.0]), "folder": "out"}
    with pytest.raises(error, match=message):
        export(**given | changes)
    assert not os.listdir()


def test_gradients_that_would_pile_up_unseen_are_refused():
    weight = Tensor([1.0], requires_grad=True)
    with pytest.raises(ValueError, match=r"call zero_grad\(\)"):
        export(lambda x: (weight * x).sum().backward(), Tensor([1.0]), ".")


def test_the_command_exports_an_onnx_model(capsys):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (float[batch, 2] x) => (float[batch, 3] y) <float[2, 3] w = {1, 2, 3, -4, -5, 6}> {
            product = MatMul(x, w)
            y = Relu(product)
        }""")
    onnx.save(model, "net.onnx")
    for flags, message in [
        (["net.onnx", "--shape", "z=1"], "no input 'z', only x"),
        (["net.onnx", "--shape", "x=1,5"], "must be f32[batch, 2]"),
        (["none.onnx"], "none.onnx: No such file"),
    ]:
        assert main(["export", *flags]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert main(["export", "net.onnx", "--shape", "x=2,2", "--target", TARGET]) == 0
    assert capsys.readouterr().out.endswith("input0: x, f32[2, 2]\noutput0: y, f32[2, 3]\n")
    build()
    assert outputs([np.array([1, 0, 1, 1], "f")])[0].tolist() == [1, 2, 3, 0, 0, 9]


def test_the_command_escapes_the_names_in_a_model(capsys):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (float[2] x) => (float[2] y) { y = Relu(x) }""")
    model.graph.input[0].name = model.graph.node[0].input[0] = "x\x1b[2J\noutput9: forged"
    onnx.save(model, "net.onnx")
    assert main(["export", "net.onnx", "--target", TARGET]) == 0
    assert capsys.readouterr().out.splitlines()[1] == r"input0: x\x1b[2J\noutput9: forged, f32[2]"
