"""What ends up in which kernel, and in which precision. The shared suite checks that the values are right."""

import dataclasses

import numpy as np
import pytest

from tensorkiln.dtypes import DType
from tensorkiln.frontends.onnx import import_model
from tensorkiln.ir import primitives
from tensorkiln.ir.kernels import CellKernel, Contraction
from tensorkiln.ir.scalars import Load
from tensorkiln.network.lowering import lower
from tensorkiln.network.profile import input_shapes
from tensorkiln.passes import compile_graph
from tensorkiln.passes.graph.horizontal_fusion import split_gated_matmuls
from tensorkiln.passes.graph.rewriting import rewrite
from tensorkiln.passes.graph.simplify import join_reshapes
from tensorkiln.passes.target_info import TargetInfo
from tests.suite import transformers
from tests.suite.catalogue import CASES
from tests.suite.indexing import assigned, assignments_to_slices
from tests.support.onnx_models import Net

HALF = TargetInfo(DType.FLOAT16, half_types=frozenset({DType.FLOAT16}), load_bytes=16)


def graph_of(net, *outputs):
    network = import_model(net.model(*outputs), None)
    return lower(network, input_shapes(network, net.profile))


def calls_of(net, *outputs, target_info=HALF):
    return compile_graph(graph_of(net, *outputs), target_info).calls


def op_types(calls):
    """The ops in each kernel after the first two, which convert the input and make the features."""
    return [sorted(layer.rstrip("0123456789") for layer in call.layers) for call in calls[2:]]


@pytest.fixture
def net():
    return Net()


@pytest.fixture
def features(net):
    return net.conv(net.input((1, 2, 4), 16, 8, 8), 16, 16, 1, 1)


def test_batch_norm_residual_and_activation_join_the_convolution(net, features):
    y = net.batch_norm(net.conv(features, 16, 16, 3, 3, pads=[1] * 4), 16)
    calls = calls_of(net, net.Relu(net.Add(y, features)))
    assert op_types(calls) == [["Add", "BatchNormalization", "Conv", "Relu"]]
    constants = [slot for slot in calls[-1].kernel.slots if slot.constant]
    assert len(constants) == 2, "the weights and one bias"


def test_batch_norm_is_not_folded_into_a_result_that_is_used_elsewhere(net, features):
    y = net.conv(features, 16, 16, 1, 1)
    calls = calls_of(net, y, net.batch_norm(y, 16))
    assert sum(isinstance(call.kernel, Contraction) for call in calls) == 2


def test_a_scale_that_varies_across_space_stays_in_the_epilogue(net, features):
    calls = calls_of(net, net.Mul(net.conv(features, 16, 16, 1, 1), net.weights(8, 8)))
    assert op_types(calls) == [["Conv", "Mul"]]
    assert sum(slot.constant for slot in calls[-1].kernel.slots) == 3


def test_an_activation_that_uses_its_input_twice_is_fused(net, features):
    y = net.conv(features, 16, 16, 1, 1)
    assert op_types(calls_of(net, net.Mul(y, net.Tanh(net.Softplus(y))))) == [["Conv", "Mul", "Softplus", "Tanh"]]


def test_producers_write_straight_into_a_concatenation(net, features):
    pooled = net.MaxPool(features, kernel_shape=[3, 3], pads=[1] * 4)
    joined = net.Concat(features, net.Relu(net.conv(features, 16, 16, 1, 1)), pooled, axis=1)
    calls = calls_of(net, net.conv(joined, 48, 8, 1, 1))
    assert [call.kind for call in calls] == ["map", "convolution", "convolution", "reduce", "convolution"]
    assert len({call.buffers[call.kernel.store.buffer] for call in calls[1:4]}) == 1


def test_a_concatenated_output_needs_no_copy(net, features):
    calls = calls_of(
        net, net.Concat(*(net.conv(features, 16, 4, size, size, auto_pad="SAME_UPPER") for size in (1, 3)), axis=1)
    )
    assert [call.kind for call in calls[2:]] == ["convolution"] * 2


