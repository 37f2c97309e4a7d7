"""The layers that TensorRT 10 gained late, each against a NumPy statement of its definition."""

import functools
import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest

import tensorkiln.trt as trt
from tensorkiln import trt8
from tensorkiln.backends.cuda.attention.varlen_sm90 import VarlenAttention
from tensorkiln.backends.cuda.backend import CudaBackend
from tests.support import targets
from tests.trt import support
from tests.trt.sheet import Sheet, configured, wired

SOFTMAX, PACKED = trt.AttentionNormalizationOp.SOFTMAX, trt.AttentionIOForm.PACKED_NHD
FP4, FP8 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn


def through(array, dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    return np.clip(array, -top, top).astype(dtype).astype(np.float32)


def attend(q, k, v, kind="NONE", bias=0, softmax=True, step=None):
    """Of one sequence, [heads, tokens, size]."""
    k, v = (np.repeat(own, len(q) // len(own), 0) for own in (k, v))
    scores, (rows, columns) = q @ k.swapaxes(1, 2) + bias, (q.shape[1], k.shape[1])
    seen = np.tri(rows, columns, {"NONE": columns, "UPPER_LEFT": 0, "LOWER_RIGHT": columns - rows}[kind])
    weights = (np.exp(scores) if softmax else scores) * seen
    weights = weights / weights.sum(2, keepdims=True) if softmax else weights
    return (np.rint(weights / step) * step if step else weights).astype(np.float32) @ v


def test_attention():
    sheet = Sheet()
    q, k, v = sheet.random(2, 4, 3, 8) / 2, sheet.random(2, 2, 5, 8), sheet.random(2, 2, 5, 8)
    tensors, counts = [sheet.input(own) for own in (q, k, v)], np.array([5, 3], np.int32)

    def add(kind="NONE", op=SOFTMAX, given=tensors, **settings):
        return configured(sheet.network.add_attention_v2(*given, op, trt.CausalMaskKind[kind]), **settings)

    def each(lengths=(5, 5), **options):
        return np.stack([attend(q[b], k[b, :, :n], v[b, :, :n], **options) for b, n in enumerate(lengths)])

    spoilt = [np.where(np.arange(5)[:, None] < counts[:, None, None, None], own, np.nan) for own in (k, v)]
    partial, lengths = [tensors[0], *map(sheet.input, spoilt)], sheet.input(counts)
    for kind in trt.CausalMaskKind.__members__:
        sheet.expect(add(kind), each(kind=kind))
        sheet.expect(add(kind, given=partial, key_value_lengths=lengths), each(counts, kind=kind))
    bias = sheet.random(1, 1, 3, 5)
    sheet.expect(add(mask=sheet.input(bias)), each(bias=bias[0]))
    sheet.expect(add("UPPER_LEFT", trt.AttentionNormalizationOp.NONE), each(kind="UPPER_LEFT", softmax=False))
    scale = sheet.constant(np.float32([1 / 64]))
    sheet.expect(add(normalization_quantize_scale=scale, normalization_quantize_to_type=trt.int8), each(step=1 / 64))

    want = each(counts, kind="LOWER_RIGHT")
    # The second sequence keeps only its last two queries.
    packed_q, packed_want = (np.concatenate([own[0], own[1, :, 1:]], 1).swapaxes(0, 1) for own in (q, want))
    packed = [sheet.input(np.concatenate([own[0], own[1, :, :3]], 1).swapaxes(0, 1)) for own in (k, v)]
    queries = {"query_form": PACKED, "query_lengths": sheet.input(np.int32([0, 3, 5]))}
    keys = {"key_value_form": PACKED, "key_value_lengths": sheet.input(np.int32([0, 5, 8]))}
    rows = sheet.input(packed_q)
    sheet.expect(add("LOWER_RIGHT", given=[rows, *packed], **queries, **keys), packed_want)
    sheet.expect(add("LOWER_RIGHT", given=[rows, *partial[1:]], **queries, key_value_lengths=lengths), packed_want)
    sheet.expect(add("LOWER_RIGHT", given=[tensors[0], *packed], **keys), want)
    sheet.check()


def test_a_nan_among_packed_values_stays_in_its_own_sequence():
    sheet, ends = Sheet(), np.int32([0, 4, 9, 12])
    q, k, v = (sheet.random(12, 1, 8) / 2 for _ in range(3))
    v[6, 0, 2] = np.nan
    tensors, lengths = [sheet.input(own) for own in (q, k, v)], sheet.input(ends)
    forms = {"query_form": PACKED, "key_value_form": PACKED, "query_lengths": lengths, "key_value_lengths": lengths}
    for op in (SOFTMAX, trt.AttentionNormalizationOp.NONE):
        each = ([own[None, a:b, 0] for own in (q, k, v)] for a, b in itertools.pairwise(ends))
        want = np.concatenate([attend(*own, softmax=op == SOFTMAX)[0] for own in each])
        sheet.expect(configured(sheet.network.add_attention(*tensors, op, False), **forms), want[:, None])
    sheet.check()


def test_packed_attention_on_a_gpu_goes_through_only_each_sequences_keys(fake_driver, monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEVICE", "sm_90")
    sheet, ends = Sheet(), np.int32([0, 70, 70, 75, 150])
    q, k, v = (sheet.random(160, 1, 16) / 2 for _ in range(3))
    k[150:] = v[150:] = np.nan
    layer, lengths = sheet.network.add_attention(*map(sheet.input, (q, k, v)), SOFTMAX, True), sheet.input(ends)
    configured(layer, query_form=PACKED, key_value_form=PACKED, query_lengths=lengths, key_value_lengths=lengths)
    sheet.network.mark_output(layer.get_output(0))
    seen, tactics = [], CudaBackend.tactics
    monkeypatch.setattr(CudaBackend, "tactics", lambda own, kernel: seen.append(kernel) or tactics(own, kernel))
    (got,) = support.build(sheet.network)._engine.run(sheet.feeds).values()
    assert {kernel.typical_extents[2] for kernel in seen if getattr(kernel, "key_range", None)} == {40}
    parts = [attend(*(own[None, a:b, 0] for own in (q, k, v)), "UPPER_LEFT")[0] for a, b in itertools.pairwise(ends)]
    np.testing.assert_allclose(got[:, 0], np.concatenate([*parts, np.zeros((10, 16))]), atol=5e-3)


def test_tma_reads_no_keys_for_the_tokens_after_the_last_packed_sequence(fake_driver, monkeypatch):
    def pick(tactics):
        kernel = tactics[0].kernel
        return VarlenAttention(kernel, tactics[0].arch, 2, 64) if getattr(kernel, "sequences", None) else tactics[0]

    monkeypatch.setenv("TENSORKILN_DEVICE", "sm_90")
    targets.pick_tactics(monkeypatch, pick)
    sheet, ends = Sheet(), np.int32([0, 70, 70, 75, 150])
    q, k, v = (np.float16(sheet.random(160, 1, 64) / 4) for _ in range(3))
    layer, lengths = sheet.network.add_attention(*map(sheet.input, (q, k, v)), SOFTMAX, False), sheet.input(ends)
    configured(layer, query_form=PACKED, key_value_form=PACKED, query_lengths=lengths, key_value_lengths=lengths)
    sheet.network.mark_output(layer.get_output(0))
    (got,) = support.build(sheet.network, flags=[trt.BuilderFlag.FP16])._engine.run(sheet.feeds).values()
    parts = [attend(*(np.float32(own[None, a:b, 0]) for own in (q, k, v)))[0] for a, b in itertools.pairwise(ends)]
    np.testing.assert_allclose(got[:, 0], np.concatenate([*parts, np.zeros((10, 64))]), atol=2e-3)


def test_a_decoder_step_is_one_attention_kernel_over_a_cache_that_is_updated_in_place():
    sheet = Sheet()
    network, cache, new, q = (
        sheet.network,
        sheet.random(2, 2, 32, 16),
        sheet.random(2, 2, 1, 16),
        sheet.random(2, 4, 1, 16),
    )
    starts = np.int32([7, 20])
    update = network.add_kv_cache_update(*map(sheet.input, (cache, new, starts)), trt.KVCacheMode.LINEAR).get_output(0)
    attention = network.add_attention_v2(sheet.input(q), update, update, SOFTMAX, trt.CausalMaskKind.LOWER_RIGHT)
    attention.key_value_lengths = sheet.input(starts + 1)
    for name, tensor in {"next": update, "y": attention.get_output(0)}.items():
        network.mark_output(configured(tensor, name=name))
    engine, want, y = support.build(network), cache.copy(), np.empty_like(q)
    want[[0, 1], :, starts] = new[:, :, 0]
    assert (engine.get_aliased_input_tensor("next"), engine.get_aliased_input_tensor("y")) == ("input0", None)
    assert [note.kind for note in engine._program(0).kernels].count("attention") == 1
    arrays = sheet.feeds | {"next": cache, "y": y}
    assert engine.create_execution_context().execute_v2([arrays[name].ctypes.data for name in engine])
    np.testing.assert_array_equal(cache, want)
    expected = [attend(q[b], *[want[b, :, : start + 1]] * 2) for b, start in enumerate(starts)]
    np.testing.assert_allclose(y, expected, atol=1e-5)


def test_rotary_embedding_packed_updates_and_wide_indices():
    sheet = Sheet()
    network, x, angles, at = (
        sheet.network,
        sheet.random(2, 2, 3, 8),
        sheet.random(9, 2),
        np.array([[0, 1, 2], [8, 3, 5]]),
    )
    layer = network.add_rotary_embedding(*map(sheet.input, (x, np.cos(angles), np.sin(angles))), True, 4)
    assert layer.get_output(0).shape == x.shape
    turned = (x[..., 0:4:2] + 1j * x[..., 1:4:2]) * np.exp(1j * angles[at][:, None])
    sheet.expect(wired(layer, {3: sheet.input(at)}), np.concatenate([turned.view(np.float32), x[..., 4:]], 3))

    cache, rows = sheet.random(2, 2, 6, 4), sheet.random(5, 2, 4)
    layer = network.add_kv_cache_update(*map(sheet.input, (cache, rows, np.int32([5, 1]))), trt.KVCacheMode.LINEAR)
    want = cache.copy()
    want[0, :, 5:], want[1, :, 1:4] = rows[:1].swapaxes(0, 1), rows[1:4].swapaxes(0, 1)
    sheet.expect(configured(layer, update_form=PACKED, update_lengths=sheet.input(np.int32([0, 1, 4]))), want)

    best = network.add_topk(sheet.input(x), trt.TopKOperation.MAX, 1, 8, trt.int64)
    sheet.expect(best.get_output(1), x.argmax(3)[..., None])
    sheet.expect(network.add_non_zero(sheet.input(at), trt.int64), np.array(at.nonzero()), (2, -1))
    sheet.expect(network.add_cast(sheet.input(np.float32([-3, 250, 260])), trt.uint8), np.uint8([0, 250, 4]))
    sheet.check()


@pytest.mark.parametrize("tokens", [1, 7])
def test_mixture_of_experts(tokens):
    sheet, random = Sheet(), np.random.default_rng(0)
    x, scores, chosen = sheet.random(1, tokens, 8), sheet.random(1, tokens, 2), random.integers(0, 4, (1, tokens, 2))
    weights = [sheet.random(4, 8, 16), sheet.random(4, 8, 16), sheet.random(4, 16, 8) / 4]
    biases = [sheet.random(4, own.shape[2]) for own in weights]

    def linear(data, which):
        return np.einsum("bski,bskio->bsko", data, weights[which][chosen]) + biases[which][chosen]

    gate, up = (linear(np.stack([x, x], 2), which) for which in (0, 1))
    gate, up = np.minimum(gate, 3), np.clip(up, -3, 3)
    inner = gate / (1 + np.exp(-1.5 * gate)) * (up + 1)
    steps = 2 ** np.ceil(np.log2(abs(inner).max(3, keepdims=True) / 448))
    for values in (inner, through(inner / steps, FP8) * steps):
        layer = sheet.network.add_moe(*map(sheet.input, (x, chosen.astype(np.int32), scores)))
        assert layer.get_output(0).shape == x.shape
        layer.set_gated_weights(*map(sheet.constant, weights), trt.MoEActType.SILU)
        layer.set_gated_biases(*map(sheet.constant, biases))
        layer.set_swiglu_params(3, 1.5, 1)
        if values is not inner:
            layer.set_quantization_dynamic_dbl_q(sheet.constant(np.float32(1)), trt.fp8, (1, 1, 1, 16), trt.e8m0)
        sheet.expect(layer, (linear(values, 2) * scores[..., None]).sum(2))
    sheet.check()


def test_dynamic_and_block_quantisation():
    sheet = Sheet()
    network, x = sheet.network, sheet.random(4, 32)
    x[1, :16] = 0
    data, outer = sheet.input(x, dynamic=[0]), sheet.constant(np.float32(0.25))
    layer = wired(network.add_dynamic_quantize(data, 1, 16, trt.fp4, trt.fp8), {1: outer})
    assert [layer.get_output(at).dtype for at in (0, 1)] == [trt.fp4, trt.fp8]
    scales = network.add_dequantize(layer.get_output(1), outer, trt.float32).get_output(0)
    steps = np.repeat(through(abs(x).reshape(4, 2, 16).max(2) / 6 / 0.25, FP8) * 0.25, 16, 1)
    want = through(x / np.where(steps, steps, 1), FP4) * steps
    sheet.expect(network.add_dequantize(layer.get_output(0), scales, trt.float32), want, (-1, 32))

    layer = network.add_dynamic_quantize_v2(sheet.input(x), (2, 8), trt.fp8, trt.float32)
    tiles = abs(x).reshape(2, 2, 4, 8).max((1, 3)) / np.float32(448)
    network.mark_output(layer.get_output(0))  # Under weak typing, that makes it FLOAT.
    sheet.expect(layer.get_output(0), through(x / tiles.repeat(2, 0).repeat(8, 1), FP8))
    sheet.expect(layer.get_output(1), tiles)

    ties, one = np.arange(-40, 40, dtype=np.float32) / 4, sheet.constant(np.float32(1))
    for dtype, want in ((trt.fp4, through(ties, FP4)), (trt.int4, np.rint(ties).clip(-8, 7))):
        for source in (sheet.input(ties), sheet.constant(ties)):
            codes = network.add_quantize(source, one, dtype).get_output(0)
            sheet.expect(network.add_dequantize(codes, one, trt.float32), want)
    sheet.check()


@pytest.mark.parametrize(("dtype", "numbers"), [(trt.int4, ml_dtypes.int4), (trt.fp4, FP4)])
def test_weights_of_four_bits_stay_packed(dtype, numbers):
    sheet, random = Sheet(), np.random.default_rng(0)
    network, codes = sheet.network, random.integers(0, 16, (256, 128), np.uint8)
    pairs, exponents = codes.ravel()[::2] | codes.ravel()[1::2] << 4, random.integers(120, 126, (8, 128), np.uint8)
    weights = trt.Weights(dtype, pairs.ctypes.data, codes.size)
    assert (weights.dtype, weights.size, weights.nbytes) == (dtype, codes.size, pairs.size)
    scales = network.add_constant(exponents.shape, trt.Weights(trt.e8m0, exponents.ctypes.data, exponents.size))
    real = network.add_dequantize(network.add_constant(codes.shape, weights).get_output(0), scales.get_output(0))
    x, plain = sheet.random(1, 256), trt.MatrixOperation.NONE
    want = x @ (codes.view(numbers).astype(np.float32) * (2.0 ** (exponents - 127.0)).repeat(32, 0))
    network.mark_output(network.add_matrix_multiply(sheet.input(x), plain, real.get_output(0), plain).get_output(0))
    engine = support.build(network)
    assert engine._bundle.weights.size < codes.size
    np.testing.assert_allclose(*support.execute(engine, sheet.feeds).values(), want, atol=1e-3)


def test_the_parser_takes_nvfp4_and_mxfp8():
    sheet, node, random = Sheet(), functools.partial(onnx.helper.make_node, axis=-1), np.random.default_rng(0)
    x, codes, exponents = (
        sheet.random(3, 64),
        sheet.random(64, 16).astype(FP8),
        random.integers(124, 128, (2, 16), np.uint8),
    )
    nodes = [
        node("TRT_FP4DynamicQuantize", ["x", "g"], ["q", "s"], domain="trt", block_size=16, scale_type=17),
        node("DequantizeLinear", ["s", "g"], ["steps"]),
        node("DequantizeLinear", ["q", "steps"], ["nv"], block_size=16),
        node("TRT_MXFP8DynamicQuantize", ["x"], ["m", "powers"], domain="trt", block_size=32, output_dtype=17),
        node("TRT_MXFP8DequantizeLinear", ["m", "powers"], ["a"], domain="trt", block_size=32, output_dtype=1),
        node("TRT_MXFP8DequantizeLinear", ["w", "e"], ["b"], domain="trt", axis=0, block_size=32, output_dtype=1),
        onnx.helper.make_node("MatMul", ["a", "b"], ["mx"]),
    ]
    stored = [
        onnx.numpy_helper.from_array(own, name)
        for name, own in {"g": np.float32(0.5), "w": codes, "e": exponents}.items()
    ]
    ports = [
        onnx.helper.make_tensor_value_info(name, 1, (3, size)) for name, size in {"x": 64, "nv": 64, "mx": 16}.items()
    ]
    graph = onnx.helper.make_graph(nodes, "blocks", ports[:1], ports[1:], stored)
    model = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid(*own) for own in (("", 23), ("trt", 1))]
    )
    assert trt.OnnxParser(sheet.network, sheet.log).parse(model.SerializeToString()), sheet.log.errors
    got = support.run(sheet.network, {"x": x})
    steps = np.repeat(through(abs(x).reshape(3, 4, 16).max(2) / 3, FP8) / 2, 16, 1)
    np.testing.assert_array_equal(got["nv"], through(x / steps, FP4) * steps)
    steps = np.repeat(2 ** np.ceil(np.log2(abs(x).reshape(3, 2, 32).max(2) / 448)), 32, 1)
    weights = codes.astype(np.float32) * (2.0 ** (exponents - 127.0)).repeat(32, 0)
    np.testing.assert_allclose(got["mx"], through(x / steps, FP8) * steps @ weights, atol=1e-4)


def test_default_names():
    def endings(layer):
        return [layer.get_output(at).name.removeprefix("(Unnamed Layer* ") for at in range(layer.num_outputs)]

    sheet, old = Sheet(), Sheet(trt8, 1)
    network, x = sheet.network, sheet.input(sheet.random(1, 1, 4, 16))
    assert endings(network.add_topk(x, trt.TopKOperation.MAX, 1, 8)) == ["0) [TopK]_output", "0) [TopK]_output (1)"]
    assert endings(network.add_normalization_v2(x, x, x, 8)) == ["1) [NormalizationV2]_output"]
    assert endings(network.add_attention(x, x, x, SOFTMAX, False)) == ["4) [AttentionOutput]_output"]
    assert endings(network.add_ragged_softmax(x, x)) == ["5) [Ragged SoftMax]_output"]
    best = old.network.add_topk(old.input(old.random(4)), trt.TopKOperation.MAX, 1, 1)
    assert endings(best) == ["0) [TopK]_output_1", "0) [TopK]_output_2"]


def test_what_is_refused_is_named():
    sheet = Sheet()
    network, x = sheet.network, sheet.input(sheet.random(1, 1, 4, 4))
    assert network.add_dist_collective(x, trt.CollectiveOperation.ALL_GATHER, trt.ReduceOperation.NONE, 0, []) is None
    assert configured(network.add_attention(x, x, x, SOFTMAX, True), mask=x).get_output(0).shape == ()
    assert network.add_non_zero(x, trt.float32).get_output(0).shape == ()
    assert network.add_dynamic_quantize(x, 3, 0, trt.fp4, trt.fp8).get_output(0).shape == ()
    phrases = ["ALL_GATHER is not supported", "mask if it is causal", "INT32 or INT64", "positive length"]
    assert [phrase in error for phrase, error in zip(phrases, sheet.log.errors.splitlines(), strict=True)] == [True] * 4
