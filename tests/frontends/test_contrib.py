"""onnxruntime's contrib operators, against onnxruntime: as ONNX, and through TensorRT's parser."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import tensorkiln as tk
from tensorkiln.dtypes import DType
from tensorkiln.ir.kernels import AttentionKernel, Contraction, LoopKernel
from tensorkiln.passes import compile_graph
from tensorkiln.passes.target_info import TargetInfo
from tests.support.lowered import assert_lowers_to, graph_of
from tests.support.onnx_models import Net, assert_matches, reference

BATCH, LENGTH = ("batch", 1, 2, 3), ("length", 2, 4, 5)
MS = {"domain": "com.microsoft"}
F32 = np.float32


@pytest.fixture
def net():
    return Net(opset=17)


def model_of(net, *outputs):
    model = net.model(*outputs)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def check(net, *outputs, tolerance=1e-5):
    model = model_of(net, *outputs)
    assert_lowers_to(net, model, reference(model), tolerance, within_a_step)


def check_as(net, outputs, plain):
    """For an operator that onnxruntime only runs on a GPU. `plain` are the same outputs in standard operators."""
    model, spelled = model_of(net, *outputs), model_of(net, *plain)
    standard = [node for node in spelled.graph.node if not node.domain]
    del spelled.graph.node[:]
    spelled.graph.node.extend(standard)
    right = reference(spelled)
    assert_lowers_to(net, model, lambda inputs: dict(zip(outputs, right(inputs).values(), strict=True)))


def within_a_step(got, wanted, tolerance):
    """A quantised value may be rounded the other way, but few are."""
    assert list(got) == list(wanted)
    for name, expected in wanted.items():
        if expected.dtype.itemsize > 1:
            assert_matches({name: got[name]}, {name: expected}, tolerance)
            continue
        assert (got[name].dtype, got[name].shape) == (expected.dtype, expected.shape)
        steps = np.abs(got[name].astype(int) - expected)
        assert steps.max() <= 1
        assert steps.sum() <= 1 + steps.size // 20


def test_gelus(net):
    x, bias = net.input(BATCH, 3, 8), net.weights(8)
    gelus = [net.Gelu(x, **MS), net.BiasGelu(x, bias, **MS), net.FastGelu(x, **MS), net.FastGelu(x, bias, **MS)]
    check(net, *gelus, net.QuickGelu(x, **MS), net.QuickGelu(x, alpha=1.0, **MS))


def test_the_gelus_and_sums_of_diffusion_models(net):
    x, skip, bias, weights = net.input(BATCH, 3, 8), net.input(BATCH, 3, 8), net.weights(8), net.weights(8, 8)
    net.opset = 20
    data, gate = net.Split(net.Add(x, bias), axis=2, num_outputs=2, outputs=2)
    plain = [
        net.Mul(data, net.Gelu(gate)),
        net.Add(net.Add(x, bias), skip),
        net.Gelu(net.Add(net.MatMul(x, weights), bias), approximate="tanh"),
    ]
    fused = [
        net.BiasSplitGelu(x, bias, **MS),
        net.BiasAdd(x, bias, skip, **MS),
        net.GemmFastGelu(x, weights, bias, **MS),
    ]
    check_as(net, fused, plain)


@pytest.mark.parametrize(
    ("left", "right", "flags"),
    [
        ((2, 3, 4), (4, 5), ""),
        ((2, 4, 3), (2, 5, 4), "transA transB"),
        ((3, 2, 6, 4), (2, 6, 4, 5), "transBatchA"),
        ((4, 2, 6, 3), (5, 2, 6, 4), "transA transB transBatchA transBatchB"),
        ((4,), (5, 4), "transA transB"),
    ],
)
def test_fused_matmul(net, left, right, flags):
    check(net, net.FusedMatMul(net.input(*left), net.input(*right), alpha=0.3, **dict.fromkeys(flags.split(), 1), **MS))


def test_fused_convolutions_and_gemms(net):
    x, residual, rows = net.input(BATCH, 4, 5, 5), net.input(BATCH, 6, 5, 5), net.input(BATCH, 4)
    kernel, bias, outputs = net.weights(6, 2, 3, 3), net.weights(6), []
    for name, parameters in {
        "Relu": [],
        "Tanh": [],
        "LeakyRelu": [0.2],
        "Clip": [0.0, 0.5],
        "HardSigmoid": [0.3, 0.4],
    }.items():
        own = {"activation": name, "activation_params": parameters or None, "group": 2, "pads": [1] * 4, **MS}
        outputs += [net.FusedConv(x, kernel, **own), net.FusedConv(x, kernel, bias, residual, **own)]
    for name, keys in {"Sigmoid": "", "LeakyRelu": "alpha", "HardSigmoid": "alpha beta", "Selu": "alpha gamma"}.items():
        own = {f"activation_{key}": 0.2 + len(key) / 10 for key in keys.split()}
        outputs.append(net.FusedGemm(rows, net.weights(6, 4), bias, transB=1, alpha=2.0, activation=name, **own, **MS))
    check(net, *outputs)


def test_a_convolution_with_channels_last(net):
    x, kernel, bias = net.input(BATCH, 5, 6, 4), net.weights(6, 3, 2, 4), net.weights(6)
    plain = net.Conv(net.Transpose(x, perm=[0, 3, 1, 2]), kernel.transpose(0, 3, 1, 2), bias, strides=[1, 2])
    check_as(net, [net.NhwcConv(x, kernel, bias, strides=[1, 2], **MS)], [net.Transpose(plain, perm=[0, 2, 3, 1])])


@pytest.mark.parametrize("dtype", [F32, np.float16])
@pytest.mark.parametrize("skip_shape", [(BATCH, 3, 8), (3, 8)])
def test_layer_norms(net, skip_shape, dtype):
    x, skip = net.input(BATCH, 3, 8, dtype=dtype), net.input(*skip_shape, dtype=dtype)
    scale, shift, bias = (net.weights(8, dtype=dtype) for _ in range(3))
    full = net.SkipLayerNormalization(x, skip, scale, shift, bias, epsilon=0.1, outputs=4, **MS)
    simplified = net.SkipSimplifiedLayerNormalization(x, skip, scale, bias, epsilon=0.1, outputs=4, **MS)
    rms = net.SimplifiedLayerNormalization(x, net.weights(3, 8, dtype=dtype), axis=1, outputs=2)
    check(net, *full[::3], *simplified[::3], *rms, net.SkipLayerNormalization(x, skip, scale, **MS))


@pytest.mark.parametrize("extras", [False, True])
def test_embeddings(net, extras):
    def ids(count):
        return net.integers(0, count, BATCH, LENGTH, dtype=np.int32)

    segments, table, mask, positions = (ids(2), net.weights(2, 8), ids(2), ids(7)) if extras else [None] * 4
    tables = net.weights(11, 8), net.weights(7, 8), table
    norm = net.weights(8), net.weights(8)
    check(net, *net.EmbedLayerNormalization(ids(11), segments, *tables, *norm, mask, positions, outputs=3, **MS))


@pytest.mark.parametrize(("channels_last", "activation"), [(0, 0), (1, 1)])
def test_group_norms(channels_last, activation):
    net = Net(opset=21)
    x, skip = net.input(BATCH, 6, 6, 6), net.input(BATCH, 6)
    scale, shift, bias = (net.weights(6) for _ in range(3))

    def plain(data):
        y = net.GroupNormalization(
            net.Transpose(data, perm=[0, 3, 1, 2]) if channels_last else data, scale, shift, num_groups=2
        )
        y = net.Mul(y, net.Sigmoid(y)) if activation else y
        return net.Transpose(y, perm=[0, 2, 3, 1]) if channels_last else y

    total = net.Add(x, net.Unsqueeze(net.Add(skip, bias), [1, 2] if channels_last else [2, 3]))
    own = {"groups": 2, "activation": activation, "channels_last": channels_last, **MS}
    fused = [net.GroupNorm(x, scale, shift, **own), *net.SkipGroupNorm(x, scale, shift, skip, bias, outputs=2, **own)]
    check_as(net, fused, [plain(x), plain(total), total])


def mask_of(net, kind, keys):
    """For a batch of 2 with 3 queries. Some rows are hidden altogether."""
    if kind in ("lengths", "ends and starts"):
        return net.in_turn(*([2, keys, 1, 0], [0, 1, 0, 0]) if "and" in kind else ([2, keys], [1, 0]), dtype=np.int32)
    shape = {"keys": (2, keys), "queries and keys": (2, 3, keys), "one column": (2, 1)}.get(kind)
    return shape and net.in_turn(net.rng.integers(0, 2, shape), np.zeros(shape), dtype=np.int32)


@pytest.mark.parametrize("mask", [None, "lengths", "ends and starts", "keys", "queries and keys", "one column"])
@pytest.mark.parametrize(
    ("causal", "past", "hidden"), [(0, 0, None), (1, 2, None), (1, 0, -3.4028235e38), (0, 2, -2.0)]
)
def test_attention(net, mask, causal, past, hidden):
    inputs = net.input(2, 3, 6), net.weights(6, 24) * 2, net.weights(24), mask_of(net, mask, 3 + past)
    own = {"num_heads": 2, "unidirectional": causal, "mask_filter_value": hidden, **MS}
    outputs = net.Attention(*inputs, net.input(2, 2, 2, past, 4) if past else None, outputs=2, **own)
    # A row that is all hidden has its scores rounded to the precision of 10,000.
    check(net, *outputs, tolerance=2e-3 if mask and hidden is None else 1e-5)


def test_attention_with_a_bias_a_scale_and_wider_values(net):
    inputs = net.input(BATCH, LENGTH, 6), net.weights(6, 28), net.weights(28), None, None
    bias = net.input(1, 2, LENGTH, LENGTH)
    check(net, net.Attention(*inputs, bias, num_heads=2, scale=0.7, qkv_hidden_sizes=[8, 8, 12], **MS))


@pytest.mark.parametrize("mask", [None, "lengths", "keys", "queries and keys"])
@pytest.mark.parametrize(("causal", "past", "keys"), [(0, 0, 5), (1, 0, 3), (1, 2, 3)])
def test_multi_head_attention(net, mask, causal, past, keys):
    parts = net.input(2, 3, 8), net.input(2, keys, 8), net.input(2, keys, 8)
    masks = mask_of(net, mask, past + keys), net.input(2, 1, 3, past + keys)
    cache = [net.input(2, 2, past, 4) for _ in range(2 * bool(past))]
    own = {"num_heads": 2, "unidirectional": causal, **MS}
    outputs = net.MultiHeadAttention(*parts, net.weights(24), *masks, *cache, outputs=3, **own)
    check(net, *outputs, tolerance=2e-3 if mask else 1e-5)


def test_cross_attention_to_a_cache(net):
    parts = net.input(BATCH, 3, 8), net.input(BATCH, 2, LENGTH, 4), net.input(BATCH, 2, LENGTH, 4)
    check(net, net.MultiHeadAttention(*parts, net.weights(24), num_heads=2, **MS))


def test_one_causal_query_sees_every_key(net):
    parts = net.input(BATCH, 1, 8), net.input(BATCH, LENGTH, 8), net.input(BATCH, LENGTH, 8)
    check(net, net.MultiHeadAttention(*parts, num_heads=2, unidirectional=1, **MS))


def test_a_decoder_from_its_first_step_on(net):
    x, past = net.input(BATCH, LENGTH, 8), net.input(2, BATCH, 2, ("past", 0, 3, 6), 4)
    inputs = x, net.weights(8, 24), net.weights(24), net.integers(1, 2, BATCH, ("all", 2, 7, 11), dtype=np.int32), past
    check(net, *net.Attention(*inputs, num_heads=2, unidirectional=1, rotary_embedding_dim=32, outputs=2, **MS))


def test_packed_queries_keys_and_values():
    net = Net(opset=23)
    packed, queries = net.input(BATCH, LENGTH, 2, 3, 4), net.input(BATCH, 3, 8)
    parts = [net.Reshape(net.Gather(packed, place, axis=3), [0, 0, 8]) for place in range(3)]
    fused = [
        net.MultiHeadAttention(packed, num_heads=2, **MS),
        net.MultiHeadAttention(queries, net.Gather(packed, [1, 2], axis=3), num_heads=2, **MS),
    ]
    check_as(net, fused, [net.Attention(own, *parts[1:], q_num_heads=2, kv_num_heads=2) for own in (parts[0], queries)])


@pytest.mark.parametrize("shape", [(BATCH, LENGTH, 16), (BATCH, 2, LENGTH, 8)])
@pytest.mark.parametrize("own", [{}, {"interleaved": 1}, {"rotary_embedding_dim": 4, "num_heads": 2}])
def test_rotary_embedding(net, shape, own):
    x, tables = net.input(*shape), [net.weights(9, own.get("rotary_embedding_dim", 8) // 2) for _ in range(2)]
    positions = net.integers(0, 9, BATCH, LENGTH), net.integers(1, 4, 1)
    check(net, *(net.RotaryEmbedding(x, item, *tables, **own, **MS) for item in positions))


def quantised(net, dtype, *shape, scale=0.031):
    """An input, with its scale and zero point."""
    low = np.iinfo(dtype).min
    return net.integers(low, low + 256, *shape, dtype=dtype), F32(scale), dtype(low + 120)


def weights_of(net, *shape, columns=()):
    """Small enough that onnxruntime's pairs of products never saturate."""
    scales = net.rng.uniform(0.002, 0.004, columns).astype(F32)
    return net.rng.integers(-60, 60, shape).astype(np.int8), scales, np.zeros(columns, np.int8)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
