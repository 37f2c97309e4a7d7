"""One trtexec command, from its banner to its PASSED or FAILED line."""

from __future__ import annotations

import importlib
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorkiln import trt8, trt11
from tensorkiln._version import __version__
from tensorkiln.cli.options import run_plugins
from tensorkiln.cli.text import echo
from tensorkiln.cli.trtexec import flags, paths, reports
from tensorkiln.cli.trtexec.console import Console, required
from tensorkiln.cli.trtexec.feeding import make_inputs, names_in, ranges_of
from tensorkiln.cli.trtexec.flags import General, Settings
from tensorkiln.cli.trtexec.grammar import shape_text
from tensorkiln.cli.trtexec.running import Lane, measure
from tensorkiln.dtypes import Array
from tensorkiln.errors import BuildError, EngineError, Error
from tensorkiln.interfaces import Interface, using
from tensorkiln.trt import devices
from tensorkiln.trt.enums import LayerInformationFormat, TensorIOMode
from tensorkiln.trt.logger import listening
from tensorkiln.trt.running.engine import ICudaEngine

_VERSION_TAGS = {"11.1.0": "[TensorRT v110100]", "10.13.3": "[TensorRT v101303] [b9]", "8.6.1": "[TensorRT v8601]"}


def run(trt: Any, arguments: Sequence[str]) -> bool:
    """Whether it passed. `trt` is either version's API."""
    title = f"TensorRT.trtexec {_VERSION_TAGS[trt.__version__]} # {' '.join(['trtexec', *arguments])}"
    console, passed = Console(), False
    echo(f"&&&& RUNNING {title}")
    console.info(f"This is tensorkiln {__version__}, not NVIDIA's trtexec. Neither can load the other's engines.")
    try:
        with using(Interface.TRTEXEC), listening(console):
            _carry_out(trt, arguments, console)
        passed = True
    except Error as error:
        console.error(str(error))
    except MemoryError:
        console.error("This machine is out of memory. Free some, or use smaller shapes.")
    finally:
        echo(f"&&&& {'PASSED' if passed else 'FAILED'} {title}")
    return passed


def _carry_out(trt: Any, arguments: Sequence[str], console: Console) -> None:
    if not arguments or not {"-h", "--help"}.isdisjoint(arguments):
        for line in flags.help_lines():
            echo(line)
        return
    settings = flags.parse(arguments, console, is_11=trt is trt11)
    general = settings.general
    trt = trt8 if general.deploy else trt
    console.is_verbose = general.is_verbose
    console.info(f"TensorRT version: {trt.__version__}")
    paths.check(settings)
    _prepare(trt, general, console)
    plan = _build(trt, general.model, settings, console) if general.model else _load(general.engine or "", console)
    describes = general.dumps_layers or general.layers_file or general.dumps_ranges or general.dumps_refit
    # An engine that is only built may be for another machine.
    if general.engine or describes or not general.skips_running:
        started = time.perf_counter()
        engine = required(trt.Runtime(console).deserialize_cuda_engine(plan), "The engine could not be loaded")
        console.info(f"Engine deserialized in {time.perf_counter() - started:g} sec.")
        del plan
        if general.refits or (general.onnx and engine._is_stripped and not general.skips_running):
            _refit(trt, engine, general.onnx, console)
        _describe(trt, engine, general, console)
    if general.skips_running:
        console.info("Skipped inference phase since --skipInference is added.")
    elif engine.has_implicit_batch_dimension and not hasattr(engine, "max_batch_size"):
        raise EngineError("The engine has an implicit batch, which TensorRT 10 lacks. Run it with --trt 8.")
    else:
        _time(engine, settings, console)


def _prepare(trt: Any, general: General, console: Console) -> None:
    if general.gpu is not None:
        if (name := devices.to_build_for()).startswith("cuda") and "," not in name:
            os.environ[devices.VARIABLE] = f"cuda:{general.gpu}"
        else:
            console.no_effect("device", f"the device is {name}")
    trt.init_libnvinfer_plugins(console, "")
    run_plugins(general.plugins)


def _build(trt: Any, model: str, settings: Settings, console: Console) -> bytes:
    try:
        building = importlib.import_module(f"{__package__}.building")
    except ModuleNotFoundError as error:
        raise BuildError(
            f"Building needs the package {error.name}, which is missing. Install tensorkiln with its dependencies."
        ) from None
    plan: bytes = building.build(trt, model, settings, console)
    return plan


