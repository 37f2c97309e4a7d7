"""Models that bring their own Q/DQ nodes or integer operators run in 8-bit kernels, and keep their meaning."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

import tensorkiln as tk
from tensorkiln.backends.code import Source
from tensorkiln.backends.cuda.backend import CudaBackend
from tensorkiln.ir.kernels import Contraction
from tests.support import targets
from tests.support.compilers import machine_code_of, ptx_of
from tests.support.onnx_models import Net, assert_matches, reference, relative_error

pytestmark = pytest.mark.usefixtures("lasting_compilers")

BATCH = ("batch", 1, 2, 3)
FLOAT8 = ml_dtypes.float8_e4m3fn
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def through(net, real, scale, zero):
    """Scales here are powers of two, so that float32 arithmetic is exact and every code must match."""
    return net.DequantizeLinear(net.QuantizeLinear(real, scale, zero), scale, zero)


def random_quantised(net, *shape, dtype=np.int8):
    return net.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def weights(net, *shape, axis=0, dtype=np.int8, symmetric=True):
    scales = 2.0 ** net.rng.integers(-11, -8, shape[axis]).astype(np.float32)
    zeros = np.zeros(shape[axis], dtype) if symmetric else random_quantised(net, shape[axis], dtype=dtype)
    return net.DequantizeLinear(random_quantised(net, *shape, dtype=dtype), scales, zeros, axis=axis)


def bias(net, count):
    return (net.rng.integers(-8, 8, count) / 16).astype(np.float32)


@case
def residual_with_pool_and_concat(net):
    zero = np.int8(0)
    x = through(net, net.input(BATCH, 3, 11, 9), 2**-5, zero)
    x = net.Relu(net.Conv(x, weights(net, 32, 3, 3, 3), bias(net, 32), pads=[1] * 4))
    x = through(net, net.MaxPool(through(net, x, 2**-5, zero), kernel_shape=[3, 3], pads=[1] * 4), 2**-5, zero)
    y = through(net, net.Relu(net.Add(net.Conv(x, weights(net, 32, 32, 3, 3), pads=[1] * 4), x)), 2**-4, zero)
    z = through(net, net.Conv(x, weights(net, 16, 32, 1, 1)), 2**-4, zero)
    return net.Conv(through(net, net.Concat(y, z, axis=1), 2**-4, zero), weights(net, 5, 48, 1, 1), strides=[2, 2])


@case
def unsigned_and_asymmetric_with_padding(net):
    x = through(net, net.input(BATCH, 18, 7, 6), 2**-5, np.uint8(101))
    first = weights(net, 20, 18, 3, 2, dtype=np.uint8, symmetric=False)
    x = through(net, net.Conv(x, first, bias(net, 20), pads=[1, 0, 2, 1], dilations=[2, 1]), 2**-4, np.int8(-31))
    return net.Conv(x, weights(net, 6, 10, 3, 3, symmetric=False), group=2, pads=[1] * 4)


@case
def depthwise_and_transposed(net):
    x = through(net, net.input(BATCH, 24, (4, 5, 6), 5), 2**-5, np.uint8(120))
    x = through(
        net, net.Clip(net.Conv(x, weights(net, 24, 1, 3, 3), group=24, pads=[1] * 4), 0.0, 6.0), 2**-6, np.uint8(0)
    )
    return net.ConvTranspose(x, weights(net, 24, 7, 4, 3, axis=1), bias(net, 7), strides=[2, 2], pads=[1] * 4)


@case
def matmuls(net):
    x = through(net, net.input(BATCH, 5, 1100), 2**-3, np.int8(3))
    x = through(net, net.MatMul(x, weights(net, 1100, 37, axis=1)), 2**-3, np.int8(0))
    return net.Gemm(net.Flatten(x), weights(net, 9, 185), bias(net, 9), transB=1)


@case
def extreme_values_do_not_saturate(net):
    x = net.input(4, 64, dtype=np.uint8, sample=lambda _: np.repeat([255, 0, 254, 1], 64))
    return net.MatMulInteger(x, np.tile(np.int8([127, -128]), (64, 8)))


@case
def integer_operators(net):
    x, scale = net.integers(0, 256, BATCH, 6, 5, 5, dtype=np.uint8), np.float32(2**-4)
    parameters = (
        scale,
        np.uint8(7),
        random_quantised(net, 8, 6, 3, 3),
        np.float32(2**-9),
        np.int8(0),
        scale,
        np.uint8(128),
    )
    x = net.QLinearConv(x, *parameters, net.rng.integers(-99, 99, 8, np.int32), pads=[1] * 4)
    return net.ConvInteger(
        x, random_quantised(net, 4, 8, 2, 2, dtype=np.uint8), np.uint8(128), np.uint8(90), pads=[0, 1, 1, 0]
    )


def dynamically_quantised(net, data, layer, shape, count):
    """As onnxruntime's quantize_dynamic writes that many layers of one tensor."""
    quantised, scale, zero = net.DynamicQuantizeLinear(data, outputs=3)
    for _ in range(count):
        sums = layer(quantised, random_quantised(net, *shape), zero, np.int8(0))
        scales = net.Mul(scale, net.rng.uniform(1e-4, 1e-3, shape[-1]).astype(np.float32))
        yield net.Add(bias(net, shape[-1]), net.Mul(net.Cast(sums, to=onnx.TensorProto.FLOAT), scales))


