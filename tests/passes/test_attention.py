"""Attention's masks, however they are spelled: what is left of them in the kernel, and that the values are right."""

import dataclasses

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from tensorkiln.backends.cuda.arch import ARCHITECTURES
from tensorkiln.backends.cuda.backend import CudaBackend
from tensorkiln.backends.cuda.tile.online_softmax import readable_keys
from tensorkiln.dtypes import DType
from tensorkiln.errors import ShapeError
from tensorkiln.frontends.onnx import import_model
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import AttentionKernel
from tensorkiln.network.lowering import lower
from tensorkiln.network.profile import input_shapes
from tensorkiln.passes import GRAPH_PASSES
from tensorkiln.passes.target_info import TargetInfo
from tests.passes.test_fusion import HALF, calls_of, kinds
from tests.suite.transformers import rotated
from tests.support import real_sizes, targets
from tests.support.graph_interpreter import evaluate_graph
from tests.support.onnx_models import Net, assert_matches, reference

LOWEST = float(np.finfo(np.float32).min)
LENGTHS = {"folded": 40, "fixed": 300, "dynamic": ("tokens", 2, 260, 270)}
PAST = 5


class Layer:
    """One attention, whose keys start with `past` more than its queries."""

    def __init__(self, length, past=0):
        net = self.net = Net()
        self.length, self.past = length, past
        self.queries, new = net.input(2, 1, length, 4), net.input(2, 1, length, 4)
        self.keys = net.Concat(net.input(2, 1, past, 4), new, axis=2) if past else new
        self.dots = net.MatMul(self.queries, net.Transpose(self.keys, perm=[0, 1, 3, 2]))
        self.shape = net.Shape(self.dots, start=2)
        rows, columns = (net.Range(0, net.Gather(self.shape, axis), 1) for axis in (0, 1))
        self.query, self.key = net.Unsqueeze(net.Add(rows, past), [1]), columns

    def filled(self, number):
        return self.net.Expand(number, self.shape)

    def padding(self, *rows):
        """Each row of the batch is given as the keys that it lacks."""

        def sample(shape):
            mask = np.ones(shape)
            for own, lacking in zip(mask, rows, strict=True):
                own[lacking] = 0
            return mask

        mask = self.net.input(2, self.length, dtype=np.int64, sample=sample)
        return self.net.Cast(self.net.Unsqueeze(mask, [1, 2]), to=TensorProto.BOOL)

    def masked(self, visible, fill=-np.inf):
        return self.net.Add(self.dots, self.net.Where(visible, 0.0, fill))

    def attend(self, scores):
        return self.net.MatMul(self.net.Softmax(scores), self.keys)


def trilu(net, layer):
    ones = net.Trilu(layer.filled(1.0), layer.past, upper=0)
    return net.Add(layer.dots, net.Where(net.Equal(ones, 0.0), -np.inf, 0.0))


def upper_triangle_of_a_fill(net, layer):
    return net.Add(net.Trilu(layer.filled(LOWEST), layer.past + 1), layer.dots)


def comparison(net, layer):
    return net.Where(net.Greater(layer.key, layer.query), LOWEST, layer.dots)


def arithmetic(net, layer):
    visible = net.Cast(net.LessOrEqual(layer.key, layer.query), to=TensorProto.FLOAT)
    return net.Sub(net.Mul(layer.dots, visible), net.Mul(net.Sub(1.0, visible), 10000.0))


def slice_of_a_buffer(net, layer):
    stops = net.Add(layer.shape, [layer.past, 0])
    return layer.masked(net.Slice(np.tri(320, dtype=bool), [layer.past, 0], stops))


def zeros_joined_for_the_past(net, layer):
    rows = net.Shape(layer.dots, start=2, end=3)
    square = net.Trilu(net.Expand(LOWEST, net.Concat(rows, rows, axis=0)), 1)
    return net.Add(layer.dots, net.Concat(net.Expand(0.0, net.Concat(rows, [layer.past], axis=0)), square, axis=1))


def window(net, layer):
    recent = net.Greater(layer.key, net.Sub(layer.query, 7))
    return layer.masked(net.And(recent, net.LessOrEqual(layer.key, layer.query)), -1e4)


def window_on_both_sides(net, layer):
    return layer.masked(net.LessOrEqual(net.Abs(net.Sub(layer.query, layer.key)), 6))


