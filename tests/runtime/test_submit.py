"""Runs that overlap: `Context.submit` and pinned arrays."""

import concurrent.futures
import functools

import numpy as np
import pytest

import tensorkiln as tk
from examples import video
from tensorkiln.runtime.cuda import pinned
from tests.runtime.test_cuda_calls import X, Y, build, check
from tests.runtime.test_cuda_runtime import on_device
from tests.support import targets
from tests.support.onnx_models import Net

pytestmark = pytest.mark.usefixtures("lasting_compilers")


@pytest.fixture(params=["cpu", "interpreter", targets.CARD])
def target(request):
    if request.param == "interpreter":
        request.getfixturevalue("asynchronous_driver")
    return request.param


def pinned_copy(engine, array):
    copy = engine.pinned_array(array.shape, array.dtype)
    copy[...] = array
    return copy


def test_each_run_has_its_own_result_however_late_it_is_asked_for(target, monkeypatch):
    monkeypatch.setattr(pinned, "_LARGEST_BLOCK_BYTES", 4096)
    context, x, y, runs = build(target).context(), X.copy(), np.asfortranarray(Y), []
    for turn in range(8):
        x[...], rows = X + turn, 1 + turn % 2
        runs.append((context.submit({"x": x[:rows], "y": y[:rows]}), X[:rows] + turn, Y[:rows]))
        x[...] = np.nan
    for run, *inputs in reversed(runs):
        check(run.result(), *inputs)
    assert runs[0][0].result() is runs[0][0].result()


def test_pinned_arrays_serve_as_inputs_and_outputs_while_another_thread_takes_results(target):
    engine = build(target)
    context, wide = engine.context(), pinned_copy(engine, np.repeat(Y, 2, 1))
    given = [{"sum:0": engine.pinned_array(X.shape, "float32"), "less:0": np.empty_like(X)} for _ in range(4)]
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        results = [
            thread.submit(context.submit({"x": pinned_copy(engine, X + turn), "y": wide[:, ::2]}, outputs).result)
            for turn, outputs in enumerate(given)
        ]
    for turn, outputs in enumerate(given):
        assert results[turn].result()["sum:0"] is outputs["sum:0"]
        check(outputs, X + turn)


def test_a_failure_is_raised_by_its_own_run_alone(target):
    net, table = Net(), np.arange(7, dtype=np.float32)
    ids = net.input(2, dtype=np.int64, name="ids")
    context = targets.build_on(target, net.model(net.Gather(table, ids, name="bad"))).context()
    runs = []
    for index in (1, 9, 2, 3, 4):
        runs.append(context.submit({ids: np.array([0, index])}))
        with pytest.raises(tk.ShapeError, match="has size 3 on axis 0"):
            context.submit({ids: np.arange(3)})
    failed = runs.pop(1)
    assert [run.result()["bad:0"][1] for run in runs] == [1, 2, 3, 4]
    for _ in range(2):
        with pytest.raises(tk.InputError, match=r"The run failed .*'bad'"):
            failed.result()


def test_sizes_from_data_stay_with_their_run(target):
    net = Net()
    x, count = net.input(3), net.input(1, dtype=np.int64)
    model = net.model(net.Expand(x, net.Concat(net.Mul(count, count), [3], axis=0)), net.NonZero(x))
    context = targets.build_on(target, model, bounds={count: 3}).context()
    rows = np.tri(3, dtype=np.float32)
    runs = [context.submit({x: row, count: np.array([turn])}) for turn, row in enumerate(rows, 1)]
    for turn, run in enumerate(runs, 1):
        expanded, places = run.result().values()
        assert (expanded.tolist(), places.tolist()) == ([rows[turn - 1].tolist()] * turn**2, [list(range(turn))])


def test_copies_overlap_other_runs_but_kernels_never_do(asynchronous_driver):
    engine = build("interpreter")
    context, inputs = engine.context(), {"x": pinned_copy(engine, X), "y": pinned_copy(engine, Y)}
    for _ in range(6):
        check(context.submit(inputs).result())
    asynchronous_driver.calls.clear()
    start = len(asynchronous_driver.work)
    first = context.submit(inputs)
    middle = len(asynchronous_driver.work)
    second = context.submit(inputs)
    earlier, later = asynchronous_driver.work[start:middle], asynchronous_driver.work[middle:]
    assert not any(work.done for work in earlier + later), "the host waited"
    assert [work.kind for work in later[:3]] == ["upload", "upload", "kernel"]
    assert all(work.after.isdisjoint(earlier) for work in later[:2])
    assert later[2].after >= {*earlier, *later[:2]}
    check(first.result())
    assert not any(work.done for work in later)
    check(second.result())
    counted = ("cuGraphLaunch", "cuGraphExecKernelNodeSetParams", "cuMemAlloc_v2", "cuMemHostAlloc")
    assert [asynchronous_driver.calls[name] for name in counted] == [2, 0, 0, 0]


