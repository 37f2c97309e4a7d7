"""Ultralytics, unmodified, under the shim. It insists on a GPU, and must be installed by hand."""

import importlib.util
import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys
from pathlib import Path
import numpy as np, torch
from PIL import Image
from ultralytics import YOLO, settings

settings.update({"sync": False})
Path("images").mkdir()
random = np.random.default_rng(0)
for number in range(4):
    Image.fromarray(random.integers(0, 256, (320, 320, 3), np.uint8)).save(f"images/{number}.png")
Path("data.yaml").write_text(f"path: {Path.cwd()}\\ntrain: images\\nval: images\\nnc: 80\\n")
torch.manual_seed(0)
detector = YOLO("yolov8n.yaml")
with torch.no_grad():
    for module in detector.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
            module.weight.fill_(0.5)
    detector.model.train()(torch.rand(4, 3, 320, 320))
    image = torch.rand(1, 3, 320, 320)
    wanted = detector.model.eval()(image)[0]
bits = int(sys.argv[1])
path = detector.export(format="engine", imgsz=320, quantize=bits, data="data.yaml", simplify=False, device=0)
engine = YOLO(path, task="detect")
assert len(engine.predict("images", imgsz=320, conf=1e-6)) == 4
backend = engine.predictor.model
got = backend(image.cuda().half() if backend.fp16 else image.cuda()).float().cpu()
boxes_and_scores = (slice(4), slice(4, None))
print(max(float((got - wanted)[:, part].norm() / wanted[:, part].norm()) for part in boxes_and_scores))
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("bits", "tolerance"), [(16, 2e-2), (8, 0.2)])
def test_export_and_predict(bits, tolerance, tmp_path):
    if importlib.util.find_spec("ultralytics") is None:
        pytest.skip("ultralytics is not installed")
    offline = {"YOLO_OFFLINE": "True", "YOLO_AUTOINSTALL": "False", "YOLO_CONFIG_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tensorkiln", "shim", "--", sys.executable, "-c", SCRIPT, str(bits)]
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | offline | {"TENSORKILN_DEVICE": "cuda"})
    assert float(printed.splitlines()[-1]) < tolerance
