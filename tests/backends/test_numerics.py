"""Accuracy and special values of the scalar functions."""

import dataclasses
import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import tensorkiln as tk
from tensorkiln.backends.cuda.gemm import persistent
from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import Contraction
from tensorkiln.ir.ops import resize
from tests.suite.indexing import assigned
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers")

GPUS = pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
SPECIAL = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 3e38, -3e38, 88.7, 88.8, -200.0], np.float32)


def run(target, net, outputs, *arrays):
    engine = targets.build_on(target, net.model(*outputs))
    return list(engine.run(dict(zip(net.inputs, arrays, strict=True))).values())


def test_transcendental_functions_are_accurate_everywhere(target):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 1000), np.linspace(0, 6, 2000), np.linspace(6, 86, 1000)])
    x = np.concatenate([sizes, -sizes, SPECIAL]).astype(np.float32)
    net = Net()
    data = net.input(x.size)
    functions = {"Exp": np.exp, "Log": np.log, "Tanh": np.tanh, "Erf": np.vectorize(math.erf)}
    results = run(target, net, [getattr(net, name)(data) for name in functions], x)
    for (name, function), got in zip(functions.items(), results, strict=True):
        # A GPU's exp scales its argument first, which costs it a rounding error of that argument's size.
        tolerance = 1e-5 if name == "Exp" and not target.startswith("cpu") else 4e-7
        with np.errstate(all="ignore"):
            wanted = function(x.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=2e-38, err_msg=name)


def test_nan_passes_through_activations_and_reductions(target):
    x = np.tile(np.array([1, -2, np.nan, 3], np.float32), (2, 10))
    x[0] = np.nan_to_num(x[0])
    net = Net()
    data = net.input(*x.shape)
    outputs = [
        net.Relu(data),
        net.Clip(data, -1.0, 1.0),
        net.Min(net.Neg(data), 0.5),
        net.Max(2.0, data),
        net.ReduceMax(data, [1]),
    ]
    wanted = [np.maximum(x, 0), np.clip(x, -1, 1), np.minimum(-x, 0.5), np.maximum(x, 2), x.max(1, keepdims=True)]
    for got, expected in zip(run(target, net, outputs, x), wanted, strict=True):
        np.testing.assert_array_equal(got, expected)


def test_integer_division_truncates_and_never_traps(target):
    least = np.iinfo(np.int32).min
    left, right = np.array([7, -7, 7, -7, 5, least], np.int32), np.array([2, 2, -2, -2, 0, -1], np.int32)
    net = Net()
    (got,) = run(target, net, [net.Div(net.input(6, dtype=np.int32), net.input(6, dtype=np.int32))], left, right)
    assert got.tolist() == [3, -3, -3, 3, 0, least]


def test_casts_round_to_even_and_saturate(target):
    x = np.concatenate([SPECIAL, [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 65520, -2.9]]).astype(
        np.float32
    )
    net = Net()
    data = net.input(x.size)
    kinds = (TensorProto.BFLOAT16, TensorProto.FLOAT16, TensorProto.INT8)
    brain, half, small = run(target, net, [net.Cast(data, to=kind) for kind in kinds], x)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(brain.astype(np.float32), x.astype(ml_dtypes.bfloat16).astype(np.float32))
        np.testing.assert_array_equal(half, x.astype(np.float16))
    np.testing.assert_array_equal(small, np.nan_to_num(x).clip(-128, 127).astype(np.int8))


@GPUS
def test_tf32_does_not_shrink_values(target):
    """Left to truncate, tensor cores would make these sums 0.07% too small."""
    net = Net()
    x, weights = (1 + net.rng.random(shape, np.float32) for shape in ((32, 256), (256, 32)))
    engine = targets.build_on(target, net.model(net.MatMul(net.input(32, 256), weights)), tf32=True)
    assert engine.inspect()["kernels"][0]["precision"] == "tf32"
    (got,) = engine.run({"x0": x}).values()
    assert abs((got / (x.astype(np.float64) @ weights)).mean() - 1) < 3e-5