def test_pinned_arrays_are_not_staged(asynchronous_driver):
    engine = build("interpreter")
    x, y, total, less = (pinned_copy(engine, own) for own in (X, Y, X, X))
    check(engine.context().submit({"x": x, "y": y}, {"sum:0": total, "less:0": less}).result())
    assert asynchronous_driver.calls["cuMemHostAlloc"] == 4


def test_submitted_runs_share_the_arena_in_order_with_the_other_kinds(asynchronous_driver):
    engine = build("interpreter")
    context = engine.context()
    bound = context.bind({"x": on_device(engine, Y), "y": on_device(engine, X)})
    asynchronous_driver.finish()
    runs = []
    for _ in range(3):
        context.enqueue(7)
        runs.append(context.submit({"x": X, "y": Y}))
    check(context.run({"x": X, "y": X}), X, X)
    kernels = [work for work in asynchronous_driver.work if work.kind == "kernel"]
    assert len({work.stream for work in kernels}) == 5
    assert all(work.after >= set(kernels[:place]) for place, work in enumerate(kernels))
    check(bound, Y, X)
    for run in runs:
        check(run.result())


def test_a_submit_that_fails_half_way_leaves_nothing_running(asynchronous_driver, monkeypatch):
    engine = build("interpreter")
    context, inputs = engine.context(), {"x": pinned_copy(engine, X), "y": Y}
    for _ in range(3):
        context.submit(inputs).result()
    with monkeypatch.context() as patch:
        patch.setattr("tensorkiln.runtime.execution.Execution.run", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            context.submit(inputs)
    assert all(work.done for work in asynchronous_driver.work)
    check(context.submit(inputs).result())


def test_a_pinned_array_lasts_as_long_as_any_part_of_it(fake_driver):
    engine = build("interpreter")
    part = engine.pinned_array((2, 5), np.uint8)[1]
    assert [block.size for block in fake_driver.pinned.values()] == [10]
    del part
    assert not fake_driver.pinned
    assert engine.pinned_array((0, 3), "int32").shape == (0, 3)
    for shape, dtype in (((-1, 2), "uint8"), ((2,), object), ((1.5,), "uint8")):
        with pytest.raises(tk.InputError, match="No tensor has shape"):
            engine.pinned_array(shape, dtype)
    with pytest.raises(tk.OutOfMemoryError, match="The host can't pin 2,147,483,648 more bytes"):
        engine.pinned_array((1 << 31,), np.uint8)


@pytest.mark.parametrize("device", ["cpu", targets.CARD])
def test_the_example_finds_each_frames_squares(device, monkeypatch, capsys):
    monkeypatch.setattr(tk, "build", functools.partial(tk.build, device=device, optimization_level=0))
    video.main()
    lines, frame = capsys.readouterr().out.splitlines(), np.empty((video.HEIGHT, video.WIDTH, 3), np.uint8)
    assert len(lines) == video.FRAME_COUNT
    for number, line in enumerate(lines):
        video.decode(number, frame)
        drawn = {colour: np.argwhere(frame[..., at].T) for at, colour in enumerate(video.COLOURS)}
        boxes = [f"{colour} {[*own[0].tolist(), *(own[-1] + 1).tolist()]}" for colour, own in drawn.items() if len(own)]
        assert line == f"frame {number}: {', '.join(boxes)}"


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1000, 500_001, 3_000_001])
def test_on_a_card_a_long_stream_of_frames_is_not_mixed_up(width):
    net = Net()
    x = net.input(3, width, name="x")
    engine = targets.build_on("cuda", net.model(net.Neg(net.CumSum(net.CumSum(x, 0), 0))))
    context, buffers = engine.context(), [engine.pinned_array((3, width), np.float32) for _ in range(3)]
    buffers.append(np.empty((3, width), np.float32))
    runs = []
    for turn in range(40):
        buffers[turn % 4][...] = turn
        runs.append(context.submit({"x": buffers[turn % 4]}))
    for turn, run in enumerate(runs):
        (result,) = run.result().values()
        assert (result == -turn * np.array([[1], [3], [6]])).all()