def test_quantise_and_dequantise(net, dtype):
    x, parameters = net.input(BATCH, 3, 4), (np.array([0.01, 0.02, 0.03], F32), np.array([1, 50, 9], dtype))
    steps = net.QuantizeLinear(x, *parameters, axis=1, **MS)
    check(net, net.DequantizeLinear(steps, *parameters, axis=1, **MS))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_the_qlinear_family(net, dtype):
    x, y = quantised(net, dtype, BATCH, 4, 6, 6), quantised(net, dtype, 4, 1, 6, scale=0.017)
    z, low = quantised(net, dtype, BATCH, 4, 6, 6, scale=0.023), np.iinfo(dtype).min
    out, unit = (F32(0.043), dtype(low + 100)), (F32(1 / 256), dtype(low))
    window = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2]}
    check(
        net,
        net.QLinearAdd(*x, *y, *out, **MS),
        net.QLinearMul(*x, *y, *out, **MS),
        net.QLinearAdd(*x, *y, out[0], **MS),
        net.QLinearSigmoid(*x, *unit, **MS),
        net.QLinearLeakyRelu(*x, *out, alpha=0.2, **MS),
        net.QLinearConcat(*out, *x, *z, axis=1, **MS),
        net.QLinearWhere(net.input(BATCH, 4, 6, 6, dtype=bool), *x, *z, *out, **MS),
        *(net.QLinearSoftmax(*x, *unit, axis=2, opset=opset, **MS) for opset in (11, 13)),
        *(net.QLinearGlobalAveragePool(*x, *out, channels_last=last, **MS) for last in (0, 1)),
        *(
            net.QLinearAveragePool(*x, *out, channels_last=last, count_include_pad=last, **window, **MS)
            for last in (0, 1)
        ),
        net.NhwcMaxPool(x[0], **window, **MS),
        net.QLinearConv(*x, *weights_of(net, 5, 6, 3, 3, columns=5), *out, channels_last=1, **window, **MS),
    )