@GPUS
@pytest.mark.parametrize("activate", [lambda net, x: net.Gelu(x), lambda net, x: net.Mul(x, net.Sigmoid(x))])
def test_activations_after_tf32_lose_far_less_than_it_does(activate, target):
    net, x = Net(opset=20), (np.arange(-1024, 1024, dtype=np.float32) / 128).reshape(64, 32)
    model = net.model(activate(net, net.MatMul(net.input(64, 32), np.eye(32, dtype=np.float32))))
    (got,), (wanted,) = (
        own({"x0": x}).values() for own in (targets.build_on(target, model, tf32=True).run, reference(model))
    )
    np.testing.assert_allclose(got, wanted, 2e-6, 2e-6)


def run_in_fp16(target, net, outputs, inputs, tolerance):
    model = net.model(*outputs)
    assert_matches(targets.build_on(target, model, precision="fp16").run(inputs), reference(model)(inputs), tolerance)


@GPUS
def test_a_value_is_not_rounded_for_its_other_users(target):
    net = Net()
    counts = net.Cast(net.input(1, 3, dtype=np.int64), to=TensorProto.FLOAT)
    product = net.Less(net.MatMul(counts, np.ones((3, 2), np.float32)), 0.0)
    outputs = [product, net.Cast(counts, to=TensorProto.INT64), net.Add(counts, 0.5)]
    run_in_fp16(target, net, outputs, {"x0": np.array([[60001, 2049, 4097]])}, 0)


@GPUS
def test_masks_and_offsets_keep_their_range_in_fp16(target):
    net = Net()
    x, mask = net.input(2, 4), net.input(2, 4)
    scores = [net.MatMul(x, np.eye(4, dtype=np.float32) * scale) for scale in (1, 2)]
    shifted = net.Add(scores[1], np.float32(1e6))
    outputs = [net.Softmax(net.Add(scores[0], net.Mul(mask, -1e4))), net.Neg(shifted), net.Abs(shifted)]
    inputs = {"x0": np.ones((2, 4), np.float32), "x1": np.array([[0, 0, 50, 50], [50] * 4], np.float32)}
    run_in_fp16(target, net, outputs, inputs, 1e-7)


@GPUS
def test_a_tiny_folded_scale_is_not_lost_in_fp16(target):
    net = Net()
    scaled = net.Mul(net.Conv(net.input(1, 16, 2, 2), np.ones((4, 16, 1, 1), np.float32)), 1e-9)
    run_in_fp16(target, net, [scaled], net.feeds()[0], 1e-5)


def test_long_sums_keep_their_small_terms(target):
    side = 64 if target == "interpreter" else 512
    net = Net()
    features = net.Conv(net.input(1, 16, side, side), np.eye(16, dtype=np.float32)[..., None, None])
    (got,) = run(target, net, [net.GlobalAveragePool(features)], np.full((1, 16, side, side), 0.9, np.float32))
    np.testing.assert_allclose(got, 0.9, rtol=1e-5)


def test_batch_norm_of_a_float16_model_does_not_overflow(target):
    net = Net()
    statistics = (np.array([value], np.float16) for value in (1, 0, 255, 0))
    normal = net.BatchNormalization(net.input(1, 1, 2, dtype=np.float16), *statistics)
    (got,) = run(target, net, [normal], np.array([[[255, 256]]], np.float16))
    np.testing.assert_allclose(got.ravel(), [0, 1e-5**-0.5], atol=0.2)