def test_growing_concatenations_share_one_buffer(net, features):
    parts = [features]
    for channels in (16, 32, 48):
        parts.append(net.conv(net.Concat(*parts, axis=1), channels, 16, 3, 3, pads=[1] * 4))
    calls = calls_of(net, net.conv(net.Concat(*parts, axis=1), 64, 8, 1, 1))
    assert kinds(calls[1:]) == ["convolution"] * 5
    assert len({call.written for call in calls[1:-1]}) == 1
    assert all(call.kernel.left.buffer != call.kernel.store.buffer for call in calls[1:])


@pytest.mark.parametrize(("order", "copies"), [(1, 0), (-1, 2)])
def test_pieces_of_a_tensor_are_not_copied_if_they_stay_in_order(net, features, order, copies):
    pieces = net.Split(features, [8, 8], axis=1, outputs=2)
    joined = net.Concat(*pieces[::order], net.conv(pieces[1], 8, 8, 1, 1), axis=1)
    assert kinds(calls_of(net, net.conv(joined, 24, 8, 1, 1))[1:]).count("map") == copies


def test_work_on_a_concatenation_joins_the_epilogues_of_its_parts(net, features):
    joined = net.Concat(*(net.conv(features, 16, 8, 1, 1) for _ in range(2)), axis=1)
    worked = net.Sigmoid(net.batch_norm(joined, 16))
    assert kinds(calls_of(net, worked)[2:]) == ["convolution"] * 2
    assert "Sigmoid" in op_types(calls_of(net, worked, joined))[-1], "unless it is needed as it is too"


@pytest.mark.parametrize(
    ("bend", "taps", "maps", "fused"),
    [("Relu", 1, 128, True), ("Relu", 3, 128, False), ("Relu", 1, 2048, False), ("Tanh", 1, 128, False)],
)
def test_light_work_is_done_as_a_pointwise_convolution_loads(net, features, bend, taps, maps, fused):
    y = net.conv(getattr(net, bend)(net.batch_norm(features, 16)), 16, maps, taps, taps)
    calls = calls_of(net, y, net.GlobalMaxPool(features), target_info=dataclasses.replace(HALF, has_prologues=True))
    assert (["BatchNormalization", "Conv", bend] in op_types(calls)) == fused


def test_padding_and_slices_become_part_of_a_convolutions_loads(net, features):
    padded = net.Pad(net.Slice(features, [4], [16], [1]), [0, 0, 0, 0, 0, 0, 1, 1])
    assert op_types(calls_of(net, net.conv(padded, 12, 8, 1, 1))) == [["Conv", "Pad", "Slice"]]


def test_a_transposed_convolution_is_one_kernel(net, features):
    y = net.Relu(net.batch_norm(net.deconv(features, 16, 8, 4, 4, strides=[2, 2], pads=[1] * 4), 8))
    assert op_types(calls_of(net, y)) == [["BatchNormalization", "ConvTranspose", "Relu"]]


def test_a_depthwise_convolution_takes_its_activation_and_is_no_matmul(net, features):
    calls = calls_of(net, net.Clip(net.conv(features, 16, 16, 3, 3, group=16), 0.0, 6.0))
    assert op_types(calls) == [["Clip", "Conv"]]
    assert not isinstance(calls[-1].kernel, Contraction)


def test_softmax_and_norms_are_one_kernel_each(net, features):
    normal = net.InstanceNormalization(features, net.weights(16), net.weights(16))
    calls = calls_of(net, net.Relu(normal), net.Softmax(features, axis=1))
    assert op_types(calls) == [["InstanceNormalization", "Relu"], ["Softmax"]]


def test_upsampling_is_read_in_place_by_the_sum(net, features):
    small = net.conv(features, 16, 16, 1, 1, strides=[2, 2])
    y = net.Add(net.conv(net.conv(features, 16, 16, 1, 1), 16, 16, 1, 1), net.Resize(small, None, [1.0, 1.0, 2.0, 2.0]))
    assert op_types(calls_of(net, y))[-1] == ["Add", "Conv", "Resize"]


@pytest.mark.parametrize(("taps", "wanted"), [(1, ["convolution"] * 2), (3, ["map", "convolution"])])
def test_a_pointwise_convolution_takes_a_part_before_it_is_enlarged(net, features, taps, wanted):
    enlarged = net.Resize(net.conv(features, 16, 16, 2, 2, strides=[2, 2]), None, [1.0, 1.0, 2.0, 2.0])
    calls = calls_of(net, net.conv(net.Concat(features, enlarged, axis=1), 32, 16, taps, taps))
    assert kinds(calls[3:]) == wanted


