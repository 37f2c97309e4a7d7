"""The cases in `data/cases`, each of which stands for a kind of fault. Its README gives their format."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support import targets

pytestmark = pytest.mark.usefixtures("lasting_compilers")

FOLDERS = sorted(path.parent for path in (Path(__file__).parent / "data" / "cases").glob("*/case.json"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_case(folder, target):
    case = json.loads((folder / "case.json").read_text())
    shapes = {name: [bounds["min"], bounds["opt"], bounds["max"]] for name, bounds in case["shapes"].items()}
    options = {"precision": case["precision"], "calibration": next(folder.glob("calibration.npz"), None)}
    engine = targets.build_on(target, folder / "model.onnx", shapes=shapes, tf32=True, **options)
    if case["precision"] == "int8":
        assert "int8" in targets.product_precisions(engine)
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
