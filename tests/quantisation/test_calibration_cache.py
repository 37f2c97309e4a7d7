"""The calibration cache, in TensorRT's format."""

import logging
import re
import struct

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.quantisation.calibration import ranges
from tests.support.calibrating import batches, build_int8, error_of, mobile_network, notes, saved
from tests.support.onnx_models import Net
from tests.support.paths import FORMATS

pytestmark = pytest.mark.usefixtures("lasting_compilers")

NET, MODEL = mobile_network()
DATA = batches(NET)
MINMAX = {"calibration_method": "minmax"}


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """The cache's text, and the engine's bytes."""
    folder = tmp_path_factory.mktemp("calibrated")
    engine = build_int8(NET, MODEL, calibration=DATA, calibration_cache=folder / "cache", **MINMAX)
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


@pytest.mark.parametrize("given", [list, iter])
def test_with_the_same_data_it_is_kept_with_its_edits(given, calibrated, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tensorkiln")
    edited = re.sub(r"\nimage: \w+", "\nimage: 3e010a14", calibrated[0]).encode()
    engine = from_cache(edited, tmp_path, calibration=given(DATA), **MINMAX)
    assert saved(engine, tmp_path) == saved(from_cache(edited, tmp_path), tmp_path) != calibrated[1]
    assert re.search(r"from the calibration cache .*given.cache', which was made from the same data", caplog.text)
    assert ("Calibrated" in caplog.text) == (given is iter)


@pytest.mark.parametrize("given", [list, iter])
@pytest.mark.parametrize(
    ("data", "method", "cause"),
    [
        ([*DATA[:-1], {"image": 3 * DATA[-1]["image"]}], "minmax", "from other data"),
        (DATA, None, "by minmax, not by mse"),
    ],
)
def test_other_data_or_another_method_replace_it(given, data, method, cause, calibrated, tmp_path, caplog):
    (old := tmp_path / "old").write_text(calibrated[0])
    options = {"calibration_method": method}
    again = build_int8(NET, MODEL, calibration=given(data), calibration_cache=old, **options)
    fresh = build_int8(NET, MODEL, calibration=data, calibration_cache=tmp_path / "new", **options)
    assert saved(again, tmp_path) == saved(fresh, tmp_path) != calibrated[1]
    assert old.read_text() == (tmp_path / "new").read_text()
    assert cause in caplog.text


def test_without_data_another_method_is_refused(calibrated, tmp_path):
    from_cache(calibrated[0].encode(), tmp_path, calibration_method="Min-Max")
    with pytest.raises(tk.BuildError, match=r"made by minmax, not by entropy.*`calibration`"):
        from_cache(calibrated[0].encode(), tmp_path, calibration_method="entropy")


def test_data_win_over_caches_that_do_not_name_theirs(calibrated, tmp_path):
    first = (FORMATS / "calibration-version-1.cache").read_bytes()
    engine = from_cache(as_tensorrts(first.decode()).encode(), tmp_path, calibration=DATA, **MINMAX)
    assert saved(engine, tmp_path) == calibrated[1]
    (path := tmp_path / "first").write_bytes(first)
    build_int8(NET, MODEL, calibration=DATA, calibration_cache=path, **MINMAX)
    assert path.read_text() == calibrated[0]


def as_tensorrts(text):
    return "".join(line for line in text.splitlines(keepends=True) if not line.startswith("tensorkiln"))


def test_a_cut_anywhere_is_known(calibrated):
    contents = calibrated[0].encode()
    # The header alone is a cache of no tensors, which fits no model that has any to quantise.
    ends = [found.end() for found in re.finditer(b"\n", contents)]
    lengths = {*range(1, len(contents), 97), *(end + step for end in ends for step in range(-12, 12))}
    for length in sorted(own for own in lengths - {ends[0]} if own < len(contents) - 1):
        with pytest.raises(ValueError, match=r"cut short|is not like|does not start"):
            ranges.decode(contents[:length])


def test_a_cut_inside_a_line_of_tensorrts_is_known(calibrated):
    contents = as_tensorrts(calibrated[0]).encode()
    for length in range(contents.index(b"\n") + 2, len(contents)):
        if b"\n" not in contents[length - 1 : length + 1] and not contents[:length].endswith(b": 0"):
            with pytest.raises(ValueError, match=r"cut short|is not like"):
                ranges.decode(contents[:length])


@pytest.mark.parametrize("lost_lines", range(1, 6))
def test_a_cut_in_the_statistics_of_version_1_is_known(lost_lines, tmp_path):
    lines = (FORMATS / "calibration-version-1.cache").read_bytes().splitlines(keepends=True)
    with pytest.raises(tk.BuildError, match="cut short before the statistics of"):
        from_cache(b"".join(lines[:-lost_lines]), tmp_path)


def in_a_branch(net, x, gain):
    then, other = (net.body(lambda own=own: [net.Mul(x, own)]) for own in (gain, 1.0))
    return net.If(net.Greater(net.ReduceMax(x, keepdims=0), 0.0), then_branch=then, else_branch=other)


def one_weight(net, x, value):
    weights = np.eye(256, dtype=np.float32)
    weights[0, 1] = value
    return net.MatMul(x, weights)


@pytest.mark.parametrize(
    ("layer", "before", "after"),
    [
        (lambda net, x, kind: getattr(net, kind)(x, name="same"), "Relu", "Tanh"),
        (lambda net, x, alpha: net.LeakyRelu(x, alpha=alpha), 0.1, 5.0),
        (lambda net, x, axes: net.MeanVarianceNormalization(x, axes=axes), [0], [1]),
        (lambda net, x, order: net.Sub(*[x, net.Relu(x)][::order]), 1, -1),
        (lambda net, x, place: net.Gather(x, np.arange(256) // place, axis=1), 1, 2),
        (one_weight, 0, 100),
        (in_a_branch, 2.0, 1.0),
    ],
)
def test_a_changed_model_is_refused(layer, before, after, tmp_path):
    def build(change, *, has_data):
        net = Net()
        model = net.model(net.MatMul(layer(net, net.input(64, 256), change), net.weights(256, 256)))
        return build_int8(net, model, calibration=batches(net, 1) if has_data else None, calibration_cache=cache)

    cache = tmp_path / "cache"
    assert saved(build(before, has_data=True), tmp_path) == saved(build(before, has_data=False), tmp_path)
    with pytest.raises(tk.BuildError, match="from another model"):
        build(after, has_data=False)


def test_one_with_tensorrts_lines_alone(calibrated, tmp_path):
    lines = [line for line in calibrated[0].splitlines() if not line.startswith("tensorkiln")]
    text = "\n".join(["TRT-8601-EntropyCalibration2", *lines[1:], "(Unnamed Layer* 7) [Shuffle]_output: 3c010a14"])
    engine = from_cache(text.encode(), tmp_path)
    assert "INT8 has 100%" in notes(engine)
    assert error_of(engine, MODEL, DATA) < 0.04


@pytest.mark.parametrize("version", [1, 2])
def test_released_versions_still_open(version, tmp_path):
    engine = from_cache((FORMATS / f"calibration-version-{version}.cache").read_bytes(), tmp_path, max_error=None)
    assert ("within the budget of 0.1" in notes(engine)) == (version > 1)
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
        (lambda text: "".join(text.splitlines(keepends=True)[:-1]), "cut short after line"),
        (lambda text: text.splitlines(keepends=True)[0], "it has no range for"),
        (lambda text: text + "tensorkiln-2 check 0 e30=: 3f800000\n", "record of the measured error is damaged"),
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
