"""`tensorkiln trtexec`: its flags, and the lines and JSON that scripts read."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import tensorkiln as tk
import tensorkiln.trt as trt
import tensorkiln.trt8 as trt8
from tensorkiln.cli import command
from tensorkiln.cli.trtexec import grammar, reports
from tests.support import targets
from tests.support.onnx_models import Net, assert_matches, reference, relative_error, small_network
from tests.trt import support

NET, MODEL = small_network()
IMAGE = NET.sample((3, 3, 12, 12))
WANTED = reference(MODEL)({"image": IMAGE})
RANGE = "--minShapes=image:1x3x12x12 --optShapes=image:2x3x12x12 --maxShapes=image:4x3x12x12"
FEED = "--shapes=image:3x3x12x12 --loadInputs=image:image.raw --exportOutput=out.json"
BRIEFLY = "--duration=0 --warmUp=0"
FIGURES = "min = X ms, max = X ms, mean = X ms, median = X ms, " + ", ".join(
    f"percentile({percent}%) = X ms" for percent in (90, 95, 99)
)


def trtexec(line, code=0):
    """Its output, on both streams."""
    arguments = shlex.split(f"{BRIEFLY} {'--builderOptimizationLevel=0' * ('--onnx' in line)} {line}")
    result = CliRunner().invoke(command, ["trtexec", *arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    assert result.stdout.splitlines()[-1].startswith(f"&&&& {'FAILED' if code else 'PASSED'} TensorRT.trtexec [")
    return result.output


def exported(path="out.json", dtype=np.float32):
    return {
        item["name"]: np.array(item["values"], dtype).reshape(list(map(int, item["dimensions"].split("x"))))
        for item in json.loads(Path(path).read_text())
    }


def precisions():
    layers = json.loads(Path("layers.json").read_text())["Layers"]
    return {name: layer["Precision"] for layer in layers for name in layer["Name"].split(" + ")}


def save(net, *outputs):
    onnx.save(model := net.model(*outputs), "own.onnx")
    return model


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    path = tmp_path_factory.mktemp("trtexec") / "net.plan"
    targets.build_on("cpu", MODEL, shapes=NET.profile).save(path)
    return path


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, engine):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "net.onnx")
    IMAGE.tofile("image.raw")
    shutil.copy(engine, "net.plan")


def test_it_builds_runs_and_prints_what_scripts_parse():
    text = trtexec(f"--onnx=net.onnx --saveEngine=new.plan {RANGE} {FEED} --dumpOutput")
    lines = [re.sub(r"^\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\] \[I\] ", "", line) for line in text.splitlines()]
    assert lines[0].startswith("&&&& RUNNING TensorRT.trtexec [TensorRT v101303] [b9] # trtexec --duration=0 ")
    assert lines[-1] == lines[0].replace("RUNNING", "PASSED")
    assert re.match(r"This is tensorkiln \S+, not NVIDIA's", lines[1])
    plain = [re.sub(r"(?<= )[-0-9.e+]+(?= (ms|s|sec|qps)\b)", "X", line) for line in lines]
    start = plain.index("=== Performance summary ===")
    assert plain[start + 1 : start + 9] == [
        "Throughput: X qps",
        *(
            f"{name}: {FIGURES}"
            for name in ("Latency", "Enqueue Time", "H2D Latency", "GPU Compute Time", "D2H Latency")
        ),
        "Total Host Walltime: X s",
        "Total GPU Compute Time: X s",
    ]
    assert {"Engine built in X sec.", "Timing trace has 10 queries over X s"} <= set(plain)
    assert "[W]" not in text
    assert_matches(exported(), WANTED, 2e-5)
    printed = np.array(lines[lines.index("scores:0: (3x5)") + 1].split(), np.float32)
    np.testing.assert_allclose(printed, WANTED["scores:0"].ravel(), rtol=1e-4, atol=1e-5)
    assert_matches(tk.load("new.plan").run({"image": IMAGE}), WANTED, 2e-5)


def test_times_profiles_and_layers_are_exported():
    text = trtexec(
        f"--loadEngine=net.plan {FEED} --iterations=6 --avgRuns=3 --percentile=50 --exportTimes=times.json "
        "--dumpProfile --exportProfile=profile.json --dumpLayerInfo --exportLayerInfo=layers.json "
        "--dumpOptimizationProfile"
    )
    times, (count, *profile), layers = (
        json.loads(Path(f"{name}.json").read_text()) for name in ("times", "profile", "layers")
    )
    assert len(times) == 6
    for run in times:
        assert run["latencyMs"] == pytest.approx(run["h2dMs"] + run["computeMs"] + run["d2hMs"])
        assert run["startH2dMs"] <= run["startComputeMs"] <= run["startD2hMs"] <= run["endD2hMs"]
    assert count == {"count": 6}
    assert [layer["name"] for layer in profile] == [layer["Name"] for layer in layers["Layers"]]
    assert list(profile[0]) == ["name", "timeMs", "averageMs", "medianMs", "percentage"]
    assert sum(layer["percentage"] for layer in profile) == pytest.approx(100)
    assert text.count("Average on 3 runs - GPU latency: ") == 2
    assert re.search(r"percentile\(50%\) = \S+ ms\n", text)
    assert re.search(r"=== Profile \(6 iterations \) ===\n(.*\n)+.* 100\.0   Total\n", text)
    assert "Name: stem + stem_relu" in text
    assert "Model input image (profile 0): min=1x3x12x12, opt=2x3x12x12, max=4x3x12x12" in text
    assert_matches(exported(), WANTED, 2e-5)


def test_the_summary_has_trtexecs_percentiles():
    assert reports.summary([*range(20, 0, -1)], [0, 90, 99]) == (
        "min = 1 ms, max = 20 ms, mean = 10.5 ms, median = 10.5 ms, percentile(0%) = 1 ms, percentile(90%) = 18 ms, "
        "percentile(99%) = 20 ms"
    )


def test_raw_files_of_random_inputs_agree():
    assert "No shape is given for 'image', so it gets 1x3x12x12" in trtexec(
        "--loadEngine=net.plan --dumpRawBindingsToFile"
    )
    image = np.fromfile("image.input.1.3.12.12.fp32.raw", np.float32).reshape(1, 3, 12, 12)
    assert -1 <= image.min() < 0 < image.max() <= 1
    scores = np.fromfile("scores_0.output.1.5.fp32.raw", np.float32).reshape(1, 5)
    assert_matches({"scores:0": scores}, reference(MODEL)({"image": image}), 2e-5)


@pytest.mark.parametrize(
    ("flags", "batches"),
    [
        ("", (1, 1, 1)),
        ("--shapes='*':2x3x12x12", (2, 2, 2)),
        ("--minShapes=im*:1x3x12x12 --maxShapes=image:2x3x12x12", (1, 2, 2)),
    ],
)
def test_shapes_that_are_left_out_are_filled_in(flags, batches):
    text = trtexec(f"--onnx=net.onnx {flags} --dumpOptimizationProfile")
    assert "min={}x3x12x12, opt={}x3x12x12, max={}x3x12x12".format(*batches) in text
    assert f"Output binding for scores:0 with dimensions {batches[1]}x5" in text
    assert ("No shapes are given for 'image'" in text) == (not flags)


def test_there_can_be_several_profiles_and_streams():
    profiles = "--profile=0 --optShapes=image:1x3x12x12 --profile=1 --optShapes=image:3x3x12x12"
    text = trtexec(f"--onnx=net.onnx {profiles} --useProfile=1 --infStreams=2 {FEED} --noDataTransfers")
    assert "Timing trace has 20 queries" in text
    assert "H2D Latency: min = 0 ms, max = 0 ms" in text
    assert_matches(exported(), WANTED, 2e-5)


def test_shape_tensors_take_values():
    net = Net()
    model = save(net, net.Expand(net.input(1, 1, name="x:0"), net.input(2, dtype=np.int64, name="size")))
    np.float32([7]).tofile("x.raw")
    np.int64([1, 4]).tofile("size.raw")
    feed = "--exportOutput=out.json \"--loadInputs='x:0':x.raw\""
    trtexec(
        f"--onnx=own.onnx --minShapes=size:1x1 --optShapes=size:2x3 --maxShapes=size:4x4 --saveEngine=own.plan {feed}"
    )
    assert exported()[model.graph.output[0].name].tolist() == [[7] * 3] * 2
    for flags, wanted in ((" --shapes=size:3x1", [[7]] * 3), (",size:size.raw", [[7] * 4])):
        trtexec(f"--loadEngine=own.plan {feed}{flags}")
        assert exported()[model.graph.output[0].name].tolist() == wanted
    assert "is given 5x1, but the engine takes 1x1 to 4x4" in trtexec("--loadEngine=own.plan --shapes=size:5x1", 1)


def test_outputs_may_depend_on_data():
    net = Net()
    name = save(net, net.NonZero(net.input(4, name="x"))).graph.output[0].name
    trtexec("--onnx=own.onnx --saveEngine=own.plan --skipInference")
    for values, wanted in (([0, 2, 0, 3], [[1, 3]]), ([0] * 4, [[]])):
        np.float32(values).tofile("x.raw")
        trtexec("--loadEngine=own.plan --loadInputs=x:x.raw --exportOutput=out.json --dumpProfile")
        assert exported()[name].tolist() == wanted


def test_inputs_and_outputs_can_have_other_types():
    IMAGE.astype(np.float16).tofile("image.raw")
    trtexec(f"--onnx=net.onnx {FEED} --inputIOFormats=fp16:chw --outputIOFormats=fp16:hwc8+chw --saveEngine=new.plan")
    built = tk.load("new.plan")
    assert [info.dtype for info in built.inputs + built.outputs] == ["float16"] * 2
    assert_matches(exported(), WANTED, 5e-3)


def test_int8_has_dummy_ranges_or_a_cache():
    tk.build(
        MODEL,
        device="cpu",
        precision="int8",
        shapes=NET.profile,
        calibration=[{"image": IMAGE}],
        calibration_cache="net.cache",
        optimization_level=0,
    )
    cache = Path("net.cache").read_bytes()
    flags = f"--onnx=net.onnx --int8 {FEED} --profilingVerbosity=detailed --exportLayerInfo=layers.json"
    flags += " --precisionConstraints=obey --layerPrecisions=*:fp32,bo*:int8"
    assert "dummy ranges" in trtexec(flags)
    assert (precisions()["stem"], precisions()["body"]) == ("fp32", "int8")
    dummy = exported()["scores:0"]
    assert "dummy ranges" not in trtexec(f"{flags} --calib=net.cache")
    assert precisions()["body"] == "int8"
    assert 0 < relative_error(exported()["scores:0"], WANTED["scores:0"]) < 0.02
    assert not np.array_equal(dummy, exported()["scores:0"])
    assert Path("net.cache").read_bytes() == cache


def test_a_model_with_its_own_scales_gets_no_dummy_ranges():
    net, scale, zero = Net(), np.float32(0.05), np.int8(0)
    quantised = net.QuantizeLinear(net.input(3, 3, 12, 12, name="image"), scale, zero)
    weights = net.DequantizeLinear(net.rng.integers(-9, 9, (4, 3, 3, 3), np.int8), scale, zero)
    model = save(net, net.Conv(net.DequantizeLinear(quantised, scale, zero), weights))
    assert "[W]" not in trtexec(f"--onnx=own.onnx --int8 {FEED}")
    assert_matches(exported(), reference(model)({"image": IMAGE}), 1e-4)


def test_the_builder_gets_the_flags(monkeypatch):
    seen = []
    monkeypatch.setattr(trt.Builder, "build_serialized_network", lambda _, *given: seen.extend(given))
    trtexec(
        "--onnx=net.onnx --best --noTF32 --refit --memPoolSize=workspace:1.5G --tacticSources=-JIT_CONVOLUTIONS,+cudnn "
        "--builderOptimizationLevel=5 --precisionConstraints=prefer --layerOutputTypes=skip:fp16",
        1,
    )
    network, config = seen
    flags = {flag.name for flag in trt.BuilderFlag if config.get_flag(flag)}
    assert flags == {"FP16", "INT8", "REFIT", "PREFER_PRECISION_CONSTRAINTS"}
    assert config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == 3 << 29
    assert (config.get_tactic_sources(), config.builder_optimization_level) == (0b1100, 5)
    assert [layer.name for layer in network if layer.output_type_is_set(0)] == ["skip"]
    seen.clear()
    assert "--fp16 has no effect" in trtexec("--onnx=net.onnx --stronglyTyped --fp16", 1)
    assert seen[0].get_flag(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    assert not seen[1].get_flag(trt.BuilderFlag.FP16)


@pytest.mark.parametrize(
    ("line", "idle"),
    [
        ("--loadEngine=net.plan --fp16 --useCudaGraph --sparsity=enable", "fp16 useCudaGraph sparsity"),
        (
            "--loadEngine=net.plan --device=1 --batch=2 --dumpRefit",
            "device batch dumpRefit",
        ),
        ("--onnx=net.onnx --calib=image.raw --layerPrecisions=*:fp32", "calib layerPrecisions"),
        ("--onnx=net.onnx --precisionConstraints=obey --layerPrecisions=tip:fp32", "layerPrecisions"),
        ("--onnx=net.onnx --skipInference --dumpOutput", "dumpOutput duration warmUp"),
    ],
)
def test_a_flag_without_effect_says_so(line, idle):
    assert sorted(re.findall(r"\[W\] --(\w+)\S* has no effect: ", trtexec(line))) == sorted(idle.split())


def test_a_timing_cache_is_written_and_read_but_a_foreign_one_is_kept():
    net = Net()
    save(net, net.MatMul(net.input(8, 16), net.weights(16, 16)))
    flags = "--onnx=own.onnx --builderOptimizationLevel=1 --skipInference --timingCacheFile=timings"
    assert "lacks a tactic" in trtexec(f"{flags} --errorOnTimingCacheMiss", 1)
    trtexec(flags)
    trtexec(f"{flags} --errorOnTimingCacheMiss")
    Path("timings").write_bytes(b"NVIDIA's")
    assert "'timings' is left as it is" in trtexec(flags)
    assert Path("timings").read_bytes() == b"NVIDIA's"


def test_refittable_weights_are_listed():
    assert "[I] stem Kernel\n" in trtexec("--onnx=net.onnx --refit --dumpRefit --skipInference")


def test_python_plugins_are_loaded():
    Path("plugins.py").write_text("open('loaded', 'w').close()")
    trtexec("--loadEngine=net.plan --staticPlugins=plugins.py")
    assert Path("loaded").exists()


def test_version_8_has_its_own_flags_and_an_implicit_batch():
    text = trtexec(f"--trt=8 --onnx=net.onnx --explicitBatch --workspace=16 --buildOnly --saveEngine=new.plan {RANGE}")
    assert "[TensorRT v8601] # " in text
    assert "Performance summary" not in text
    assert_matches(tk.load("new.plan").run({"image": IMAGE}), WANTED, 2e-5)
    _, network, _ = support.start(trt8)
    layer = network.add_activation(network.add_input("image", trt.float32, (3, 12, 12)), trt.ActivationType.RELU)
    network.mark_output(layer.get_output(0))
    Path("old.plan").write_bytes(support.build(network, api=trt8, max_batch_size=4).serialize())
    flags = "--loadEngine=old.plan --loadInputs=image:image.raw --exportOutput=out.json --batch=3"
    assert "Timing trace has 30 queries" in trtexec(f"--trt=8 {flags}")
    np.testing.assert_array_equal(*exported().values(), np.maximum(IMAGE, 0))
    assert "Run it with --trt 8" in trtexec(flags, 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Give either --onnx=FILE"),
        ("--onnx=net.onnx --loadEngine=net.plan", "Give either --onnx=FILE"),
        ("--onnx=net.onnx --saveengine=a", "Unknown option: --saveengine=a. Did you mean --saveEngine?"),
        ("--onnx=net.onnx net.plan", "Unknown option: net.plan. Flags are like --flag=value"),
        ("--onnx net.onnx", "--onnx needs a value, joined to it by =. Write --onnx=FILE."),
        ("--uff=net.uff", "Convert the model"),
        ("--deploy=net.prototxt", "Add --output=BLOB"),
        ("--onnx=net.onnx --fp16=no", "--fp16 can't be 'no'. Write --fp16."),
        ("--onnx=net.onnx --shapes=image:1,3", "Write --shapes=NAME:1x3x224x224"),
        ("--onnx=net.onnx --duration=nan", "--duration can't be 'nan'. Write --duration=SECONDS."),
        ("--onnx=net.onnx --avgRuns=0", "--avgRuns can't be '0'"),
        ("--onnx=net.onnx --memPoolSize=work:1", "Write --memPoolSize=workspace:512"),
        ("--onnx=net.onnx --inputIOFormats=fp16:whc8", "Write --inputIOFormats=[fp16:]chw[+hwc8]"),
        ("--onnx=net.onnx --inputIOFormats=fp16:chw,fp32:chw", "has 2 types for 1 tensors"),
        ("--onnx=net.onnx --profile=2", "with no gaps"),
        ("--onnx=net.onnx --useDLACore=0", "add --allowGPUFallback"),
        ("--onnx=net.onnx --trt=8 --bf16", "--bf16 is newer than TensorRT 8.6"),
        ("--onnx=net.onnx --shapes=img:1x3x12x12", "--shapes names 'img', but the inputs are 'image'"),
        ("--onnx=net.onnx --shapes=image:1x4x12x12", "'image'"),
        ("--onnx=net.onnx --minShapes=image:2x3x12x12 --optShapes=image:1x3x12x12", "min <= opt <= max"),
        ("--onnx=none.onnx", "Can't read 'none.onnx' for --onnx: no such file"),
        ("--onnx=image.raw", "The model could not be parsed"),
        ("--onnx=net.onnx --int8 --calib=none", "Can't read 'none' for --calib"),
        ("--onnx=net.onnx --int8 --calib=image.raw --saveEngine=net.plan", "TRT-100300-EntropyCalibration2"),
        ("--onnx=net.onnx --saveEngine=./net.onnx", "is a file that this command reads"),
        ("--onnx=net.onnx --saveEngine=a --exportTimes=a", "would both write 'a'"),
        ("--onnx=net.onnx --saveEngine=none/a", "its folder does not exist"),
        ("--loadEngine=net.plan --saveEngine=a", "Copy the file instead"),
        ("--loadEngine=net.plan --exportOutput=net.plan", "is an engine that this command reads"),
        ("--loadEngine=net.onnx", "It may be an ONNX model"),
        ("--loadEngine=real.plan --skipInference", "a plan built by NVIDIA's TensorRT"),
        ("--loadEngine=net.plan --useProfile=1", "the engine's profiles are 0 to 0"),
        ("--loadEngine=net.plan --shapes=image:9x3x12x12", "the engine takes 1x3x12x12 to 4x3x12x12"),
        ("--loadEngine=net.plan --loadInputs=image:image.raw", "has 5,184 bytes, but the input 'image' is 1x3x12x12"),
    ],
)
def test_a_failure_names_its_cause_and_changes_no_file(line, message):
    Path("real.plan").write_bytes(b"ftrt" + bytes(100))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in "".join(own for own in trtexec(line, 1).splitlines() if "] [E] " in own)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_models_weights_are_not_written_over():
    onnx.save(onnx.load("net.onnx"), "net.onnx", save_as_external_data=True, location="net.data")
    assert "is a file that this command reads" in trtexec("--onnx=net.onnx --saveEngine=net.data", 1)


def test_names_may_have_colons_and_paths_may_have_drives():
    assert grammar.SHAPES.parse("a:1x3,'b:0':4,c:1:scalar") == {"a": (1, 3), "b:0": (4,), "c:1": ()}
    assert grammar.INPUTS.parse(r"a:C:\in.raw,'b:C':/in.raw") == {"a": r"C:\in.raw", "b:C": "/in.raw"}


def test_on_a_gpu_the_times_come_from_events(fake_driver, monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEVICE", "cuda")
    net = Net()
    name = save(net, net.Relu(net.input(3, 3, 12, 12, name="image"))).graph.output[0].name
    text = trtexec(f"--onnx=own.onnx --device=0 {FEED} --iterations=3 --exportTimes=times.json --dumpProfile")
    assert "Selected Device: cuda:0, Fake GPU" in text
    # The fake driver says that any two events are a millisecond apart.
    assert "GPU Compute Time: min = 1 ms, max = 1 ms" in text
    assert [run["latencyMs"] for run in json.loads(Path("times.json").read_text())] == [3] * 3
    np.testing.assert_array_equal(exported()[name], np.maximum(IMAGE, 0))
    assert "There is no GPU cuda:1" in trtexec("--onnx=own.onnx --device=1", 1)


@pytest.mark.gpu
def test_it_runs_on_a_card(monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEVICE", "cuda")
    trtexec(f"--onnx=net.onnx --noTF32 {RANGE} {FEED} --infStreams=2 --exportTimes=times.json --dumpProfile")
    assert_matches(exported(), WANTED, 2e-5)
    for run in json.loads(Path("times.json").read_text()):
        assert run["startH2dMs"] <= run["startComputeMs"] < run["endComputeMs"] <= run["endD2hMs"]


def test_an_engine_is_loaded_without_the_compiler():
    script = """
