"""A model's own low-bit weights stay packed, and kernels decode them."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln import trt
from tests.support import targets
from tests.support.graph_interpreter import evaluate_graph
from tests.support.lowered import graph_of
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers", "no_tactic_is_skipped")

INT4, UINT4, FP4, FP8 = ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn
ROWS = (1, 3, 21)


def codes(net, dtype, *shape):
    if dtype in (FP4, FP8):
        return (net.rng.standard_normal(shape) * 3).astype(dtype)
    limits = ml_dtypes.iinfo(dtype)
    return net.rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(net, *shape):
    return net.rng.uniform(0.01, 0.03, shape).astype(np.float32)


def dequantised(net, dtype, depth, columns, block=0, *, zeros=False):
    shape = (-(-depth // block), columns) if block else (columns,)
    parameters = scales(net, *shape), codes(net, dtype, *shape) if zeros else None
    return net.DequantizeLinear(codes(net, dtype, depth, columns), *parameters, axis=int(not block), block_size=block)


def nbits(net, data, depth, columns, block=32, bits=4, zeros=None, groups=None, bias=None, **attributes):
    blocks = -(-depth // block)
    if zeros is np.uint8:
        zeros = codes(net, np.uint8, columns, -(-blocks * bits // 8))
    elif zeros is np.float32:
        zeros = net.rng.uniform(0, 1 << bits, (columns, blocks)).astype(np.float32)
    operands = (
        codes(net, np.uint8, columns, blocks, block * bits // 8),
        scales(net, columns, blocks),
        zeros,
        groups,
        bias,
    )
    attributes |= {"K": depth, "N": columns, "bits": bits, "block_size": block, "domain": "com.microsoft"}
    return net.MatMulNBits(data, *operands, **attributes)


def contrib_model(net, *outputs):
    model = net.model(*outputs)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def check(net, model, target, tolerance=2e-5, **options):
    engine, right = targets.build_on(target, model, shapes=net.profile, **options), reference(model)
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), right(inputs), tolerance)
    return engine


def check_lowering(net, model):
    graph, right = graph_of(model, net.profile), reference(model)
    for inputs in net.feeds():
        assert_matches(evaluate_graph(graph, inputs), right(inputs), 2e-5)


def weight_bytes(engine):
    return engine.inspect()["memory"]["weights_bytes"]


def test_every_type_in_blocks_and_channels(target):
    """In opset 26, ONNX's own evaluator is the reference."""
    net = Net(26)
    data = net.input(ROWS, 72)
    kinds = (
        (INT4, 32, False),
        (UINT4, 0, True),
        (np.int8, 0, False),
        (np.uint8, 24, True),
        (FP8, 0, False),
        (FP4, 16, False),
    )
    results = [net.MatMul(data, dequantised(net, dtype, 72, 19, block, zeros=zeros)) for dtype, block, zeros in kinds]
    check(net, net.model(*results), target)


@pytest.mark.parametrize(
    ("device", "precision"), [("cpu", "fp32"), pytest.param("cuda", "fp16", marks=pytest.mark.gpu)]
)
def test_tactics_pass_the_tuners_checks(device, precision):
    net = Net(26)
    data = net.input(5, 128)
    kinds = (UINT4, 32, True), (np.int8, 0, False), (FP8, 0, False), (FP4, 32, False)
    results = [net.MatMul(data, dequantised(net, dtype, 128, 48, block, zeros=zeros)) for dtype, block, zeros in kinds]
    check(
        net,
        net.model(*results),
        device,
        2e-5 if precision == "fp32" else 5e-3,
        precision=precision,
        optimization_level=1,
    )


@pytest.mark.parametrize(
    ("dtype", "block", "most"), [(INT4, 64, 0.6), (INT4, 0, 0.55), (np.int8, 0, 1.05), (FP8, 0, 1.05)]
)
def test_weights_are_not_expanded(dtype, block, most):
    net = Net(23)
    model = net.model(net.MatMul(net.input(1, 256), dequantised(net, dtype, 256, 64, block)))
    assert weight_bytes(targets.build_on("cpu", model)) <= most * 256 * 64


