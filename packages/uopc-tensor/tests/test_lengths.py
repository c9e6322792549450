"""Plain lazy code at changing sizes: when it compiles, and that its results stay right."""

import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fuzz_scripts import interpreted

from uopc import nn
from uopc.examples.gpt import GPT
from uopc.tensor import Tensor, explain, plan, settings
from uopc.tensor.autograd import gradients
from uopc.tensor.debug import page
from uopc.tensor.plans import builds, cache, families, search
from uopc.tensor.plans.policy import STREAK


@pytest.fixture
def planned(monkeypatch):
    """`compiles`, for tests of the policy alone: its plans are interpreted."""
    with interpreted(), monkeypatch.context() as patch:
        made, original = [], builds.program_for
        patch.setattr(builds, "program_for", lambda *args: made.append(args[0]) or original(*args))
        yield made


def array(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, "f")


def counted(made, function, sizes):
    """How many plans there have been after each call."""
    return [[function(size), len(made)][1] for size in sizes]


def row_sums(shape):
    x = array(*shape)
    np.testing.assert_allclose((Tensor(x) * 2).sum(-1).numpy(), (x * 2).sum(-1), atol=1e-4)


def test_the_second_size_compiles_a_plan_for_all(compiles):
    shapes = [(5, 3), (9, 3), (100, 3), (1, 3), (0, 3), (5, 3), (512, 3)]
    assert counted(compiles, row_sums, shapes) == [1, 2, 2, 2, 2, 2, 2]


def test_a_wrong_guess_and_an_outgrown_capacity_each_cost_one_plan(planned):
    shapes = [(15, 15), (19, 19), (30, 30), (11, 40), (70, 12), (600, 12), (3000, 40), (10, 10)]
    assert counted(planned, row_sums, shapes) == [1, 2, 2, 3, 3, 4, 4, 4]


def test_an_axis_never_becomes_a_length(planned):
    for size in (3, 4, 5):
        x = array(size, size, size)
        for a, b in ((0, 1), (0, 2), (1, 2)):
            assert (Tensor(x).transpose(a, b).numpy() == x.swapaxes(a, b)).all()
    assert len(planned) == 3 * 2


def test_a_number_and_a_length_that_change_together_share_a_recompile(planned):
    def scaled(size):
        np.testing.assert_allclose((Tensor(array(size)) / size).numpy(), array(size) / size, 1e-6)

    assert counted(planned, scaled, [10, 11, 12, 10, 50]) == [1, 2, 2, 2, 2]


def test_a_number_that_changes_later_costs_one_recompile(planned):
    def scaled(call):
        size, number = call
        assert ((Tensor(array(size)) * number).numpy() == array(size) * number).all()

    calls = [(10, 2), (11, 2), (11, 3), (12, 4), (10, 5), (10, 6)]
    assert counted(planned, scaled, calls) == [1, 2, 3, 3, 3, 3]


def test_a_size_that_stays_earns_a_plan_and_the_next_must_stay_twice_as_long(planned):
    shapes = [(10, 3)] + [(20, 3)] * (STREAK + 2) + [(30, 3)] * 2 * STREAK + [(20, 3), (40, 3)]
    counts = counted(planned, row_sums, shapes)
    assert [counts.index(count) for count in (2, 3, 4)] == [1, STREAK, 3 * STREAK + 2]
    assert counts[-1] == 4


def test_lengths_that_stay_short_earn_a_plan_for_short_ones(planned):
    shapes = [(50, 20), (60, 31)] + [(2 + k % 3, 20 + k) for k in range(3 * STREAK)] + [(70, 99)]
    assert counted(planned, row_sums, shapes)[-1] == 3
    assert planned[-1].src[0].shape[0].capacity == 8


def test_a_plan_for_short_lengths_is_not_made_for_those_of_another_thread(planned, monkeypatch):
    def overwritten(self, name, value):
        is_streak = name == "_spans" and value
        object.__setattr__(self, name, dict.fromkeys(value, (2, 2)) if is_streak else value)

    monkeypatch.setattr(cache.GeneralPlan, "__setattr__", overwritten)
    for size in [21, 31, *[3, 4] * STREAK]:
        assert Tensor.ones(size).sum().item() == size


