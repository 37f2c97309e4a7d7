"""The command line, run as a user runs it."""

import json
import re
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from tensorkiln.backends.base import FAMILIES
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference, small_network
from tests.support.paths import ROOT

NET, MODEL = small_network()
IMAGE = NET.sample((3, 3, 12, 12))
SHAPE = "--shape image=1x3x12x12:2x3x12x12:4x3x12x12"


def tensorkiln(folder, line, code=0):
    result = subprocess.run(
        [sys.executable, "-m", "tensorkiln", *shlex.split(line)],
        cwd=folder,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == code, result.stderr
    assert "Traceback" not in result.stderr
    return result


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    onnx.save(MODEL, folder / "net.onnx")
    np.savez(folder / "in.npz", image=IMAGE)
    np.savez(folder / "wrong.npz", picture=IMAGE)
    np.save(folder / "in.npy", IMAGE)
    (folder / "text.npz").write_text("not arrays")
    return folder


@pytest.fixture(scope="module")
def cpu_engine(folder):
    tensorkiln(folder, f"build net.onnx --device cpu {SHAPE} -q")


@pytest.mark.parametrize("device", ["cpu", targets.CARD])
def test_build_run_and_bench(folder, device):
    built = tensorkiln(
        folder, f"build net.onnx -o {device}.engine --device {device} {SHAPE} --no-tf32 --cache-dir {device} -v"
    )
    assert built.stdout.startswith(f"Wrote {device}.engine")
    tuning = ("Compiling kernels", "Timing tactics") if device == "cpu" else ("Compiling and timing",)
    for stage in ("Fused 7 layers into 5 kernels", *tuning, "us (chosen)"):
        assert stage in built.stderr
    for source in ("in.npz", "in.npy"):
        assert "float32[3, 5]" in tensorkiln(folder, f"run {device}.engine --input {source} --output out.npz").stdout
        assert_matches(dict(np.load(folder / "out.npz")), reference(MODEL)({"image": IMAGE}), 2e-5)
    report = json.loads(
        tensorkiln(folder, f"bench {device}.engine --shape image=4,3,12,12 --layers --json --seconds 0.05").stdout
    )
    assert report["shapes"] == {"image": [4, 3, 12, 12]}
    assert 0 < report["min_ms"] <= report["median_ms"] <= report["p99_ms"]
    assert [kernel["time_us"] > 0 for kernel in report["kernels"]] == [True] * 5
    text = tensorkiln(folder, f"bench {device}.engine --input in.npz --layers --seconds 0").stdout
    assert "stem, stem_relu" in text
    assert "Latency: median" in text


def test_bench_shares_floors_among_threads(folder):
    tensorkiln(folder, f"build net.onnx -o floors.engine --device cpu {SHAPE} -O 0")
    for threads in (1, 4):
        report = json.loads(
            tensorkiln(folder, f"bench floors.engine --layers --json --seconds 0 --threads {threads}").stdout
        )
        assert len(report["kernels"]) == 5
        for kernel in report["kernels"]:
            assert kernel["floor_us"] * threads == kernel["work"]["floor_us"] > 0


def test_an_engine_is_told_from_a_model_by_its_contents(folder):
    (folder / "models").mkdir()
    (folder / "models/odd.engine").write_bytes((folder / "net.onnx").read_bytes())
    tensorkiln(folder, f"build models/odd.engine --device cpu {SHAPE} -O 0")
    assert "'odd.engine' is an engine that this command reads" in tensorkiln(folder, "build odd.engine", 1).stderr


def test_tactic_sources_and_tactic_files(folder):
    listed = tensorkiln(folder, "build --tactic-sources list").stdout
    assert [line.split()[0] for line in listed.splitlines()] == list(FAMILIES)
    build = f"build net.onnx --device cpu {SHAPE}"
    tensorkiln(folder, f"{build} -o tuned.engine -O1 --tactic-sources -loops,+dots --save-tactics tactics.json")
    replayed = tensorkiln(folder, f"{build} -o replayed.engine --load-tactics tactics.json --cache-dir empty")
    assert "Compiling" in replayed.stderr
    assert "Timing" not in replayed.stderr
    assert (folder / "replayed.engine").read_bytes() == (folder / "tuned.engine").read_bytes()
    rebuild = tensorkiln(folder, "run replayed.engine --device cuda", code=1).stderr
    assert "--optimization-level 1 --tactic-sources=-loops" in rebuild


def test_int8_from_photos_and_then_from_the_cache(folder):
    (folder / "photos").mkdir()
    for number in range(9):
        Image.fromarray(NET.rng.integers(0, 256, (20, 30, 3), np.uint8)).save(folder / "photos" / f"{number}.png")
    (folder / "photos" / "broken.jpg").write_text("not a photo")
    build = (
        f"build net.onnx --device cpu {SHAPE} -O0 --precision int8 --calibration-cache ranges.cache --range image=0:1"
    )
    first = tensorkiln(folder, f"{build} -o photos.engine --calibration photos --preprocess letterbox,bgr,scale=1/255")
    assert "broken.jpg" in first.stderr
    assert "from the calibration cache 'ranges.cache'" in tensorkiln(folder, f"{build} -o cached.engine").stderr
    assert (folder / "cached.engine").read_bytes() == (folder / "photos.engine").read_bytes()
    assert "INT8 has 100%" in tensorkiln(folder, "inspect cached.engine").stdout
    budgeted = tensorkiln(folder, f"{build} -o promoted.engine --calibration in.npz --max-error 0.01")
    assert "Promoted to FP32 to hold the error budget, the most harmful first: '" in budgeted.stderr


def test_inspect_lists_slow_kernels_and_waits_for_the_host(tmp_path):
    net = Net()
    x = net.input(256, 256)
    found = net.NonZero(net.Greater(net.input(8), 0.0), name="found")
    onnx.save(net.model(net.Sin(net.Cos(net.Erf(x)), name="slow"), net.Neg(found)), tmp_path / "m.onnx")
    tensorkiln(tmp_path, "build m.onnx --device cpu -O1 -q")
    _, slow, waits, _ = re.split(
        "Far from their floors|Waits for the host|Memory", tensorkiln(tmp_path, "inspect m.engine").stdout
    )
    assert "slow" in slow
    assert "found" not in slow
    assert re.search(r"to read sizes +.*found", waits)
    report = json.loads(tensorkiln(tmp_path, "inspect m.engine --json").stdout)
    assert [(own["kind"], own["in_loop"], "found" in own["layers"]) for own in report["host_waits"]] == [
        ("read", False, True)
    ]
    assert ["slow" in own["layers"] for own in report["kernels"] if own["far_from_floor"]] == [True]


def test_inspect_needs_no_device(folder):
    tensorkiln(folder, f"build net.onnx -o far.engine --device sm_86 --precision FP16 {SHAPE} --workspace 1.5MiB")
    text = tensorkiln(folder, "inspect far.engine").stdout
    assert text.startswith("net.onnx for sm_86 in fp16")
    assert "image  float32[batch, 3, 12, 12]  min [1, 3, 12, 12], opt [2, 3, 12, 12], max [4, 3, 12, 12]" in text
    assert any(
        line.split()[1:3] == ["convolution", "fp16"] and line.endswith("body, skip") for line in text.splitlines()
    )
    report = json.loads(tensorkiln(folder, "inspect far.engine --json").stdout)
    assert report["kernels"][2]["layers"] == ["body", "skip"]
    assert report["kernels"][2]["tactic"].startswith("products/")
    assert report["memory"]["arena_bytes"] >= report["memory"]["peak_live_bytes"] > 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("build absent.onnx -o earlier", "no such file"),
        ("build in.npy -o earlier", "is not an ONNX model"),
        ("build net.onnx -o earlier", "--shape image=1x3x12x12"),
        ("build net.onnx -o earlier --shape x=1", "not an input"),
        (f"build net.onnx {SHAPE} -o nowhere/e", "its folder does not exist"),
        (f"build net.onnx {SHAPE} -o .", "it is a folder"),
        (f"build net.onnx {SHAPE} -o /proc/e", "Can't write the engine"),
        (f"build net.onnx {SHAPE} -o ./net.onnx", "a file that this command reads"),
        (f"build net.onnx {SHAPE} -o earlier --tactic-sources=-cudnn", "Choose from products, "),
        (f"build net.onnx {SHAPE} -o earlier --save-tactics nowhere/t", "its folder does not exist"),
        (f"build net.onnx {SHAPE} -o new --save-tactics ./new", "would both be 'new'"),
        (f"build net.onnx {SHAPE} -o earlier --save-tactics net.onnx", "a file that this command reads"),
        (f"build net.onnx {SHAPE} -o earlier --load-tactics earlier", "a file that this command reads"),
        (f"build net.onnx {SHAPE} -o earlier --precision int8 -q", "--calibration"),
        (f"build net.onnx {SHAPE} -o in.npz --precision int8 --calibration in.npz", "a file that this command reads"),
        (f"build net.onnx {SHAPE} -o earlier --precision int8 --calibration-cache earlier", "would both be 'earlier'"),
        ("verify net.onnx -i in.npz --save-tactics in.npz", "a file that this command reads"),
        ("run net.engine -i wrong.npz -o earlier", "no input named 'picture'"),
        ("run net.engine -i text.npz -o earlier", "not a whole .npz"),
        ("run net.engine -i absent.npz -o earlier", "no such file"),
        ("run net.engine -i in.npz -o nowhere/out.npz", "its folder does not exist"),
        ("run net.engine -i in.npz --device cuda", "It can't run on cuda"),
        ("run net.onnx -i in.npz", "not a tensorkiln engine"),
        ("bench net.engine --shape image=9x3x12x12", "accepts 1 to 4"),
        ("inspect absent", "no such file"),
        ("inspect absent.onnx", "Can't read the model 'absent.onnx'"),
    ],
)
@pytest.mark.usefixtures("cpu_engine")
def test_a_failure_is_one_message_and_loses_nothing(folder, line, cause):
    (folder / "earlier").write_text("kept")
    before = {path.name: path.stat().st_mtime_ns for path in folder.iterdir()}
    result = tensorkiln(folder, line, code=1)
    assert result.stderr.startswith("error: ")
    assert cause in result.stderr
    assert {path.name: path.stat().st_mtime_ns for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    "line",
    [
        "build",
        "build net.onnx --shape =1x3",
        "build net.onnx --shape image=1x?",
        "build net.onnx --workspace lots",
        "run net.engine",
        "fly",
    ],
)
@pytest.mark.usefixtures("cpu_engine")
def test_wrong_usage(folder, line):
    assert "Usage:" in tensorkiln(folder, line, code=2).stderr


