"""Calibrated builds: what is quantised, how accurate it is, and what bad input gives."""

import itertools
import tracemalloc

import numpy as np
import pytest

import tensorkiln as tk
from examples import mnist_int8
from tensorkiln.quantisation.calibration import ranges
from tests.suite import convolutions, transformers  # noqa: F401
from tests.suite.catalogue import CASES
from tests.support import targets
from tests.support.calibrating import batches, build_int8, error_of, mobile_network, notes, precisions, saved
from tests.support.onnx_models import Net, relative_error

pytestmark = pytest.mark.usefixtures("lasting_compilers")

NET, MODEL = mobile_network()
DATA, UNSEEN = batches(NET), batches(NET, 1)
LAYERS = ("stem", "depthwise", "pointwise", "head")
EVERY_LAYER = {"*": "int8"}


def dense(width=256, rows=64, **options):
    net = Net()
    return net, net.model(
        net.MatMul(net.input(rows, width, name="x"), net.weights(width, width), name="dense", **options)
    )


@pytest.mark.parametrize("target", targets.EVERYWHERE_IN_INT8, indirect=True)
def test_a_network_runs_in_int8_throughout(target):
    engine = build_int8(NET, MODEL, target, calibration=iter(DATA))
    assert [precisions(engine)[layer] for layer in LAYERS] == ["int8"] * 4
    assert all(kernel["result"].startswith("int8") for kernel in engine.inspect()["kernels"][:-1])
    assert "INT8 has 100% of the multiply-adds" in notes(engine)
    assert 1e-3 < error_of(engine, MODEL, UNSEEN) < 0.04


@pytest.mark.parametrize(
    "name",
    [name for name, case in CASES.items() if case.function.__module__.endswith(("convolutions", "transformers"))],
)
@pytest.mark.parametrize("target", ["cpu", targets.CARD])
def test_the_catalogue(name, target):
    net, model = CASES[name].make()
    data = net.feeds()
    engine = build_int8(net, model, target, calibration=data, bounds=net.bounds, layer_precisions=EVERY_LAYER)
    assert error_of(engine, model, data) < 0.06


@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
def test_a_gpu_agrees_with_the_cpu_from_the_same_scales(target, tmp_path):
    options = {"calibration_cache": tmp_path / "cache", "layer_precisions": EVERY_LAYER}
    engines = [build_int8(NET, MODEL, target, calibration=DATA, **options), build_int8(NET, MODEL, **options)]
    (ours,), (theirs,) = (engine.run(UNSEEN[0]).values() for engine in engines)
    assert relative_error(ours, theirs) < 2e-3


@pytest.mark.parametrize("target", ["interpreter", targets.CARD], indirect=True)
def test_fp8(target):
    engine = build_int8(NET, MODEL, target, precision="fp8", calibration=DATA)
    assert targets.gemm_precisions(engine) == ["fp8"] * 3
    assert 0.01 < error_of(engine, MODEL, UNSEEN) < 0.1


@pytest.mark.parametrize(("device", "instead"), [("cpu", "FP32"), ("sm_86", "FP16")])
def test_fp8_where_there_is_none(device, instead):
    engine = build_int8(*dense(), device, precision="fp8")
    assert f"has no FP8 arithmetic, so this engine computes in {instead}" in notes(engine)