@pytest.mark.parametrize(("pool", "wanted"), [("AveragePool", "convolution"), ("MaxPool", "reduce")])
def test_an_average_is_taken_before_a_pointwise_convolution(net, features, pool, wanted):
    y = getattr(net, pool)(net.Conv(features, net.weights(8, 16, 1, 1)), kernel_shape=[2, 2], strides=[2, 2])
    assert calls_of(net, y)[-1].kind == wanted


def test_a_pool_that_is_kept_wide_stays_after_its_convolution(net, features):
    y = net.AveragePool(net.Conv(features, net.weights(8, 16, 1, 1)), kernel_shape=[2, 2], strides=[2, 2], name="pool")
    calls = calls_of(net, net.Softmax(y), target_info=dataclasses.replace(HALF, layer_types={"pool": DType.FLOAT32}))
    assert [call.kernel.store.value.dtype for call in calls if "pool" in call.layers] == [DType.FLOAT32]


@pytest.mark.parametrize(("divisor", "wanted"), [(64.0, "convolution"), (1e-4, "reduce")])
def test_a_quotient_that_could_overflow_is_not_taken_before_a_convolution(net, features, divisor, wanted):
    total = net.ReduceSum(net.Conv(features, net.weights(8, 16, 1, 1)), [2, 3])
    assert calls_of(net, net.Div(total, divisor))[-1].kind == wanted


def test_work_under_overlapping_windows_is_done_once(net):
    calls = calls_of(net, net.MaxPool(net.Exp(net.input(1, 2, 8, 8)), kernel_shape=[3, 3]))
    assert [call.kind for call in calls] == ["map", "reduce"]


def test_equal_layers_are_equal_kernels(net, features):
    for _ in range(4):
        features = net.Relu(net.conv(features, 16, 16, 3, 3, pads=[1] * 4))
    calls = calls_of(net, features)
    assert calls[2].kernel == calls[3].kernel == calls[4].kernel != calls[5].kernel


def test_few_channels_make_aligned_runs_without_masks(net):
    stem = calls_of(net, net.conv(net.input(1, 3, 32, 32), 3, 16, 7, 7, strides=[2, 2], pads=[3] * 4))[-1].kernel
    assert (stem.tap.extent, stem.k.extent, stem.left.conditions) == (7, 28, ())


def test_activations_are_stored_in_half_precision_and_outputs_are_not(net, features):
    calls = calls_of(net, net.conv(net.Relu(features), 16, 16, 1, 1))
    assert [call.kernel.store.value.dtype for call in calls] == [DType.FLOAT16, DType.FLOAT16, DType.FLOAT32]


def test_a_square_that_could_overflow_is_stored_wide(net, features):
    calls = calls_of(net, net.ReduceMean(net.Mul(features, features), [2, 3]))
    assert {load.dtype for load in calls[-1].kernel.loads if isinstance(load, Load)} == {DType.FLOAT32}


def test_weights_beyond_the_range_of_fp16_keep_their_layer_in_fp32(net, features, caplog):
    calls = calls_of(net, net.Conv(features, np.full((4, 16, 1, 1), 1e5, np.float32), name="large"))
    assert calls[-1].kernel.arithmetic.operands is DType.FLOAT32
    assert "'large' stays in FP32" in caplog.text


def test_sizes_stay_simple_through_same_padding(net):
    x = net.input(1, 16, (1, 300, 1000), 4)
    for _ in range(9):
        x = net.conv(x, 16, 16, 4, 1, strides=[2, 1], auto_pad="SAME_UPPER")
    assert calls_of(net, x)[-1].result == "float32[1, 16, ((x0[2] + 511) // 512), 4]"


def test_a_long_chain_of_views_is_cut_before_its_indices_explode(net):
    x = net.input(6, 10)
    for shape in [(4, 15), (12, 5), (6, 10)] * 8:
        x = net.Reshape(net.Transpose(x), shape)
    assert max(len(load.offset.key) for call in calls_of(net, x) for load in call.kernel.loads) < 10_000


def kinds(calls):
    return [call.kind for call in calls]