def test_a_quantised_mean(net):
    x, out = quantised(net, np.uint8, BATCH, 4, 6), (F32(0.013), np.uint8(100))
    plain = net.QuantizeLinear(net.ReduceMean(net.DequantizeLinear(*x), axes=[1], keepdims=0), *out)
    check_as(net, [net.QLinearReduceMean(*x, *out, axes=[1], keepdims=0, **MS)], [plain])


@pytest.mark.parametrize("columns", [(), 5])
def test_quantised_gemms(net, columns):
    x, bias = quantised(net, np.uint8, 8, 8), net.rng.integers(-999, 999, 5).astype(np.int32)
    weights, real = weights_of(net, 8, 5, columns=columns), net.input(BATCH, 3, 8)
    check(
        net,
        net.QGemm(*x, *weights, bias, F32(0.02), np.uint8(99), alpha=0.7, transA=1, **MS),
        net.QGemm(*x, *weights_of(net, 5, 8, columns=columns), bias, alpha=0.7, transB=1, **MS),
        net.MatMulIntegerToFloat(x[0], weights[0], x[1], weights[1], x[2], weights[2], net.weights(5), **MS),
        net.DynamicQuantizeMatMul(real, *weights, net.weights(5), **MS),
        net.DynamicQuantizeMatMul(real, *weights[:2], **MS),
    )


