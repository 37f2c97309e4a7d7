"""From an ONNX or a Caffe model to a serialised engine."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tensorkiln.cli.trtexec import paths
from tensorkiln.cli.trtexec.console import Console, required
from tensorkiln.cli.trtexec.flags import BUILDER_FLAGS, Building, Profile, Settings
from tensorkiln.cli.trtexec.grammar import TYPE_NAMES, Format, Shape, for_inputs, look_up, matches, shape_text
from tensorkiln.errors import BuildError
from tensorkiln.network.bounds import parse_bound
from tensorkiln.trt.building.builder import Builder
from tensorkiln.trt.building.calibrators import IInt8EntropyCalibrator2
from tensorkiln.trt.building.config import IBuilderConfig
from tensorkiln.trt.building.profile import IOptimizationProfile
from tensorkiln.trt.building.timing import ITimingCache
from tensorkiln.trt.enums import DeviceType, MemoryPoolType, mask_of
from tensorkiln.trt.network import INetworkDefinition
from tensorkiln.trt.network.handles import ILayer, ITensor
from tensorkiln.trt.values import DataType

T = TypeVar("T")

_FLOATS = (DataType.FLOAT, DataType.HALF, DataType.BF16)
_PRECISIONS = frozenset({"FP16", "BF16", "INT8", "FP8"})
_DUMMY_INPUT_LIMIT, _DUMMY_LIMIT = 2.0, 4.0


class _Cached(IInt8EntropyCalibrator2):
    def __init__(self, path: str) -> None:
        self._contents = paths.read("calib", path)
        if not self._contents.strip():
            raise BuildError(f"The calibration cache {path!r} is empty. Write one with `tensorkiln build`.")

    def read_calibration_cache(self) -> bytes:
        return self._contents


def build(trt: Any, model: str, settings: Settings, console: Console) -> bytes:
    """`trt` is either version's API."""
    builder: Builder = trt.Builder(console)
    own, config = settings.building, builder.create_builder_config()
    network = (_parse_caffe if settings.general.deploy else _parse)(trt, builder, model, settings, console)
    _set_flags(trt, config, settings, console)
    _set_limits(trt, config, own)
    for number, profile in enumerate(settings.profiles):
        shapes = _profile(builder, network, profile, settings.general.shapes, console)
        for name, given in own.bounds:
            bound = parse_bound(name, given)
            shapes.set_shape_input(name, bound.low, bound.typical, bound.high)
        config.add_optimization_profile(shapes)
        _show_profile(network, shapes, number, console)
    _set_formats("inputIOFormats", own.input_formats, _inputs(network))
    _set_formats("outputIOFormats", own.output_formats, _outputs(network))
    _set_precisions(network, own, console)
    _set_ranges(network, config, own.calibration, "INT8" in config._flag_names(), console)
    timings = _read_timings(own.timing_cache, console) if own.timing_cache else None
    if timings:
        config.set_timing_cache(timings, ignore_mismatch=False)

    started = time.perf_counter()
    plan = required(builder.build_serialized_network(network, config), "The engine could not be built")
    console.info(f"Engine built in {time.perf_counter() - started:g} sec.")
    console.info(f"Created engine with size: {len(plan) / 2**20:g} MiB")
    if own.engine_file:
        paths.write("saveEngine", own.engine_file, plan)
    if own.timing_cache and timings:
        paths.write("timingCacheFile", own.timing_cache, timings.serialize())
    return plan


def _parse(trt: Any, builder: Builder, model: str, settings: Settings, console: Console) -> INetworkDefinition:
    name = "STRONGLY_TYPED" if settings.building.is_strongly_typed else "EXPLICIT_BATCH"
    network = builder.create_network(mask_of([_member(trt.NetworkDefinitionCreationFlag, name, "stronglyTyped")]))
    started = time.perf_counter()
    console.info("Start parsing network model.")
    required(trt.OnnxParser(network, console).parse_from_file(model), "The model could not be parsed")
    console.info(f"Finished parsing network model. Parse time: {time.perf_counter() - started:g}")
    paths.spare_weights(model, paths.destinations(settings))
    return network