@pytest.mark.parametrize(("encoder", "opset"), [(transformers.old_encoder, 11), (transformers.new_encoder, 19)])
def test_an_encoder_layer_is_seven_kernels(encoder, opset):
    nets = [Net(opset) for _ in range(2)]
    short, long = (calls_of(net, encoder(net, layers)) for net, layers in zip(nets, (2, 4), strict=True))
    layer = ["matmul", "attention", "matmul", "reduce", "matmul", "matmul", "reduce"]
    assert (kinds(long)[-14:], len(long) - len(short)) == (layer * 2, 14)
    assert len({call.kernel for call in long}) <= len({call.kernel for call in short}) + 1, "equal layers share code"
    assert not any(
        slot.shape.count(slot.shape[-1]) > 1 for call in long for slot in call.kernel.slots if not slot.constant
    )


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("grouped_causal_attention_with_a_cache", 1),
        ("attention_with_heads_in_the_batch", 1),
        ("fully_masked_rows_are_nan_if_the_model_says_so", 2),
        ("attention_of_one_query_over_learned_keys", 2),
    ],
)
def test_attention_is_recognised(name, count):
    net = Net(CASES[name].opset)
    outputs = CASES[name].function(net)
    assert kinds(calls_of(net, *([outputs] if isinstance(outputs, str) else outputs))).count("attention") == count


def test_a_class_token_and_positions_leave_the_patches_narrow_and_uncopied(net):
    calls = calls_of(net, net.LayerNormalization(transformers.embedded_patches(net), net.weights(16)))
    assert sorted(kinds(calls)) == ["convolution", "map", "map", "reduce"], "maps of the input and of the token"
    assert {call.kernel.store.value.dtype for call in calls[:-1]} == {DType.FLOAT16}


def test_a_concatenation_of_slices_is_computed_where_it_is_read(net):
    calls = calls_of(net, transformers.rotated(net, net.MatMul(net.input(4, 16), net.weights(16, 16))))
    assert kinds(calls[1:]) == ["matmul", "map"]


def test_positions_are_wrapped_inside_a_gather_but_not_computed_there(net):
    table, words = net.weights(50, 16), net.integers(-50, 50, 8)
    assert len(calls_of(net, net.Gather(table, words))) == 1
    assert len(calls_of(net, net.Gather(table, net.Div(words, 3)))) == 2


def test_near_misses_of_attention(net):
    scores, values = net.MatMul(net.input(8, 8), net.input(8, 8)), net.input(8, 8)
    weights = net.Softmax(scores)
    assert "attention" in kinds(calls_of(net, net.MatMul(weights, values)))
    for outputs in (
        [net.MatMul(weights, values), weights],
        [net.MatMul(net.Softmax(scores, axis=0), values)],
        [net.MatMul(net.Transpose(weights), values)],
        [net.MatMul(net.Softmax(net.Add(scores, net.Transpose(scores))), values)],
        [net.MatMul(net.Where(net.input(8, 8, dtype=bool), 0.0, weights), values)],
    ):
        assert "attention" not in kinds(calls_of(net, *outputs))


def test_gemms_with_epilogues_of_their_own_are_not_joined(net):
    x = net.input(4, 16)
    gate, up = (net.MatMul(x, net.weights(16, 32)) for _ in range(2))
    assert kinds(calls_of(net, net.Mul(net.Sigmoid(gate), up))).count("matmul") == 2


@pytest.mark.parametrize(("pinned", "count"), [("", 1), ("product", 2), ("bias", 2)])
def test_gemms_that_are_given_different_precisions_are_not_joined(net, pinned, count):
    x = net.input(4, 16)
    one, other = (
        net.Add(net.MatMul(x, net.weights(16, 16), name=f"product{end}"), net.weights(16), name=f"bias{end}")
        for end in ("", "2")
    )
    target_info = dataclasses.replace(HALF, layer_types={pinned: DType.FLOAT16})
    assert (
        kinds(calls_of(net, net.Transpose(one), net.Transpose(other), target_info=target_info)).count("matmul") == count
    )


def test_a_scan_and_a_sort_take_in_the_work_around_them(net):
    x = net.input(4, 300)
    assert kinds(calls_of(net, net.Neg(net.CumSum(net.Exp(x), 1, reverse=1)))) == ["scan"]
    assert kinds(calls_of(net, net.TopK(net.input(4, 300), [5], outputs=2)[1])) == ["sort"]


