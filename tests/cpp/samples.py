"""What each sample must do. `run(name, *arguments)` runs one in `folder`, and gives what it prints."""

import re
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from tests.cpp import digits
from tests.cpp.building import ROOT


def _share_right(printed):
    right, count = map(int, re.search(r"(\d+) of (\d+) digits are right", printed).groups())
    return right / count


def deconvolution(run, folder):
    assert "2 results of 10x256x28x28: 4014080 of 4014080 values are 256." in run("deconvolution")
    (result,) = tk.load(folder / "test.engine").run({"data": np.ones((1, 10, 256, 14, 14), np.float32)}).values()
    assert (result == 256).all()


def mnist(run, _folder):
    printed, wanted = run("mnist", *digits.sample_arguments()), digits.share_right_in_onnxruntime(0)
    assert _share_right(printed) == pytest.approx(wanted, abs=0.002 * ("GPU" in printed))
    assert wanted > 0.9


def mnist_int8(run, _folder):
    first, second = (run("mnist_int8", *digits.sample_arguments()) for _ in range(2))
    assert re.search(r"depthwise.* \(calibration\) has [1-9]", first)
    assert " has 0 choices" not in first
    assert re.search(r"pointwise.* reads INT8", first)
    assert ("gave 100 digits" in first, "gave 100 digits" in second) == (True, True)
    assert (
        _share_right(first) == _share_right(second) == pytest.approx(digits.share_right_in_onnxruntime(100), abs=0.01)
    )


def only_run(run, _folder):
    assert len(Path(ROOT, "cpp/samples/run.cpp").read_text().splitlines()) <= 40
    printed = run("run", ROOT / "tests/data/formats/version-1-avx2.zip")
    assert printed.splitlines() == [
        "image: 3456 bytes of float32",
        "scores:0: 40 bytes of float32",
        "It ran on cpu:avx2.",
    ]


def plugin(run, _folder):
    assert [line.strip() for line in run("plugin").splitlines()[1:]] == ["2 0 2 0 2 0", "1 3 0 4 1 3 0 4 1 3 0 4"]


ALL = (deconvolution, mnist, mnist_int8, only_run, plugin)
