"""The builder and its configuration: flags, profiles, timing caches, monitors, calibrators and selectors."""

import io
import json
import logging
import subprocess
import sys

import numpy as np
import pytest

import tensorkiln as tk
import tensorkiln.trt as trt
import tensorkiln.trt8 as trt8
from tensorkiln.runtime import cpu
from tests.support.onnx_models import relative_error
from tests.support.paths import FORMATS
from tests.trt.support import Log, execute, reloaded, start

RANDOM = np.random.default_rng(0)
FIRST, SECOND = (RANDOM.standard_normal(shape, np.float32) / 4 for shape in ((32, 3, 3, 3), (32, 1, 3, 3)))
IMAGES = RANDOM.standard_normal((8, 2, 3, 12, 12), np.float32)


def convolutions(api=trt, shape=(2, 3, 12, 12), flags=1):
    """A convolution with ReLU, and then a depthwise one."""
    builder, network, config = start(api, flags)
    first = network.add_convolution_nd(network.add_input("x", api.float32, shape), 32, (3, 3), FIRST)
    relu = network.add_activation(first.get_output(0), api.ActivationType.RELU)
    second = network.add_convolution_nd(relu.get_output(0), 32, (3, 3), SECOND)
    first.name, relu.name, second.name, second.num_groups = "first", "relu", "depthwise", 32
    second.get_output(0).name = "y"
    network.mark_output(second.get_output(0))
    return builder, network, config


def layers_of(engine):
    return json.loads(engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON))[
        "Layers"
    ]


def calibrator(base=trt.IInt8EntropyCalibrator2, images=IMAGES, cache=None):
    class Calibrator(base):
        def __init__(self):
            base.__init__(self)
            self.batches, self.cache = list(images), cache

        def get_batch_size(self):
            return images.shape[1]

        def get_batch(self, names):
            assert names == ["x"]
            return [self.batches.pop().ctypes.data] if self.batches else None

        def read_calibration_cache(self):
            return self.cache

        def write_calibration_cache(self, cache):
            self.cache = cache.tobytes()

    return Calibrator()


class Selector(trt.IAlgorithmSelector):
    def __init__(self, answer=lambda choices: list(range(len(choices)))):
        trt.IAlgorithmSelector.__init__(self)
        self.answer, self.counts, self.winners = answer, {}, {}

    def select_algorithms(self, context, choices):
        self.counts[context.name] = len(choices)
        return self.answer(choices)

    def report_algorithms(self, contexts, choices):
        self.winners |= {context.name: choice for context, choice in zip(contexts, choices, strict=True)}


@pytest.fixture(scope="module")
def wanted():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORKILN_DEVICE", "cpu")
        return execute(reloaded(*convolutions()), {"x": IMAGES[0]})["y"]


@pytest.mark.parametrize(
    ("api", "strictness"),
    [
        (trt, ()),
        (trt, ("OBEY_PRECISION_CONSTRAINTS", "REJECT_EMPTY_ALGORITHMS")),
        (trt8, ()),
        (trt8, ("STRICT_TYPES",)),
    ],
)
def test_a_depthwise_layer_has_choices_while_calibrating(api, strictness, wanted):
    builder, network, config = convolutions(api, *(((3, 12, 12), 0) if api is trt8 else ()))
    for flag in ("INT8", *strictness):
        config.set_flag(getattr(api.BuilderFlag, flag))
    for layer in network if strictness else ():
        layer.precision = api.int8
    if api is trt8:
        builder.max_batch_size = 2
    config.int8_calibrator, config.algorithm_selector = calibrator(), (selector := Selector())
    engine = reloaded(builder, network, config, api)
    assert (
        {"depthwise", "first + relu", "first + relu (calibration)"} <= selector.counts.keys() == selector.winners.keys()
    )
    assert min(selector.counts.values()) >= 1
    assert selector.winners["first + relu"].get_algorithm_io_info(0).dtype == trt.int8
    assert not strictness or selector.winners["depthwise"].get_algorithm_io_info(0).dtype == trt.int8
    assert 1e-3 < relative_error(execute(engine, {"x": IMAGES[0]})["y"], wanted) < 0.05


