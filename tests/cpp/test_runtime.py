"""The C API against Python's runtime, bit for bit. On the CPU it runs under the sanitizers."""

import json
import os
import pickle
import sys
import zipfile

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.plan.schema import FORMAT_VERSION
from tensorkiln.runtime import plugins
from tests.backends.cuda.test_warp_specialised import strided_convolutions
from tests.backends.test_regressions import FOLDERS
from tests.cpp import support
from tests.cpp.building import ROOT, call, program
from tests.cpp.support import Job, assert_identical, check_identical, platform_for, saved
from tests.plan.test_engine_file import rewrite_plan
from tests.suite import control, convolutions, indexing, tensors, transformers, vision, windows  # noqa: F401
from tests.suite.catalogue import CASES
from tests.support import targets
from tests.support.onnx_models import Net, small_network
from tests.support.paths import FORMATS

pytestmark = pytest.mark.usefixtures("lasting_compilers")

DEVICES = pytest.mark.parametrize("device", ["cpu", targets.CARD])
NET, MODEL = small_network()
IMAGE = NET.sample((2, 3, 12, 12))


@DEVICES
@pytest.mark.parametrize("name", CASES)
def test_the_catalogue(name, device, tmp_path):
    if (name, device) == ("scatters_that_collide", "cuda"):
        pytest.skip("a GPU adds them in no fixed order, so no two runs need agree")
    net, model = CASES[name].make()
    check_identical(targets.build_on(device, model, shapes=net.profile, bounds=net.bounds), net.feeds(), tmp_path)


def test_bf16_is_used_where_the_processor_has_it(tmp_path):
    engine = targets.build_on(f"cpu:avx512bf16,{targets.BASELINE_CPU}", MODEL, shapes=NET.profile, precision="bf16")
    check_identical(engine, NET.feeds(), tmp_path)


@DEVICES
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_regression_cases(folder, device, tmp_path):
    case = json.loads((folder / "case.json").read_text())
    shapes = {name: [bounds["min"], bounds["opt"], bounds["max"]] for name, bounds in case["shapes"].items()}
    options = {"precision": case["precision"], "calibration": next(folder.glob("calibration.npz"), None)}
    engine = targets.build_on(device, folder / "model.onnx", shapes=shapes, tf32=True, **options)
    check_identical(engine, [dict(np.load(path)) for path in sorted(folder.glob("inputs_*.npz"))], tmp_path)


