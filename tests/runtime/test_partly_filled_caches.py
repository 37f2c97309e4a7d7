"""Caches whose lengths are data: TensorScatter with Attention, and GroupQueryAttention."""

import numpy as np
import pytest

import tensorkiln as tk
import tensorkiln.trt as trt
from tensorkiln.runtime.tensors import view_of
from tests.support import targets
from tests.support.onnx_models import reference
from tests.support.stateful import (
    WIDTH,
    assert_runs_match,
    build,
    check,
    genai_decoder,
    poison,
    scattering_decoder,
    wanted_outputs,
)

pytestmark = pytest.mark.usefixtures("lasting_compilers")


def scatters(net, *steps):
    return [{"x": net.sample((len(starts), count, WIDTH)), "start": np.array(starts)} for count, starts in steps]


def with_masks(net, prompts, steps):
    """Prompts of these lengths, padded on the right, and then a token at a time."""
    runs = []
    for step in range(steps + 1):
        mask = np.arange(max(prompts) + step) < np.add(prompts, step)[:, None]
        runs.append(
            {"x": net.sample((len(prompts), 1 if step else max(prompts), WIDTH)), "mask": mask.astype(np.int64)}
        )
    return runs


def with_lengths(run):
    mask = run["mask"]
    return {"x": run["x"], "last": mask.sum(1, np.int32) - 1, "total": np.array(mask.shape[1], np.int32)}


def assert_no_kernel_passes_over(engine, length):
    assert not [kernel for kernel in engine._program.kernels if kernel.kind != "scatter" and length in kernel.result]


@targets.on_each_backend
@pytest.mark.parametrize("attributes", [{"is_causal": 1}, {}, {"is_causal": 1, "left_window_size": 3}], ids=str)
def test_a_scattered_cache_is_read_only_where_it_is_valid(target, attributes):
    net, model = scattering_decoder(**attributes)
    engine = build(net, model, target)
    assert_no_kernel_passes_over(engine, "40")
    poison(context := engine.context())
    check(engine, model, scatters(net, (19, [0, 0]), (1, [19, 4]), (2, [20, 5])), context)


@targets.on_each_backend
def test_a_scatter_outside_the_cache_fails_the_run_and_loses_nothing(target):
    net, model = scattering_decoder(capacity=20, batch=1)
    engine, runs = build(net, model, target), scatters(net, (20, [0]), (1, [7]))
    context = check(engine, model, runs[:1])
    for start in (20, -1):
        with pytest.raises(tk.InputError, match=r"is out of range for a size of 2[01]"):
            context.run(*scatters(net, (1, [start])))
    assert_runs_match([context.run(runs[1])], wanted_outputs(engine, model, runs)[1:])


@targets.on_each_backend
@pytest.mark.parametrize(
    "options",
    [
        {"do_rotary": 1, "is_packed": True},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3, "softcap": 2.0, "scale": 0.4},
        {"past": 24},
    ],
    ids=["packed", "window", "fixed"],
)
def test_group_query_attention_keeps_its_cache_in_place(target, options):
    net, model = genai_decoder(**options)
    engine, runs = build(net, model, target), with_masks(net, [6, 4], 3)
    assert_no_kernel_passes_over(engine, "24" if "past" in options else "total")
    poison(context := engine.context())
    got, wanted = [context.run(own) for own in runs], wanted_outputs(engine, model, runs)
    for own in (got, wanted):
        own[0]["y"][1, 4:] = 0
    assert_runs_match(got, wanted)


@pytest.mark.parametrize("past", [("past", 0, 6, 24), 24])
def test_state_needs_no_wait_for_a_total_length(past):
    net, model = genai_decoder(past, has_mask=False, do_rotary=1)
    engine = build(net, model)
    assert not engine.inspect()["host_waits"]
    check(engine, model, list(map(with_lengths, with_masks(net, [5], 2))))


@pytest.mark.parametrize("has_mask", [True, False])
def test_group_query_attention_without_state(has_mask):
    net, model = genai_decoder(has_mask=has_mask, do_rotary=1)
    engine, right = build(net, model, state=None), reference(model)
    caches = [np.zeros((1, 2, 0, 16), np.float32)] * 2
    for run in with_masks(net, [5], 2):
        inputs = (run if has_mask else with_lengths(run)) | dict(zip(list(net.inputs)[-2:], caches, strict=True))
        assert_runs_match([got := engine.run(inputs)], [right(inputs)])
        caches = list(got.values())[1:]


def test_a_cache_that_is_bound_to_its_input_is_not_copied():
    net, model = scattering_decoder(batch=1)
    engine, inputs = build(net, model, state=None), net.feeds()[-1] | {"start": np.array([3])}
    context, wanted = engine.context(), engine.run(inputs)
    context.bind(inputs)
    launches = len(context._binding.execution._first.launches)
    given = dict(zip(wanted, (inputs[name] for name in ("x", "past_key", "past_value")), strict=True))
    context.bind(inputs, given)
    assert len(context._binding.execution._first.launches) == launches - 2
    assert [view.address for _, view in context._binding.staged_outputs] == [inputs["x"].ctypes.data]
    context.enqueue()
    assert_runs_match([given], [wanted], 0)


@targets.on_each_backend
@pytest.mark.parametrize("pasts", [("past_key", "past_value"), ("past_value", "past_key")])
def test_tensorrts_api_updates_a_cache_that_has_one_address(target, pasts, tmp_path):
    net, model = scattering_decoder(batch=1)
    built, inputs = build(net, model, target, state=None), net.feeds()[0] | {"start": np.array([3])}
    built.save(tmp_path / "engine")
    engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine((tmp_path / "engine").read_bytes())
    context, device, wanted = engine.create_execution_context(), engine._loaded.device, built.run(inputs)
    with device.active():
        memory = {name: device.allocate(array.nbytes) for name, array in (inputs | wanted).items()}
        context.set_input_shape("x", inputs["x"].shape)
        for is_bound in (False, True):
            memory |= (
                dict(zip(("present_key", "present_value"), map(memory.get, pasts), strict=True)) if is_bound else {}
            )
            for name, own in memory.items():
                context.set_tensor_address(name, own.address)
            for name, array in inputs.items():
                device.write(memory[name].address, view_of(array, "", None), 0)
            assert context.execute_async_v3(0)
            got = {name: np.empty_like(array) for name, array in wanted.items()}
            for name, array in got.items():
                device.read(view_of(array, "", None), memory[name].address, 0)
            assert_runs_match([got], [wanted], 0)