@pytest.mark.parametrize("columns", [(), 24])
def test_quantised_attention(net, columns):
    x, weights = quantised(net, np.uint8, 2, 3, 8), weights_of(net, 8, 24, columns=columns)
    inputs = x[0], weights[0], net.weights(24), x[1], weights[1], net.in_turn([5, 3], dtype=np.int32), x[2], weights[2]
    check(net, *net.QAttention(*inputs, net.input(2, 2, 2, 2, 4), num_heads=2, unidirectional=1, outputs=2, **MS))


def test_quantised_embeddings(net):
    tokens, segments, mask = (net.integers(0, count, BATCH, LENGTH, dtype=np.int32) for count in (11, 2, 2))
    tables = [net.rng.integers(0, 256, shape).astype(np.uint8) for shape in ((11, 8), (7, 8), (2, 8), 8, 8)]
    parameters = *np.linspace(0.01, 0.03, 5, dtype=F32), *np.arange(100, 150, 10, dtype=np.uint8)
    check(net, *net.QEmbedLayerNormalization(tokens, segments, *tables, mask, *parameters, outputs=2, **MS))


@pytest.mark.parametrize("columns", [(2,), (2, 16)])
def test_a_dynamically_quantised_lstm(net, columns):
    x, biases, state = net.input(LENGTH, BATCH, 6), net.weights(2, 32), net.input(2, BATCH, 4)
    inputs, states = (weights_of(net, 2, depth, 16, columns=columns) for depth in (6, 4))
    own, rest = {"hidden_size": 4, "direction": "bidirectional", "outputs": 3}, (biases, None, state, state, None)
    outputs = net.DynamicQuantizeLSTM(x, inputs[0], states[0], *rest, *inputs[1:], *states[1:], **own, **MS)
    check(net, *outputs, tolerance=2e-2)  # onnxruntime rounds the data and the states to 8 bits too.
    real = [(steps * scales.reshape(2, 1, -1)).transpose(0, 2, 1) for steps, scales, _ in (inputs, states)]
    check_as(net, outputs, net.LSTM(x, *real, *rest, **own))


