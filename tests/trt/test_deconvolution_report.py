"""A transposed convolution that TensorRT could not build once a cuBLASLt call had failed."""

import numpy as np
import pytest

import tensorkiln.trt as trt
import tensorkiln.trt8 as trt8
from tests.trt.support import execute, reloaded, start

SHAPE = (10, 256, 14, 14)


def engine_for(api, weights, *, implicit=False, cublas_lt=True):
    builder, network, config = start(api, 0 if implicit else 1)
    layer = network.add_deconvolution_nd(
        network.add_input("x", api.float32, SHAPE), 256, (2, 2), weights, api.Weights()
    )
    layer.stride_nd, layer.get_output(0).name = (2, 2), "y"
    network.mark_output(layer.get_output(0))
    config.set_memory_pool_limit(api.MemoryPoolType.WORKSPACE, 16 << 20)
    source = 1 << int(api.TacticSource.CUBLAS_LT)
    assert config.set_tactic_sources(config.get_tactic_sources() & ~source | source * cublas_lt)
    if implicit:
        builder.max_batch_size = 2
    return reloaded(builder, network, config, api)


@pytest.mark.parametrize("cublas_lt", [True, False])
@pytest.mark.parametrize(("api", "batch"), [(trt, ()), (trt8, ()), (trt8, (2,))])
def test_ones(api, batch, cublas_lt):
    engine = engine_for(api, np.ones(262_144, np.float32), implicit=bool(batch), cublas_lt=cublas_lt)
    assert engine.get_tensor_shape("y") == (10, 256, 28, 28)
    got = execute(engine, {"x": np.ones(batch + SHAPE, np.float32)})["y"]
    assert got.shape == (*batch, 10, 256, 28, 28)
    assert (got == 256).all()


@pytest.mark.parametrize("oracle", ["numpy", "torch"])
@pytest.mark.parametrize("api", [trt, trt8])
def test_random_weights(api, oracle):
    x, weights = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in (SHAPE, (256, 256, 2, 2)))
    if oracle == "torch":
        torch = pytest.importorskip("torch")
        wanted = torch.nn.functional.conv_transpose2d(torch.from_numpy(x), torch.from_numpy(weights), stride=2).numpy()
    else:
        wanted = np.einsum("nchw,ckrs->nkhrws", x, weights, optimize=True).reshape(10, 256, 28, 28)
    np.testing.assert_allclose(execute(engine_for(api, weights), {"x": x})["y"], wanted, atol=2e-4)


def test_weights_of_the_wrong_count():
    with pytest.raises(AssertionError, match=r"262,?143.*262,?144|262,?144.*262,?143"):
        engine_for(trt, np.ones(262_143, np.float32))