def compiled(layer, scores):
    """The attention kernel and all the calls, once the values after the passes have been checked."""
    net, result = layer.net, layer.attend(scores)
    network = import_model(model := net.model(result), None)
    graph = lower(network, input_shapes(network, net.profile))
    for graph_pass in GRAPH_PASSES:
        graph = graph_pass(graph, HALF)
    for inputs in net.feeds():
        assert_matches(evaluate_graph(graph, inputs), reference(model)(inputs), 2e-5)
    calls = calls_of(net, result)
    (kernel,) = (call.kernel for call in calls if isinstance(call.kernel, AttentionKernel))
    return kernel, calls


def keys_of(kernel, query):
    return tuple(sizes.typical(sizes.substitute(bound, {kernel.m: query})) for bound in kernel.key_range)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize(
    ("mask", "start", "stop"),
    [
        (trilu, 0, 26),
        (upper_triangle_of_a_fill, 0, 26),
        (comparison, 0, 26),
        (arithmetic, 0, 26),
        (slice_of_a_buffer, 0, 26),
        (zeros_joined_for_the_past, 0, 26),
        (window, 19, 26),
        (window_on_both_sides, 19, 32),
    ],
)
def test_a_formula_becomes_a_range_of_keys(mask, start, stop, length):
    layer = Layer(LENGTHS[length], PAST)
    kernel, _ = compiled(layer, mask(layer.net, layer))
    assert keys_of(kernel, 20) == (start, stop)
    band, inside, outside = kernel.score.arguments
    assert (type(band), type(inside), outside.value) == (scalars.Within, scalars.Dot, -np.inf)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("near_miss", ["mild", "prefix", "stretched", "softcapped", "blocks"])
def test_other_formulas_hide_no_keys_and_are_not_stored(near_miss, length):
    layer = Layer(LENGTHS[length])
    net, causal = layer.net, layer.net.LessOrEqual(layer.key, layer.query)
    scores = {
        "mild": lambda: layer.masked(causal, -3.0),
        "prefix": lambda: layer.masked(net.Or(causal, net.Less(layer.key, 9))),
        "stretched": lambda: layer.masked(net.LessOrEqual(layer.key, net.Mul(layer.query, 400))),
        "softcapped": lambda: net.Tanh(layer.masked(causal)),
        "blocks": lambda: layer.masked(net.Equal(net.Mod(layer.key, 2), net.Mod(layer.query, 2))),
    }[near_miss]()
    kernel, calls = compiled(layer, scores)
    assert kernel.key_range is None or keys_of(kernel, 20)[1] >= sizes.typical(kernel.key.extent) - 20
    assert not any(call.written.slot.shape.count(kernel.key.extent) > 1 for call in calls)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("fill", [-np.inf, LOWEST])
def test_padding_beside_a_formula_is_one_row_of_keys(fill, length):
    layer = Layer(LENGTHS[length])
    visible = layer.net.And(layer.net.LessOrEqual(layer.key, layer.query), layer.padding(np.s_[:3], np.s_[30:]))
    kernel, calls = compiled(layer, layer.masked(visible, fill))
    assert (kernel.key_range is None) == (fill == LOWEST and length == "folded")
    assert not any(slot.shape.count(kernel.key.extent) > 1 for call in calls for slot in call.kernel.slots)


@pytest.mark.usefixtures("no_tactic_is_skipped")
@pytest.mark.parametrize("target", ["cpu", "interpreter", targets.CARD], indirect=True)
def test_rows_that_a_finite_number_masks_wholly_attend_to_every_key(target):
    """Those are the first rows of the first batch entry. The second has none, so its last key is all but unread."""
    layer = Layer(260)
    net = layer.net
    visible = net.And(net.LessOrEqual(layer.key, layer.query), layer.padding(np.s_[:3], np.s_[200:]))
    model, (inputs,) = net.model(layer.attend(layer.masked(visible, LOWEST))), net.feeds()
    (wanted,) = reference(model)(inputs).values()
    inputs["x1"][1, :, -1] = np.nan
    (got,) = targets.run_guarded(targets.build_on(target, model), inputs).values()
    assert_matches(
        {"first": got[0], "second": got[1, :, :128]}, {"first": wanted[0], "second": wanted[1, :, :128]}, 2e-5
    )