@pytest.mark.parametrize(
    ("op_type", "shapes", "own", "message"),
    [
        ("Attention", [(1, 2, 4), (4, 12)], {"num_heads": 2, "do_rotary": 1}, "do_rotary"),
        ("Attention", [(1, 2, 4), (4, 12)], {"num_heads": 2, "past_present_share_buffer": 1}, "share_buffer"),
        ("Attention", [(1, 2, 4), (4, 12)], {"num_heads": "two"}, "'num_heads' must be of type INT"),
        ("Attention", [(1, 2, 4), (4, 12)], {"num_heads": 3}, "can't make"),
        ("Attention", [(1, 2, 4), (4, 12)], {}, "'num_heads' is missing"),
        ("Attention", [(1, 2, 4), (4, 13)], {"num_heads": 2}, "12 columns, not 13"),
        ("Attention", [(1, 2, 4), (4, 12), (12,), (1, 2)], {"num_heads": 2}, "mask must be integers"),
        ("MultiHeadAttention", [(1, 2, 4)], {"num_heads": 2}, "to stand for 3 inputs"),
        ("MultiHeadAttention", [(1, 2, 4)] * 9, {"num_heads": 2}, "takes at most 8"),
        ("MultiHeadAttention", [(1, 2, 4), *[(1, 3, 4)] * 2], {"num_heads": 2, "unidirectional": 1}, "each new key"),
        ("FusedConv", [(1, 1, 2), (1, 1, 1)], {"activation": "Exp"}, "activation 'Exp' is not supported"),
        ("FusedConv", [(1, 1, 2), (1, 1, 1)], {"activation": "Clip"}, "takes 2 parameters, not 0"),
        ("FusedConv", [(1, 1, 2), (1, 1, 1)], {"colour": 1}, "attribute 'colour' is not supported"),
        ("FusedGemm", [(1, 1), (1, 1)], {"activation": "Relu", "activation_alpha": 1.0}, "has no alpha"),
        ("GroupNorm", [(1, 2, 2, 4), (4,), (4,)], {"groups": 2, "activation": 2}, "activation of 0 or 1"),
        ("RotaryEmbedding", [(1, 2, 4), (1,), (2, 2), (2, 2)], {"scale": 2.0}, "a scale other than 1"),
        ("QLinearConcat", [(), (), (2,), ()], {"axis": 0}, "its scale and its zero point"),
    ],
)
def test_refusals(net, op_type, shapes, own, message):
    model = model_of(net, getattr(net, op_type)(*(net.input(*shape) for shape in shapes), **own, **MS))
    with pytest.raises(tk.ModelError, match=message):
        graph_of(model, net.profile)