def limit_of(values, method, folder):
    net, model = dense(rows=len(values) // 256)
    path = folder / f"{method}.cache"
    build_int8(
        net, model, calibration=[{"x": values.reshape(-1, 256)}], calibration_method=method, calibration_cache=path
    )
    return ranges.decode(path.read_bytes()).ranges["x"].limit


def test_each_method_clips_where_it_should(tmp_path):
    values = np.random.default_rng(0).laplace(size=1 << 18).astype(np.float32)
    sizes = np.abs(values)
    assert limit_of(values, "minmax", tmp_path) == pytest.approx(sizes.max())
    assert limit_of(values, "percentile=99", tmp_path) == pytest.approx(np.percentile(sizes, 99), rel=0.01)
    assert limit_of(values, "percentile", tmp_path) == pytest.approx(np.percentile(sizes, 99.99), rel=0.01)

    def squared_error(limit):
        return np.mean((np.minimum(np.rint(sizes * 127 / limit), 127) * limit / 127 - sizes) ** 2)

    assert squared_error(limit_of(values, "mse", tmp_path)) < 1.02 * min(map(squared_error, np.linspace(4, 14, 100)))
    values[0] = 60
    assert np.percentile(sizes, 99.9) < limit_of(values, "entropy", tmp_path) < 20


def test_the_order_of_batches_does_not_matter(tmp_path):
    for name, data in (("forth", DATA), ("back", DATA[::-1])):
        build_int8(NET, MODEL, calibration=data, calibration_cache=tmp_path / name)
    forth, back = (ranges.decode((tmp_path / name).read_bytes()).ranges for name in ("forth", "back"))
    assert [own.scale for own in forth.values()] == [own.scale for own in back.values()]


@pytest.mark.parametrize("options", [{}, {"max_error": 0.5}])
def test_memory_does_not_grow_with_the_number_of_batches(options):
    net, model = dense()

    def peak(count):
        tracemalloc.start()
        build_int8(net, model, calibration=({"x": net.sample((64, 256))} for _ in range(count)), **options)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(200) < peak(4) + 10 * 64 * 256 * 4


def test_batches_of_any_shape_in_any_profile():
    net = Net()
    x = net.Relu(net.conv(net.input(1, 16, (4, 8, 20), (4, 8, 20), name="x"), 16, 32, 3, 3))
    model = net.model(net.conv(x, 32, 32, 1, 1))
    shapes = [{"x": [(1, 16, side, side) for side in sides]} for sides in ((4, 8, 10), (11, 16, 20))]
    data = [{"x": net.sample((1, 16, *sides))} for sides in ((5, 9), (20, 12), (10, 10))]
    engine = build_int8(net, model, shapes=shapes, calibration=data)
    assert targets.gemm_precisions(engine) == ["int8"] * 4
    assert error_of(engine, model, data) < 0.03


def test_outlier_channels_do_not_drown_the_others():
    net, loud = Net(), np.where(np.arange(256) % 100 == 0, 200, 1).astype(np.float32)
    model = net.model(net.MatMul(net.input(64, 256, name="x"), net.weights(256, 256) / loud[:, None]))
    *data, unseen = ({"x": batch["x"] * loud} for batch in batches(net, 5))
    engine = build_int8(net, model, calibration=data)
    assert targets.gemm_precisions(engine) == ["int8"]
    assert error_of(engine, model, [unseen]) < 0.03
    assert error_of(build_int8(net, model, ranges={"x": 800}), model, [unseen]) > 0.3


def test_the_mean_error_of_rounding_weights_is_corrected():
    net = Net()
    weights = np.full((256, 256), 0.4 / 127, np.float32) + np.eye(256, dtype=np.float32)
    model = net.model(net.MatMul(net.input(64, 256, name="x"), weights))
    data = [{"x": 1 + batch["x"] / 10} for batch in batches(net)]
    engine = build_int8(net, model, calibration=data)
    assert targets.gemm_precisions(engine) == ["int8"]
    assert error_of(engine, model, data) < 0.01, "all but the diagonal rounds to 0, which would lose 44%"


def test_a_layer_that_would_be_slower_stays_in_floats():
    net = Net()
    features = net.conv(net.input(1, 64, 64, 64), 64, 64, 3, 3, name="wide")
    model = net.model(features, net.conv(features, 64, 64, 3, 3, group=64, name="thin"))
    for device in ("cpu", "sm_90"):
        engine = build_int8(net, model, device, calibration=batches(net, 1))
        assert targets.gemm_precisions(engine) == ["int8"]
        assert precisions(engine)["thin"] != "int8"
        assert "Not in INT8, as INT8 would be slower: 'thin'" in notes(engine)


@pytest.mark.parametrize("method", ["mse", "entropy", "minmax", "percentile"])
def test_a_tensor_of_zeros(method):
    net, model = dense()
    zeros = {"x": np.zeros((64, 256), np.float32)}
    engine = build_int8(net, model, calibration=[zeros], calibration_method=method, layer_precisions=EVERY_LAYER)
    assert not engine.run(zeros)["dense:0"].any()
    assert error_of(engine, model, [{"x": net.sample((64, 256)) / 4}]) < 0.03


def test_ranges_by_hand_need_no_data_and_override_it():
    net, model = dense()
    (inputs,) = data = batches(net, 1)
    for options in ({}, {"calibration": data}):
        engine = build_int8(net, model, ranges={"x": (0, 1)}, **options)
        assert engine.run(inputs)["dense:0"].tobytes() == engine.run({"x": inputs["x"].clip(0, 1)})["dense:0"].tobytes()
        assert error_of(engine, model, [{"x": inputs["x"].clip(0, 1)}]) < 0.02


def test_a_layer_without_a_range_stays_in_floats():
    engine = build_int8(NET, MODEL, ranges={"image": 4})
    assert [precisions(engine)[layer] for layer in LAYERS] == ["int8", "fp32", "fp32", "fp32"]
    assert "there is no range for 'features:0': 'depthwise'" in notes(engine)


def test_precisions_by_layer():
    engine = build_int8(NET, MODEL, calibration=DATA, layer_precisions={"pointwise": "fp32"})
    assert (precisions(engine)["pointwise"], precisions(engine)["head"]) == ("fp32", "int8")
    engine = build_int8(NET, MODEL, precision="fp32", calibration=DATA, layer_precisions={"head": "int8"})
    assert targets.gemm_precisions(engine) == ["fp32", "fp32", "int8"]


def test_a_precision_that_cannot_be_had_is_preferred_or_obeyed(caplog):
    net = Net()
    model = net.model(net.MatMul(net.MatMul(net.input(8, 64), net.weights(64, 64)), net.input(64, 8), name="pair"))
    options = {"calibration": batches(net), "layer_precisions": {"pair": "int8"}}
    assert precisions(build_int8(net, model, **options))["pair"] == "fp32"
    assert "'pair' can't run in INT8" in caplog.text
    with pytest.raises(tk.BuildError, match=r"'pair' can't run in INT8.*not constant weights"):
        build_int8(net, model, precision_constraints="obey", **options)


class Last(tk.Selector):
    def __init__(self):
        self.asked, self.reported = [], []

    def select(self, kernel, tactics):
        self.asked.append((kernel.phase, kernel.layers, len(tactics)))
        return [min(1, len(tactics) - 1)]

    def report(self, kernels, winners):
        self.reported.append({kernel.phase for kernel in kernels})


def test_a_strict_selector_has_a_choice_for_every_kernel_of_both_phases(target):
    selector = Last()
    engine = build_int8(NET, MODEL, target, calibration=DATA[:1], selector=selector, strict_selector=True)
    assert selector.reported == [{"calibration"}, {"engine"}]
    assert {phase for phase, layers, _ in selector.asked if "depthwise" in layers} == {"calibration", "engine"}
    assert min(count for *_, count in selector.asked) >= 1
    assert precisions(engine)["depthwise"] == "int8"


def test_the_cache_and_the_tactic_file_replay_a_build(tmp_path):
    cache, tactics = tmp_path / "ranges", tmp_path / "tactics"
    first = build_int8(
        NET, MODEL, calibration=DATA, calibration_cache=cache, save_tactics=tactics, optimization_level=1
    )
    again = build_int8(NET, MODEL, calibration_cache=cache, load_tactics=tactics, cache_dir=tmp_path / "empty")
    assert saved(first, tmp_path) == saved(again, tmp_path)


def test_layers_that_differ_only_in_their_scales_share_a_kernel():
    net = Net()
    x = net.input(64, 256)
    for gain in (1, 2, 3, 4):
        x = net.Sigmoid(net.MatMul(x, net.weights(256, 256) * gain / 3))
    engine = build_int8(net, net.model(x), calibration=batches(net))
    assert engine.inspect()["kernels"][0]["layers"] == ["MatMul0"]
    assert len(engine._program.entries) == 3, "the input's conversion, the inner layers, and the last"


def test_queries_keys_and_values_stay_one_gemm():
    net = Net()
    x = net.Add(net.input(32, 128), 1.0)
    products = (net.Add(net.MatMul(x, net.weights(128, 128)), net.weights(128)) for _ in range(3))
    queries, keys, values = (net.Unsqueeze(product, [0]) for product in products)
    model = net.model(net.MatMul(net.Softmax(net.MatMul(queries, net.Transpose(keys, perm=[0, 2, 1]))), values))
    assert targets.gemm_precisions(build_int8(net, model, calibration=batches(net))) == ["int8"]


def failing():
    yield DATA[0]
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "INT8 needs the range of each tensor.*`calibration`"),
        ({"calibration_cache": "absent.cache"}, "There is no cache at 'absent.cache'"),
        ({"calibration": []}, "no calibration batches"),
        ({"calibration": [DATA[0], {"image": DATA[0]["image"] * np.nan}]}, "batch 2.*NaN"),
        ({"calibration": [{"image": DATA[0]["image"][..., 1:]}]}, "batch 1.*shape"),
        ({"calibration": failing()}, "the disk is gone"),
        ({"calibration": DATA, "calibration_method": "best"}, "'best' is not a calibration method"),
        ({"calibration": DATA, "calibration_method": "percentile=101"}, "from 50 to 100"),
        ({"calibration": DATA, "calibration_cache": "absent/ranges.cache"}, "Can't write the calibration cache"),
        ({"calibration": DATA, "layer_precisions": {"head": "fp8"}}, "both INT8 and FP8"),
        ({"calibration": DATA, "calibration_cache": "both", "save_tactics": "./both"}, "the same file"),
        ({"ranges": {"picture": 1}}, "'picture', which is not a tensor"),
        *(({"ranges": {"image": ends}}, "range given for 'image'") for ends in (0, (2, 1), np.nan, "12", (1, 2, 3))),
        ({"precision_constraints": "insist"}, "'prefer' or 'obey'"),
    ],
)
def test_bad_input(options, cause, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tk.BuildError, match=cause):
        build_int8(NET, MODEL, **options)
    assert not list(tmp_path.iterdir())