def test_corners_of_reductions_and_pads(target):
    net = Net()
    nothing, large, x = net.input(2, 0, dtype=bool), net.input(4, dtype=np.int32), net.input(1)
    outputs = [net.ReduceMax(nothing, [1]), net.ReduceMean(large), net.Pad(x, [1, 0], 0.0), net.Pad(x, [1, 0], -0.0)]
    arrays = np.zeros((2, 0), bool), np.full(4, 2**30, np.int32), np.ones(1, np.float32)
    any_true, mean, positive, negative = run(target, net, outputs, *arrays)
    assert (any_true.any(), mean.item(), np.signbit(positive[0]), np.signbit(negative[0])) == (
        False,
        2**30,
        False,
        True,
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_function_in_both_widths(dtype, target):
    sizes = np.concatenate([np.geomspace(1e-12, 1e6, 400), np.linspace(0, 6, 400), 1 - np.geomspace(1e-7, 0.1, 50)])
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan]]).astype(dtype)
    functions = {name: getattr(np, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Expm1", "Log1p")}
    functions |= {"A" + name: getattr(np, "arc" + name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
    functions |= {"Exp": np.exp, "Log": np.log, "Tanh": np.tanh, "Erf": np.vectorize(math.erf)}
    net = Net(29)
    data = net.input(x.size, dtype=dtype)
    for (name, function), got in zip(
        functions.items(), run(target, net, [getattr(net, name)(data) for name in functions], x), strict=True
    ):
        with np.errstate(all="ignore"):
            wanted = function(x.astype(np.float64)).astype(dtype)
        grows = name in ("Exp", "Expm1", "Sinh", "Cosh") and not target.startswith("cpu")
        tolerance = 2e-14 if dtype is np.float64 else 1e-5 if grows else 1e-6
        np.testing.assert_allclose(got, wanted, tolerance, 2 * np.finfo(dtype).smallest_normal, err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint64, np.int8])
def test_remainders_are_exact(dtype, target):
    net = Net(28)
    left, right = net.rng.integers(0, 256, (2, 200 * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    if left.dtype.kind == "f":
        left, right = (
            np.where(np.abs(side) < np.finfo(dtype).smallest_normal * 2**53, 1, side) for side in (left, right)
        )
    else:
        right = right >> net.rng.integers(0, 8 * left.itemsize, 200).astype(dtype)
    operands = net.input(200, dtype=dtype), net.input(200, dtype=dtype)
    truncated, floored = run(target, net, [net.Mod(*operands, fmod=1), net.Mod(*operands)], left, right)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(truncated, np.fmod(left, right), strict=True)
        np.testing.assert_array_equal(floored, np.mod(left, right), strict=True)


def test_powers_of_integers_are_exact(target):
    bases, exponents = np.array([3, -3, 2, -1, -1, 1, 7, 0, 10]), np.array([39, 5, 62, 1001, -4, -9, -1, 0, 15])
    net = Net()
    operands = net.input(9, dtype=np.int64), net.input(9, dtype=np.int64)
    (got,) = run(target, net, [net.Pow(*operands)], bases, exponents)
    assert got.tolist() == [3**39, -243, 2**62, -1, 1, 1, 0, 1, 10**15]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.uint64, np.uint32, np.int8])
def test_sorting_orders_special_values(dtype, target):
    if np.dtype(dtype).kind == "f":
        x = np.array([0, np.nan, -np.inf, -0.0, 1, np.inf, -np.nan, -1, 0], dtype)
    else:
        limits = np.iinfo(dtype)
        x = np.array([1, limits.max, limits.min, 0, limits.max // 2 + 1, limits.max, 2, limits.max - 1, 1], dtype)
    net = Net()
    (places,) = run(target, net, net.TopK(net.input(9, dtype=dtype), [9], largest=0, outputs=2)[1:], x)
    assert places.tolist() == np.argsort(x, kind="stable").tolist()


@GPUS
def test_gelu_in_fp16_is_as_good_as_its_rounding(target):
    x = np.concatenate([np.linspace(-7, 7, 4000), [0, 6e4, -6e4, np.inf, np.nan]]).astype(np.float16)
    net = Net(20)
    (got,) = run(target, net, [net.Gelu(net.input(x.size, dtype=np.float16))], x)
    wide = x.astype(np.float64)
    np.testing.assert_allclose(got, wide * np.vectorize(math.erfc)(-wide / 2**0.5) / 2, 2**-11 + 1e-4, 4e-8)


@GPUS
@pytest.mark.parametrize("zero", [0, -21])
def test_gelu_in_int8_is_within_a_small_part_of_a_step(target, zero):
    x, step = np.concatenate([np.linspace(-7, 7, 4000), [0, 1e15, -1e15, 300]]).astype(np.float32), 2.0**-5
    net = Net(20)
    (got,) = run(target, net, [net.QuantizeLinear(net.Gelu(net.input(x.size)), step, np.int8(zero))], x)
    wide = x.astype(np.float64)
    steps = np.clip(wide * np.vectorize(math.erfc)(-wide / 2**0.5) / 2 / step + zero, -128, 127)
    assert abs(got - steps).max() <= 0.5 + 3e-4 / step


@GPUS
@pytest.mark.parametrize("mapped", range(3))
def test_gemms_by_persistent_ctas(mapped, target, monkeypatch):
    """Three blocks share out the tiles, with none, one or two of the epilogue's accesses through tensor maps."""

    def pick(tactics):
        kernel, gpu = tactics[0].kernel, tactics[0].arch
        if not isinstance(kernel, Contraction):
            return tactics[0]
        assert list(persistent.tactics(kernel, dataclasses.replace(gpu, sms=1)))
        return persistent.PersistentGemm(kernel, gpu, 64, 128, 64, 4, 3, ctas=3, mapped=mapped)

    targets.pick_tactics(monkeypatch, pick)
    net, rows = Net(), ("rows", 1, 130, 200)
    wide = net.MatMul(net.input(rows, 136), net.weights(136, 264) / 3)
    product = net.MatMul(net.Slice(wide, [8], [208], [1]), net.weights(200, 140) / 3)
    model = net.model(net.Add(product, net.input(rows, 140)))
    engine = targets.build_on(target, model, precision="fp16", shapes=net.profile)
    for inputs in net.feeds():
        assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 5e-3)


@pytest.mark.parametrize("split", [1, 2])
@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
def test_tiles_whose_width_is_no_power_of_two(split, target, monkeypatch):
    def pick(tactics):
        tile = tactics[0]
        return dataclasses.replace(tile, block_m=64, block_n=80, split_k=split) if tile.family == "products" else tile

    targets.pick_tactics(monkeypatch, pick)
    net = Net()
    model = net.model(net.Add(net.MatMul(net.input(70, 64), net.weights(64, 150)), net.input(70, 150)))
    engine, (inputs,) = targets.build_on(target, model, precision="fp16"), net.feeds()
    assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 4e-3)


@GPUS
def test_attention_takes_the_largest_of_huge_scores(target):
    net = Net()
    queries, keys = (
        net.input(2, *shape, sample=lambda own: net.rng.integers(-3, 4, own) * 16384.0)
        for shape in ((40, 64), (64, 99))
    )
    weights = net.Softmax(net.Mul(net.MatMul(queries, keys), np.float32(0.125)))
    model = net.model(net.MatMul(weights, net.input(2, 99, 64)))
    engine, (inputs,) = targets.build_on(target, model, precision="fp16"), net.feeds()
    assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 2e-3)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_causal_attention_stays_in_half_precision(dtype):
    net = Net(opset=23)
    model = net.model(net.Attention(*(net.input(1, 4, 512, 64, dtype=dtype) for _ in range(3)), is_causal=1))
    kernels = tk.build(model, device="sm_86", precision="fp16").inspect()["kernels"]
    assert [own["precision"] for own in kernels if own["work"]["multiply_adds"]] == ["fp16"]


def rotary_angles_of_a_range(net):
    length = net.Gather(net.Shape(net.input(("length", 1, 8, 5000))), np.int64(0))
    positions = net.Cast(net.Unsqueeze(net.Range(np.int64(0), length, np.int64(1)), [0]), to=TensorProto.FLOAT)
    return net.Cos(net.MatMul(net.rng.random((8, 1), np.float32), positions))


def rotary_angles_of_given_positions(net):
    positions = net.Cast(net.integers(2049, 5000, 1, 40), to=TensorProto.FLOAT)
    return net.Cos(net.MatMul(net.rng.random((8, 1), np.float32), positions))


def affine_grid(net):
    return net.Sin(net.Mul(net.AffineGrid(net.input(2, 2, 3), np.array([2, 1, 9, 11])), 1000.0))


def grid_that_flows(net):
    """As in RAFT, each step moves the coordinates a little, by what it makes of the flow so far."""
    x, grid = net.input(1, 16, 4, 128), np.indices((4, 128), np.float32)[None] + 100
    moved = net.Add(grid, net.Mul(net.conv(x, 16, 2, 1, 1), 0.1))
    for _ in range(2):
        features = net.Concat(x, net.Sub(moved, grid), axis=1)
        moved = net.Add(moved, net.Mul(net.conv(features, 18, 2, 1, 1), 0.1))
    return net.Sub(moved, grid)


def grid_that_flows_among_odd_channels(net):
    x, grid = net.input(1, 16, 4, 128), np.indices((4, 128), np.float32)[None] + 100
    moved = net.Add(grid, net.Mul(net.conv(x, 16, 2, 1, 1), 0.1))
    for _ in range(2):
        moved = net.Add(moved, net.Mul(net.conv(net.Concat(x, moved, axis=1), 18, 2, 1, 1), 0.001))
    return net.Sub(moved, grid)


def grid_assigned_to_a_slice(net):
    """As in YOLOv5's decoding in place. A pool reads the rest, so the whole is stored."""
    x, grid = net.conv(net.input(1, 16, 4, 128), 16, 6, 1, 1), np.indices((4, 128), np.float32)[None] + 100
    boxes = assigned(net, x, lambda corners: net.Add(corners, grid), (0, 1, 1), (0, 2, 1))
    scores = net.MaxPool(net.Slice(boxes, [2], [4], [1]), kernel_shape=[3, 3], pads=[1] * 4)
    return net.Add(net.Sub(net.Slice(boxes, [0], [2], [1]), grid), scores)


@pytest.mark.parametrize(
    "make",
    [
        rotary_angles_of_a_range,
        rotary_angles_of_given_positions,
        affine_grid,
        grid_that_flows,
        grid_that_flows_among_odd_channels,
        grid_assigned_to_a_slice,
    ],
)
@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
def test_positions_keep_their_precision(make, target):
    net = Net(opset=20)
    model = net.model(make(net))
    engine = targets.build_on(target, model, shapes=net.profile, precision="fp16", tf32=True)
    inputs = net.feeds()[-1]
    assert_matches(engine.run(inputs), reference(model)(inputs), 2e-3)


def test_layer_norm_takes_half_weights_for_float32_data():
    """torch's TorchScript exporter writes that for a half model with a mask, against ONNX's own rules."""
    net = Net()
    scale, shift, x = *(net.weights(8, dtype=np.float16) for _ in range(2)), net.sample((3, 8))
    (got,) = (
        targets.build_on("cpu", net.model(net.LayerNormalization(net.input(3, 8), scale, shift)))
        .run({"x0": x})
        .values()
    )
    wanted = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * scale + shift
    np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_nan_at_the_edge_does_not_reach_samples_outside_the_image(mode, target):
    net = Net(opset=16)
    sampled = net.GridSample(net.input(1, 1, 8, 8), net.input(1, 1, 2, 2), mode=mode)
    image = np.ones((1, 1, 8, 8), np.float32)
    image[..., 0, 0] = np.nan
    (got,) = run(target, net, [sampled], image, np.float32([[[[-3, -3], [0.125, 0.125]]]]))
    assert got.ravel().tolist() == [0, 1]


@pytest.mark.parametrize(("before", "scale", "after"), [(90, 1.3, 116), (10, 0.7, 7), (9, 1 / 3, 3)])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_scale_gives_onnxruntimes_size(before, scale, after, is_dynamic):
    net = Net()
    data = net.input(1, 1, (4, before, 200) if is_dynamic else before)
    model = net.model(net.Resize(data, None, np.float32([1, 1, scale])))
    engine, inputs = targets.build_on("cpu", model, shapes=net.profile), {"x0": net.sample((1, 1, before))}
    (got,), (wanted,) = engine.run(inputs).values(), reference(model)(inputs).values()
    assert got.shape == wanted.shape == (1, 1, after)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil"])
def test_nearest_resize_by_a_rounded_scale_keeps_its_ties(rounding):
    net = Net()
    x = net.input(1, 1, 28)
    scales = (np.float32([1, 1, after / 28]) for after in (2, 19, 31, 39))
    model = net.model(*(net.Resize(x, None, own, nearest_mode=rounding) for own in scales))
    inputs = {x: net.sample((1, 1, 28))}
    np.testing.assert_equal(targets.build_on("cpu", model).run(inputs), reference(model)(inputs))


@pytest.mark.parametrize("scale", [1.3, 0.7, 1 / 3, 2.1, 0.013, 1.5, 57.3, 2**0.5])
def test_a_dynamic_size_is_scaled_in_float32(scale):
    extent, extents = sizes.Symbol(0, "n", 0, 10, 3000), np.arange(3001)
    formula = resize.scaled_extent(extent, *resize.scales_of([float(np.float32(scale))]))
    got = [sizes.with_symbols(formula, {extent: own}) for own in extents.tolist()]
    np.testing.assert_array_equal(got, np.floor(extents.astype(np.float32) * np.float32(scale)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_trigonometry_at_any_magnitude(dtype, target):
    powers = np.arange(np.finfo(dtype).maxexp)
    # Of all floats, these are the nearest to a multiple of pi / 2.
    hardest = 16367173 * 2.0**72 if dtype is np.float32 else 6381956970095103 * 2.0**797
    net = Net(22)
    x = np.append(np.ldexp(1 + 0.99 * net.rng.random(powers.size), powers) * (-1) ** powers, hardest).astype(dtype)
    data, names = net.input(x.size, dtype=dtype), ("Sin", "Cos", "Tan")
    for name, got in zip(names, run(target, net, [getattr(net, name)(data) for name in names], x), strict=True):
        wanted = list(map(getattr(math, name.lower()), x.tolist()))
        np.testing.assert_allclose(got, wanted, 1e-6 if dtype is np.float32 else 2e-14, err_msg=name)


WINDOWS = {
    "deconv 3x3 by 2": lambda net, x: net.deconv(x(16), 16, 5, 3, 3, strides=[2, 2], pads=[1] * 4),
    "deconv 1x5 by 2x3": lambda net, x: net.deconv(x(6), 6, 4, 1, 5, strides=[2, 3], group=2),
    "dilated deconv": lambda net, x: net.deconv(x(3), 3, 2, 2, 2, dilations=[2, 3]),
    "depthwise deconv": lambda net, x: net.deconv(x(4), 4, 4, 3, 3, strides=[2, 2], group=4),
    "stem 7x7": lambda net, x: net.conv(x(3), 3, 16, 7, 7, strides=[2, 2], pads=[3] * 4),
    "stem 3x3": lambda net, x: net.conv(x(3), 3, 16, 3, 3, strides=[2, 2], pads=[1] * 4),
    "antialiased": lambda net, x: net.Resize(x(1), None, None, [2, 1, 5, 7], mode="linear", antialias=1),
    "antialiased cubic": lambda net, x: net.Resize(x(1), None, None, [2, 1, 9, 5], mode="cubic", antialias=1),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_a_nan_reaches_only_its_own_windows(name, target):
    net = Net()
    model = net.model(WINDOWS[name](net, lambda channels: net.input(2, channels, 12, 12)))
    engine = targets.build_on(target, model, precision="fp32" if target.startswith("cpu") else "fp16")
    (inputs,) = net.feeds()
    inputs["x0"][0, 0, 4, 4] = inputs["x0"][1, -1, 7, 8] = np.nan
    assert_matches(targets.run_guarded(engine, inputs), reference(model)(inputs), 5e-3)


@pytest.mark.parametrize("is_constant", [False, True])
def test_an_infinite_weight_of_a_transposed_convolution_meets_no_padding(is_constant, target):
    net = Net()
    weights = net.weights(4, 3, 3, 4)
    weights[2, 1, 0, 3] = np.inf
    data, given = net.input(2, 4, 5, 5), weights if is_constant else net.input(*weights.shape, sample=lambda _: weights)
    model, (inputs,) = net.model(net.ConvTranspose(data, given, strides=[2, 2], group=2)), net.feeds()
    assert_matches(targets.run_guarded(targets.build_on(target, model), inputs), reference(model)(inputs), 1e-5)


def test_batched_nms_looks_at_the_best_of_every_class():
    """6,000 scores of one box come before the one score of another."""
    boxes, scores = np.tile(np.float32([0, 0, 0.5, 0.5]), (1, 2001, 1, 1)), np.full((1, 2001, 3), 0.9, np.float32)
    boxes[0, -1], scores[0, -1] = [0.5, 0.5, 1, 1], [0, 0.3, 0]
    net, settings = Net(), {"numClasses": 3, "topK": 4096, "keepTopK": 5, "scoreThreshold": 0.1, "iouThreshold": 0.5}
    found = net.BatchedNMS_TRT(net.input(*boxes.shape), net.input(*scores.shape), outputs=4, **settings)
    count, _, best, classes = run("cpu", net, found, boxes, scores)
    assert (count.item(), classes.tolist()) == (4, [[0, 1, 2, 1, -1]])
    np.testing.assert_array_equal(best, np.float32([[0.9, 0.9, 0.9, 0.3, 0]]))


@pytest.mark.parametrize("taps", [2, 3, 4])
def test_a_transposed_convolution_is_one_kernel_on_tensor_cores(taps):
    net = Net()
    up = net.deconv(net.input(1, 32, 8, 8), 32, 32, taps, taps, strides=[2, 2], name="up")
    engine = tk.build(net.model(net.Relu(up, name="relu")), device="sm_90", precision="fp16", optimization_level=0)
    _to_channels_last, kernel = engine.inspect()["kernels"]
    assert (kernel["layers"], kernel["precision"]) == (["up", "relu"], "fp16")


def test_a_sample_far_beyond_the_border_reads_the_edge(target):
    net = Net()
    result = net.GridSample(np.float32([[[[7, 8, 9, 10]]]]), net.input(1, 1, 3, 2), padding_mode="border")
    (got,) = run(target, net, [result], np.float32([[[[np.inf, 0], [-np.inf, 0], [3e38, 0]]]]))
    assert got.ravel().tolist() == [10, 7, 10]


@pytest.mark.parametrize(("old", "new"), [(20, 26), (192, 224)])
def test_nearest_resize_to_a_size_breaks_ties_exactly(old, new, target):
    net = Net()
    (got,) = run(target, net, [net.Resize(net.input(old), "", "", [new])], np.arange(old, dtype=np.float32))
    assert got.tolist() == [max(-((2 * new - (2 * at + 1) * old) // (2 * new)), 0) for at in range(new)]