def kernels_of(net, *outputs):
    """For a GPU, in half precision."""
    half = TargetInfo(DType.FLOAT16, half_types=frozenset({DType.FLOAT16}), load_bytes=16)
    return [call.kernel for call in compile_graph(graph_of(model_of(net, *outputs), net.profile), half).calls]


def projected(net, data):
    return net.MatMul(data, net.weights(64, 64))


def spelled_attention(net, x, mask, *, causal):
    parts = [net.Add(projected(net, x), net.weights(64)) for _ in range(3)]
    visible = net.Unsqueeze(net.Cast(mask, to=TensorProto.BOOL), [1, 2])
    return net.Attention(*parts, visible, q_num_heads=2, kv_num_heads=2, is_causal=causal)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("op_type", ["Attention", "MultiHeadAttention"])
def test_attention_fuses_as_its_plain_spelling_does(op_type, causal):
    net = Net(opset=23)
    x, mask = net.input(BATCH, LENGTH, 64), net.integers(0, 2, BATCH, LENGTH, dtype=np.int32)
    parts = [x, net.weights(64, 192)] if op_type == "Attention" else [projected(net, x) for _ in range(3)]
    fused = getattr(net, op_type)(*parts, net.weights(192), mask, num_heads=2, unidirectional=causal, **MS)
    kernels = kernels_of(net, fused)
    assert [type(kernel) for kernel in kernels if not isinstance(kernel, LoopKernel)] == [Contraction, AttentionKernel]
    assert len(kernels) <= len(kernels_of(net, spelled_attention(net, x, mask, causal=causal)))


def test_an_encoder_fuses_as_its_plain_spelling_does():
    """onnxruntime's optimiser casts the ids to int32, which takes no kernel."""
    net = Net(opset=20)
    ids, norm, bias = net.integers(0, 11, BATCH, 7), (net.weights(64), net.weights(64)), net.weights(64)
    words, places = net.weights(11, 64), net.weights(7, 64)
    narrow = net.Cast(ids, to=TensorProto.INT32)
    x, _ = net.EmbedLayerNormalization(narrow, None, words, places, None, *norm, outputs=2, **MS)
    hidden = net.BiasGelu(net.FusedMatMul(x, net.weights(64, 64), transB=1, alpha=0.5, **MS), bias, **MS)
    fused = net.SkipLayerNormalization(projected(net, hidden), x, *norm, bias, **MS)
    x = net.LayerNormalization(net.Add(net.Gather(words, ids), places), *norm)
    hidden = net.Gelu(net.Add(projected(net, x), bias))
    plain = net.LayerNormalization(net.Add(net.Add(projected(net, hidden), bias), x), *norm)
    assert list(map(type, kernels_of(net, fused))) == list(map(type, kernels_of(net, plain)))


def test_a_diffusion_block_fuses_as_its_plain_spelling_does():
    net = Net(opset=21)
    x, norm = net.input(BATCH, 8, 8, 32), (net.weights(32), net.weights(32))
    fused, plain = x, net.Transpose(x, perm=[0, 3, 1, 2])
    for _ in range(2):
        fused = net.NhwcConv(fused, net.weights(32, 3, 3, 32), net.weights(32), pads=[1] * 4, **MS)
        fused = net.GroupNorm(fused, *norm, groups=4, activation=1, **MS)
        plain = net.GroupNormalization(net.conv(plain, 32, 32, 3, 3, pads=[1] * 4), *norm, num_groups=4)
        plain = net.Mul(plain, net.Sigmoid(plain))
    assert len(kernels_of(net, fused)) <= len(kernels_of(net, net.Transpose(plain, perm=[0, 2, 3, 1])))