import sys
sys.modules.update(dict.fromkeys(("onnx", "llvmlite", "triton", "rich", "PIL", "tensorkiln.ir")))
from tensorkiln.cli import main
main()
"""

    def run(line):
        arguments = [sys.executable, "-c", script, "trtexec", *line.split()]
        return subprocess.run(arguments, capture_output=True, text=True, check=False)

    loaded = run(f"--loadEngine=net.plan {BRIEFLY} {FEED} --dumpProfile --dumpLayerInfo")
    assert (loaded.returncode, loaded.stderr) == (0, "")
    assert_matches(exported(), WANTED, 2e-5)
    assert "Building needs the package" in run("--onnx=net.onnx").stderr


def test_version_11_layouts_and_stripped_weights():
    IMAGE.transpose(0, 2, 3, 1).tofile("last.raw")
    feed = FEED.replace("image.raw", "last.raw")
    text = trtexec(f"--trt 11 --onnx=net.onnx {feed} --inputIOFormats=hwc --stripWeights --saveEngine=bare.plan")
    assert "[TensorRT v110100]" in text
    assert_matches(exported(), WANTED, 1e-5)
    assert "Add --refitFromOnnx" in trtexec("--loadEngine=bare.plan", 1)
    Path("out.json").unlink()
    trtexec(f"--loadEngine=bare.plan --refitFromOnnx --onnx=net.onnx {feed}")
    assert_matches(exported(), WANTED, 1e-5)
    assert "TensorRT 11 has no --fp16" in trtexec("--trt 11 --onnx=net.onnx --fp16", 1)
