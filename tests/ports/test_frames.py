"""Engines that take frames, and `run` on a photo."""

import shlex

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

import tensorkiln as tk
from tensorkiln.cli import command
from tensorkiln.dtypes import DType
from tensorkiln.photos import IMAGENET, Preprocess, letterboxed
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, small_network

pytestmark = pytest.mark.usefixtures("lasting_compilers")

RNG = np.random.default_rng(0)
FRAMES = [(1, 1, 1), (1, 40, 60), (2, 90, 130)]
SIZES = [(90, 130), (1, 1), (90, 2), (3, 130), (5, 7), (12, 16), (33, 47), (25, 32), (80, 21)]


def passing(*shape, dtype=np.float32):
    net = Net()
    return net.model(net.Identity(net.input(("batch", 1, 1, 1), *shape, dtype=dtype, name="image")))


def noise(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def assert_within_a_grey_level(engine, preprocess, frames, shape, folder):
    steps, (got,) = Preprocess.parse(preprocess), engine.run({"image": frames}).values()
    for frame, own in zip(frames, got, strict=True):
        pixels = frame[..., :: -1 if "from=bgr" in preprocess else 1]
        Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]).save(folder / "frame.bmp")
        wanted = steps.read(folder / "frame.bmp", DType.of(got.dtype), (1, *shape))
        std = np.reshape(steps.std, (-1, 1, 1) if shape[0] in (1, 3) else -1)
        levels = np.abs(own.astype(float) - wanted) * std / steps.scale
        assert levels.max() < 1.001, frames.shape
        assert levels.mean() < 0.3 or own.size > 20 * frame.size, frames.shape


@pytest.mark.parametrize(
    ("preprocess", "shape", "dtype"),
    [
        ("resize,bgr", (3, 12, 16), np.float32),
        (f"{IMAGENET},from=bgr", (3, 12, 16), np.float32),
        ("letterbox,scale=1/255", (3, 12, 16), np.float32),
        ("letterbox=7,bgr,from=bgr", (70, 66, 3), np.uint8),
        ("crop,mean=100", (1, 16, 9), np.float16),
    ],
)
def test_frames_match_calibrations_own_preprocessing(preprocess, shape, dtype, tmp_path):
    engine = targets.build_on("cpu", passing(*shape, dtype=dtype), frames=FRAMES, preprocess=preprocess)
    channels = min(shape)
    assert engine.inputs == (tk.TensorInfo("image", "uint8", ("batch", "height", "width", channels)),)
    assert engine.inspect()["independent_rows"]
    for size in SIZES:
        assert_within_a_grey_level(engine, preprocess, noise(2, *size, channels), shape, tmp_path)


@pytest.mark.parametrize(
    ("preprocess", "size"), [("letterbox", (33, 47)), (IMAGENET, (12, 16)), ("crop,bgr", (12, 16))]
)
def test_frames_of_one_size(preprocess, size, tmp_path):
    engine = targets.build_on("cpu", passing(3, 12, 16), frames=(1, *size), preprocess=preprocess)
    assert_within_a_grey_level(engine, preprocess, noise(1, *size, 3), (3, 12, 16), tmp_path)


@pytest.mark.usefixtures("fake_driver")
@pytest.mark.parametrize("device", ["interpreter", targets.CARD])
def test_frames_on_a_gpu(device, tmp_path):
    engine = targets.build_on(device, passing(3, 12, 16), frames=FRAMES, preprocess="letterbox,bgr")
    for size in ((25, 32), (9, 4)):
        assert_within_a_grey_level(engine, "letterbox,bgr", noise(1, *size, 3), (3, 12, 16), tmp_path)


def test_a_letterboxs_sides_round_as_pythons_do():
    for width in range(1, 200):
        assert letterboxed((width, 128), (64, 64), np.clip) == [
            max(round(side * 64 / max(width, 128)), 1) for side in (width, 128)
        ]


def test_preprocessing_is_one_kernel_that_stores_no_frame():
    net = Net()
    model = net.model(net.GlobalMaxPool(net.conv(net.input(1, 3, 224, 224), 3, 8, 3, 3, strides=[2, 2])))
    frames = [(1, 64, 64), (1, 720, 1280), (1, 1080, 1920)]
    report = tk.build(model, device="sm_90", precision="fp16", frames=frames, preprocess="letterbox").inspect()
    own = [kernel["result"] for kernel in report["kernels"] if "x0 (preprocess)" in kernel["layers"]]
    assert own == ["float32[1, 3, 224, 224]"]
    assert report["memory"]["arena_bytes"] < 1080 * 1920


def test_a_dynamic_model_is_given_one_size_and_keeps_its_other_inputs():
    net = Net()
    image = net.input(("batch", 1, 1, 1), 3, ("height", 1, 1, 1), ("width", 1, 1, 1), name="image")
    chosen = net.NonZero(net.input(("batch", 1, 1, 1), dtype=bool, name="flags"))
    model = net.model(net.Identity(image, name="same"), chosen)
    frames = [{"image": [(1, 2, 2), (1, 8, 8), (3, 9, 9)]}, {"image": (2, 20, 20)}]
    engine = targets.build_on("cpu", model, shapes={"height": 4, "width": 6}, frames=frames, preprocess="resize")
    for shape in ((3, 5, 9, 3), (2, 20, 20, 3)):
        got = engine.run({"image": np.full(shape, 7, np.uint8), "flags": np.arange(shape[0]) > 0})
        assert np.array_equal(got["same:0"], np.full((shape[0], 3, 4, 6), 7))
        assert got[chosen].tolist() == [list(range(1, shape[0]))]


