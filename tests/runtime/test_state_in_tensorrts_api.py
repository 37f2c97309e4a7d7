"""TensorRT's API on engines that update their state, or an input."""

import numpy as np
import pytest

from tensorkiln import trt
from tensorkiln.runtime.tensors import view_of
from tests.support import targets
from tests.support.onnx_models import Net
from tests.support.stateful import assert_runs_match, build, named, wanted_outputs

pytestmark = pytest.mark.usefixtures("lasting_compilers")


class Times(trt.IProfiler):
    def __init__(self):
        self.seen = []

    def report_layer_time(self, layer_name, ms):
        self.seen.append(ms)


def context_of(built, folder):
    built.save(folder / "engine")
    engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine((folder / "engine").read_bytes())
    return engine.create_execution_context(), engine._loaded.device


def read(context, name):
    array = np.empty(context.get_tensor_shape(name), np.float32)
    assert context.execute_async_v3(0)
    context.engine._loaded.device.read(view_of(array, "", None), context.get_tensor_address(name), 0)
    return array


@targets.on_each_backend
def test_each_run_moves_the_state_once_with_or_without_a_profiler(target, tmp_path):
    net = Net()
    x, total = net.input(8, name="x"), net.input(8, name="past_total")
    history = net.Concat(net.input(("past", 0, 8, 40), name="past_history"), total := net.Add(total, x), axis=0)
    results = {"y": net.Neg(history), "present_total": total, "present_history": history}
    model = net.model(*(named(net, *pair) for pair in results.items()))
    built, inputs, times, got = build(net, model, target), {"x": net.sample(8)}, Times(), []
    context, device = context_of(built, tmp_path)
    with device.active():
        memory = {name: device.allocate(256) for name in "xy"}
        device.write(memory["x"].address, view_of(inputs["x"], "", None), 0)
        for name, own in memory.items():
            context.set_tensor_address(name, own.address)
        for context.profiler in (None, times, times, None):
            got.append({"y": read(context, "y")})
        context.reset_state()
        got.append({"y": read(context, "y")})
    wanted = wanted_outputs(built, model, [inputs] * 4)
    assert_runs_match(got, [*wanted, wanted[0]])
    assert len(times.seen) == 2 * len(built.inspect()["kernels"])


@targets.on_each_backend
@pytest.mark.parametrize("is_scatter", [False, True])
def test_a_profiler_updates_an_input_once(target, is_scatter, tmp_path):
    net, ones = Net(), np.ones(8, np.float32)
    x = net.input(8, name="x")
    y = net.ScatterElements(x, np.arange(8), ones, reduction="add") if is_scatter else net.Add(x, ones)
    context, device = context_of(build(net, net.model(named(net, "y", y)), target, state=None), tmp_path)
    with device.active():
        memory = device.allocate(ones.nbytes)
        device.write(memory.address, view_of(ones, "", None), 0)
        for name in "xy":
            context.set_tensor_address(name, memory.address)
        for count, context.profiler in enumerate((None, None, Times(), None), 2):
            np.testing.assert_array_equal(read(context, "y"), count)
