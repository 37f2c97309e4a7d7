"""Each layer's shapes, types and values, against NumPy and onnxruntime."""

import math

import numpy as np
import pytest

import tensorkiln.trt as trt
from tests.trt import support
from tests.trt.sheet import Sheet, configured, reference, wired

erf = np.vectorize(math.erf, otypes=[np.float32])


@pytest.fixture
def sheet():
    return Sheet()


def expect_stacked(sheet, pairs, **options):
    """In one output, as rows, which makes for fewer kernels."""
    joined = configured(sheet.network.add_concatenation([layer.get_output(0) for layer, _ in pairs]), axis=0)
    sheet.expect(joined, np.concatenate([array for _, array in pairs]), **options)


def test_convolutions(sheet):
    x = sheet.random(2, 4, 7, 8)
    image = sheet.input(x)
    same_upper, same_lower, round_up = (
        trt.PaddingMode[name] for name in ("SAME_UPPER", "SAME_LOWER", "EXPLICIT_ROUND_UP")
    )
    for attributes, equivalent in [
        ({"padding_nd": (1, 1), "dilation_nd": (1, 2)}, {"pads": [1] * 4, "dilations": [1, 2]}),
        ({"pre_padding": (0, 1), "post_padding": (2, 0), "num_groups": 2}, {"pads": [0, 1, 2, 0], "group": 2}),
        ({"padding_mode": same_upper, "stride_nd": (2, 3)}, {"auto_pad": "SAME_UPPER", "strides": [2, 3]}),
        ({"padding_mode": same_lower, "padding_nd": (5, 5)}, {"auto_pad": "SAME_LOWER"}),
        ({"padding_mode": round_up, "stride_nd": (3, 4)}, {"pads": [0, 0, 2, 2], "strides": [3, 4]}),
    ]:
        kernel, bias = sheet.random(6, 4 // equivalent.get("group", 1), 3, 2), sheet.random(6)
        layer = configured(sheet.network.add_convolution_nd(image, 6, (3, 2), kernel, bias), **attributes)
        sheet.expect(layer, reference("Conv", x, kernel, bias, **equivalent))
        assert np.shares_memory(layer.kernel, kernel)
        assert layer.kernel.shape == (kernel.size,)
    volume, kernel, bias = sheet.random(2, 2, 4, 4, 5), sheet.random(3, 2, 2, 2, 2), sheet.random(3)
    layer = sheet.network.add_convolution_nd(sheet.input(volume, [0, 4]), 3, (2, 2, 2), trt.Weights())
    wired(layer, {1: sheet.constant(kernel), 2: sheet.input(bias)})
    sheet.expect(layer, reference("Conv", volume, kernel, bias), (-1, 3, 3, 3, -1))
    sheet.check()


def test_deconvolutions(sheet):
    x = sheet.random(2, 4, 3, 4)
    image = sheet.input(x, [0])
    for attributes, equivalent in [
        ({"pre_padding": (1, 0), "post_padding": (0, 1)}, {"pads": [1, 0, 0, 1]}),
        ({"num_groups": 2, "dilation_nd": (2, 1)}, {"group": 2, "dilations": [2, 1]}),
        ({"padding_mode": trt.PaddingMode.SAME_LOWER}, {"pads": [1, 1, 0, 0]}),
    ]:
        kernel, bias = sheet.random(4, 6 // equivalent.get("group", 1), 3, 3), sheet.random(6)
        layer = sheet.network.add_deconvolution_nd(image, 6, (3, 3), kernel, bias)
        expected = reference("ConvTranspose", x, kernel, bias, strides=[2, 2], **equivalent)
        sheet.expect(configured(layer, stride_nd=(2, 2), **attributes), expected, (-1, *expected.shape[1:]))
    sheet.check()


def test_pools_and_response_norm(sheet):
    x = sheet.random(2, 5, 6, 7)
    image, geometry = sheet.input(x), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}

    def pool(name, **attributes):
        layer = sheet.network.add_pooling_nd(image, trt.PoolingType[name], (3, 3))
        return configured(layer, stride_nd=(2, 2), padding_nd=(1, 1), **attributes)

    largest, average = reference("MaxPool", x, **geometry), reference("AveragePool", x, **geometry)
    sheet.expect(pool("MAX"), largest)
    sheet.expect(pool("AVERAGE"), average)
    sheet.expect(pool("MAX_AVERAGE_BLEND", blend_factor=0.25), 0.75 * largest + 0.25 * average)
    sheet.expect(
        pool("AVERAGE", average_count_excludes_padding=False, padding_mode=trt.PaddingMode.EXPLICIT_ROUND_UP),
        reference("AveragePool", x, count_include_pad=1, ceil_mode=1, **geometry),
    )
    plain = sheet.network.add_pooling_nd(image, trt.PoolingType.MAX, (2, 2))
    sheet.expect(plain, reference("MaxPool", x, kernel_shape=[2, 2]))
    sheet.expect(
        sheet.network.add_lrn(image, 3, 0.5, 0.7, 2), reference("LRN", x, size=3, alpha=0.5, beta=0.7, bias=2.0)
    )
    sheet.check()


def test_activations(sheet):
    x, a, b = sheet.random(1, 16) * 2, 0.3, 1.5
    formulas = {
        "RELU": np.maximum(x, 0),
        "SIGMOID": 1 / (1 + np.exp(-x)),
        "TANH": np.tanh(x),
        "LEAKY_RELU": np.where(x < 0, a * x, x),
        "ELU": np.where(x < 0, a * np.expm1(x), x),
        "SELU": b * np.where(x < 0, a * np.expm1(x), x),
        "SOFTSIGN": x / (1 + abs(x)),
        "SOFTPLUS": a * np.log1p(np.exp(b * x)),
        "CLIP": np.clip(x, a, b),
        "HARD_SIGMOID": np.clip(a * x + b, 0, 1),
        "SCALED_TANH": a * np.tanh(b * x),
        "THRESHOLDED_RELU": np.where(x > a, x, 0),
        "GELU_ERF": x / 2 * (1 + erf(x / math.sqrt(2))),
        "GELU_TANH": reference("Gelu", x, approximate="tanh"),
    }
    data, slopes = sheet.input(x), sheet.random(1, 16)
    pairs = [
        (configured(sheet.network.add_activation(data, kind), alpha=a, beta=b), formulas[kind.name])
        for kind in trt.ActivationType
    ]
    pairs.append((sheet.network.add_parametric_relu(data, sheet.constant(slopes)), np.where(x < 0, slopes * x, x)))
    expect_stacked(sheet, pairs)
    sheet.check()


def test_unary_operations(sheet):
    x = np.array([[0.1, 0.5, 0.9, -0.3, 1.5, 2.5, -2.5]], np.float32)
    odd = np.array([0, np.inf, -np.inf, np.nan], np.float32)
    special = {"RECIP": np.reciprocal, "NEG": np.negative, "ERF": erf}
    data, numeric = sheet.input(x), [op for op in trt.UnaryOperation if op.name not in ("NOT", "ISINF", "ISNAN")]

    def formula(name):
        return special.get(name) or getattr(np, name.lower(), None) or getattr(np, "arc" + name[1:].lower())

    with np.errstate(invalid="ignore"):
        expect_stacked(sheet, [(sheet.network.add_unary(data, op), formula(op.name)(x)) for op in numeric])
    data = sheet.input(odd)
    infinite = sheet.network.add_unary(data, trt.UnaryOperation.ISINF)
    sheet.expect(sheet.network.add_unary(infinite.get_output(0), trt.UnaryOperation.NOT), ~np.isinf(odd))
    sheet.expect(sheet.network.add_unary(data, trt.UnaryOperation.ISNAN), np.isnan(odd))
    sheet.check()


def test_elementwise_operations(sheet):
    def check(left, right, **formulas):
        operands = sheet.input(left), sheet.input(right)
        add = sheet.network.add_elementwise
        expect_stacked(
            sheet,
            [(add(*operands, trt.ElementWiseOperation[name]), rule(left, right)) for name, rule in formulas.items()],
        )

    x, y = abs(sheet.random(3, 1)), sheet.random(1, 4)
    check(x, y, SUM=np.add, PROD=np.multiply, MAX=np.maximum, MIN=np.minimum, SUB=np.subtract, POW=np.power)
    check(x, y, DIV=np.divide, FLOOR_DIV=np.floor_divide)
    i, j = np.int32([[7], [-7], [6], [0], [2]]), np.int32([[2, -2, 3]])
    check(i, j, DIV=lambda i, j: np.trunc(i / j).astype(np.int32), FLOOR_DIV=np.floor_divide)
    check(i, j, EQUAL=np.equal, GREATER=np.greater, LESS=np.less)
    check(i > 0, j > 0, AND=np.logical_and, OR=np.logical_or, XOR=np.logical_xor)
    chosen = sheet.network.add_select(sheet.input(x > 0.3), sheet.input(x), sheet.constant(y))
    sheet.expect(chosen, np.where(x > 0.3, x, y))
    sheet.check()


def test_scales(sheet):
    x = abs(sheet.random(2, 3, 4, 5))
    data, network = sheet.input(x), sheet.network
    shift, scale, power = abs(sheet.random(3, 3, 1, 1))
    sheet.expect(network.add_scale(data, trt.ScaleMode.CHANNEL, shift, scale, power), (x * scale + shift) ** power)
    sheet.expect(network.add_scale(data, trt.ScaleMode.UNIFORM, scale=np.float32([2]), power=trt.Weights()), 2 * x)
    each, row = sheet.random(3, 4, 5), sheet.random(5)
    sheet.expect(network.add_scale(data, trt.ScaleMode.ELEMENTWISE, shift=each), x + each)
    sheet.expect(network.add_scale_nd(data, trt.ScaleMode.CHANNEL, None, row, None, 3), x * row)
    sheet.check()


def test_matmuls(sheet):
    a, b, v = sheet.random(2, 3, 4), sheet.random(1, 5, 4), sheet.random(2, 4)
    left, right, vectors = sheet.input(a), sheet.constant(b), sheet.input(v)
    none, transpose, vector = trt.MatrixOperation
    multiply = sheet.network.add_matrix_multiply
    sheet.expect(multiply(left, none, right, transpose), a @ b.swapaxes(1, 2))
    sheet.expect(multiply(left, transpose, left, none), a.swapaxes(1, 2) @ a)
    sheet.expect(multiply(left, none, vectors, vector), np.einsum("bij,bj->bi", a, v))
    sheet.expect(multiply(vectors, vector, vectors, vector), (v * v).sum(1))
    sheet.expect(sheet.network.add_einsum([left, vectors], "bij,cj->ic"), np.einsum("bij,cj->ic", a, v))
    sheet.check()


def test_reductions(sheet):
    x = sheet.random(2, 4, 3, 5)
    data, network = sheet.input(x), sheet.network
    formulas = zip(list(trt.ReduceOperation)[:-1], (np.sum, np.prod, np.max, np.min, np.mean), strict=True)
    expect_stacked(sheet, [(network.add_reduce(data, op, 0b1010, False), rule(x, (1, 3))) for op, rule in formulas])
    sheet.expect(network.add_reduce(data, trt.ReduceOperation.SUM, 1, True), x.sum(0, keepdims=True))
    sheet.expect(network.add_softmax(data), reference("Softmax", x, axis=1))
    sheet.expect(configured(network.add_softmax(data), axes=8), reference("Softmax", x, axis=3))
    running = network.add_cumulative(data, sheet.integers(3), trt.CumulativeOperation.SUM, True, True)
    sheet.expect(running, reference("CumSum", x, np.int32(3), exclusive=1, reverse=1))
    best = network.add_topk(data, trt.TopKOperation.MAX, 2, 2)
    sheet.expect(best, -np.sort(-x, 1)[:, :2])
    sheet.expect(best.get_output(1), np.argsort(-x, 1)[:, :2].astype(np.int32))
    least = wired(
        network.add_topk(data, trt.TopKOperation.MIN, 0, 8), {1: sheet.shape_input(np.int32(3), [1], [2], [4])}
    )
    sheet.expect(least, np.sort(x, 3)[..., :3], (2, 4, 3, -1))
    rows, bounds = sheet.random(1, 3, 5), np.int32([[[5], [2], [1]]])
    weights = np.exp(rows) * (np.arange(5) < bounds)
    ragged = network.add_ragged_softmax(sheet.input(rows), sheet.input(bounds))
    sheet.expect(ragged, weights / weights.sum(2, keepdims=True))
    sheet.check()


def test_normalisation(sheet):
    x = sheet.random(2, 4, 6)
    data = sheet.input(x)

    def normalise(scale, bias, axes, **attributes):
        layer = sheet.network.add_normalization(data, sheet.constant(scale), sheet.constant(bias), axes)
        return configured(layer, **attributes)

    scale, bias = sheet.random(2, 1, 1, 6)
    expected = reference("LayerNormalization", x, scale.ravel(), bias.ravel(), epsilon=0.1)
    sheet.expect(normalise(scale, bias, 4, epsilon=0.1), expected)
    scale, bias = sheet.random(2, 1, 2, 1)
    expected = reference("InstanceNormalization", x.reshape(2, 2, 12), scale.ravel(), bias.ravel()).reshape(x.shape)
    sheet.expect(normalise(scale, bias, 4, num_groups=2), expected)
    sheet.check()


def test_views(sheet):
    x = sheet.random(2, 3, 4, 5)
    data, network = sheet.input(x), sheet.network
    shuffle = configured(
        network.add_shuffle(data),
        first_transpose=trt.Permutation([1, 0, 3, 2]),
        reshape_dims=(0, -1, 4),
        second_transpose=(2, 0, 1),
    )
    sheet.expect(shuffle, x.transpose(1, 0, 3, 2).reshape(3, -1, 4).transpose(2, 0, 1))
    sheet.expect(configured(network.add_shuffle(sheet.input(x[0, 0, 0, :1])), reshape_dims=()), x[0, 0, 0, 0])
    sheet.expect(network.add_concatenation([data, sheet.constant(x[:, :1])]), np.concatenate([x, x[:, :1]], 1))
    sheet.expect(network.add_padding_nd(data, (1, -1), (0, 2)), np.pad(x[..., 1:], [(0, 0), (0, 0), (1, 0), (0, 2)]))
    longer = network.add_unsqueeze(data, sheet.integers([0, -1])).get_output(0)
    sheet.expect(network.add_squeeze(longer, sheet.integers([0])), x[..., None])
    sheet.expect(network.add_cast(data, trt.int32), x.astype(np.int32))
    sheet.expect(network.add_identity(data), x)
    sheet.expect(network.add_shape(data), np.int64(x.shape))
    sheet.check()


def test_slices(sheet):
    x = sheet.random(3, 5)
    data, network = sheet.input(x), sheet.network
    sheet.expect(network.add_slice(data, (1, 4), (2, 3), (1, -2)), x[1:, ::-2])
    sheet.expect(network.add_slice(data, (2, 0), (4, 5), (0, 1)), x[[2] * 4])
    sheet.expect(configured(network.add_slice(data, [1], [2], [2]), axes=[-1]), x[:, 1:4:2])

    def beyond(mode):
        return configured(network.add_slice(data, (-1, -2), (6, 5), (1, 2)), mode=trt.SampleMode[mode])

    def padded(mode, **options):
        return np.pad(x, [(1, 2), (2, 2)], mode, **options)[:, ::2]

    modes = {"WRAP": "wrap", "CLAMP": "edge", "REFLECT": "reflect", "FILL": "constant"}
    pairs = [(beyond(mode), padded(name)) for mode, name in modes.items()]
    for fill in (sheet.constant(7, np.float32), sheet.input(np.float32(7))):
        pairs.append((wired(beyond("FILL"), {4: fill}), padded("constant", constant_values=7)))
    expect_stacked(sheet, pairs)
    start = sheet.shape_input(np.int32([1, 2]), [0, 0], [0, 1], [1, 3])
    size = sheet.shape_input(np.int64([2, 3]), [1, 1], [2, 2], [3, 5])
    sheet.expect(wired(network.add_slice(data, (), (), (1, 1)), {1: start, 2: size}), x[1:, 2:], (-1, -1))
    found = network.add_reduce(sheet.input(np.ones((1, 70), np.int32)), trt.ReduceOperation.MAX, 2, False).get_output(0)
    moved = wired(network.add_slice(data, [0], [2], [1]), {1: found, 5: sheet.integers([1])})
    sheet.expect(moved, x[:, 1:3])
    sheet.check()


@pytest.mark.parametrize(
    ("mode", "coordinates", "attributes", "equivalent"),
    [
        ("NEAREST", "ASYMMETRIC", {}, {"nearest_mode": "floor"}),
        (
            "NEAREST",
            "HALF_PIXEL",
            {"nearest_rounding": trt.ResizeRoundMode.HALF_UP},
            {"nearest_mode": "round_prefer_ceil"},
        ),
        ("LINEAR", "ALIGN_CORNERS", {}, {}),
        (
            "CUBIC",
            "HALF_PIXEL",
            {"cubic_coeff": -0.5, "exclude_outside": 1},
            {"cubic_coeff_a": -0.5, "exclude_outside": 1},
        ),
        (
            "LINEAR",
            "HALF_PIXEL",
            {"selector_for_single_pixel": trt.ResizeSelector.UPPER, "shape": (1, 2, 1, 9)},
            {"coordinate_transformation_mode": "pytorch_half_pixel"},
        ),
    ],
)
def test_resizing(sheet, mode, coordinates, attributes, equivalent):
    x = sheet.random(1, 2, 4, 6)
    layer = configured(
        sheet.network.add_resize(sheet.input(x)),
        scales=[1, 1, 2, 1.5],
        resize_mode=trt.InterpolationMode[mode],
        coordinate_transformation=trt.ResizeCoordinateTransformation[coordinates],
        **attributes,
    )
    options = {"mode": mode.lower(), "coordinate_transformation_mode": coordinates.lower(), **equivalent}
    sheet.expect(layer, reference("Resize", x, None, None, np.int64(attributes.get("shape", (1, 2, 8, 9))), **options))
    sheet.check()


def test_grid_sample(sheet):
    x, grid = sheet.random(1, 2, 4, 5), sheet.random(1, 3, 3, 2)
    operands = sheet.input(x), sheet.input(grid)
    sheet.expect(sheet.network.add_grid_sample(*operands), reference("GridSample", x, grid))
    layer = configured(
        sheet.network.add_grid_sample(*operands),
        interpolation_mode=trt.InterpolationMode.NEAREST,
        align_corners=True,
        sample_mode=trt.SampleMode.CLAMP,
    )
    sheet.expect(layer, reference("GridSample", x, grid, mode="nearest", align_corners=1, padding_mode="border"))
    sheet.check()


def test_gathers_and_scatters(sheet):
    x, picks, pairs = sheet.random(2, 3, 4), np.int32([[3, -1], [0, 2]]), np.int64([[1, 2], [0, 0]])
    each = np.int32([[[2, 0, 1, 1]], [[0, 0, 2, 1]]])
    data, network = sheet.input(x), sheet.network
    sheet.expect(network.add_gather(data, sheet.input(picks), 2), x[:, :, picks])
    shared = configured(network.add_gather(data, sheet.input(picks), 2), num_elementwise_dims=1)
    sheet.expect(shared, np.stack([x[row][:, picks[row]] for row in range(2)]))
    elements = configured(network.add_gather_v2(data, sheet.input(each), trt.GatherMode.ELEMENT), axis=1)
    sheet.expect(elements, np.take_along_axis(x, each, 1))
    sheet.expect(network.add_gather_v2(data, sheet.input(pairs), trt.GatherMode.ND), x[[1, 0], [2, 0]])
    updates = sheet.random(2, 1, 4)
    scatter = network.add_scatter(data, sheet.input(each), sheet.input(updates), trt.ScatterMode.ELEMENT)
    sheet.expect(configured(scatter, axis=1), reference("ScatterElements", x, each, updates, axis=1))
    scatter = network.add_scatter(data, sheet.input(pairs), sheet.input(updates[:, 0]), trt.ScatterMode.ND)
    sheet.expect(scatter, reference("ScatterND", x, pairs, updates[:, 0]))
    hot = network.add_one_hot(sheet.input(picks), sheet.constant([-1, 5], np.float32), sheet.integers(4), 1)
    sheet.expect(hot, np.moveaxis(np.eye(4, dtype=np.float32)[picks], 2, 1) * 6 - 1)
    lengths = np.int32([2, 1, 2])
    reversal = network.add_reverse_sequence(data, sheet.input(lengths))
    sheet.expect(reversal, reference("ReverseSequence", x, lengths.astype(np.int64)))
    sheet.check()


def test_fills(sheet):
    network, linspace = sheet.network, trt.FillOperation.LINSPACE
    sheet.expect(
        configured(network.add_fill([4], linspace, trt.float32), alpha=1.5, beta=-2),
        np.float32([1.5, -0.5, -2.5, -4.5]),
    )
    large = configured(network.add_fill([2], linspace, trt.int64), alpha=2**40 + 1, beta=1)
    sheet.expect(large, np.int64([2**40 + 1, 2**40 + 2]))
    assert large.is_alpha_beta_int64()
    shape = network.add_shape(sheet.input(sheet.random(2, 3), [0])).get_output(0)
    grid = wired(network.add_fill((), linspace), {0: shape, 1: sheet.integers(5), 2: sheet.integers([10, 1])})
    sheet.expect(grid, np.int32([[5, 6, 7], [15, 16, 17]]), (-1, 3))
    for op in (trt.FillOperation.RANDOM_UNIFORM, trt.FillOperation.RANDOM_NORMAL):
        drawn = configured(network.add_fill([20000], op, trt.float32), alpha=2, beta=5).get_output(0)
        drawn.name = op.name
        network.mark_output(drawn)
    results = support.execute(sheet.check(), sheet.feeds)
    uniform, normal = results["RANDOM_UNIFORM"], results["RANDOM_NORMAL"]
    np.testing.assert_allclose([uniform.min(), uniform.mean(), uniform.max()], [2, 3.5, 5], atol=0.05)
    np.testing.assert_allclose([normal.mean(), normal.std()], [2, 5], atol=0.25)


def test_quantising(sheet):
    x, scales = np.float32([[0.25, 0.75, -100, 1], [1, 2, 3, 400]]), np.float32([0.5, 2])
    data, network = sheet.input(x), sheet.network
    rounded = np.clip(np.rint(x / scales[:, None]), -128, 127)
    quantised = configured(network.add_quantize(data, sheet.constant(scales)), axis=0)
    wired(quantised, {2: sheet.constant([0, 0], np.float32)})
    sheet.expect(quantised, rounded.astype(np.int8))
    real = network.add_dequantize(quantised.get_output(0), sheet.constant(scales), trt.float16)
    sheet.expect(configured(real, axis=0), (rounded * scales[:, None]).astype(np.float16))
    scale = sheet.constant(0.5, np.float32)
    narrow = network.add_quantize(data, scale, trt.fp8).get_output(0)
    assert narrow.dtype == trt.fp8
    sheet.expect(network.add_dequantize(narrow, scale), np.float32([[0.25, 0.75, -96, 1], [1, 2, 3, 224]]))
    blocks, stored = np.float32([[1, 2], [3, 4]]), np.arange(8, dtype=np.int8).reshape(2, 4)
    sheet.expect(network.add_dequantize(sheet.input(stored), sheet.constant(blocks)), stored * blocks.repeat(2, 1))
    sheet.check()


def test_non_zero(sheet):
    x = sheet.random(3, 4) > 0
    found = sheet.network.add_non_zero(sheet.input(x, [0]))
    sheet.expect(found, np.int32(np.nonzero(x)), (2, -1))
    sheet.expect(sheet.network.add_shape(found.get_output(0)), np.int64([2, x.sum()]))
    sheet.check()


@pytest.mark.parametrize(("has_own_boxes", "limit"), [(False, 5000), (True, 9)])
def test_nms(sheet, has_own_boxes, limit):
    images, count, classes = 2, 12, 2
    corners, scores = abs(sheet.random(images, count, classes, 2)), sheet.random(images, count, classes)
    boxes = np.concatenate([corners, corners + 1.5], -1)
    if not has_own_boxes:
        boxes[:, :, 1] = boxes[:, :, 0]
    rows = []
    for image, label in np.ndindex(images, classes):
        floor = np.sort(scores[image], None)[-limit:][0]
        own = np.where(scores[image, :, label] >= floor, scores[image, :, label], -9)[None, None]
        limits = np.int64([3]), np.float32([0.4]), np.float32([-0.5])
        rows += [
            (image, label, box)
            for *_, box in reference("NonMaxSuppression", boxes[None, image, :, label], own, *limits)
        ]
    rows.sort(key=lambda row: (row[0], -scores[row[0], row[2], row[1]]))
    given = sheet.input(boxes if has_own_boxes else boxes[:, :, 0])
    layer = configured(sheet.network.add_nms(given, sheet.input(scores), sheet.integers(3)), topk_box_limit=limit)
    wired(layer, {3: sheet.constant(0.4, np.float32), 4: sheet.constant(-0.5, np.float32)})
    layer.bounding_box_format = (
        trt.BoundingBoxFormat.CENTER_SIZES if has_own_boxes else trt.BoundingBoxFormat.CORNER_PAIRS
    )
    if has_own_boxes:
        sheet.feeds[given.name] = np.concatenate([corners + 0.75, np.full_like(corners, 1.5)], -1)
    sheet.expect(layer, np.int32(rows), (-1, 3))
    sheet.expect(layer.get_output(1), np.int32(len(rows)))
    sheet.check()