@pytest.fixture
def tensorkiln(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("WARNING", "tensorkiln")  # So that it is put back after a command sets it.
    onnx.save(small_network()[1], "m.onnx")
    (tmp_path / "photos").mkdir()
    for number in range(3):
        Image.fromarray(noise(5, 7, 3)).resize((70, 50)).save(f"photos/{number}.png")

    def run(line):
        result = CliRunner().invoke(command, shlex.split(line))
        return result.output + str(result.exception or "")

    return run


def test_run_takes_a_photo(tensorkiln):
    tensorkiln("build m.onnx --device cpu -O0 -o plain --shape batch=2")
    tensorkiln(
        f"build m.onnx --device cpu -O0 -o frames --frames 2x8x8:2x40x60:2x60x80 --preprocess {IMAGENET},from=bgr"
    )
    assert "float32[2, 5]" in tensorkiln(f"run plain -i photos/0.png -o plain.npz --preprocess {IMAGENET}")
    assert "float32[2, 5]" in tensorkiln("run frames -i photos/0.png -o frames.npz")
    assert_matches(dict(np.load("frames.npz")), dict(np.load("plain.npz")), 1e-2)
    assert f"preprocesses them: {IMAGENET}" in tensorkiln("inspect frames")
    tensorkiln(f"build m.onnx --device cpu -o again {shlex.join(tk.load('frames')._bundle.plan.build_flags)}")
    assert tk.load("again").inspect() == tk.load("frames").inspect()
    Image.new("RGB", (81, 9)).save("wide.png")
    for line, cause in (
        ("run plain -i photos/0.png", "Build the engine with --frames"),
        ("run frames -i photos/0.png --preprocess crop", "Leave out --preprocess"),
        ("run frames -i absent.png", "Can't read the photo 'absent.png': no such file"),
        (
            "run frames -i wide.png",
            "accepts 8 to 80. Resize the input or, if the model allows, rebuild with a wider range in --frames",
        ),
    ):
        assert cause in tensorkiln(line)


def test_verify_prepares_the_models_inputs_as_the_engine_does(tensorkiln):
    profiles = "--frames 1x8x8:1x40x60:2x60x80 --frames 2x90x90"
    tensorkiln(f"build m.onnx --device cpu -O0 -o frames {profiles} --preprocess letterbox,scale=1/255,from=bgr")
    for flags in (
        "--engine frames",
        "--engine frames -i photos/0.png",
        f"--device cpu -O0 --shape batch=1 --io-type '*=fp16' -i photos/0.png --preprocess {IMAGENET}",
    ):
        assert "The engine matches" in tensorkiln(f"verify m.onnx {flags}"), flags
    frames, other = {"image": noise(2, 90, 90, 3)}, onnx.load("m.onnx")
    assert tk.verify(other, tk.load("frames"), frames).passed
    weights = max(other.graph.initializer, key=lambda own: len(own.dims))
    weights.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weights), weights.name))
    assert not tk.verify(other, tk.load("frames"), frames).passed


def test_calibration_is_the_same_with_frames(tensorkiln, tmp_path):
    build = "build m.onnx --device cpu -O0 --precision int8 --preprocess crop,scale=1/255"
    tensorkiln(f"{build} -o plain --calibration photos --calibration-cache plain.cache --shape batch=1")
    tensorkiln(f"{build} -o frames --calibration photos --calibration-cache frames.cache --frames 1x50x70")
    assert (tmp_path / "plain.cache").read_text() == (tmp_path / "frames.cache").read_text()
    tensorkiln("run plain -i photos/0.png -o plain.npz --preprocess crop,scale=1/255")
    tensorkiln("run frames -i photos/0.png -o frames.npz")
    assert_matches(dict(np.load("frames.npz")), dict(np.load("plain.npz")), 2e-2)
    np.savez("prepared.npz", image=RNG.random((2, 3, 12, 12), np.float32))
    assert "Wrote arrays" in tensorkiln(f"{build} -o arrays --calibration prepared.npz --frames 1x50x70")


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ((3, 8, 8), {"preprocess": None}, "Say how"),
        ((3, 8, 8), {"frames": (1, 720, 1280, 3)}, "a batch, a height and a width"),
        ((3, 8, 8), {"frames": [(1, 9, 9), (1, 8, 8), (1, 9, 9)]}, "min, opt, max"),
        ((3, 8, 8), {"frames": (1, 0, 8)}, "all positive"),
        ((3, 8, 8), {"frames": "1x8x8"}, "frames must be"),
        ((3, 8, 8), {"frames": {"x": (1, 8, 8)}}, "not an input"),
        ((3, 8, 8), {"frames": (9, 8, 8), "shapes": [(size, 3, 8, 8) for size in (1, 2, 4)]}, "Give both the same"),
        ((3, 8, 8), {"io_types": {"image": "fp16"}}, "takes frames, which are uint8"),
        ((4, 8, 8), {}, "1 or 3 channels"),
        ((3, ("h", 1, 1, 1), 8), {}, r"as in shapes=\{'image': \(1, 3, 224, 8\)\}"),
        ((3, ("h", 1, 1, 1), 8), {"shapes": {"h": (4, 8, 8)}}, "one height and one width"),
    ],
)
def test_wrong_frames(shape, options, cause):
    with pytest.raises(tk.BuildError, match=cause):
        tk.build(passing(*shape), device="cpu", **{"frames": (1, 8, 8), "preprocess": "resize"} | options)


def test_frames_with_another_batch_than_the_models_are_refused():
    net = Net()
    with pytest.raises(tk.BuildError, match="fixed batch of 2, but the frames have batches of 1 to 2"):
        tk.build(net.model(net.Relu(net.input(2, 3, 8, 8))), device="cpu", frames=FRAMES, preprocess="resize")
