"""trtexec's flags, of versions 11, 10 and 8.6 together. One table serves the parser and the help."""

from __future__ import annotations

import dataclasses
import difflib
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorkiln.cli.trtexec import grammar as spelled
from tensorkiln.cli.trtexec.console import Console
from tensorkiln.cli.trtexec.grammar import Format, Shape, Syntax
from tensorkiln.config import HIGHEST_LEVEL, BoundOrRange
from tensorkiln.errors import Error
from tensorkiln.trt.devices import NO_DLA
from tensorkiln.trt.enums import Enum, MemoryPoolType, ProfilingVerbosity
from tensorkiln.trt.values import DataType

T = TypeVar("T")


@dataclass(frozen=True)
class Flag:
    names: Sequence[str]
    syntax: Syntax[Any]
    summary: str


def _flag(names: str, syntax: Syntax[Any], default: Any, summary: str) -> Any:
    return dataclasses.field(default_factory=lambda: default, metadata={"flag": Flag(names.split(), syntax, summary)})


def _switch(names: str, summary: str) -> Any:
    return _flag(names, spelled.SWITCH, False, summary)


def _file(names: str, summary: str) -> Any:
    return _flag(names, spelled.FILE, None, summary)


_CONSTRAINTS = spelled.choice(
    {"none": None, "obey": "OBEY_PRECISION_CONSTRAINTS", "prefer": "PREFER_PRECISION_CONSTRAINTS"}
)


@dataclass(frozen=True)
class General:
    onnx: str | None = _file("onnx", "The model to build an engine from.")
    deploy: str | None = _file("deploy", "Or a Caffe prototxt, which gets an implicit batch and implies --trt 8.")
    engine: str | None = _file("loadEngine", "An engine to run instead.")
    refits: bool = _switch("refitFromOnnx", "Give the loaded engine the weights of --onnx.")
    shapes: Mapping[str, Shape] = _flag(
        "shapes", spelled.SHAPES, {}, "The shapes to run with, and to build for. For a shape tensor, its values."
    )
    skips_running: bool = _switch("skipInference buildOnly", "Don't run the engine.")
    gpu: int | None = _flag("device", spelled.INDEX, None, "The GPU. TENSORKILN_DEVICE=cpu picks the CPU.")
    plugins: Sequence[str] = _flag(
        "staticPlugins plugins dynamicPlugins", spelled.FILES, (), "Plugin libraries, or Python files."
    )
    is_verbose: bool = _switch("verbose", "Log every tactic too.")
    dumps_layers: bool = _switch("dumpLayerInfo", "Print the engine's layers, which are its kernels.")
    layers_file: str | None = _file("exportLayerInfo", "Write them as JSON.")
    dumps_ranges: bool = _switch("dumpOptimizationProfile", "Print the shapes that the engine takes.")
    dumps_refit: bool = _switch("dumpRefit", "Print the weights that can be refitted.")

    @property
    def model(self) -> str | None:
        """The one to build from."""
        return None if self.engine else self.onnx or self.deploy


@dataclass(frozen=True)
class Caffe:
    weights: str | None = _file("model", "The caffemodel. Without it, the weights are random.")
    outputs: Sequence[str] = _flag("output", spelled.NAMES, (), "The blobs to mark as outputs. Repeat it for more.")
    max_batch: int | None = _flag("maxBatch", spelled.COUNT, None, "The largest batch. The default is --batch.")


@dataclass(frozen=True)
class Profile:
    least: Mapping[str, Shape] = _flag("minShapes", spelled.SHAPES, {}, "The smallest shapes that the engine takes.")
    usual: Mapping[str, Shape] = _flag("optShapes", spelled.SHAPES, {}, "The shapes that it is tuned for.")
    most: Mapping[str, Shape] = _flag("maxShapes", spelled.SHAPES, {}, "The largest. One of the three fills in others.")


