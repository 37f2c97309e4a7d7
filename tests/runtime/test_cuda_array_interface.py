"""Tensors that are shared through `__cuda_array_interface__` alone."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.runtime.tensors import array_at
from tests.runtime.test_cuda_calls import X, Y, build, check
from tests.runtime.test_cuda_runtime import on_device
from tests.support import targets
from tests.support.onnx_models import Net

pytestmark = pytest.mark.usefixtures("lasting_compilers")


class Foreign:
    def __init__(self, tensor, **changes):
        self.tensor, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__ | changes


def address(tensor):
    return tensor.__cuda_array_interface__["data"][0]


def test_dense_tensors_are_used_in_place_and_strided_ones_are_copied(fake_driver):
    engine = build("interpreter")
    x, y, total = (on_device(engine, own) for own in (X, Y[::-1], X))
    fake_driver.calls.clear()
    check(engine.run({"x": Foreign(x, strides=X.strides), "y": Foreign(x, version=2, stream=None)}), X, X)
    assert not fake_driver.calls["cuMemcpyDtoDAsync_v2"]
    assert fake_driver.calls["cuLaunchKernelEx"] == len(engine.inspect()["kernels"])
    backwards = Foreign(y, data=(address(y) + Y[:2].nbytes, True), strides=Y[::-1].strides)
    outputs = engine.context().run({"x": Foreign(x), "y": backwards}, {"sum:0": Foreign(total)})
    check(outputs | {"sum:0": total})


@pytest.mark.parametrize("stream", [1, 2, 77])
@pytest.mark.parametrize("call", ["run", "submit", "enqueue"])
def test_a_run_follows_the_work_on_the_producers_stream(call, stream, asynchronous_driver):
    engine = build("interpreter")
    context, x = engine.context(), on_device(engine, Y)
    asynchronous_driver.finish()
    inputs, contents = {"x": Foreign(x, stream=stream), "y": Y}, array_at(address(x), X.shape, "f4", None, x)
    asynchronous_driver.put("producer", stream, lambda: np.copyto(contents, X))
    producer = asynchronous_driver.work[-1]
    if call == "run":
        check(context.run(inputs))
    elif call == "submit":
        run = context.submit(inputs)
        assert not producer.done, "the host waited"
        check(run.result())
    else:
        context.bind(inputs)
        check(context.enqueue(7))


def test_an_output_names_a_stream_that_follows_its_run(asynchronous_driver):
    engine = build("interpreter")
    context = engine.context()
    context.bind({"x": on_device(engine, X), "y": Y})
    asynchronous_driver.finish()
    total, less = context.enqueue(7).values()
    check(engine.run({"x": Foreign(total), "y": Foreign(less)}), X + Y, -Y)


def test_an_empty_tensor_has_no_address(fake_driver):
    net = Net()
    engine = targets.build_on("interpreter", net.model(net.Neg(net.input((0, 1, 2)))), shapes=net.profile)
    empty = Foreign(on_device(engine, X[0, :0]))
    assert address(empty) == 0
    assert [own.shape for own in engine.run({"x0": empty}).values()] == [(0,)]


def test_a_tensor_that_cannot_be_used_is_explained(fake_driver):
    engine = build("interpreter")
    x, elsewhere = on_device(engine, X), on_device(engine, X)
    fake_driver.ordinals[address(elsewhere)] = 1
    incomplete = Foreign(x)
    del incomplete.__cuda_array_interface__["typestr"]
    for tensor, message in (
        (Foreign(x, mask=x), "it has a mask"),
        (Foreign(x, version=4), "its version is 4"),
        (Foreign(x, strides=(4,)), r"its strides, \[4\], are not"),
        (Foreign(x, strides=(4000, 3)), "not a whole number of elements"),
        (Foreign(x, typestr=">f4"), "is >f4, but this engine takes float32"),
        (Foreign(x, data=(X.ctypes.data, False)), "where no GPU has memory"),
        (Foreign(elsewhere), "is on cuda:1, but this engine runs on cuda:0"),
        (incomplete, "it has no 'typestr'"),
    ):
        with pytest.raises(tk.InputError, match=f"Input 'x' .*{message}"):
            engine.run({"x": tensor, "y": Y})
    with pytest.raises(tk.InputError, match="Output 'sum:0' is read-only"):
        engine.context().run({"x": X, "y": Y}, {"sum:0": Foreign(x, data=(address(x), True))})
    with pytest.raises(tk.InputError, match="for a GPU engine, __cuda_array_interface__"):
        build("cpu").run({"x": Foreign(x), "y": Y})


@pytest.mark.gpu
def test_on_a_card_a_run_waits_for_the_producer_and_others_read_its_outputs():
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    context, x, side = build("cuda").context(), torch.from_numpy(X).cuda(), torch.cuda.Stream()
    torch.cuda.synchronize()
    for turn, call in enumerate([context.run, lambda inputs: context.submit(inputs).result()] * 4, 1):
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            x += 1
        outputs = call({"x": Foreign(x, version=3, stream=side.cuda_stream), "y": Y})
        np.testing.assert_allclose(cupy.asarray(Foreign(outputs["sum:0"])).get(), X + turn + Y, atol=1e-5)
    with pytest.raises(tk.InputError, match="where no GPU has memory"):
        context.run({"x": Foreign(x, data=(X.ctypes.data, False)), "y": Y})
