"""The calibration cache, in TensorRT's format."""

import logging
import re
import struct
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from tests.support.calibrating import batches, build_int8, error_of, mobile_network, notes, saved
from tests.support.onnx_models import Net

pytestmark = pytest.mark.usefixtures("lasting_compilers")

NET, MODEL = mobile_network()
DATA = batches(NET)
SAMPLE = Path(__file__).parent / "data" / "formats" / "calibration-version-1.cache"


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """The cache's text, and the engine's bytes."""
    folder = tmp_path_factory.mktemp("calibrated")
    engine = build_int8(NET, MODEL, calibration=DATA, calibration_method="minmax", calibration_cache=folder / "cache")
    return (folder / "cache").read_text(), saved(engine, folder)


def from_cache(contents, folder, model=MODEL, **options):
    (path := folder / "given.cache").write_bytes(contents)
    try:
        return build_int8(NET, model, calibration_cache=path, **options)
    finally:
        assert path.read_bytes() == contents


def test_every_line_is_one_that_tensorrt_reads(calibrated):
    header, *lines = calibrated[0].splitlines()
    assert re.fullmatch(r"TRT-[0-9]+-MinMaxCalibration", header)
    assert all(re.fullmatch(r"[^\n]+: [0-9a-f]{8}", line) for line in lines)
    (scale,) = struct.unpack(">f", bytes.fromhex(dict(line.rsplit(": ", 1) for line in lines)["image"]))
    assert scale == pytest.approx(max(np.abs(batch["image"]).max() for batch in DATA) / 127)


@pytest.mark.parametrize(
    "spell",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", " \r\r\n").encode() + b"\x1a",
        lambda text: text.rstrip().encode() + b"\0",
    ],
)
def test_it_gives_the_same_engine_however_it_was_saved(spell, calibrated, tmp_path):
    assert saved(from_cache(spell(calibrated[0]), tmp_path), tmp_path) == calibrated[1]


def test_it_replaces_the_data_and_says_so(calibrated, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tensorkiln")
    data = iter(DATA)
    from_cache(calibrated[0].encode(), tmp_path, calibration=data)
    assert len(list(data)) == len(DATA)
    assert re.search(r"from the calibration cache .*given.cache', in place of the data", caplog.text)


def test_one_with_tensorrts_lines_alone(calibrated, tmp_path):
    lines = [line for line in calibrated[0].splitlines() if not line.startswith("tensorkiln")]
    text = "\n".join(["TRT-8601-EntropyCalibration2", *lines[1:], "(Unnamed Layer* 7) [Shuffle]_output: 3c010a14"])
    engine = from_cache(text.encode(), tmp_path)
    assert "INT8 has 100%" in notes(engine)
    assert error_of(engine, MODEL, DATA) < 0.04


def test_version_1_still_opens(tmp_path):
    engine = from_cache(SAMPLE.read_bytes(), tmp_path)
    assert "INT8 has 100%" in notes(engine)
    assert error_of(engine, MODEL, DATA) < 0.04


def test_an_empty_file_is_filled(calibrated, tmp_path):
    (path := tmp_path / "empty").touch()
    build_int8(NET, MODEL, calibration=DATA, calibration_method="minmax", calibration_cache=path)
    assert path.read_text() == calibrated[0]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text.partition("\n")[2], "does not start with a line like"),
        (lambda text: text[:-5], "is not like 'tensor: 3c010a14'"),
        (lambda text: text + "image: bc010a14\n", "has the scale -"),
        (lambda text: text + "image: 7fc00000\n", "has the scale nan"),
        (lambda text: text.replace("axis 1 ", "axis 1 AA"), "statistics of 'image' are damaged"),
        (lambda _: "TRT-8601-EntropyCalibration2\ndata: 3c010a14\n", "from another model: it has no range for"),
    ],
)
def test_a_wrong_cache_is_refused_and_kept(damage, cause, calibrated, tmp_path):
    with pytest.raises(tk.BuildError, match=f"given.cache.*{cause}"):
        from_cache(damage(calibrated[0]).encode(), tmp_path, calibration=DATA)


def test_the_same_names_with_other_weights_are_another_model(calibrated, tmp_path):
    _, retrained = mobile_network()
    weights = retrained.graph.initializer[0]
    weights.raw_data = (2 * np.frombuffer(weights.raw_data, np.float32)).tobytes()
    with pytest.raises(tk.BuildError, match="from another model: it was made with other weights"):
        from_cache(calibrated[0].encode(), tmp_path, retrained)


def test_odd_names(tmp_path):
    net = Net()
    model = net.model(net.MatMul(net.input(64, 256, name=" a: b\n\u00e9 "), net.weights(256, 256)))
    engines = [
        build_int8(net, model, calibration=data, calibration_cache=tmp_path / "cache") for data in (batches(net), None)
    ]
    assert saved(engines[0], tmp_path) == saved(engines[1], tmp_path)