@dataclass(frozen=True)
class Building:
    engine_file: str | None = _file("saveEngine", "Write the engine.")
    bounds: Sequence[tuple[str, BoundOrRange]] = _flag(
        "bound", spelled.BOUND, (), "For a size that comes from data. Repeat it for each. Only tensorkiln has it."
    )
    is_strongly_typed: bool = _switch("stronglyTyped", "Keep the model's own types throughout.")
    has_no_tf32: bool = _switch("noTF32", "Keep FP32 GEMMs out of TF32.")
    calibration: str | None = _file("calib", "A calibration cache for --int8, which otherwise has dummy ranges.")
    input_formats: Sequence[Format] = _flag("inputIOFormats", spelled.FORMATS, (), "For all inputs, or for each.")
    output_formats: Sequence[Format] = _flag("outputIOFormats", spelled.FORMATS, (), "For all outputs, or for each.")
    constraints: str | None = _flag("precisionConstraints", _CONSTRAINTS, None, "How far the next two bind.")
    layer_precisions: Mapping[str, DataType] = _flag("layerPrecisions", spelled.PRECISIONS, {}, "Names may have a *.")
    layer_output_types: Mapping[str, Sequence[DataType]] = _flag(
        "layerOutputTypes", spelled.OUTPUT_TYPES, {}, "For all of a layer's outputs, or for each."
    )
    pools: Mapping[MemoryPoolType, int] = _flag("memPoolSize", spelled.POOLS, {}, "The default unit is M.")
    workspace_bytes: int | None = _flag("workspace", spelled.MEBIBYTES, None, "The same, in version 8's spelling.")
    sources: Sequence[tuple[Enum, bool]] = _flag("tacticSources", spelled.SOURCES, (), "cuBLAS and cuDNN are absent.")
    timing_cache: str | None = _file("timingCacheFile", "Read timings if it exists, and write them.")
    level: int | None = _flag(
        "builderOptimizationLevel", spelled.INDEX, None, f"0 times nothing; {HIGHEST_LEVEL} times the most."
    )
    verbosity: ProfilingVerbosity | None = _flag("profilingVerbosity nvtxMode", spelled.VERBOSITY, None, "Of layers.")  # noqa: RUF009
    dla_core: int | None = _flag("useDLACore", spelled.INDEX, None, "There is no DLA: add --allowGPUFallback.")


@dataclass(frozen=True)
class Running:
    inputs: Mapping[str, str] = _flag("loadInputs", spelled.INPUTS, {}, "Raw files. Other inputs are random.")
    profile: int = _flag("useProfile", spelled.INDEX, 0, "The profile to run with.")
    batch: int | None = _flag("batch", spelled.COUNT, None, "For an engine with an implicit batch, under --trt 8.")
    iterations: int = _flag("iterations", spelled.INDEX, 10, "Time at least this many runs (10).")
    duration_s: float = _flag("duration", spelled.SECONDS, 3.0, "Time for at least this long (3). -1 never ends.")
    warm_up_ms: float = _flag("warmUp", spelled.MILLISECONDS, 200.0, "Run for this long first (200).")
    idle_ms: float = _flag("idleTime", spelled.MILLISECONDS, 0.0, "Sleep between runs.")
    streams: int = _flag("infStreams streams", spelled.COUNT, 1, "How many contexts run side by side.")
    skips_copies: bool = _switch("noDataTransfers", "Copy the inputs in, and the outputs out, only once.")
    includes_copies: bool = _switch("includeDataTransfers", "Under --trt 11, copy them for each run.")
    exposes_copies: bool = _switch("exposeDMA", "Don't let one run's copies overlap another run.")
    runs_per_average: int = _flag("avgRuns", spelled.COUNT, 10, "How many runs each line of the trace covers (10).")
    percents: Sequence[float] = _flag("percentile", spelled.PERCENTS, (90, 95, 99), "Those in the summary.")
    times_file: str | None = _file("exportTimes", "Write each run's times as JSON.")
    dumps_outputs: bool = _switch("dumpOutput", "Print the outputs.")
    outputs_file: str | None = _file("exportOutput", "Write them as JSON.")
    dumps_raw: bool = _switch("dumpRawBindingsToFile", "Write each input and output to a raw file in this folder.")
    dumps_profile: bool = _switch("dumpProfile", "Print each layer's time.")
    profile_file: str | None = _file("exportProfile", "Write them as JSON.")


BUILDER_FLAGS = {
    "fp16": "FP16",
    "bf16": "BF16",
    "int8": "INT8",
    "fp8": "FP8",
    "best": "FP16 INT8",
    "refit": "REFIT",
    "stripWeights": "STRIP_PLAN",
    "stripAllWeights": "STRIP_PLAN",
    "weightless": "STRIP_PLAN",
    "allowGPUFallback": "GPU_FALLBACK",
    "noBuilderCache": "DISABLE_TIMING_CACHE",
    "noCompilationCache": "DISABLE_COMPILATION_CACHE",
    "errorOnTimingCacheMiss": "ERROR_ON_TIMING_CACHE_MISS",
}
"""Switches that only set members of BuilderFlag."""


def _by_flag(reasons: Mapping[str, str]) -> dict[str, str]:
    return {name: reason for names, reason in reasons.items() for name in names.split()}