@pytest.mark.parametrize(
    ("base", "title"),
    [
        (trt.IInt8EntropyCalibrator, b"Entropy"),
        (trt.IInt8EntropyCalibrator2, b"Entropy"),
        (trt.IInt8LegacyCalibrator, b"Entropy"),
        (trt.IInt8MinMaxCalibrator, b"MinMax"),
    ],
)
def test_a_calibrators_cache_gives_the_same_engine(base, title):
    builder, network, config = convolutions()
    config.set_flag(trt.BuilderFlag.INT8)
    config.int8_calibrator = first = calibrator(base)
    plan = builder.build_serialized_network(network, config)
    assert (first.batches, title in first.cache.split()[0]) == ([], True)
    for images in (IMAGES, IMAGES[:0]):
        config.int8_calibrator = second = calibrator(base, images, first.cache)
        assert builder.build_serialized_network(network, config) == plan
        assert second.cache is first.cache


def test_a_calibration_profile_may_lie_outside_the_others(wanted):
    builder, network, config = convolutions(shape=(-1, 3, 12, 12))
    for batch, use in ((2, config.add_optimization_profile), (4, config.set_calibration_profile)):
        profile = builder.create_optimization_profile()
        profile.set_shape("x", *[(batch, 3, 12, 12)] * 3)
        use(profile)
    config.set_flag(trt.BuilderFlag.INT8)
    config.int8_calibrator = calibrator(images=IMAGES.reshape(4, 4, 3, 12, 12))
    assert 1e-3 < relative_error(execute(reloaded(builder, network, config), {"x": IMAGES[0]})["y"], wanted) < 0.05


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_formats_of_inputs_and_outputs(is_calibrated, wanted):
    builder, network, config = convolutions()
    network.get_input(0).allowed_formats = 1 << int(trt.TensorFormat.HWC)
    network.get_output(0).allowed_formats = 1 << int(trt.TensorFormat.CHW16)
    if is_calibrated:
        config.set_flag(trt.BuilderFlag.INT8)
        config.int8_calibrator = calibrator()
    engine = reloaded(builder, network, config)
    got = execute(engine, {"x": IMAGES[0].transpose(0, 2, 3, 1).reshape(IMAGES[0].shape)})["y"]
    error = relative_error(got.reshape(2, 2, 8, 8, 16).transpose(0, 1, 4, 2, 3).reshape(wanted.shape), wanted)
    assert 1e-3 < error < 0.05 if is_calibrated else error < 1e-6
    assert (engine.get_tensor_vectorized_dim("y"), engine.get_tensor_components_per_element("y")) == (1, 16)
    assert list(map(engine.create_execution_context().get_tensor_strides, "xy")) == [(432, 1, 36, 3), (128, 64, 8, 1)]


def test_formats_pad_the_channels_to_whole_vectors():
    builder, network, config = convolutions()
    network.unmark_output(network.get_output(0))
    x, y = network.get_input(0), network.add_unary(network.get_input(0), trt.UnaryOperation.NEG).get_output(0)
    y.name, x.allowed_formats = "negated", 1 << int(trt.TensorFormat.CHW2)
    network.mark_output(y)
    y.allowed_formats = 1 << int(trt.TensorFormat.HWC8)
    assert builder.is_network_supported(network, config)
    engine = reloaded(builder, network, config)
    context, image = engine.create_execution_context(), IMAGES[0]
    assert context.set_input_shape("x", image.shape)
    assert engine.get_tensor_shape("x") == context.get_tensor_shape("negated") == image.shape
    padded = np.pad(image, ((0, 0), (0, 1), (0, 0), (0, 0)), constant_values=np.nan)
    given, got = padded.reshape(2, 2, 2, 12, 12).transpose(0, 1, 3, 4, 2).copy(), np.ones((2, 12, 12, 8), np.float32)
    assert context.execute_v2([given.ctypes.data, got.ctypes.data])
    np.testing.assert_array_equal(got, np.pad(-image.transpose(0, 2, 3, 1), ((0, 0), (0, 0), (0, 0), (0, 5))))


def test_a_format_needs_its_dimensions():
    builder, network, config = convolutions()
    flat = network.add_input("flat", trt.float32, (2, 3))
    flat.allowed_formats = 1 << int(trt.TensorFormat.CHW4)
    network.mark_output(network.add_identity(flat).get_output(0))
    assert not builder.is_network_supported(network, config)
    assert "CHW4 needs 3 dimensions or more" in builder.logger.errors