def test_siblings_and_gates_stay_packed(target):
    net = Net(21)
    data = net.input(ROWS, 64)
    heads = [net.Reshape(net.MatMul(data, dequantised(net, INT4, 64, 16, 32)), [-1, 2, 8]) for _ in range(3)]
    gate, up = net.Split(
        net.MatMul(data, dequantised(net, UINT4, 64, 64, 32, zeros=True)), outputs=2, axis=1, num_outputs=2
    )
    engine = check(net, net.model(net.Add(net.Mul(*heads[:2]), heads[2]), net.Mul(net.Relu(gate), up)), target)
    assert len(targets.gemm_precisions(engine)) == 3
    assert weight_bytes(engine) < 64 * (48 + 64)


def test_casts_slices_and_scales_of_weights_stay_packed():
    net = Net(21)
    halves = net.DequantizeLinear(codes(net, np.int8, 64, 128), scales(net, 64).astype(np.float16), axis=0)
    weights = net.Mul(net.Slice(net.Cast(halves, to=onnx.TensorProto.FLOAT), [16], [48], [0]), 0.5)
    engine = check(net, net.model(net.Gemm(net.input(2, 128), weights, transB=1)), "cpu", 2e-3)
    assert weight_bytes(engine) < 1.1 * 32 * 128


@pytest.mark.parametrize(("dtype", "block"), [(INT4, 32), (np.int8, 0)])
def test_a_tied_embedding_is_stored_once(target, dtype, block):
    net = Net(21)
    parameters = {"axis": 1, "block_size": block} if block else {"axis": 0}
    table = net.DequantizeLinear(codes(net, dtype, 80, 64), scales(net, 80, *[2] * bool(block)), **parameters)
    logits = net.MatMul(net.Relu(net.Gather(table, net.integers(-80, 80, ROWS))), net.Transpose(table))
    assert weight_bytes(check(net, net.model(logits), target)) < 80 * 64 * (0.8 if block else 1.2)


@pytest.mark.parametrize("rows", [2, 40])
def test_a_batch_of_matrices_stays_packed(target, rows):
    net = Net(21)
    weights = net.DequantizeLinear(codes(net, INT4, 3, 64, 48), scales(net, 3, 2, 48), axis=1, block_size=32)
    model = net.model(net.MatMul(net.input(2, 3, rows, 64), weights))
    assert weight_bytes(check(net, model, target)) < 0.7 * 3 * 64 * 48