@pytest.mark.parametrize("is_convolution", [False, True])
@pytest.mark.parametrize("target", ["cpu", targets.CARD])
def test_dynamic_quantisation_takes_two_kernels(is_convolution, target):
    net = Net()
    x = net.input(BATCH, 16, 1, 16, sample=lambda shape: net.rng.uniform(-1, 3, shape))
    if is_convolution:
        (result,) = dynamically_quantised(net, x, net.ConvInteger, (8, 16, 1, 1), 1)
    else:
        result = net.Sub(*map(net.Flatten, dynamically_quantised(net, x, net.MatMulInteger, (16, 8), 2)))
    engine = targets.build_on(target, model := net.model(result), shapes=net.profile)
    assert [own["kind"] for own in engine.inspect()["kernels"]][:2] == ["reduce", "map"]
    assert engine.inspect()["kernels"][2]["precision"] == "int8"
    assert targets.gemm_precisions(engine) == ["int8"]
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), exact_answers(model)(inputs), 1e-6)


def made(name):
    net = Net()
    return net, net.model(CASES[name](net))


def exact_answers(model):
    """onnxruntime's integer GEMMs saturate on some processors."""
    if not any("Integer" in node.op_type for node in model.graph.node):
        return reference(model)
    evaluator = ReferenceEvaluator(model)
    return lambda inputs: dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))


def check(name, target, **options):
    net, model = made(name)
    engine = targets.build_on(target, model, shapes=net.profile, **options)
    assert set(targets.gemm_precisions(engine)) == {"int8"}
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), exact_answers(model)(inputs), 1e-6)


@pytest.mark.usefixtures("no_tactic_is_skipped")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", [*targets.EVERYWHERE_IN_INT8, *targets.OLDER_GPUS], indirect=True)
def test_default_tactics(name, target):
    check(name, target)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", targets.EVERYWHERE_IN_INT8, indirect=True)
def test_random_tactics(name, target, monkeypatch):
    targets.pick_random_tactics(monkeypatch, name + target)
    check(name, target)


@pytest.mark.usefixtures("no_tactic_is_skipped")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", ["cpu", targets.CARD])
def test_tuning_finds_every_tactic_right(name, target):
    check(name, target, optimization_level=2)


def test_tensors_stay_quantised_through_residuals_pools_and_concats():
    net, model = made("residual_with_pool_and_concat")
    *inner, _ = targets.build_on("cpu", model, shapes=net.profile).inspect()["kernels"]
    assert [kernel["result"].split("[")[0] for kernel in inner] == ["int8"] * 5


@pytest.mark.parametrize("target", ["interpreter", targets.CARD, *targets.OLDER_GPUS], indirect=True)
@pytest.mark.parametrize("shape", [(), (3,), (5, 6), (64, 128)], ids=str)
def test_quantised_values_round_to_even_and_saturate_in_tiles_of_any_size(shape, target):
    net, zeros = Net(), [np.int8(0), np.int8(-128), np.int8(5), np.uint8(0), np.uint8(128)]
    x = net.Transpose(net.input(*shape, sample=lambda own: net.rng.integers(-700, 700, own) / 2))
    made = [net.QuantizeLinear(own, 1.0, zero) for own in (x, net.Relu(x)) for zero in zeros]
    read = [net.DequantizeLinear(net.integers(-128, 256, *shape, dtype=own.dtype), 0.5, own) for own in zeros]
    model, (inputs,) = net.model(*made, *read), net.feeds()
    assert_matches(targets.run_guarded(targets.build_on(target, model), inputs), reference(model)(inputs), 0)


@pytest.mark.usefixtures("no_tactic_is_skipped")
def test_fewer_than_four_quantised_values_are_converted(target):
    net = Net()
    pair, sums = net.input(2), net.ReduceSum(net.input(3, 5), [1])
    made = [net.QuantizeLinear(real, 2**-3, np.uint8(128)) for real in (pair, sums)]
    model = net.model(*made, net.Cast(net.integers(0, 256, 2, dtype=np.uint8), to=onnx.TensorProto.FLOAT))
    (inputs,) = net.feeds()
    assert_matches(targets.run_guarded(targets.build_on(target, model), inputs), reference(model)(inputs), 0)


@pytest.mark.parametrize("narrow", ["int8", "int16"])
def test_the_low_bits_of_a_float_are_stored_and_not_converted(narrow, tmp_path):
    text = f"""@jit
def kernel(given: "*fp32", made: "*i{narrow[3:]}"):
    down, across = tl.arange(0, 16)[:, None], tl.arange(0, 8)[None, :]
    bits = (tl.load(given + down + 17 * across) + 3.0).to(tl.int32, bitcast=True)
    tl.store(made + 9 * down + across, bits.to(tl.{narrow}))
"""
    code = machine_code_of(Source(text, (("num_warps", 4),)), 90, tmp_path)
    assert re.search(r"STS\.U(8|16)", code)
    assert not re.search(r"F2[IF]", code)