def test_dynamic_ranges_need_no_calibrator(wanted):
    builder, network, config = convolutions()
    config.set_flag(trt.BuilderFlag.INT8)
    assert builder.build_serialized_network(network, config) is None
    assert "needs the range of each tensor" in builder.logger.errors
    for tensor in (network.get_input(0), *(layer.get_output(0) for layer in network)):
        tensor.set_dynamic_range(-5, 5)
    assert 1e-3 < relative_error(execute(reloaded(builder, network, config), {"x": IMAGES[0]})["y"], wanted) < 0.05


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"get_batch": lambda names: None}, "gave no batch"),
        ({"get_batch": lambda names: 1 / 0}, "gave no batch"),
        ({"get_batch": lambda names: [0]}, "Return a pointer for each of ['x']"),
        ({"get_algorithm": lambda: 1 / 0}, "get_algorithm raised"),
        ({"cache": "text"}, "Return bytes or None"),
        ({"cache": b"TRT-8601-EntropyCalibration2\ndata: 3c010a14\n"}, "from another model"),
    ],
)
def test_bad_calibrators(change, cause):
    builder, network, config = convolutions()
    config.set_flag(trt.BuilderFlag.INT8)
    config.int8_calibrator = calibrator()
    vars(config.int8_calibrator).update(change)
    assert builder.build_serialized_network(network, config) is None
    assert cause in builder.logger.errors


def test_a_selector_is_obeyed_and_its_faults_are_reported(capsys):
    builder, network, config = convolutions()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    last = []
    config.algorithm_selector = Selector(lambda own: last.append(own[-1].algorithm_variant.tactic) or [len(own) - 1])
    assert [int(layer["TacticValue"], 16) for layer in layers_of(reloaded(builder, network, config))] == last
    config.algorithm_selector = Selector(lambda _: 1 / 0)
    assert builder.build_serialized_network(network, config)
    assert "ZeroDivisionError" in capsys.readouterr().err
    config.algorithm_selector = Selector(lambda choices: [len(choices)])
    assert builder.build_serialized_network(network, config) is None
    config.algorithm_selector = Selector(lambda _: [])
    config.set_flag(trt.BuilderFlag.REJECT_EMPTY_ALGORITHMS)
    assert builder.build_serialized_network(network, config) is None
    assert "out of range" in builder.logger.errors
    assert "picked nothing" in builder.logger.errors


def test_a_timing_cache_takes_a_build_to_another_folder(monkeypatch, tmp_path):
    builder, network, config = convolutions()
    config.builder_optimization_level = 1
    config.set_timing_cache(config.create_timing_cache(b""), ignore_mismatch=False)
    plan, kept = builder.build_serialized_network(network, config), config.get_timing_cache().serialize()
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path))
    config.set_flag(trt.BuilderFlag.ERROR_ON_TIMING_CACHE_MISS)
    assert config.get_timing_cache().reset()
    assert builder.build_serialized_network(network, config) is None
    assert "timing cache lacks" in builder.logger.errors
    assert config.get_timing_cache().combine(config.create_timing_cache(kept), ignore_mismatch=False)
    assert builder.build_serialized_network(network, config) == plan


def test_a_tactic_that_is_over_the_workspace_is_no_miss_in_the_timing_cache():
    builder, network, config = start()
    x = network.add_input("x", trt.float32, (1, 64, 28, 28))
    network.mark_output(network.add_convolution_nd(x, 64, (3, 3), np.ones((64, 64, 3, 3), "f4")).get_output(0))
    config.builder_optimization_level = 1
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 1024)
    config.set_timing_cache(config.create_timing_cache(b""), ignore_mismatch=False)
    plan = builder.build_serialized_network(network, config)
    config.set_flag(trt.BuilderFlag.ERROR_ON_TIMING_CACHE_MISS)
    assert plan is not None
    assert builder.build_serialized_network(network, config) == plan


def test_timing_caches_of_version_1_and_of_others():
    builder, _, config = start()
    sample = (FORMATS / "timings-version-1.json").read_bytes()
    assert json.loads(config.create_timing_cache(sample).serialize()) == json.loads(sample)
    assert not builder.logger.warnings
    assert json.loads(config.create_timing_cache(b"\x01\x02\xff").serialize())["verdicts"] == {}
    assert "starts empty" in builder.logger.warnings


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_progress_monitor_sees_nested_phases_and_can_cancel(goes_on):
    events = []

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, phase_name, parent_phase, num_steps):
            events.append(("start", phase_name, parent_phase))

        def step_complete(self, phase_name, step):
            return goes_on

        def phase_finish(self, phase_name):
            events.append(("finish", phase_name))

    builder, network, config = convolutions()
    config.progress_monitor = Monitor()
    config.set_flag(trt.BuilderFlag.DISABLE_COMPILATION_CACHE)
    assert (builder.build_serialized_network(network, config) is not None) == goes_on
    assert ("cancelled" in builder.logger.errors) != goes_on
    outer, inner = "Building engine", "Compiling kernels"
    assert events[:3] == [("start", outer, None), ("start", inner, outer), ("finish", inner)]
    assert events[-1] == ("finish", outer)


