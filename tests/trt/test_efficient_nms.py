"""The built-in plugins, made by their creators, against NumPy and onnxruntime."""

import numpy as np
import pytest

import tensorkiln.trt as trt
from tensorkiln import trt8
from tests.support.onnx_models import Net, reference
from tests.trt import support


def create(name, log=None, **settings):
    trt.init_libnvinfer_plugins(log, "")
    arrays = {key: np.asarray(value) for key, value in settings.items()}
    kinds = {"f": trt.PluginFieldType.FLOAT32, "i": trt.PluginFieldType.INT32}
    fields = [trt.PluginField(key, array, kinds[array.dtype.kind]) for key, array in arrays.items()]
    return (
        trt.get_plugin_registry()
        .get_plugin_creator(name, "1", "")
        .create_plugin("mine", trt.PluginFieldCollection(fields))
    )


def run(plugin, *arrays, api=trt):
    """Version 8 has an implicit batch."""
    _, network, _ = support.start(api)
    inputs = {
        f"x{at}": array.astype(np.float32 if array.dtype.kind == "f" else np.int32) for at, array in enumerate(arrays)
    }
    types = {"f": trt.float32, "i": trt.int32}
    layer = network.add_plugin_v2(
        [
            network.add_input(name, types[array.dtype.kind], array.shape[api is trt8 :])
            for name, array in inputs.items()
        ],
        plugin,
    )
    outputs = [layer.get_output(place) for place in range(layer.num_outputs)]
    for tensor in outputs:
        network.mark_output(tensor)
    engine = support.build(network, api=api, max_batch_size=api is trt8 and len(arrays[0]))
    assert {step.step for step in engine._loaded.programs[0].steps} <= {"launch", "check"}, "the host would wait"
    results = support.execute(engine, inputs)
    return [results[tensor.name] for tensor in outputs]


def overlap(one, other, rim):
    def area(low, high):
        return np.prod(np.maximum(high - low + rim, 0))

    shared = area(np.maximum(one[:2], other[:2]), np.minimum(one[2:], other[2:]))
    return shared / (area(one[:2], one[2:]) + area(other[:2], other[2:]) - shared)


def suppressed(boxes, scores, least_score, most_overlap, *, agnostic=False, each=None, rim=0):
    """Rows of box, score and class for one image, best first. Only `each` of a class take part."""
    candidates = []
    for label in range(scores.shape[1]):
        best = [at for at in np.argsort(-scores[:, label])[:each] if scores[at, label] >= least_score]
        candidates += [np.array([*boxes[at, label % boxes.shape[1]], scores[at, label], label]) for at in best]
    kept = []
    for row in sorted(candidates, key=lambda row: -row[4]):
        if all(overlap(row[:4], other[:4], rim) < most_overlap for other in kept if agnostic or other[5] == row[5]):
            kept.append(row)
    assert 0 < len(kept) < len(candidates)
    return np.array(kept)


def assert_detections(results, wanted, most, filler):
    counts, *columns = results
    assert counts.tolist() == [[min(len(rows), most)] for rows in wanted]
    for image, rows in enumerate(wanted):
        whole = np.concatenate([rows, [filler] * most])[:most]
        np.testing.assert_allclose(np.column_stack([column[image] for column in columns]), whole, atol=1e-5)


def scene(classes_of_boxes):
    """Centres and sizes, the same as corners, and logits, of which the second image has few high ones."""
    rng = np.random.default_rng(0)
    centres, extents = rng.uniform(0, 6, (2, 40, classes_of_boxes, 2)), rng.uniform(2, 5, (2, 40, classes_of_boxes, 2))
    corners = np.concatenate([centres - extents / 2, centres + extents / 2], -1)
    return np.concatenate([centres, extents], -1), corners, rng.standard_normal((2, 40, 3)) - [[[0]], [[1]]]