def test_a_gpt_trains_at_any_batch_and_length(planned, monkeypatch):
    model, sweeps, sweep = GPT(11, 8, 2, 1, 40), [], gradients._sweep
    opt = nn.AdamW(nn.parameters(model))
    Tensor.realize_all(*opt.params)
    monkeypatch.setattr(gradients, "_sweep", lambda *args: sweeps.append(None) or sweep(*args))

    def step(shape):
        tokens = Tensor(np.random.default_rng(0).integers(0, 11, shape))
        loss = model(tokens[:, :-1]).reshape(-1, 11).cross_entropy(tokens[:, 1:].flatten())
        opt.zero_grad()
        loss.backward()
        opt.step(loss)

    counted(planned, step, [(2, 12), (3, 20), (5, 9)])
    before = len(planned), len(sweeps)
    counted(planned, step, [(4, 30), (1, 17), (6, 2), (2, 41)])
    assert (len(planned), len(sweeps)) == before


def test_a_cnn_trains_at_any_height_and_width(planned):
    first, second = nn.Conv2d(1, 2, 3, padding=1), nn.Conv2d(2, 2, 3, stride=2)
    opt = nn.SGD(nn.parameters([first, second]))

    def step(size):
        loss = second(first(Tensor(array(2, 1, *size))).relu().max_pool2d(2)).mean()
        opt.zero_grad()
        loss.backward()
        opt.step(loss)

    counts = counted(planned, step, [(12, 12), (16, 20), (19, 14), (15, 23), (30, 17), (13, 18)])
    assert counts[2] == counts[-1]


def test_a_cache_can_grow_by_cat(planned):
    rows = array(2, 30, 4)
    keys, counts = Tensor(rows[:, :0]), []
    for at in range(30):
        keys = Tensor.cat([keys, new := Tensor(rows[:, at : at + 1])], 1)
        Tensor.realize_all(keys, new.scaled_dot_product_attention(keys, keys))
        counts.append(len(planned))
    assert counts[3] == counts[-1] <= 3 and (keys.numpy() == rows).all()


def test_slices_can_move(planned):
    x = Tensor(array(40), requires_grad=True)

    def sliced(span):
        x.grad = None
        (x[slice(*span)] * x[slice(*span)]).sum().backward()
        within = (span[0] <= np.arange(40)) & (np.arange(40) < span[1])
        assert (x.grad.numpy() == 2 * array(40) * within).all()

    spans = [(2, 12), (5, 15), (20, 30), (3, 30), (11, 14), (0, 40), (17, 39)]
    assert counted(planned, sliced, spans) == [1, 2, 2, 3, 3, 3, 3]


def test_a_tensor_is_still_updated_in_place(compiles):
    for size in (10, 20, 30):
        x = Tensor(array(size))
        buffer = id(x._value.data)
        assert (x.assign(x + 1).numpy() == array(size) + 1).all() and id(x._value.data) == buffer
    assert len(compiles) == 2


def test_a_failed_check_names_the_present_size_and_changes_nothing(compiles):
    for size in (10, 20, 37):
        x = Tensor(array(size))
        with pytest.raises(IndexError, match=rf"\b{size}\b"):
            x.assign(x + x[Tensor([size])]).realize()
        assert (x.numpy() == array(size)).all()
    assert len(compiles) == 2 * 2  # Finding which assignment to take back has plans too.


def test_memory_follows_the_length_in_use(compiles, tmp_path):
    with settings(profile=tmp_path / "trace.json"):
        for size in (20, 30, 400):
            Tensor(array(size, 64)).exp().contiguous().sum(0).realize()
    events = json.loads((tmp_path / "trace.json").read_text())
    _, short, long = (x["args"]["arena_bytes"] for x in events if x["cat"] == "plan")
    assert len(compiles) == 2 and short < 400 * 64 * 4 // 4 and long >= 400 * 64 * 4


def test_many_sizes_are_remembered_within_a_bound_and_evict_no_plan(planned, monkeypatch):
    monkeypatch.setattr(cache, "MAX_PLANS", 2)
    shapes, outlined, outline = [(size, 2) for size in range(10, 310)], [], cache.outline
    counted(planned, row_sums, shapes)
    monkeypatch.setattr(cache, "outline", lambda x: outlined.append(None) or outline(x))
    assert counted(planned, row_sums, shapes)[-1] == 2 and not outlined
    monkeypatch.setattr(cache, "MAX_SIZED_ENTRIES", 1000)
    assert counted(planned, row_sums, [(400, 2), *shapes[:20]])[-1] == 2 and len(cache._SIZED) < 10