@DEVICES
def test_a_context_for_each_thread_and_the_best_profile(device, tmp_path):
    engine = targets.build_on(device, MODEL, shapes=[NET.profile, {"image": (9, 3, 12, 12)}])
    feeds = [{"image": NET.sample((batch, 3, 12, 12))} for batch in (1, 9, 4, 2) * 5]
    job = Job().load(saved(engine, tmp_path))
    for inputs in feeds:
        job.run(inputs.values(), threads=8)
    for place, got in enumerate(job.results(platform_for(engine))[1:]):
        assert_identical(got, engine.run(feeds[place // 8]))


def on_fake_card(fake, calls=None, **options):
    def start(folder):
        (folder / "card.pickle").write_bytes(pickle.dumps((options, fake.sources)))
        command = [sys.executable, "-m", "tests.cpp.on_fake_card", program("runner_module", "plain")]
        call(*command, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)})
        (calls if calls is not None else {}).update(json.loads((folder / "calls.json").read_text()))

    return start


@pytest.mark.parametrize("name", ["compress_and_unique", "empty_tensors"])
def test_gpu_engines_on_a_fake_card(name, fake_driver, tmp_path):
    (net, model), calls = CASES[name].make(), {}
    engine = targets.build_on("interpreter", model, shapes=net.profile, bounds=net.bounds)
    check_identical(engine, net.feeds()[-1:], tmp_path, on_fake_card(fake_driver, calls))
    assert calls["cuGraphLaunch"] == 2 * calls["cuGraphInstantiateWithFlags"] > 0


def test_tma_descriptors_follow_their_buffers(fake_driver, monkeypatch, tmp_path):
    net, model = strided_convolutions(monkeypatch)
    check_identical(targets.build_on("interpreter", model), net.feeds()[:1], tmp_path, on_fake_card(fake_driver))


@pytest.mark.parametrize(("version", "has_pdl"), [(12020, False), (12030, True)])
def test_pdl_needs_a_driver_whose_graphs_have_it(version, has_pdl, fake_driver, tmp_path):
    net, calls = Net(), {}
    engine = targets.build_on("interpreter", net.model(net.Softmax(net.input(4, 16)), net.Softmax(net.input(2, 8))))
    check_identical(engine, net.feeds(), tmp_path, on_fake_card(fake_driver, calls, version=version))
    assert calls["cuGraphLaunch"] > 0
    assert bool(calls["PDL launches"]) == has_pdl


@pytest.mark.parametrize(
    "card",
    [{"capabilities": own} for own in [(75,), (87,), (89,), (90, 86), (110,), (120,), (90,), ()]]
    + [{"capabilities": (120,), "version": 12040}],
    ids=str,
)
def test_it_picks_the_target_that_python_does(card, fake_driver, install_driver, tmp_path):
    net = Net()
    model, inputs = net.model(net.MatMul(net.input(2, 16), net.weights(16, 16))), net.feeds()[0]
    path = saved(tk.build(model, device="sm_75,sm_86,sm_120,cpu", optimization_level=0, precision="fp16"), tmp_path)
    here = install_driver(type(fake_driver)(**card))
    here.sources = fake_driver.sources
    engine = tk.load(path)
    job = Job().load(path).run(inputs.values()).load(path, "cpu:avx2")
    target, outputs, named = job.results(start=on_fake_card(fake_driver, **card))
    assert (target, named) == (engine.device, "cpu:avx2")
    assert_identical(outputs, engine.run(inputs))


@pytest.mark.parametrize(
    ("card", "status", "said"),
    [
        (
            {"capabilities": (86,)},
            support.DEVICE,
            "It can't run on cuda:0 (Fake GPU, sm_86). Rebuild it with:\n  tensorkiln build",
        ),
        ({"capabilities": ()}, support.DEVICE, "finds no GPU"),
        ({"version": 11080}, support.DEVICE, "supports CUDA 11.8, but this needs CUDA 12.0"),
        ({"memory_bytes": 16}, support.MEMORY, "The GPU is out of memory"),
    ],
)
def test_a_card_that_does_not_do(card, status, said, fake_driver, tmp_path):
    path = saved(targets.build_on("interpreter", MODEL, shapes=NET.profile), tmp_path)
    (failure,) = Job().load(path).results(start=on_fake_card(fake_driver, **card))
    assert failure.status == status
    assert said in failure.message


@pytest.mark.parametrize("target", ["cpu", "interpreter", targets.CARD], indirect=True)
def test_an_index_out_of_range_fails_that_run_alone(target, tmp_path, request):
    net = Net()
    engine = targets.build_on(target, net.model(net.Gather(net.weights(5, 4), net.integers(0, 5, 3), name="lookup")))
    job, good = Job().load(saved(engine, tmp_path)), np.array([0, -5, 4])
    for ids in (good, np.array([0, 5, 1]), good):
        job.run([ids])
    start = on_fake_card(request.getfixturevalue("fake_driver")) if target == "interpreter" else None
    _, first, failure, last = job.results(platform_for(engine), start)
    assert failure.status == support.INPUT
    assert "at layer 'lookup': an index is out of range for a size of 5" in failure.message
    assert_identical(first, engine.run({"x0": good}))
    assert_identical(last, first)


def test_each_format_version_runs():
    with np.load(FORMATS / "sample.npz") as sample:
        for path in FORMATS.glob("version-*-avx2.zip"):
            inputs = {"image": sample["image"]}
            assert_identical(support.run_natively(path, inputs), tk.load(path).run(inputs))


@pytest.fixture
def path(tmp_path):
    return saved(targets.build_on("cpu", MODEL, shapes=NET.profile), tmp_path)


def test_wrong_files_and_devices_are_explained(path, tmp_path):
    files = {
        "empty": b"",
        "model": MODEL.SerializeToString(),
        "plan": b"ftrt" + bytes(99),
        "cut": path.read_bytes()[:-30],
    }
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    (newer := tmp_path / "newer").write_bytes(path.read_bytes())
    rewrite_plan(newer, lambda plan: plan.update(format_version=FORMAT_VERSION + 1))
    (stripped := tmp_path / "stripped").write_bytes(path.read_bytes())
    with zipfile.ZipFile(stripped, "a") as archive:
        archive.writestr("extras/stripped", b"0")
    wanted = {
        (stripped, ""): "was saved without its weights",
        (tmp_path / "absent", ""): "No such file",
        (tmp_path, ""): "Is a directory",
        (tmp_path / "empty", ""): "is empty",
        (tmp_path / "model", ""): "It may be an ONNX model",
        (tmp_path / "plan", ""): "built by NVIDIA's TensorRT",
        (tmp_path / "cut", ""): "is cut short",
        (newer, ""): f"has format version {FORMAT_VERSION + 1}, but this tensorkiln reads up to {FORMAT_VERSION}",
        (path, "gpu"): "'gpu' is not a device to run on",
        (
            path,
            "cuda",
        ): f"It can't run on cuda. Rebuild it with:\n  tensorkiln build model.onnx -o '{path}' --device cuda --pre",
    }
    job = Job()
    for arguments in wanted:
        job.load(*arguments)
    for failure, ((_, device), said) in zip(job.results(), wanted.items(), strict=True):
        assert failure.status == (support.DEVICE if device else support.ENGINE)
        assert said in failure.message


def test_wrong_shapes_are_refused_and_the_context_goes_on(path):
    job = Job().load(path).run([]).run([IMAGE[0]]).run([np.tile(IMAGE, (3, 1, 1, 1))]).run([IMAGE])
    _, unset, rank, size, outputs = job.results()
    assert {unset.status, rank.status, size.status} == {support.SHAPE}
    assert "Set its shape first" in unset.message
    assert "but this engine takes 4 dimensions there" in rank.message
    assert "has size 6 on axis 0 of [6, 3, 12, 12], but this engine accepts 1 to 4" in size.message
    assert_identical(outputs, tk.load(path).run({"image": IMAGE}))


def test_a_python_plugin_is_refused_by_name(monkeypatch, tmp_path):
    monkeypatch.setattr(plugins, "registrations", plugins.registrations)
    monkeypatch.setitem(plugins.registrations, "Halve", plugins.Registration(lambda x: x / 2, lambda x: [x], False))
    net = Net()
    (failure,) = (
        Job().load(saved(targets.build_on("cpu", net.model(net.Halve(net.input(3), name="half"))), tmp_path)).results()
    )
    assert failure.status == support.PLUGIN
    assert "Layer 'half' of this engine needs the plugin 'Halve', which is Python's" in failure.message