@pytest.mark.parametrize(("channels", "points", "count"), [(32, 20, 2), (3, 20, 1), (32, 2, 1)])
def test_a_sampler_is_one_kernel_after_any_copy_that_brings_channels_together(net, channels, points, count):
    sampled = net.GridSample(net.input(2, channels, 20, 20), net.input(2, points, points, 2))
    assert len(calls_of(net, sampled)) == count


def test_multiscale_deformable_attention_is_one_kernel(net):
    values, grids = net.input(2, 80, 8, 32, dtype=np.float16), net.input(2, 50, 8, 2, 4, 2, dtype=np.float16)
    samples = []
    for level, (side, part) in enumerate(zip((8, 4), net.Split(values, [64, 16], axis=1, outputs=2), strict=True)):
        image = net.Reshape(net.Transpose(part, perm=[0, 2, 3, 1]), [16, 32, side, side])
        grid = net.Reshape(net.Transpose(net.Gather(grids, level, axis=3), perm=[0, 2, 1, 3, 4]), [16, 50, 4, 2])
        samples.append(net.Unsqueeze(net.GridSample(image, grid), [3]))
    terms = net.Mul(
        net.Reshape(net.Concat(*samples, axis=3), [16, 32, 50, 8]), net.input(16, 1, 50, 8, dtype=np.float16)
    )
    assert kinds(calls_of(net, net.ReduceSum(terms, [-1]))) == ["reduce"]


@pytest.mark.parametrize(
    ("op", "gates", "options", "fuses"),
    [("LSTM", 4, {}, True), ("GRU", 3, {"linear_before_reset": 1}, True), ("GRU", 3, {}, False)],
)
def test_a_step_in_both_directions_is_one_kernel_unless_one_gemm_needs_another(net, op, gates, options, fuses):
    operands = net.input((2, 3, 4), 5, 8), net.weights(2, 8 * gates, 8), net.weights(2, 8 * gates, 8)
    layer = getattr(net, op)(*operands, hidden_size=8, direction="bidirectional", **options)
    calls = calls_of(net, layer, target_info=dataclasses.replace(HALF, fuses_cells=True))
    assert [isinstance(call.kernel, CellKernel) for call in calls if call.kind == "matmul"][1:] == (
        [True] if fuses else [False, False]
    )


def test_a_loop_changes_its_state_in_place(net):
    lstm = net.LSTM(net.input((2, 3, 4), 1, 8), net.weights(1, 32, 8), net.weights(1, 32, 8), hidden_size=8)
    assert kinds(calls_of(net, lstm, target_info=TargetInfo())).count("map") <= 6


@pytest.mark.parametrize(("halves_meet", "widths"), [(True, [24, 24]), (False, [48])])
def test_a_matmul_is_split_where_its_halves_gate_each_other(net, halves_meet, widths):
    both = net.Add(net.MatMul(net.input(4, 16), net.weights(16, 48)), net.weights(48))
    value, gate = net.Split(both, axis=1, num_outputs=2, outputs=2)
    outputs = [net.Mul(value, net.Tanh(gate))] if halves_meet else [net.Relu(value), net.Tanh(gate)]
    graph = split_gated_matmuls(graph_of(net, *outputs), HALF)
    assert [own.shape[-1] for own in graph.values() if isinstance(own.primitive, primitives.MatMul)] == widths


@pytest.mark.parametrize("is_shared", [False, True])
def test_two_reshapes_are_joined_unless_the_first_is_used_elsewhere(net, is_shared):
    between = net.Reshape(net.input(4, 6), [3, 8])
    graph = graph_of(net, net.Reshape(between, [2, 12]), *[net.Relu(between)] * is_shared)
    result, *_ = rewrite(graph, [join_reshapes], HALF).outputs.values()
    assert result.operands[0].shape == ((3, 8) if is_shared else (4, 6))


def test_assignments_to_slices_are_no_scatters():
    net = Net()
    assert set(kinds(calls_of(net, assignments_to_slices(net)))) == {"map"}


def test_a_small_slice_is_assigned_in_place():
    net = Net()
    assert "scatter" in kinds(calls_of(net, assigned(net, net.input(40, 6), net.Neg, (3, 4, 1))))