def test_weights_that_no_kernel_decodes_are_still_right():
    """Blocks across the columns, a batch of narrow matrices, a convolution, and one expert of several."""
    net = Net(21)
    data = net.input(2, 3, 8)

    def blocked(axis, *shape):
        counts = [extent // 4 if at == axis else extent for at, extent in enumerate(shape)]
        return net.DequantizeLinear(codes(net, INT4, *shape), scales(net, *counts), axis=axis, block_size=4)

    expert = net.Gather(blocked(1, 5, 8, 6), net.integers(0, 5, 2))
    results = [net.MatMul(data, own) for own in (blocked(1, 8, 12), blocked(1, 2, 8, 5), expert)]
    check(net, net.model(*results, net.Conv(data, blocked(2, 5, 3, 8))), "cpu")


def test_float_weights_that_the_model_quantises():
    net = Net(21)
    parameters = scales(net, 2, 320) / 4, codes(net, INT4, 2, 320)
    quantised = net.QuantizeLinear(net.weights(256, 320), *parameters, axis=0, block_size=128)
    weights = net.DequantizeLinear(quantised, *parameters, axis=0, block_size=128)
    assert weight_bytes(check(net, net.model(net.MatMul(net.input(1, 256), weights)), "cpu")) < 0.6 * 256 * 320


def test_tensorrts_parser_takes_them_too(tmp_path):
    net = Net(21)
    hidden = net.MatMul(net.input(2, 128), net.Transpose(net.Transpose(dequantised(net, INT4, 128, 256, 32))))
    model = contrib_model(net, net.Relu(nbits(net, hidden, 256, 128)))
    builder = trt.Builder(logger := trt.Logger())
    network = builder.create_network(0)
    assert trt.OnnxParser(network, logger).parse(model.SerializeToString())
    assert network.get_output(0).shape == (2, 128)
    config = builder.create_builder_config()
    config.builder_optimization_level = 0
    (path := tmp_path / "engine").write_bytes(bytes(builder.build_serialized_network(network, config)))
    engine, (inputs,) = tk.load(path), net.feeds()
    assert weight_bytes(engine) < 0.7 * 2 * 128 * 256
    assert_matches(engine.run(inputs), reference(model)(inputs), 1e-2)


def test_four_bits_in_a_file_beside_the_model(tmp_path):
    net = Net(21)
    model = net.model(net.MatMul(net.input(2, 33), dequantised(net, INT4, 33, 5, 16, zeros=True)))
    (inputs,), path = net.feeds(), tmp_path / "model.onnx"
    right = reference(model)(inputs)
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    assert_matches(targets.build_on("cpu", path).run(inputs), right, 2e-5)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", [None, np.uint8])
def test_matmul_nbits(bits, zeros):
    net = Net(21)
    check_lowering(
        net, contrib_model(net, nbits(net, net.input(2, 3, 80), 80, 7, 32, bits, zeros, bias=net.weights(7)))
    )


def test_matmul_nbits_with_float_zeros_and_act_order(target):
    net = Net(21)
    data, groups = net.input(ROWS, 64), net.rng.permutation(np.arange(64, dtype=np.int32) // 16)
    results = (
        nbits(net, data, 64, 20, 16, zeros=np.float32),
        nbits(net, data, 64, 20, 16, groups=groups),
    )
    check(net, contrib_model(net, *results), target)


@pytest.mark.parametrize(("dtype", "bits"), [(INT4, 4), (UINT4, 4), (np.uint8, 4), (np.uint8, 8)])
@pytest.mark.parametrize("zeros", [False, True])
def test_gather_block_quantized(dtype, bits, zeros):
    net, per_element = Net(21), 8 // bits if dtype is np.uint8 else 1
    parameters = scales(net, 9, 4), codes(net, dtype, 9, 4 // per_element) if zeros else None
    table, positions = codes(net, dtype, 9, 64 // per_element), net.integers(-12, 12, 4, 6)
    rows = net.GatherBlockQuantized(table, positions, *parameters, bits=bits, block_size=16, domain="com.microsoft")
    check_lowering(net, contrib_model(net, rows))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda net, x: net.QuantizeLinear(x, 0.1, np.zeros((), INT4)), "only constant weights can have 4 bits"),
        (lambda net, x: net.Identity(codes(net, INT4, 2)), "holds 4-bit integers"),
        (lambda net, x: net.DequantizeLinear(codes(net, FP4, 2, 2), 0.1, np.ones((), FP4)), "must be 0"),
        (lambda net, x: nbits(net, x, 64, 4, bits=3), "bits must be 2, 4 or 8"),
        (lambda net, x: nbits(net, x, 64, 4, zeros=np.zeros(3, np.uint8)), "zero points must have 4 rows of 1"),
        (lambda net, x: nbits(net, x, 64, 4, groups=np.zeros(64, np.int32)), "g_idx must give each block 32"),
        (lambda net, x: nbits(net, x, 64, 4, weight_prepacked=1), "prepacked"),
    ],
)
def test_refusals(make, message):
    net = Net(23)
    with pytest.raises(tk.ModelError, match=message):
        targets.build_on("cpu", contrib_model(net, make(net, net.input(1, 64))))