def _parse_caffe(trt: Any, builder: Any, model: str, settings: Settings, _console: Console) -> INetworkDefinition:
    if settings.building.is_strongly_typed:
        raise BuildError("A Caffe model has no types of its own. Drop --stronglyTyped.")
    own, batch = settings.caffe, settings.running.batch or 1
    if batch > (own.max_batch or batch):
        raise BuildError(f"--batch is {batch}, which is more than --maxBatch. Raise that, or drop it.")
    builder.max_batch_size = own.max_batch or batch
    network: INetworkDefinition = builder.create_network()
    blobs = required(
        trt.CaffeParser().parse(model, own.weights, network, DataType.FLOAT), "The model could not be parsed"
    )
    for name in own.outputs:
        if (tensor := blobs.find(name)) is None:
            raise BuildError(f"The model has no blob {name!r}. Give --output the top of one of its layers.")
        network.mark_output(tensor)
    return network


def _member(enumeration: Any, name: str, flag: str) -> Any:
    if name not in enumeration.__members__:
        raise BuildError(f"--{flag} is newer than TensorRT 8.6. Drop it, or drop --trt 8.")
    return enumeration[name]


def _set_flags(trt: Any, config: IBuilderConfig, settings: Settings, console: Console) -> None:
    own = settings.building
    for flag in settings.builder_flags:
        names = BUILDER_FLAGS[flag].split()
        if own.is_strongly_typed and _PRECISIONS.issuperset(names):
            console.no_effect(flag, "--stronglyTyped keeps the model's types")
        else:
            config.flags |= mask_of(_member(trt.BuilderFlag, name, flag) for name in names)
    if own.constraints:
        config.set_flag(trt.BuilderFlag[own.constraints])
    if own.has_no_tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    if own.dla_core is not None:
        if not config.get_flag(trt.BuilderFlag.GPU_FALLBACK):
            raise BuildError("There is no DLA. Drop --useDLACore, or add --allowGPUFallback.")
        config.default_device_type = DeviceType.DLA


def _set_limits(trt: Any, config: IBuilderConfig, own: Building) -> None:
    if own.verbosity is not None:
        config.profiling_verbosity = own.verbosity
    if own.level is not None:
        config.builder_optimization_level = own.level
    if own.workspace_bytes is not None:
        config.set_memory_pool_limit(MemoryPoolType.WORKSPACE, own.workspace_bytes)
    for pool, size_bytes in own.pools.items():
        config.set_memory_pool_limit(pool, size_bytes)
    if own.sources:
        known = [
            (trt.TacticSource[item.name], is_on) for item, is_on in own.sources if hasattr(trt.TacticSource, item.name)
        ]
        added, removed = (mask_of(source for source, is_on in known if is_on is side) for side in (True, False))
        config.set_tactic_sources((config.get_tactic_sources() | added) & ~removed)


def _inputs(network: INetworkDefinition) -> list[ITensor]:
    return [network.get_input(place) for place in range(network.num_inputs)]


def _outputs(network: INetworkDefinition) -> list[ITensor]:
    return [network.get_output(place) for place in range(network.num_outputs)]


def _layers(network: INetworkDefinition) -> Iterator[tuple[ILayer, dict[int, ITensor]]]:
    """Those that compute floats, with these outputs by their places."""
    for layer in map(network.get_layer, range(network.num_layers)):
        outputs = enumerate(map(layer.get_output, range(layer.num_outputs)))
        floats = {place: tensor for place, tensor in outputs if tensor and tensor.dtype in _FLOATS}
        if floats and layer.type.name != "CONSTANT":
            yield layer, floats


def _profile(
    builder: Builder, network: INetworkDefinition, given: Profile, shapes: Mapping[str, Shape], console: Console
) -> IOptimizationProfile:
    inputs, profile = {tensor.name: tensor for tensor in _inputs(network)}, builder.create_optimization_profile()
    flags = {"minShapes": given.least, "optShapes": given.usual, "maxShapes": given.most, "shapes": shapes}
    least, usual, most, running = (for_inputs(flag, own, inputs) for flag, own in flags.items())
    usual = running | least | most | usual
    for name, tensor in inputs.items():
        declared, holds_sizes = tuple(tensor.shape), tensor.is_shape_tensor
        if name not in usual:
            if -1 not in declared and not holds_sizes:
                continue
            usual[name] = (1,) * abs(declared[0] if declared else 1) if holds_sizes else tuple(map(abs, declared))
            console.warn(f"No shapes are given for {name!r}, so it gets {shape_text(usual[name])}. See --shapes.")
        rows = least.get(name, usual[name]), usual[name], most.get(name, usual[name])
        try:
            (profile.set_shape_input if holds_sizes else profile.set_shape)(name, *rows)
        except (RuntimeError, ValueError) as error:
            raise BuildError(str(error)) from None
    return profile