@pytest.mark.parametrize("api", [trt, trt8])
def test_every_flag_takes_effect_or_says_that_it_has_none(api):
    effective = [
        "FP16",
        "BF16",
        "INT8",
        "TF32",
        "GPU_FALLBACK",
        "STRICT_TYPES",
        "REJECT_EMPTY_ALGORITHMS",
        "ERROR_ON_TIMING_CACHE_MISS",
    ]
    builder, network, config = convolutions(api)
    others = [flag for flag in api.BuilderFlag if flag.name not in effective]
    others = [flag for flag in others if not flag.name.startswith(("REFIT", "STRIP_", "DISABLE_", "OBEY_", "PREFER_"))]
    config.flags = sum(1 << int(flag) for flag in others)
    config.max_aux_streams = 2
    assert builder.is_network_supported(network, config)
    for subject in (*others, "max_aux_streams"):
        assert f"{subject} has no effect" in builder.logger.warnings


def test_dla_and_nvidias_libraries_are_absent():
    builder, network, config = convolutions()
    assert (builder.num_DLA_cores, config.can_run_on_DLA(network[0]), config.get_tactic_sources()) == (0, False, 24)
    assert config.set_tactic_sources(31)
    assert "absent, as tensorkiln never loads them: CUBLAS, CUBLAS_LT, CUDNN" in builder.logger.text(trt.Logger.INFO)
    config.default_device_type, config.DLA_core = trt.DeviceType.DLA, 0
    assert config.DLA_core == -1
    assert builder.build_serialized_network(network, config) is None
    assert "There is no DLA" in builder.logger.errors
    config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
    assert reloaded(builder, network, config).tactic_sources == 24


def test_profiles_are_checked():
    builder, network, config = convolutions(shape=(-1, 3, 12, 12))
    profile = builder.create_optimization_profile()
    assert (bool(profile), profile.get_shape("x")) == (True, [])
    with pytest.raises(RuntimeError, match="min <= opt <= max"):
        profile.set_shape("x", (2, 3), (1, 3), (4, 3))
    assert not builder.is_network_supported(network, config)
    assert "Call set_shape('x', min, opt, max)" in builder.logger.errors
    profile.set_shape("x", *[(1, 4, 12, 12)] * 3)
    assert config.add_optimization_profile(profile) == 0
    assert builder.build_serialized_network(network, config) is None
    assert "does not fit input 'x'" in builder.logger.errors


def test_version_7s_builder(wanted):
    builder, network, _ = convolutions(trt8, (3, 12, 12), 0)
    builder.max_batch_size, builder.max_workspace_size = 4, 1 << 20
    with builder.build_cuda_engine(network) as engine:
        assert relative_error(execute(engine, {"x": IMAGES[0]})["y"], wanted) < 1e-6