def test_rows_that_the_band_misses_keep_their_finite_scores():
    layer = Layer(300)
    compiled(layer, layer.masked(layer.net.Less(layer.key, layer.query), LOWEST))


@pytest.mark.parametrize("widened", ["values", "queries and keys"])
def test_casts_between_the_matmuls_cost_no_kernel(widened):
    net = Net()
    q, k, v = (net.input(2, 16, 16, dtype=np.float16) for _ in range(3))

    def wide(value):
        return net.Cast(value, to=TensorProto.FLOAT)

    if widened == "values":
        result = net.MatMul(net.Softmax(wide(net.MatMul(q, k))), wide(v))
    else:
        result = net.MatMul(net.Cast(net.Softmax(net.MatMul(wide(q), wide(k))), to=TensorProto.FLOAT16), v)
    as_it_is = dataclasses.replace(HALF, float_type=DType.FLOAT32)
    (call,) = calls_of(net, result, target_info=as_it_is)
    assert call.kernel.arithmetic.operands is DType.FLOAT16


def checked_on_cpu(net, *outputs):
    model = net.model(*outputs)
    engine = targets.build_on("cpu", model, shapes=net.profile)
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 2e-5)
    return calls_of(net, *outputs)


@pytest.mark.parametrize("queries", [1, 2])
def test_a_static_cache_is_read_in_place_as_far_as_it_is_filled(queries):
    net = Net(opset=24)
    q, k, v = net.input(2, 6, queries, 8), net.input(2, 2, 300, 8), net.input(2, 2, 300, 8)
    lengths = net.input(2, dtype=np.int64, sample=lambda _: [7, 100])
    model, (inputs,) = net.model(result := net.Attention(q, k, v, None, None, None, lengths, is_causal=1)), net.feeds()
    (wanted,) = ReferenceEvaluator(model).run(None, inputs)
    inputs[v][0, :, 7:] = inputs[v][1, :, 100:] = np.nan
    assert_matches(targets.run_guarded(targets.build_on("cpu", model), inputs), {result: wanted}, 2e-5)
    *others, _ = calls_of(net, result, target_info=TargetInfo())
    assert all(call.written.slot.typical_bytes <= 2 * 2 * 300 * 4 for call in others)


@pytest.mark.parametrize(("scale", "dtype"), [(1, DType.FLOAT16), (500, DType.FLOAT32)])
def test_a_gathered_bias_is_stored_once_with_its_keys_side_by_side(scale, dtype):
    net = Net()
    q, k, v = net.input(2, 3, 40, 8), net.input(2, 3, 8, 40), net.input(2, 3, 40, 8)
    table = net.Gather(net.weights(9, 3) * scale, net.integers(0, 9, 40, 40))
    bias = net.Where(net.input(2, 1, 1, 40, dtype=bool), net.Transpose(table, perm=[2, 0, 1]), LOWEST)
    kernel = calls_of(net, net.MatMul(net.Softmax(net.Add(net.MatMul(q, k), bias)), v))[-1].kernel
    loads = scalars.loads(kernel.score)
    assert [(load.dtype, sizes.stride_along(load.offset, kernel.key)) for load in loads] == [
        (DType.BOOL, 1),
        (dtype, 1),
    ]


@pytest.mark.parametrize("length", [49, ("tokens", 1, 21, 70)])
@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
def test_biases_of_any_length_are_read_in_whole_vectors(length, target):
    def make(net):
        q, k, v = net.input(2, 3, length, 8), net.input(2, 3, 8, length), net.input(2, 3, length, 8)
        bias = net.weights(3, 49, 49) if length == 49 else net.input(3, length, length)
        scores = net.Where(net.input(2, 1, 1, length, dtype=bool), net.Add(net.MatMul(q, k), bias), LOWEST)
        return net.MatMul(net.Softmax(scores), v)

    kernel = real_sizes.kernels_of(make, CudaBackend(ARCHITECTURES[90]))[-1]
    assert sizes.divisor(readable_keys(kernel)) % 8 == 0
    net = Net()
    model = net.model(make(net))
    engine = targets.build_on(target, model, shapes=net.profile)
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 1e-4)