def test_an_operation_from_elsewhere_gets_only_fixed_shapes_and_few_tries(planned, monkeypatch):
    def negated_if_five(x):
        return -x if x.shape[0] == 5 else x + x

    tries, unpinned = [], families._unpinned
    monkeypatch.setattr(families, "_unpinned", lambda *x: tries.append(x[1][-1]) or unpinned(*x))
    for size in range(1, 40):
        result = Tensor(array(size))._apply(negated_if_five).numpy()
        assert (result == array(size) * (-1 if size == 5 else 2)).all()
    assert len(planned) == 39 and len(set(tries)) == families.MAX_TRIES + 2


def test_a_graph_that_fails_to_lower_with_lengths_gets_specialised_plans(compiles, monkeypatch):
    def refusing(self, lengths):
        raise RuntimeError("no compiler would take this")

    monkeypatch.setattr(builds.Build, "at", refusing)
    counted(compiles, row_sums, [(5, 3), (9, 3)])
    assert len(cache._PLANS) == 2


def test_an_interrupted_compile_is_begun_again(compiles, monkeypatch):
    def interrupted(self, lengths):
        raise KeyboardInterrupt

    row_sums((5, 3))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(builds.Build, "at", interrupted)
        row_sums((9, 3))
    assert counted(compiles, row_sums, [(9, 3), (11, 3)]) == [3, 3]


def test_threads_and_a_forked_child_share_a_plan(compiles):
    counted(compiles, row_sums, [(5, 3), (9, 3)])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(row_sums, [(10 + k % 50, 3) for k in range(200)]))
    child = multiprocessing.get_context("fork").Process(target=row_sums, args=[(77, 3)])
    child.start(), child.join()
    assert (len(compiles), child.exitcode) == (2, 0)


def test_another_process_finds_the_plan_on_disk_whatever_its_second_size(capsys, tmp_path):
    with settings(cache=tmp_path, debug=1):
        for second in (9, 40):
            cache.forget_plans()
            counted([], row_sums, [(5, 3), (second, 3)])
    assert capsys.readouterr().err.count("loaded from the disk cache") == 2


def test_only_specialised_plans_are_searched(compiles, monkeypatch, tmp_path):
    searched = []
    monkeypatch.setattr(
        builds, "choose", lambda *a, **k: searched.append(0) or search.choose(*a, **k)
    )
    with settings(opt=2, cache=tmp_path, search_seconds=1):
        counts = counted(searched, row_sums, [(5, 3), (9, 3), (11, 3)])
    assert 0 < counts[0] == counts[-1]


def test_the_nan_finder_names_the_operation_and_its_gradient(compiles):
    with settings(check_nan=True):
        for size in (10, 20, 31, 43):
            x = Tensor(np.ones(size, "f") * (size < 40), requires_grad=True)
            (x.sqrt() * x).sum().backward()
            if size < 40:
                x.grad.realize()
        with pytest.raises(FloatingPointError, match="the gradient of sqrt made a NaN"):
            x.grad.realize()
    assert len(compiles) == 2


def test_plan_and_explain_show_the_specialised_plan(compiles, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "render", lambda name, seen: seen[0].program.kernels[0].name)
    for size in (10, 20):
        Tensor(array(size, 32)).exp().realize()
    assert [kernel.name for kernel in plan(Tensor(array(30, 32)).exp()).kernels] == ["e_30_32"]
    shown = explain(Tensor.exp, Tensor(array(20, 32)), path=tmp_path / "page.html")
    assert shown.read_text(encoding="utf-8") == "e_20_32"


def test_debug_says_what_became_of_each_size(compiles, capsys):
    def said(*shapes):
        with settings(debug=1):
            counted([], row_sums, shapes)
        return capsys.readouterr().err

    assert "axis 0 of f32[19, 3] became the length n0, up to 512" in said((15, 3), (19, 3))
    assert "cached" in said((30, 3))
    assert "the length n0 outgrew its capacity of 512" in said((600, 3))
    assert "its sizes have settled" in said(*[(600, 3)] * STREAK)
    with settings(debug=1):
        for size in (2, 3):
            Tensor(array(size))._apply(doubled).realize()
    assert "no run-time lengths, since doubled is not one of uopc's" in capsys.readouterr().err


def doubled(x):
    return x + x


@pytest.mark.parametrize("by_cat", [False, True])
def test_a_cache_that_is_never_read_whole_stops_compiling(compiles, by_cat):
    cache = Tensor.zeros(0 if by_cat else 64, 2)
    for position in range(12):
        x = Tensor(np.full((1, 2), position, "f"))
        if by_cat:
            cache = Tensor.cat([cache, x])
        else:
            cache[position : position + 1] = x
        assert cache[: position + 1].sum().item() == position * (position + 1)
        if position == 4:
            compiles.clear()
    assert not compiles