_WITHOUT_EFFECT = _by_flag(
    {
        "explicitBatch": "an ONNX model always has an explicit batch, and a Caffe model an implicit one",
        "explicitPrecision": "Q/DQ layers need no flag",
        "int4": "INT4 weights need no flag",
        "sparsity": "zeros are multiplied like any weights",
        "directIO": "an input or output is copied only where that is needed or faster",
        "minShapesCalib optShapesCalib maxShapesCalib calibProfile": "--calib reads ranges, and runs no data",
        "avgTiming minTiming": "each tactic is timed until its time is steady",
        "heuristic maxTactics tilingOptimizationLevel l2LimitForTiling": "--builderOptimizationLevel sets the effort",
        "versionCompatible vc": "every engine opens in later releases",
        "excludeLeanRuntime useRuntime leanDLLPath": "there is one runtime, and no engine holds it",
        "hardwareCompatibilityLevel runtimePlatform": "an engine is for the device that TENSORKILN_DEVICE names",
        "allowWeightStreaming weightStreamingBudget": "all weights stay on the device",
        "layerDeviceTypes uint8AsymmetricQuantizationDLA adjustForDLA reportCapabilityDLA": NO_DLA,
        "pluginInstanceNorm pi": "the plugin is the same code as the layer",
        "setPluginsToSerialize ignoreParsedPluginLibs": "give the libraries with --staticPlugins",
        "tempdir tempfileControls": "loading writes no files",
        "maxAuxStreams": "an engine uses one stream",
        "markDebug markUnfusedTensorsAsDebugTensors saveDebugTensors saveAllDebugTensors": (
            "`tensorkiln verify` shows the tensors inside an engine"
        ),
        "preview monitorMemory distributiveIndependence restricted consistency persistentCacheRatio": (
            "tensorkiln has no such feature"
        ),
        "useManagedMemory allocationStrategy": "each context has one block of device memory, planned by the build",
        "decomposableAttentions": "attention is one kernel where it can be, and else several",
        "enablePluginOverride": "ONNX's own operators always come before plugins",
        "useCudaGraph noCudaGraph": "on a GPU, runs that repeat are always replayed from a CUDA graph",
        "useSpinWait noSpinWait sleepTime": "the driver decides how the host waits",
        "threads": "one thread queues the work of every stream",
        "separateProfileRun": "layers are always timed in runs of their own",
        "asyncFileReader timeDeserialize": "an engine is read in one piece, and the time is always printed",
        "timeRefit": "refits are not timed",
    }
)
_REFUSED = _by_flag(
    {
        "uff uffInput uffNHWC": "it is for UFF. Convert the model, and give --onnx=FILE",
        "safe safetyPlugins dumpKernelText remoteAutoTuningConfig cpuOnly": "there is no safety runtime. Drop it",
        "buildDLAStandalone": f"{NO_DLA}. Drop it",
        "loadRefOutputs refPair accuracyAlgorithm accuracyThreshold atol rtol": "`tensorkiln verify` checks outputs",
        "setBuildRoute helpBuildRoute tuneBuildRoutes tuneBuildRouteFile tuningSearch tuningTimeOut tuningCacheFile "
        "tuningResultFile saveAllEngines dryRun continue": "there are no build routes. Use --builderOptimizationLevel",
        "getPlanVersionOnly": "an engine has no TensorRT version. Use `tensorkiln inspect`",
    }
)
_GONE_IN_11 = (
    *("fp16", "bf16", "int8", "fp8", "int4", "best", "calib", "weightless"),
    *("precisionConstraints", "layerPrecisions", "layerOutputTypes"),
)
_NEXT_PROFILE = Flag(["profile"], spelled.INDEX, "Start this profile. The shapes that follow are its own.")
_FLAGS: dict[str, tuple[type, str, Flag]] = {
    name: (section, field.name, field.metadata["flag"])
    for section in (General, Caffe, Profile, Building, Running)
    for field in dataclasses.fields(section)
    for name in field.metadata["flag"].names
}


@dataclass(frozen=True)
class Settings:
    general: General
    caffe: Caffe
    profiles: Sequence[Profile]
    building: Building
    builder_flags: Sequence[str]
    """Keys of BUILDER_FLAGS."""
    running: Running