def test_a_cross_build_is_an_ordinary_engine_file(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORKILN_DEVICE", "sm_86")
    builder, network, config = convolutions()
    assert (builder.platform_has_fast_fp16, builder.platform_has_fast_int8, builder.platform_has_tf32) == (True,) * 3
    config.set_flag(trt.BuilderFlag.FP16)
    (tmp_path / "plan").write_bytes(builder.build_serialized_network(network, config))
    with pytest.raises(tk.DeviceError, match=r"(?s)built for sm_86.*--precision fp16"):
        tk.load(tmp_path / "plan", device="cpu")


def test_a_build_leaves_pythons_logging_as_it_was(caplog):
    caplog.set_level(logging.INFO, "tensorkiln")
    builder, network, config = convolutions()
    config.set_flag(trt.BuilderFlag.FP16)
    builder.build_serialized_network(network, config)
    assert "has no FP16 arithmetic" in builder.logger.warnings
    own = logging.getLogger("tensorkiln")
    assert (caplog.text, own.level, own.propagate, own.handlers) == ("", logging.INFO, True, [])


def test_running_needs_no_compiler_in_either_version(tmp_path):
    (tmp_path / "plan").write_bytes(reloaded(*convolutions()).serialize())
    script = """
import sys
sys.modules.update(dict.fromkeys(("onnx", "llvmlite", "click", "tensorkiln.ir")))
import tensorkiln.trt, tensorkiln.trt8
for api in (tensorkiln.trt, tensorkiln.trt8):
    engine = api.Runtime(api.Logger()).deserialize_cuda_engine(open("plan", "rb").read())
    print(engine.create_execution_context().get_tensor_shape("y"), api.nptype(api.float32).__name__)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed == "(2, 32, 8, 8) float32\n" * 2


def test_a_strongly_typed_network_keeps_its_types(monkeypatch):
    monkeypatch.setenv("TENSORKILN_DEVICE", "sm_86")
    builder, network, config = convolutions(flags=1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    config.set_flag(trt.BuilderFlag.FP16)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    assert "fp16" not in {layer["Precision"] for layer in layers_of(builder.build_engine_with_config(network, config))}
    assert "FP16 has no effect, as the network is strongly typed" in builder.logger.warnings


def test_attributes_of_other_versions_cannot_be_set():
    builder, _, config = start()
    for owner, name in ((config, "max_workspace_size"), (builder, "max_batch_size"), (builder, "fp16_mode")):
        with pytest.raises(AttributeError, match=name):
            setattr(owner, name, 1)


def test_an_implicit_batch_needs_no_shapes():
    builder, network, config = convolutions(trt8, (3, 12, 12), 0)
    builder.max_batch_size = 4
    context = reloaded(builder, network, config, trt8).create_execution_context()
    assert context.all_binding_shapes_specified
    assert context.set_binding_shape(0, (3, 12, 12))
    assert not context.execute_v2([8, 8])
    assert "execute(batch_size, bindings)" in builder.logger.errors


def test_a_cache_with_lines_deleted_is_used_and_a_refit_changes_ranges(wanted):
    builder, network, config = convolutions()
    config.flags = 1 << int(trt.BuilderFlag.INT8) | 1 << int(trt.BuilderFlag.REFIT)
    config.int8_calibrator = calibrator(cache=b"TRT-8601-EntropyCalibration2\nx: 3c010a14\n")
    engine = reloaded(builder, network, config)
    assert "may be from another model" in builder.logger.warnings
    assert relative_error(execute(engine, {"x": IMAGES[0]})["y"], wanted) > 0.1
    refitter = trt.Refitter(engine, builder.logger)
    assert (refitter.get_tensors_with_dynamic_range(), refitter.get_dynamic_range("x")[1]) == (
        ["x"],
        pytest.approx(1, 1e-3),
    )
    assert refitter.set_dynamic_range("x", (-4, 4))
    assert refitter.refit_cuda_engine()
    assert relative_error(execute(engine, {"x": IMAGES[0]})["y"], wanted) < 0.02


@pytest.mark.skipif(bool(cpu.missing_features(["AVX2"])), reason="the sample is for AVX2")
def test_the_first_releases_engine_is_refitted_with_its_own_settings():
    """It multiplies by the identity, in INT8 with a range of 4, for batches of 1 to 4."""
    log, x = Log(), np.linspace(-3, 6, 48, dtype=np.float32).reshape(3, 16)
    engine = trt.Runtime(log).deserialize_cuda_engine((FORMATS / "refittable-version-1-avx2.zip").read_bytes())
    np.testing.assert_allclose(execute(engine, {"x": x})["y"], np.minimum(x, 4), atol=0.03)
    before, refitter = engine._bundle, trt.Refitter(engine, log)
    assert refitter.set_weights("weights", trt.WeightsRole.CONSTANT, -2 * np.eye(16, dtype=np.float32))
    assert refitter.refit_cuda_engine(), log.errors
    np.testing.assert_allclose(execute(engine, {"x": x})["y"], -2 * np.minimum(x, 4), atol=0.06)
    old, new = (json.loads(bundle.extras["refit/index.json"]) for bundle in (before, engine._bundle))
    assert new == old


def test_building_into_a_writer():
    builder, network, config = convolutions()
    stream = io.BytesIO()
    assert builder.build_serialized_network_to_stream(network, config, stream)
    assert stream.getvalue() == builder.build_serialized_network(network, config)
