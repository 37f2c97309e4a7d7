"""Opsets below 7, experimental operators and TensorRT's FP8 pair: as ONNX, and through TensorRT's parser."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import tensorkiln as tk
from tests.support.lowered import assert_lowers_to, graph_of
from tests.support.onnx_models import Net, reference

BATCH = ("batch", 1, 2, 3)
F32 = np.float32
IN_PLACE = {"consumed_inputs": [0]}


def check(net, output, right):
    """onnxruntime lacks most of the old forms, so `right` is NumPy, over the inputs in order."""
    assert_lowers_to(net, net.model(output), lambda inputs: {output: right(*inputs.values())})


@pytest.mark.parametrize(("op_type", "function"), [("Add", np.add), ("Div", np.divide), ("Less", np.less)])
@pytest.mark.parametrize("opset", [1, 6])
@pytest.mark.parametrize(
    ("shape", "axis", "aligned"), [((3,), 1, (3, 1, 1)), ((3, 3), 1, (3, 3, 1)), ((3,), None, (3,)), ((), 2, ())]
)
def test_broadcasting_from_an_axis(op_type, function, opset, shape, axis, aligned):
    net = Net(opset)
    output = getattr(net, op_type)(net.input(BATCH, 3, 3, 3), net.input(*shape), broadcast=1, axis=axis)
    check(net, output, lambda left, right: function(left, right.reshape(aligned)))


SLOPES, MATRIX = F32([0.1, 0.2, 0.3]), np.arange(54, dtype=F32).reshape(2, 27)
FORMS = {
    "Relu": (lambda net, x: net.Relu(x, **IN_PLACE), lambda x: x.clip(0)),
    "Clip": (lambda net, x: net.Clip(x, min=0.0, max=0.5, **IN_PLACE), lambda x: x.clip(0, 0.5)),
    "Sum": (lambda net, x: net.Sum(x, x, x, **IN_PLACE), lambda x: 3 * x),
    "PRelu": (lambda net, x: net.PRelu(x, SLOPES), lambda x: np.where(x < 0, x * SLOPES[:, None, None], x)),
    "Dropout": (lambda net, x: net.Dropout(x, is_test=1, ratio=0.5), lambda x: x),
    "Reshape": (lambda net, x: net.Reshape(x, shape=[0, -1]), lambda x: x.reshape(len(x), -1)),
    "Cast": (lambda net, x: net.Cast(x, to="INT32"), lambda x: x.astype(np.int32)),
    "Concat": (lambda net, x: net.Concat(x, x), lambda x: np.concatenate([x, x], 1)),
    "Pad": (
        lambda net, x: net.Pad(x, paddings=[0, 0, 1, 0, 0, 0, 0, 2]),
        lambda x: np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 2)]),
    ),
    "Tile": (lambda net, x: net.Tile(x, 2.0, 1.0), lambda x: np.tile(x, (1, 2, 1, 1))),
    "Upsample": (
        lambda net, x: net.Upsample(x, height_scale=2.0, width_scale=3.0),
        lambda x: x.repeat(2, 2).repeat(3, 3),
    ),
    "GlobalLpPool": (lambda net, x: net.GlobalLpPool(x, p=1.0), lambda x: abs(x).sum((2, 3), keepdims=True)),
    "Gemm": (
        lambda net, x: net.Gemm(x, MATRIX, SLOPES[:2], broadcast=1, transB=1),
        lambda x: x.reshape(len(x), -1) @ MATRIX.T + SLOPES[:2],
    ),
    "BatchNormalization": (
        lambda net, x: net.BatchNormalization(x, *[SLOPES] * 4, is_test=1, epsilon=0.0, consumed_inputs=[0] * 5),
        lambda x: (x - SLOPES[:, None, None]) * np.sqrt(SLOPES[:, None, None]) + SLOPES[:, None, None],
    ),
}


@pytest.mark.parametrize("op_type", FORMS)
def test_the_forms_of_opset_1(op_type):
    net, (node, right) = Net(opset=1), FORMS[op_type]
    check(net, node(net, net.input(BATCH, 3, 3, 3)), right)


def test_experimental_operators():
    net = Net(opset=8)
    x = net.input(BATCH, 3, 5, 6)
    model = net.model(
        net.ImageScaler(x, scale=0.5, bias=[1.0, 2.0, 3.0]),
        *(getattr(net, name)(x, alpha=0.3, beta=2.0) for name in ("Affine", "ScaledTanh", "ParametricSoftplus")),
        net.Crop(x, border=[1, 2, 0, 1]),
        net.Crop(x, border=[1, 2, 0, 0], scale=[2, 3]),
        net.DynamicSlice(x, [1], [-1], [3]),
        *(
            net.MeanVarianceNormalization(x, across_channels=across, normalize_variance=scaled)
            for across in (0, 1)
            for scaled in (0, 1)
        ),
    )
    assert_lowers_to(net, model, reference(model))


def test_a_mean_variance_normalisation_adds_epsilon_to_the_deviation():
    net = Net(opset=29)
    output = net.MeanVarianceNormalization(net.input(BATCH, 5), axes=[1], epsilon=0.5)
    check(net, output, lambda x: (x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + F32(0.5)))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int64, np.float16])
@pytest.mark.parametrize(("lambd", "bias"), [(1.5, 1.0), (2.0, 1.5)])
def test_shrink(dtype, lambd, bias):
    net = Net(opset=9)
    model = net.model(net.Shrink(net.input(BATCH, 40, dtype=dtype), lambd=lambd, bias=bias))
    assert_lowers_to(net, model, reference(model))


@pytest.mark.parametrize("scale", [F32(0.01), F32([0.01]), np.float16(0.01)])
def test_tensorrts_fp8_pair(scale):
    """Its exporters declare the quantised tensor as uint8."""
    net, plain = Net(opset=17), Net(opset=19)
    steps = net.TRT_FP8QuantizeLinear(net.input(BATCH, 9, dtype=scale.dtype), scale, domain="trt")
    model = net.model(net.TRT_FP8DequantizeLinear(steps, scale, domain="trt", name="y"))
    model.graph.value_info.append(helper.make_tensor_value_info(steps, TensorProto.UINT8, None))
    zero = plain.Cast(np.zeros_like(scale), to=TensorProto.FLOAT8E4M3FN)
    steps = plain.QuantizeLinear(plain.input(BATCH, 9, dtype=scale.dtype), scale, zero)
    standard = plain.model(plain.DequantizeLinear(steps, scale, zero, name="y"))
    for own in (model, standard):
        assert_lowers_to(net, own, reference(standard))


@pytest.mark.parametrize(
    ("opset", "node", "message"),
    [
        (6, lambda net, x: net.Dropout(x, is_test=0), "training mode"),
        (7, lambda net, x: net.Add(x, x, broadcast=1), "'broadcast' is not supported"),
        (6, lambda net, x: net.Relu(x, **IN_PLACE), "'consumed_inputs' is not supported"),
        (1, lambda net, x: net.Cast(x, to="REAL"), "'REAL' is not supported"),
        (8, lambda net, x: net.Crop(x, border=[2, 0, 2, 0]), "needs 4 of 3 pixels"),
        (8, lambda net, x: net.ImageScaler(x, bias=[1.0, 2.0]), "ImageScaler"),
        (19, lambda net, x: net.Cast(x, to=TensorProto.FLOAT8E4M3FN), "Use QuantizeLinear"),
    ],
)
def test_refusals(opset, node, message):
    net = Net(opset)
    with pytest.raises(tk.ModelError, match=message):
        graph_of(net.model(node(net, net.input(1, 3, 3, 3))), net.profile)