def _show_profile(network: INetworkDefinition, profile: IOptimizationProfile, number: int, console: Console) -> None:
    for name in (tensor.name for tensor in _inputs(network)):
        values, shapes = profile.get_shape_input(name), list(map(list, profile.get_shape(name)))
        if values or shapes:
            subject = "input shape tensor" if values else "shape of input tensor"
            least, usual, most = map(shape_text, values or shapes)
            console.info(
                f"Set {subject} {name} for optimization profile {number} to: MIN={least} OPT={usual} MAX={most}"
            )


def _for_each(flag: str, given: Sequence[T], count: int) -> list[T]:
    if len(given) not in (1, count):
        raise BuildError(f"--{flag} has {len(given)} types for {count} tensors. Give one for them all, or one each.")
    return [given[place % len(given)] for place in range(count)]


def _set_formats(flag: str, formats: Sequence[Format], tensors: Sequence[ITensor]) -> None:
    for tensor, own in zip(tensors, _for_each(flag, formats, len(tensors)) if formats else (), strict=False):
        tensor.allowed_formats = own.layouts
        if own.dtype is not None:
            tensor.dtype = own.dtype
            required(tensor.dtype is own.dtype, f"--{flag} could not be applied to {tensor.name!r}")


def _set_precisions(network: INetworkDefinition, own: Building, console: Console) -> None:
    flags = {"layerPrecisions": own.layer_precisions, "layerOutputTypes": own.layer_output_types}
    if not any(flags.values()):
        return
    if own.is_strongly_typed or not own.constraints:
        for flag in filter(flags.get, flags):
            console.no_effect(flag, "it needs --precisionConstraints=obey or prefer, and no --stronglyTyped")
        return
    layers = list(_layers(network))
    for flag, patterns in flags.items():
        for pattern in patterns:
            if not any(matches(pattern, layer.name) for layer, _ in layers):
                console.no_effect(f"{flag}={pattern}", "no layer that computes floats has such a name")
    for layer, outputs in layers:
        if (precision := look_up(own.layer_precisions, layer.name)) is not None:
            layer.precision = precision
            console.info(f"Set layer {layer.name} to precision {TYPE_NAMES[precision]}")
        if types := look_up(own.layer_output_types, layer.name):
            for place in outputs:
                layer.set_output_type(place, _for_each("layerOutputTypes", types, layer.num_outputs)[place])


def _set_ranges(
    network: INetworkDefinition, config: IBuilderConfig, cache: str | None, is_int8: bool, console: Console
) -> None:
    if not is_int8 or any(network.get_layer(at).type.name == "DEQUANTIZE" for at in range(network.num_layers)):
        if cache:
            console.no_effect("calib", "the model has scales of its own" if is_int8 else "it needs --int8")
    elif cache:
        config.int8_calibrator = _Cached(cache)
    else:
        console.warn("--int8 without --calib uses dummy ranges: the times are right, but the outputs are not.")
        computed = [tensor for _, outputs in _layers(network) for tensor in outputs.values()]
        for tensor in (*_inputs(network), *computed, *_outputs(network)):
            if tensor.dtype in (*_FLOATS, DataType.INT8):
                limit = _DUMMY_INPUT_LIMIT if tensor.is_network_input else _DUMMY_LIMIT
                tensor.set_dynamic_range(-limit, limit)


def _read_timings(path: str, console: Console) -> ITimingCache | None:
    """None for a file that is something else, and so must be left as it is."""
    try:
        return ITimingCache(paths.read("timingCacheFile", path) if Path(path).exists() else b"")
    except ValueError as error:
        console.no_effect("timingCacheFile", f"{error}. {path!r} is left as it is, so choose another path")
        return None