def test_odd_names_stay_text(tmp_path):
    net, name = Net(), 'a:b="é"\n\x1b[31m'
    onnx.save(net.model(net.Relu(net.input((1, 2, 3), name=name), name=name)), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **{name: np.array([-1, 1], np.float32)})
    printed = tensorkiln(tmp_path, f"build m.onnx --device cpu -v --shape {shlex.quote(name + '=1:2:3')}").stderr
    printed += (
        tensorkiln(tmp_path, "inspect m.engine").stdout
        + tensorkiln(tmp_path, "run m.engine -i in.npz -o out.npz").stdout
    )
    assert "\x1b" not in printed
    assert np.load(tmp_path / "out.npz")[name + ":0"].tolist() == [0, 1]


def test_verify(folder, cpu_engine):
    assert "The engine matches." in tensorkiln(folder, "verify net.onnx --input in.npy --device cpu -O0").stdout
    text = tensorkiln(folder, "verify net.onnx --engine net.engine --tolerance 1e-12", code=1).stdout
    assert "WRONG" in text
    assert "The first layer that goes wrong is 'stem'" in text
    assert "is for a new build" in tensorkiln(folder, "verify net.onnx --engine net.engine --precision fp16", 2).stderr


def test_profiles_bounds_layer_precisions_and_plugins(folder):
    net = Net()
    filtered = net.MedianFilter(net.input(1, (3, 4, 9)), domain="com.example", width=3)
    onnx.save(net.model(net.Tile(filtered, net.input(2, dtype=np.int64), name="tile")), folder / "custom.onnx")
    np.savez(folder / "custom.npz", x0=np.array([[1, 9, 2, 3]], np.float32), x1=np.array([2, 1]))
    plugins = f"--plugins {ROOT / 'examples' / 'custom_plugin.py'}"
    flags = "--shape x0=1x4 --shape x0=1x3:1x8:1x9 --bound x1=1x1:2x2:3x3 --layer-precision 't*=fp32'"
    tensorkiln(folder, f"build custom.onnx --device cpu -O0 {flags} {plugins}")
    text = tensorkiln(folder, "inspect custom.engine").stdout
    for part in (
        "[1, 4]; min [1, 3], opt [1, 8]",
        "holds min [1, 1]",
        "Kernels of profile 1",
        "plugins com.example::Median",
    ):
        assert part in text
    assert "needs the plugin" in tensorkiln(folder, "run custom.engine -i custom.npz", code=1).stderr
    assert "float32[2, 2]  from 2 to 3" in tensorkiln(folder, f"run custom.engine -i custom.npz {plugins}").stdout
    assert "Latency" in tensorkiln(folder, f"bench custom.engine --shape x0=1x7 --layers --seconds 0 {plugins}").stdout
    assert flags in tensorkiln(folder, "run custom.engine --device cuda", code=1).stderr
    assert "no such file" in tensorkiln(folder, "run custom.engine --plugins absent.py", code=1).stderr


def test_no_summary_is_cut_short_in_80_columns(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    listed = tensorkiln(tmp_path, "--help").stdout.partition("Commands:")[2]
    assert "verify" in listed
    assert "..." not in listed