def parse(arguments: Sequence[str], console: Console, *, is_11: bool = False) -> Settings:
    """Raises Error for a wrong flag, and warns of each that has no effect."""
    fields: dict[type, dict[str, Any]] = {General: {}, Caffe: {}, Profile: {}, Building: {}, Running: {}}
    profiles, switches, given = {0: fields[Profile]}, list[str](), dict[str, type]()
    for argument in arguments:
        name, text = _split(argument)
        if is_11 and name in _GONE_IN_11:
            raise Error(f"TensorRT 11 has no --{name}, as it keeps the model's own types. Drop it, or use --trt 10.")
        if name in _WITHOUT_EFFECT:
            console.no_effect(name, _WITHOUT_EFFECT[name])
        elif name in BUILDER_FLAGS:
            switches += [name] * _value(name, spelled.SWITCH, text)
            given[name] = Building
        elif name in _NEXT_PROFILE.names:
            fields[Profile] = profiles.setdefault(_value(name, _NEXT_PROFILE.syntax, text), {})
        else:
            given[name], field, flag = _FLAGS[name]
            value, own = _value(name, flag.syntax, text), fields[given[name]]
            own[field] = (
                own.get(field, []) + value if flag.syntax in (spelled.FILES, spelled.NAMES, spelled.BOUND) else value
            )
    if max(profiles) >= len(profiles):
        raise Error(f"--profile gives the numbers {sorted(profiles)}. Number the profiles from 0, with no gaps.")
    if is_11:
        fields[Building]["is_strongly_typed"] = True
        fields[Running].setdefault("skips_copies", not fields[Running].get("includes_copies"))
    settings = Settings(
        General(**fields[General]),
        Caffe(**fields[Caffe]),
        [Profile(**profiles[number]) for number in sorted(profiles)],
        Building(**fields[Building]),
        switches,
        Running(**fields[Running]),
    )
    _check_stages(settings.general, given, console)
    return settings


def _split(argument: str) -> tuple[str, str]:
    flag, _, text = ("--verbose" if argument == "-v" else argument).partition("=")
    name, known = flag.removeprefix("--"), [*_FLAGS, *BUILDER_FLAGS, *_WITHOUT_EFFECT, *_NEXT_PROFILE.names]
    if flag.startswith("--") and name in _REFUSED:
        raise Error(f"{flag} is not supported: {_REFUSED[name]}.")
    if not flag.startswith("--") or name not in known:
        spellings = {own.lower(): own for own in known}
        near = difflib.get_close_matches(flag.lstrip("-").lower(), spellings, 1, 0.7)
        advice = f"Did you mean --{spellings[near[0]]}?" if near else "Flags are like --flag=value; --help lists them."
        raise Error(f"Unknown option: {argument}. {advice}")
    return name, text


def _value(name: str, syntax: Syntax[T], text: str) -> T:
    try:
        return syntax.parse(text)
    except ValueError as error:
        # Python's own phrases, as of float(), quote the text again and add nothing.
        reason = f": {error}" if error.args and text not in str(error) else ""
        problem = f"can't be {text!r}{reason}" if text else "needs a value, joined to it by ="
        raise Error(f"--{name} {problem}. Write {_usage(name, syntax)}.") from None


def _check_stages(general: General, given: Mapping[str, type], console: Console) -> None:
    if general.refits and not (general.onnx and general.engine):
        raise Error("--refitFromOnnx needs both --loadEngine=FILE and --onnx=FILE.")
    if [general.onnx, general.deploy, general.engine].count(None) != 2 - general.refits:
        raise Error("Give either --onnx=FILE or --deploy=FILE to build an engine, or --loadEngine=FILE to run one.")
    if general.deploy and "output" not in given:
        raise Error("--deploy needs the names of the outputs. Add --output=BLOB.")
    if general.engine and "saveEngine" in given:
        raise Error("--saveEngine can't go with --loadEngine, as nothing is built. Copy the file instead.")
    for name, section in given.items():
        if general.engine and section in (Building, Profile) and name != "optShapes":
            console.no_effect(name, "the engine is loaded, not built")
        elif section is Caffe and not general.deploy:
            console.no_effect(name, "it is for a Caffe model, which --deploy gives")
        elif general.skips_running and section is Running and not (general.deploy and name == "batch"):
            console.no_effect(name, "the engine is not run")


def _usage(name: str, syntax: Syntax[Any]) -> str:
    return f"--{name}={syntax.form}".rstrip("=")


def help_lines() -> Iterator[str]:
    def listed(text: str) -> list[str]:
        return textwrap.wrap(text, 116, initial_indent="  ", subsequent_indent="  ")

    def described(*sections: type, also: Sequence[Flag] = ()) -> Iterator[str]:
        own = (flag for name, (section, _, flag) in _FLAGS.items() if section in sections and name == flag.names[0])
        for flag in (*also, *own):
            others = "".join(f" Also --{name}." for name in flag.names[1:])
            yield f"  {_usage(flag.names[0], flag.syntax):<42}  {flag.summary}{others}"

    yield "Usage: tensorkiln trtexec [--trt 8|10|11] --flag=value..."
    yield from ("", "=== General ===", *described(General))
    yield from ("", "=== Caffe ===", *described(Caffe))
    yield from ("", "=== Building ===", *described(Profile, Building, also=[_NEXT_PROFILE]))
    yield from listed(" ".join(f"--{name}" for name in BUILDER_FLAGS))
    yield from ("", "=== Running ===", *described(Running))
    yield from ("", "=== Accepted, with no effect ===", *listed(" ".join(f"--{name}" for name in _WITHOUT_EFFECT)))