def test_a_layer_can_be_kept_out_of_int8():
    net, model = made("matmuls")
    engine = targets.build_on("cpu", model, shapes=net.profile, layer_precisions={"Gemm*": "fp32"})
    assert targets.gemm_precisions(engine) == ["int8", "fp32"]
    inputs = net.feeds()[0]
    assert_matches(engine.run(inputs), reference(model)(inputs), 1e-6)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(("kind", "symmetric"), [("QUInt8", False), ("QInt8", False), ("QInt8", True)])
def test_models_from_onnxruntimes_quantiser(form, kind, symmetric, tmp_path):
    net = Net()
    x = net.Relu(net.conv(net.input(2, 3, 12, 12), 3, 16, 3, 3, pads=[1] * 4))
    x = net.conv(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), 16, 16, 3, 3, group=16, pads=[1] * 4)
    x = net.MatMul(net.Flatten(net.conv(x, 16, 8, 3, 3, pads=[1] * 4)), net.weights(288, 10))
    model = onnx.shape_inference.infer_shapes(net.model(x))
    reader = type("Reader", (), {"batches": iter(net.feeds() * 2), "get_next": lambda own: next(own.batches, None)})
    quantization.quantize_static(
        model,
        path := tmp_path / "quantised.onnx",
        reader(),
        quantization.QuantFormat[form],
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType[kind],
        extra_options={"ActivationSymmetric": symmetric},
    )
    engine, (inputs,) = targets.build_on("cpu", path), net.feeds()
    assert targets.gemm_precisions(engine) == ["int8"] * 3
    assert relative_error(engine.run(inputs)[x], reference(path)(inputs)[x]) < 5e-3


def float8_model():
    net, zero = Net(), np.zeros((), FLOAT8)

    def own_weights(*shape):
        return net.DequantizeLinear(net.rng.integers(-8, 9, shape).astype(FLOAT8), 2**-4)

    def sample(shape):
        return net.rng.integers(-40, 40, shape) / 8

    x = through(net, net.input(2, 32, 6, 6, sample=sample), 2**-2, zero)
    x = through(net, net.Relu(net.Conv(x, own_weights(32, 32, 3, 3), pads=[1] * 4)), 2**-4, zero)
    return net, net.model(net.MatMul(net.Flatten(x, axis=2), own_weights(36, 16)))


def test_float8_values(target):
    net, model = float8_model()
    engine, (inputs,) = targets.build_on(target, model), net.feeds()
    assert targets.gemm_precisions(engine) == ["fp32" if target.startswith("cpu") else "fp8"] * 2
    (wanted,), (got,) = ReferenceEvaluator(model).run(None, inputs), targets.run_guarded(engine, inputs).values()
    # Hopper's tensor cores keep about 14 bits of an FP8 sum.
    assert relative_error(got, wanted) < (1e-2 if target == "cuda" else 1e-6)


def wide_gemm(zero):
    net = Net()
    right = net.DequantizeLinear(net.rng.integers(-8, 9, (768, 768)).astype(zero.dtype), 2**-4)
    return net.model(through(net, net.MatMul(through(net, net.input(8192, 768), 0.5, zero), right), 0.3, zero))


@pytest.mark.parametrize(
    ("capability", "dtype", "instruction"),
    [
        (61, np.int8, r"fma\.rn\.f32"),
        (75, np.int8, r"mma\.sync.*s32\.s8\.s8"),
        (86, np.int8, r"mma\.sync.*s32\.s8\.s8"),
        (90, np.int8, r"wgmma.*s32\.s8\.s8"),
        (120, np.int8, r"mma\.sync.*s32\.s8\.s8"),
        (89, FLOAT8, r"mma\.sync.*e4m3\.e4m3"),
        (90, FLOAT8, r"wgmma.*e4m3\.e4m3"),
        (120, FLOAT8, r"mma\.sync.*e4m3\.e4m3"),
    ],
)
def test_each_family_of_tactics_has_the_gpus_own_instruction(capability, dtype, instruction, monkeypatch):
    best, offer = {}, CudaBackend.tactics

    def tactics(backend, kernel):
        choices = offer(backend, kernel)
        if isinstance(kernel, Contraction):
            others = [*choices.others, *choices.unlisted]
            best.update({own.family: own for own in sorted(others, key=lambda own: -own.estimate_us())})
        return choices

    monkeypatch.setattr(CudaBackend, "tactics", tactics)
    tk.build(wide_gemm(np.zeros((), dtype)), device=f"sm_{capability}")
    assert set(best) >= ({"products", "resident", "specialised"} if capability == 90 else {"products"})
    for tactic in best.values():
        assert re.search(instruction, ptx_of(tactic.implement().invocations[0].source, capability))
