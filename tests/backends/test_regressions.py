"""The cases in `data/cases`, each of which stands for a kind of fault. Its README gives their format."""

import json

import numpy as np
import onnx
import pytest

from tests.support import targets
from tests.support.paths import ROOT

pytestmark = pytest.mark.usefixtures("lasting_compilers")

FOLDERS = sorted(path.parent for path in (ROOT / "tests" / "data" / "cases").glob("*/case.json"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_case(folder, target):
    case = json.loads((folder / "case.json").read_text())
    shapes = {name: [bounds["min"], bounds["opt"], bounds["max"]] for name, bounds in case["shapes"].items()}
    options = {"precision": case["precision"], "calibration": next(folder.glob("calibration.npz"), None)}
    engine = targets.build_on(target, folder / "model.onnx", shapes=shapes, tf32=case.get("tf32", True), **options)
    if case["precision"] == "int8":
        assert "int8" in targets.gemm_precisions(engine)
    for path in sorted(folder.glob("inputs_*.npz")):
        with np.load(path) as inputs, np.load(folder / path.name.replace("inputs", "outputs")) as wanted:
            got = targets.run_guarded(engine, dict(inputs))
            assert got.keys() == wanted.keys()
            for name, expected in wanted.items():
                if expected.dtype.kind == "f":
                    np.testing.assert_allclose(
                        got[name], expected, case["rtol"], case["atol"], equal_nan=False, strict=True
                    )
                else:
                    np.testing.assert_array_equal(got[name], expected, strict=True)


def test_suppression_looks_at_as_many_candidates_as_tensorrts_plugin():
    """50 objects, each found by 100 of YOLO's 8,400 boxes."""
    boxes, scores = np.zeros((1, 8400, 4), np.float32), np.zeros((1, 8400, 1), np.float32)
    for found in range(50):
        boxes[0, 100 * found :][:100] = [20 * found, 0, 20 * found + 10, 10]
        scores[0, 100 * found :][:100] = 0.95 - 0.01 * found
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        model (float[1, 8400, 4] boxes, float[1, 8400, 1] scores) => (int32[1, 1] count) {
            count, kept, best, labels = EfficientNMS_TRT<
                iou_threshold = 0.5, max_output_boxes = 100, score_threshold = 0.25>(boxes, scores)
        }""")
    assert targets.build_on("cpu", model).run({"boxes": boxes, "scores": scores})["count"].item() == 50
