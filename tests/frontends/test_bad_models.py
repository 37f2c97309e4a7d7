"""Models and build options that can't work get one error that names the cause and the way out."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tensorkiln as tk
from tests.support.onnx_models import Net, assert_matches, reference, small_network

pytestmark = pytest.mark.usefixtures("lasting_compilers")

MODEL = small_network()[1]
BYTES = MODEL.SerializeToString()
SHAPES = {"image": (1, 3, 12, 12)}


def refusal(kind, model, **options):
    with pytest.raises(kind) as caught:
        tk.build(model, **{"device": "cpu", "optimization_level": 0} | options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "no such file"),
        (b"", "is empty"),
        (BYTES[: len(BYTES) // 2], "cut short"),
        (BYTES[:2], "cut short"),
        (b"hello, world\n", "is not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html>", "web page"),
        (b"PK\x03\x04" + bytes(40), "ZIP archive"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_file_that_is_no_model(contents, cause, tmp_path):
    path = tmp_path / "model.onnx"
    if contents is not None:
        path.write_bytes(contents)
    message = refusal(tk.ModelError, path)
    assert cause in message
    assert str(path) in message


def test_every_cut_of_a_model_is_refused():
    for length in [*range(1, len(BYTES), 97), *range(len(BYTES) - 40, len(BYTES))]:
        assert refusal(tk.ModelError, BYTES[:length], shapes=SHAPES)


def test_a_folder_or_an_object_is_no_model(tmp_path):
    assert "is a directory" in refusal(tk.ModelError, tmp_path)
    assert "not dict" in refusal(tk.ModelError, {})


def test_unsupported_nodes_are_all_listed_by_name():
    net = Net()
    x = net.input(3, 3)
    net.Det(x, name="unused")
    x = net.Frobnicate(net.Frobnicate(x, name="first"), name="second")
    x = net.Cast(net.Relu(net.Relu(x, name="odd", colour=1), name="custom", domain="my.ops"), to=1.5, name="typed")
    message = refusal(tk.ModelError, net.model(net.Conv(x, name="short")))
    assert message.splitlines()[1:-1] == [
        "  2 x Frobnicate: the operator is not supported ('first', 'second')",
        "  1 x Relu: attribute 'colour' is not supported ('odd')",
        "  1 x my.ops::Relu: the operator is not supported ('custom')",
        "  1 x Cast: attribute 'to' must be of type INT ('typed')",
        "  1 x Conv: input 1 is missing ('short')",
    ]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda net, x: net.conv(x, 4, 8, 3, 3, name="bad"), "has 3 channels, but the weights expect 4"),
        (lambda net, x: net.conv(x, 3, 8, 9, 9, name="bad"), "a window of 9 does not fit"),
        (lambda net, x: net.conv(x, 3, 8, 3, 3, strides=[0, 1], name="bad"), "must be at least 1"),
        (lambda net, x: net.conv(x, 3, 8, 3, 3, pads=[1], name="bad"), "pads has 1 entries"),
        (lambda net, x: net.conv(x, 3, 8, 3, 3, auto_pad="SAME", name="bad"), "auto_pad 'SAME' is not one of"),
        (lambda net, x: net.Add(x, net.weights(7), name="bad"), "sizes 8 and 7 in dimension 3"),
        (lambda net, x: net.Add(x, 1, name="bad"), "must have one type"),
        (lambda net, x: net.Reshape(x, [5, -1], name="bad"), "can't make 190 elements out of 192"),
        (
            lambda net, x: net.Reshape(x, net.input(2, dtype=np.int64), name="bad"),
            "depends on data, and nothing bounds it",
        ),
        (lambda net, x: net.Gather(x, [9], axis=2, name="bad"), "need a size of 10"),
        (lambda net, x: net.Split(x, num_outputs=3, axis=1, outputs=2, name="bad")[0], "3 parts, but has 2 outputs"),
        (
            lambda net, x: net.Gemm(net.input(1, 2), net.weights(2, 2), net.weights(3, 2), name="bad"),
            "addend is larger",
        ),
        (lambda net, x: net.Range(0.0, 1.0, np.nan, name="bad"), "must be finite"),
        (lambda net, x: net.Softmax(x, axis=4, name="bad"), "axis 4 is out of range"),
        (lambda net, x: net.Det(net.input(3, 3, dtype=np.uint8), name="bad"), "a number that its types can't hold"),
        (
            lambda net, x: net.NonMaxSuppression(
                net.input(1, 9, 4), net.input(1, 1, 9, dtype=np.int32), [2], name="bad"
            ),
            "a number that its types can't hold",
        ),
    ],
)
def test_a_layer_that_does_not_fit_is_named(make, cause):
    net = Net()
    message = refusal(tk.ModelError, net.model(make(net, net.input(1, 3, 8, 8))))
    assert message.startswith("Layer 'bad' (")
    assert cause in message


def test_layers_that_cannot_be_lowered_are_listed_together():
    net = Net()
    x = net.input(4, dtype=np.int32)
    message = refusal(tk.ModelError, net.model(net.Neg(net.Exp(x, name="first")), net.Reshape(x, [3], name="second")))
    assert [line.split("'")[1] for line in message.splitlines()] == ["first", "second"]


def test_a_name_that_is_not_utf8():
    assert "not UTF-8" in refusal(tk.ModelError, BYTES.replace(b"stem_relu", b"stem\xffrelu"), shapes=SHAPES)


def test_sizes_beyond_64_bits():
    net = Net()
    model = net.model(net.Expand(net.input(1), [2**40, 2**40]))
    assert "the limit is 2^48" in refusal(tk.ModelError, model)


def test_broken_graphs():
    def model(*nodes):
        inputs, outputs = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [2])] for name in "xy")
        graph = helper.make_graph(
            [helper.make_node("Relu", [source], [result]) for source, result in nodes], "g", inputs, outputs
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)])

    assert "'z', an input of layer 'Relu_0', is not produced" in refusal(tk.ModelError, model("zy"))
    assert "has a cycle" in refusal(tk.ModelError, model("zy", "yz"))
    assert "two nodes write" in refusal(tk.ModelError, model("xy", "xy"))
    unsorted = tk.build(model("zy", "xz"), device="cpu", optimization_level=0)
    assert unsorted.run({"x": np.array([-1, 2], np.float32)})["y"].tolist() == [0, 2]


def test_an_opset_from_the_future():
    net = Net(opset=999)
    assert "opset 999, but opsets 1 to" in refusal(tk.ModelError, net.model(net.Relu(net.input(2))))


def test_external_data(tmp_path):
    net, model = small_network()
    inputs = net.feeds()[0]
    wanted = reference(model)(inputs)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    engine = tk.build(tmp_path / "model.onnx", device="cpu", shapes=SHAPES, optimization_level=0)
    assert_matches(engine.run(inputs), wanted, 1e-5)
    assert "give the model's path" in refusal(tk.ModelError, (tmp_path / "model.onnx").read_bytes(), shapes=SHAPES)
    (tmp_path / "weights.bin").write_bytes(b"short")
    assert "'weights.bin' must be whole" in refusal(tk.ModelError, tmp_path / "model.onnx", shapes=SHAPES)
    (tmp_path / "weights.bin").unlink()
    assert refusal(tk.ModelError, tmp_path / "model.onnx", shapes=SHAPES) == (
        "Can't read the model's weights: the data file 'weights.bin' must be whole, and inside the model's folder. "
        "Copy or download it there, under that name."
    )


def test_a_dynamic_dimension_without_a_shape_shows_the_flag():
    message = refusal(tk.BuildError, MODEL)
    assert "'image' [batch, 3, 12, 12]" in message
    assert "--shape image=1x3x12x12\n" in message
    assert "--shape image=1x3x12x12:8x3x12x12:32x3x12x12" in message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shapes": {"picture": (1, 3, 12, 12)}}, "'picture', which is not an input. The model's inputs: 'image'"),
        ({"shapes": {"image": (1, 4, 12, 12)}}, "declares as [batch, 3, 12, 12]"),
        ({"shapes": {"image": (3, 12, 12)}}, "declares as [batch, 3, 12, 12]"),
        ({"shapes": {"image": [(1, 3, 12, 12)] * 2}}, "Give one shape"),
        ({"shapes": {"image": "1x3x12x12"}}, "Give one shape"),
        ({"shapes": {"image": (-1, 3, 12, 12)}}, "must not be negative"),
        ({"shapes": {"image": [(size, 3, 12, 12) for size in (1, 9, 4)]}}, "min, opt, max"),
        ({"shapes": [(1, 3, 12, 12)]}, "must be a dict"),
        ({"precision": "fp64"}, "Choose fp32, fp16, bf16"),
        ({"device": "tpu"}, "'tpu' is not a device"),
        ({"device": "sm_35"}, "sm_35 is not a supported GPU"),
        ({"cache_dir": 3}, "must be a path"),
        ({"workspace": -1}, "number of bytes"),
        ({"optimization_level": 6}, "from 0 to 5"),
    ],
)
def test_wrong_options(options, cause):
    assert cause in refusal(tk.BuildError, MODEL, **{"shapes": SHAPES} | options)