@pytest.mark.parametrize(("positions", "is_view"), [([[4, 2], [5, 3]], True), ([[4, 2], [5, 4]], False)])
def test_a_gather_at_evenly_spaced_positions_is_a_view(positions, is_view):
    net = Net()
    (call,) = checked_on_cpu(net, net.Gather(net.input(6, 3), positions))
    assert any(load.is_gather for load in call.kernel.loads) != is_view


@pytest.mark.parametrize(("before", "step", "has_breaks"), [(-1, 1, False), (-2, 1, True), (-1, 2, True)])
def test_a_search_for_packed_sequences_in_an_arange_leaves_no_mask(before, step, has_breaks):
    layer = Layer(LENGTHS["dynamic"])
    net = layer.net
    positions = net.Mul(layer.key, step)
    joined = net.Concat(net.Add(net.Slice(positions, [0], [1]), before), positions, axis=0)
    steps = net.Sub(net.Slice(joined, [1], [2**62]), net.Slice(joined, [0], [-1]))
    sequences = net.CumSum(net.Cast(net.Not(net.Equal(steps, 1)), to=TensorProto.INT64), 0)
    alike = net.Equal(net.Gather(sequences, layer.query), net.Gather(sequences, layer.key))
    _, calls = compiled(layer, layer.masked(net.And(alike, net.LessOrEqual(layer.key, layer.query))))
    assert any(call.kind == "scan" for call in calls) == has_breaks
    assert any("Equal" in layer for call in calls for layer in call.layers) == has_breaks


def test_heads_of_512():
    net = Net()
    q, k, v = net.input(70, 512), net.input(512, 100), net.input(100, 512)
    assert checked_on_cpu(net, net.MatMul(net.Softmax(net.Div(net.MatMul(q, k), 22.0)), v))[-1].kind == "attention"


def normalised_heads(net, tokens):
    x = net.Reshape(net.input(2, tokens, 48), [0, 0, 3, 16])
    return net.RMSNormalization(x, net.weights(16))


def interleaved(net, x):
    real, imaginary = net.Split(net.Reshape(x, [0, 0, 0, 8, 2]), axis=-1, num_outputs=2, outputs=2)
    turned = net.Reshape(net.Concat(net.Neg(imaginary), real, axis=-1), [0, 0, 0, 16])
    return net.Add(net.Mul(x, net.weights(16)), net.Mul(turned, net.weights(16)))


def rotary_operator(net, x):
    tables = net.weights(30, 4), net.weights(30, 4), net.integers(0, 30, 2, 5)
    return net.RotaryEmbedding(net.Transpose(x, perm=[0, 2, 1, 3]), *tables, rotary_embedding_dim=8, interleaved=1)


ROTATIONS = {
    "halves": lambda net: rotated(net, net.Transpose(normalised_heads(net, (2, 5, 9)), perm=[0, 2, 1, 3])),
    "pairs": lambda net: interleaved(net, normalised_heads(net, 5)),
    "operator": lambda net: rotary_operator(net, normalised_heads(net, 5)),
    "two streams": lambda net: interleaved(
        net, net.Concat(normalised_heads(net, 3), normalised_heads(net, (2, 5, 9)), axis=1)
    ),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_a_rotary_embedding_joins_the_norm_before_it(name):
    net = Net(opset=23)
    assert kinds(checked_on_cpu(net, ROTATIONS[name](net))) == ["reduce"]


def test_a_shuffle_across_rows_does_not_join_a_norm():
    net = Net(opset=23)
    x = normalised_heads(net, 4)
    swapped = net.Concat(*net.Split(x, axis=1, num_outputs=2, outputs=2)[::-1], axis=1)
    assert kinds(checked_on_cpu(net, net.Add(x, swapped))) == ["reduce", "map"]


def test_norms_whose_results_have_other_users_stay_apart():
    net = Net(opset=23)
    parts = [normalised_heads(net, tokens) for tokens in (3, 5)]
    assert kinds(calls_of(net, net.Concat(*parts, axis=1), net.Neg(parts[0]))).count("reduce") == 2


@targets.on_each_backend
def test_positions_that_all_heads_gather_at_are_computed_once(target):
    net, length = Net(), ("length", 2, 21, 40)
    q, k, v = (net.input(2, 3, length, 16) for _ in range(3))
    dots = net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))
    places = net.Range(0, net.Squeeze(net.Shape(q, start=2, end=3)), 1)
    apart = net.Cast(net.Abs(net.Sub(places, net.Unsqueeze(places, [1]))), to=TensorProto.FLOAT)
    buckets = net.Expand(net.Cast(net.Mul(net.Log(net.Add(apart, 1.5)), 2.0), to=TensorProto.INT64), net.Shape(dots))
    bias = net.GatherElements(net.MatMul(q, net.weights(16, 8)), buckets, axis=3)
    model = net.model(result := net.MatMul(net.Softmax(net.Mul(net.Add(dots, bias), 0.25)), v))
    kernel = calls_of(net, result)[-1].kernel
    assert Function.LOG not in {node.function for node in kernel.nodes if isinstance(node, scalars.Apply)}
    assert DType.INT32 in {load.dtype for load in kernel.loads}
    engine = targets.build_on(target, model, precision="fp16", shapes=net.profile)
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 5e-3)


