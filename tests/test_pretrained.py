"""The pretrained ResNet-50 from the model hub. `benchmarks/accuracy.py` covers models that have to be supplied."""

import functools
import types

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from examples import resnet50, shapes
from tests.cpp.support import check_identical
from tests.support import targets
from tests.support.onnx_models import reference, relative_error
from tests.test_docs import blocks

pytestmark = pytest.mark.usefixtures("lasting_compilers")


@pytest.fixture(scope="module")
def model():
    try:
        return resnet50.to_onnx(resnet50.fetch_weights())
    except resnet50.HubUnavailableError as error:
        pytest.skip(str(error))


@pytest.mark.models
@pytest.mark.parametrize(
    ("device", "precision", "tolerance"),
    [("cpu", "fp32", 1e-4), pytest.param("cuda", "fp16", 1e-2, marks=pytest.mark.gpu)],
)
def test_resnet50(model, device, precision, tolerance, tmp_path):
    profile = {"pixel_values": [(batch, 3, 224, 224) for batch in (1, 1, 3)]}
    engine = tk.build(model, device=device, precision=precision, shapes=profile, optimization_level=1)
    report = engine.inspect()
    assert len(report["kernels"]) == 57, "53 convolutions, 2 pools, the classifier, and the input's conversion"
    assert {layer for kernel in report["kernels"] for layer in kernel["layers"]} == {
        node.name for node in model.graph.node
    }
    assert report["memory"]["arena_bytes"] <= 1.25 * report["memory"]["peak_live_bytes"]
    right_answers = reference(model)
    for batch in (1, 3):
        inputs = {"pixel_values": np.random.default_rng(batch).standard_normal((batch, 3, 224, 224), np.float32)}
        assert relative_error(engine.run(inputs)["logits"], right_answers(inputs)["logits"]) <= tolerance
    check_identical(engine, [inputs], tmp_path)


def test_the_bundled_model_names_shapes(target):
    images, labels = shapes.draw_batch(6, np.random.default_rng(1))
    (name,) = (tensor.name for tensor in onnx.load(shapes.MODEL_PATH).graph.input)
    engine = targets.build_on(target, shapes.MODEL_PATH, shapes={name: images.shape})
    (scores,) = engine.run({name: images}).values()
    assert scores.argmax(1).tolist() == labels.tolist()


@pytest.mark.models
def test_the_manuals_model_from_the_hub():
    (code,) = (own for own in blocks("pytorch.md", "python") if "from_pretrained" in own)
    names = {"tk": types.SimpleNamespace(build=functools.partial(targets.build_on, "cpu"))}
    try:
        exec(code, names)
    except OSError as error:
        pytest.skip(f"the hub can't be reached: {error}")
    wanted = names["AutoModel"].from_pretrained(names["name"])(**names["inputs"]).last_hidden_state
    assert relative_error(names["embeddings"], wanted.detach().numpy()) < 1e-5