@pytest.mark.parametrize("api", [trt, trt8])
def test_efficient_nms(api):
    _, corners, scores = scene(1)
    plugin = create(
        "EfficientNMS_TRT", score_threshold=0.1, iou_threshold=0.3, max_output_boxes=16, background_class=-1
    )
    results = run(plugin, corners[:, :, 0], scores, api=api)
    assert [result.dtype for result in results] == [np.int32, np.float32, np.float32, np.int32]
    assert_detections(
        results, [suppressed(*image, 0.1, 0.3) for image in zip(corners, scores, strict=True)], 16, [0] * 6
    )


def test_efficient_nms_with_anchors_and_every_other_field():
    centred, corners, logits = scene(3)
    anchors = np.random.default_rng(1).uniform(1, 2, (1, 40, 1, 4))
    offsets = (centred[..., :2] - anchors[..., :2]) / anchors[..., 2:]
    coded = np.concatenate([offsets, np.log(centred[..., 2:] / anchors[..., 2:])], -1)
    plugin = create(
        "EfficientNMS_TRT", box_coding=1, score_activation=1, class_agnostic=1, background_class=1, iou_threshold=0.3
    )
    creator = trt.get_plugin_registry().get_creator("EfficientNMS_TRT", "1")
    results = run(creator.deserialize_plugin("again", plugin.serialize()), coded, logits, anchors[:, :, 0])
    scores = [1, 0, 1] / (1 + np.exp(-logits))
    wanted = [suppressed(*image, 0.5, 0.3, agnostic=True) for image in zip(corners, scores, strict=True)]
    assert_detections(results, wanted, 100, [0] * 6)


def test_a_field_of_the_wrong_type_is_refused():
    log = support.Log()
    assert create("EfficientNMS_TRT", log, max_output_boxes=1.5) is None
    assert "'max_output_boxes' of EfficientNMS_TRT 'mine' must hold PluginFieldType.INT32" in log.errors


@pytest.mark.parametrize(("name", "normalised"), [("BatchedNMS_TRT", 1), ("BatchedNMSDynamic_TRT", 0)])
def test_batched_nms(name, normalised):
    _, corners, scores = scene(1 if normalised else 3)
    corners /= 6 if normalised else 1
    settings = {"numClasses": 3, "topK": 10, "keepTopK": 10, "scoreThreshold": 0.1, "iouThreshold": 0.2}
    flags = dict.fromkeys(("shareLocation", "isNormalized", "clipBoxes"), normalised)
    results = run(create(name, backgroundLabelId=0, **settings, **flags), corners, scores)
    images = zip(corners, scores * [0, 1, 1], strict=True)
    wanted = [suppressed(*image, 0.1, 0.2, each=10, rim=1 - normalised) for image in images]
    for rows in wanted * normalised:
        rows[:, :4] = rows[:, :4].clip(0, 1)
    assert_detections(results, wanted, 10, [0, 0, 0, 0, 0, -1])


def test_instance_normalisation():
    x, scales, bias = np.random.default_rng(0).standard_normal((2, 3, 4, 5)), [1.0, -2.0, 3.0], [0.5, 0.0, -1.0]
    (got,) = run(create("InstanceNormalization_TRT", epsilon=0.01, scales=scales, bias=bias, relu=1, alpha=0.1), x)
    standard = (x - x.mean((2, 3), keepdims=True)) / np.sqrt(x.var((2, 3), keepdims=True) + 0.01)
    y = standard * np.reshape(scales, (3, 1, 1)) + np.reshape(bias, (3, 1, 1))
    np.testing.assert_allclose(got, np.maximum(y, 0.1 * y), atol=1e-5)


def test_roi_align():
    net, settings = Net(), {"output_height": 2, "output_width": 3, "sampling_ratio": 2, "spatial_scale": 0.5}
    image, regions, owners = net.sample((2, 3, 8, 8)), np.float32([[1, 2, 9, 12], [0, 0, 15, 7]]), np.array([1, 0])
    y = net.RoiAlign(net.input(*image.shape), regions, owners, **settings)
    (got,) = run(create("ROIAlign_TRT", mode=1, coordinate_transformation_mode=1, **settings), image, regions, owners)
    np.testing.assert_allclose(got, reference(net.model(y))({"x0": image})[y], atol=1e-5)