def _load(path: str, console: Console) -> bytes:
    started = time.perf_counter()
    plan = paths.read("loadEngine", path)
    console.info(f"Engine loaded in {time.perf_counter() - started:g} sec.")
    console.info(f"Loaded engine with size: {len(plan) / 2**20:g} MiB")
    return plan


def _refit(trt: Any, engine: ICudaEngine, model: str | None, console: Console) -> None:
    if not engine.refittable:
        raise EngineError("The engine is not refittable. Build it with --refit or --stripWeights.")
    started, refitter = time.perf_counter(), trt.Refitter(engine, console)
    is_read = trt.OnnxParserRefitter(refitter, console).refit_from_file(model)
    required(is_read and refitter.refit_cuda_engine(), "The engine could not be refitted")
    console.info(f"Engine refitted in {time.perf_counter() - started:g} sec.")


def _describe(trt: Any, engine: ICudaEngine, general: General, console: Console) -> None:
    if general.dumps_layers:
        console.info("Layer Information:")
        text = engine.create_engine_inspector().get_engine_information(LayerInformationFormat.ONELINE)
        console.info(*text.splitlines())
    if general.layers_file:
        text = engine.create_engine_inspector().get_engine_information(LayerInformationFormat.JSON)
        paths.write("exportLayerInfo", general.layers_file, text.encode())
    if general.dumps_ranges:
        console.info("Optimization Profile Information:")
        for profile in range(engine.num_optimization_profiles):
            for name in names_in(engine, TensorIOMode.INPUT):
                least, usual, most = map(shape_text, ranges_of(engine, name, profile))
                console.info(f"Model input {name} (profile {profile}): min={least}, opt={usual}, max={most}")
    if general.dumps_refit and not engine.refittable:
        console.no_effect("dumpRefit", "the engine was built without --refit")
    elif general.dumps_refit:
        refitter = trt.Refitter(engine, console)
        _print([f"{layer} {role.name.capitalize()}" for layer, role in zip(*refitter.get_all(), strict=True)], console)
        _print(refitter.get_all_weights(), console)


def _time(engine: ICudaEngine, settings: Settings, console: Console) -> None:
    own, device = settings.running, engine._loaded.device
    if engine._is_stripped:
        raise EngineError("The engine was saved without its weights. Add --refitFromOnnx --onnx=FILE.")
    if engine._loaded.programs[0].lengths:
        raise EngineError("The engine's state grows with each run, so no two are alike. Use `tensorkiln bench`.")
    console.info(f"Selected Device: {device.name}")
    inputs = make_inputs(engine, settings, console)
    with device.active():
        lanes = [Lane(engine, inputs, own) for _ in range(own.streams)]
        console.info(f"Created execution context with device memory size: {engine.device_memory_size_v2 / 2**20:g} MiB")
        outputs = lanes[0].results()
        for role, arrays in (("Input", inputs), ("Output", outputs)):
            for name, array in arrays.items():
                console.info(f"{role} binding for {name} with dimensions {shape_text(array.shape)} is created.")
        console.info("Starting inference")
        trace = measure(lanes, own)
        _print(reports.performance(trace, own, (own.batch or 1) if engine.has_implicit_batch_dimension else 1), console)
        if own.times_file:
            paths.write("exportTimes", own.times_file, reports.times_json(trace))
        _report_tensors(inputs, outputs, settings, console)
        runs = max(own.iterations, 1)
        times_ms = lanes[0].layer_times_ms(runs) if own.dumps_profile or own.profile_file else {}
    if own.dumps_profile:
        _print(reports.profile(times_ms, runs), console)
    if own.profile_file:
        paths.write("exportProfile", own.profile_file, reports.profile_json(times_ms, runs))


def _report_tensors(
    inputs: Mapping[str, Array], outputs: Mapping[str, Array], settings: Settings, console: Console
) -> None:
    own = settings.running
    if own.dumps_outputs:
        _print(reports.outputs(outputs), console)
    if own.outputs_file:
        paths.write("exportOutput", own.outputs_file, reports.outputs_json(outputs))
    if own.dumps_raw:
        roles = (("input", inputs), ("output", outputs))
        raw = [(reports.raw_name(name, role, array), array) for role, own in roles for name, array in own.items()]
        written = [("dumpRawBindingsToFile", path) for path, _ in raw]
        paths.check(settings, written)
        if settings.general.onnx:
            paths.spare_weights(settings.general.onnx, written)
        for path, array in raw:
            console.info(f"Writing {path}")
            paths.write("dumpRawBindingsToFile", path, array.tobytes())


def _print(lines: Iterable[str], console: Console) -> None:
    for line in lines:
        console.info(line)