def masked_twice(net, fill=LOWEST, *, by_pairs=True, same_mask=True, merges_heads=False):
    """As in DeBERTa and Conformer. The second sequence is half padding, and the third is nothing else."""
    length = ("length", 1, 6, 9)
    q, k, v = (net.input(3, 2, length, 16) for _ in range(3))
    padded = net.input(3, length, dtype=bool, sample=lambda shape: np.arange(shape[1]) >= np.array([[9], [3], [0]]))
    hidden = net.Unsqueeze(padded, [1, 2])
    hidden = net.Or(hidden, net.Unsqueeze(padded, [1, 3])) if by_pairs else hidden
    weights = net.Softmax(net.Where(hidden, fill, net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))))
    weights = net.Where(hidden if same_mask else net.input(3, 1, 1, length, dtype=bool), 0.0, weights)
    if merges_heads:
        weights = net.Reshape(weights, net.Concat([6], net.Shape(weights, start=2), axis=0))
        v = net.Reshape(v, [6, -1, 16])
    return net.MatMul(weights, v)


@pytest.mark.parametrize(
    ("spelling", "is_fused"),
    [
        ({"merges_heads": True}, True),
        ({"fill": -10000.0, "by_pairs": False}, True),
        ({"fill": -np.inf}, True),
        ({"fill": -1.0}, False),
        ({"same_mask": False}, False),
    ],
)
def test_a_mask_may_zero_the_weights_that_it_has_hidden(spelling, is_fused):
    net = Net()
    assert ("attention" in kinds(checked_on_cpu(net, masked_twice(net, **spelling)))) == is_fused


@targets.on_each_backend
def test_rows_that_such_a_mask_hides_wholly_are_zeros_in_half_precision(target):
    net = Net()
    model = net.model(masked_twice(net, merges_heads=True))
    engine = targets.build_on(target, model, precision="fp16", shapes=net.profile)
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 5e-3)


@pytest.mark.parametrize("splits_heads_by_the_queries_batch", [False, True])
def test_dimensions_with_no_names_that_must_be_equal_do_not_have_the_scores_stored(splits_heads_by_the_queries_batch):
    net, batch, length = Net(), (1, 2, 3), (1, 5, 7)
    q, keys, mask = net.input(batch, 2, 4, 16), net.input(batch, length, 32), net.input(batch, 1, 1, length)
    leading = net.Shape(q if splits_heads_by_the_queries_batch else keys, end=1)
    k = net.Transpose(net.Reshape(keys, net.Concat(leading, [-1, 2, 16], axis=0)), perm=[0, 2, 1, 3])
    scores = net.Add(mask, net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])))
    model = net.model(net.MatMul(net.Softmax(scores), k), net.Mul(keys, net.Reshape(mask, [0, -1, 1])))
    engine = targets.build_on("cpu", model, shapes=net.profile)
    first = next(own["kind"] for own in engine.inspect()["kernels"] if own["kind"] in ("attention", "matmul"))
    assert first == "attention"
    usual = net.feeds()[1]
    for inputs in (*net.feeds(), usual | {"x2": usual["x2"][:1]}, usual | {"x2": usual["x2"][..., :1]}):
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 2e-5)
    with pytest.raises(ShapeError, match=r"4 and 5|5 and 4"):
        engine.run(usual | {"x2": usual["x2"][..., :4]})
