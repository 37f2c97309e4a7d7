"""Polygraphy, unmodified, under the shim. On the CPU its CUDA calls go to `cudart.c`."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import onnx
import pytest

from examples import resnet50
from tests.support import targets

pytestmark = pytest.mark.models

PHOTO = "pixel_values:[1,3,224,224]"
WORDS = " ".join(f"{name}:[2,16]" for name in ("input_ids", "attention_mask", "token_type_ids"))
FAST = "--builder-optimization-level 0"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("polygraphy")
    try:
        onnx.save(resnet50.to_onnx(resnet50.fetch_weights()), folder / "resnet50.onnx")
    except resnet50.HubUnavailableError as error:
        pytest.skip(str(error))
    (folder / "minilm.onnx").symlink_to(huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    return folder


@pytest.fixture(params=["cpu", targets.CARD])
def polygraphy(request, folder):
    environment = os.environ | {"TENSORKILN_DEVICE": request.param, "POLYGRAPHY_AUTOINSTALL_DEPS": "0"}
    if request.param == "cpu":
        source = Path(__file__).with_name("cudart.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcudart.so", source], check=True)
        environment["LD_LIBRARY_PATH"] = str(folder)

    def run(line):
        tool = [sys.executable, "-c", "import sys; from polygraphy.tools import main; sys.exit(main())"]
        command = [sys.executable, "-m", "tensorkiln", "shim", "--", *tool, *shlex.split(line)]
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout

    return run


@pytest.mark.parametrize(
    ("model", "shapes", "extra"), [("resnet50", PHOTO, ""), ("minilm", WORDS, "--val-range [1,1]")]
)
def test_convert_inspect_and_compare(model, shapes, extra, polygraphy):
    polygraphy(f"convert {model}.onnx -o {model}.engine --input-shapes {shapes} {FAST}")
    assert re.search(r"\d+ Layer\(s\)", polygraphy(f"inspect model {model}.engine --show layers attrs"))
    assert "LayerType." in polygraphy(f"inspect model {model}.onnx --display-as trt --show layers attrs")
    compared = polygraphy(f"run {model}.onnx --trt --onnxrt --input-shapes {shapes} --atol 1e-4 {FAST} {extra}")
    assert "All outputs matched" in compared


def test_int8_with_its_calibrator_and_tactics_saved_and_loaded(polygraphy, folder):
    (folder / "ranges.cache").unlink(missing_ok=True)
    int8 = f"--input-shapes {PHOTO} --int8 --calibration-cache ranges.cache {FAST}"
    printed = polygraphy(
        f"run resnet50.onnx --trt --onnxrt {int8} --atol 1 --save-tactics tactics.json --save-engine first"
    )
    assert "All outputs matched" in printed
    assert (folder / "ranges.cache").read_text().startswith("TRT-")
    assert "DataType.INT8" in json.dumps(json.loads((folder / "tactics.json").read_text()))
    cache = (folder / "ranges.cache").read_text()
    assert "not found in the tactic replay" not in polygraphy(
        f"convert resnet50.onnx {int8} --val-range [0,9] --load-tactics tactics.json -o second.engine"
    )
    assert (folder / "ranges.cache").read_text() == cache, "batches that it makes up are not new data"
    assert (folder / "second.engine").read_bytes() == (folder / "first").read_bytes()