def test_data_are_read_and_the_cache_is_written_with_nothing_to_quantise(tmp_path):
    net = Net()
    model = net.model(net.Relu(net.input(4)))
    with pytest.raises(tk.BuildError, match="batch 1"):
        build_int8(net, model, calibration=[{"wrong": np.zeros(4)}])
    for data in (batches(net), None):
        assert "INT8 has 0%" in notes(build_int8(net, model, calibration=data, calibration_cache=tmp_path / "cache"))
    assert (tmp_path / "cache").read_text().startswith("TRT-")


def test_nans_that_the_model_makes_are_traced_to_their_batch():
    net = Net()
    model = net.model(net.MatMul(net.Sqrt(net.input(64, 256, name="x"), name="root"), net.weights(256, 256)))
    data = itertools.chain([{"x": np.ones((64, 256))}] * 2, batches(net))
    with pytest.raises(tk.BuildError, match=r"batch 3.*'root:0' has NaNs"):
        build_int8(net, model, calibration=data)


def test_the_mnist_example(tmp_path, capsys):
    generator = np.random.default_rng(0)
    patterns, labels = generator.integers(0, 200, (10, 28, 28)), generator.integers(0, 10, 250)
    np.savez(tmp_path / "digits.npz", images=patterns[labels] + generator.integers(0, 20, (250, 28, 28)), labels=labels)
    mnist_int8.main(tmp_path / "digits.npz")
    printed = capsys.readouterr().out
    for line in ("The calibration phase has", "depthwise.relu: int8", "INT8: 50 of 50", "the same, byte for byte"):
        assert line in printed
