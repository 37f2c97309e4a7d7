"""The build pipeline: import a model, quantise it, fuse it into kernels, tune them and link an engine."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln import build_flags, files
from tensorkiln._version import __version__
from tensorkiln.backends.base import Backend
from tensorkiln.backends.selection import card_of, device_names, select_backend, select_backends
from tensorkiln.config import PRECISIONS, BoundOrRange, BuildConfig, Data, DynamicRange, Metric, Shapes
from tensorkiln.dtypes import DType
from tensorkiln.errors import BuildError
from tensorkiln.frontends.language.sources import import_language_model, is_language_model
from tensorkiln.frontends.onnx import ModelSource, import_model, read_model
from tensorkiln.frontends.torch.sources import exported_program
from tensorkiln.interfaces import option
from tensorkiln.ir.graph import ModelGraph
from tensorkiln.ir.steps import Routine
from tensorkiln.linker.bundling import refittable
from tensorkiln.linker.concurrent_groups import in_concurrent_groups
from tensorkiln.network.bounds import parse_bounds
from tensorkiln.network.missing_bounds import lower_profiles
from tensorkiln.network.network import Network
from tensorkiln.network.profile import input_shapes
from tensorkiln.network.reach import warn_of_unreachable_maxes
from tensorkiln.network.stacking import with_cross_profile_proof
from tensorkiln.network.versions import TOO_LARGE_NOTE, Versions, versions_of
from tensorkiln.overwrites import check_outputs
from tensorkiln.passes import compile_graph
from tensorkiln.passes.lowering.rebasing import rebased
from tensorkiln.passes.lowering.versions import is_affordable, with_fallbacks
from tensorkiln.passes.target_info import TargetInfo
from tensorkiln.plan.schema import FORMAT_VERSION, Bundle, MetadataEntry, Plan
from tensorkiln.ports.detections import with_padded_detections
from tensorkiln.ports.dynamic_padding import with_dynamic_padding
from tensorkiln.ports.frames import frame_profiles, with_frames, with_preprocess_noted
from tensorkiln.ports.padding_mask import with_padding_mask, with_the_masks_sizes
from tensorkiln.ports.state import with_state, with_state_inputs
from tensorkiln.ports.types import port_types, with_types
from tensorkiln.quantisation.calibration.methods import parse_method
from tensorkiln.quantisation.calibration.stores import CacheStore, FileStore
from tensorkiln.quantisation.constraints import check_constraints, label
from tensorkiln.quantisation.coverage_report import unmet_quantising
from tensorkiln.quantisation.pipeline import PrecisionResolver
from tensorkiln.quantisation.probe_engines import ProbeRunner
from tensorkiln.quantisation.weight_only.pipeline import quantise_weights
from tensorkiln.runtime.engine import Engine
from tensorkiln.selector import Selector
from tensorkiln.tuning.cache import TuningCache
from tensorkiln.tuning.garbage import collecting_seldom
from tensorkiln.tuning.policies import tactic_file
from tensorkiln.tuning.policies.base import Policy
from tensorkiln.tuning.policies.replay import ReplayPolicy, record
from tensorkiln.tuning.policies.selector import SelectorPolicy
from tensorkiln.tuning.progress import Progress
from tensorkiln.tuning.sources import TacticSources
from tensorkiln.tuning.tuner import Tuner

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

_UNNAMED = "model.onnx"


def build(
    model: ModelSource | torch.nn.Module | torch.export.ExportedProgram,
    *,
    example_inputs: Any = None,
    device: str | Sequence[str] = BuildConfig.device,
    precision: str = BuildConfig.precision,
    weights: str | None = None,
    block_size: int | None = None,
    layer_precisions: Mapping[str, str] | None = None,
    precision_constraints: str = BuildConfig.precision_constraints,
    shapes: Shapes | None = None,
    bounds: Mapping[str, BoundOrRange] | None = None,
    context: int | None = None,
    max_batch: int | None = None,
    frames: Shapes | None = None,
    io_types: Mapping[str, str | Sequence[str]] | None = None,
    max_detections: int | None = None,
    padding_mask: str | None = None,
    state: Mapping[str, str] | None = None,
    calibration: Data | None = None,
    calibration_method: str | None = None,
    calibration_cache: files.PathLike | None = None,
    preprocess: str | None = None,
    ranges: Mapping[str, DynamicRange] | None = None,
    max_error: float | None = None,
    error_metric: Metric | None = None,
    tf32: bool | None = None,
    workspace: int | None = None,
    optimization_level: int = BuildConfig.optimization_level,
    tactic_sources: str | Iterable[str] | None = None,
    selector: Selector | None = None,
    strict_selector: bool = False,
    save_tactics: files.PathLike | None = None,
    load_tactics: files.PathLike | None = None,
    cache_dir: files.PathLike | None = None,
    progress: bool = False,
) -> Engine:
    """Compile an ONNX model, given as a path, bytes or an `onnx.ModelProto`, or a PyTorch one.

    That is a `torch.nn.Module`, a `torch.export.ExportedProgram`, or the path of a .pt2 file that you trust.
    A causal language model, for `generate`, is a name on the Hugging Face hub, a folder, or a model of transformers.

    Args:
        example_inputs: what to trace a module with: a tensor, a tuple of arguments or a dict of keyword arguments.
        device: "auto", "cpu", "cuda", "cuda:N"; or, to build for another machine, "sm_NN", or an instruction set
            such as "cpu:avx2" or "cpu:neon". Several, as "sm_86,cpu" or a list, give one engine for them all.
        precision: "fp32", "fp16", "bf16", "int8" or "fp8". Inputs and outputs keep their types; see `io_types`.
        weights: "int4", "int8" or "fp8", to store the large matmuls' and embeddings' weights in. With `calibration`,
            INT4 weights are fitted to the data.
        block_size: how many of those weights share a scale, or 0 for a whole channel. For integers the default is
            32, or 128 in channels of 4,096 or more; for FP8 it is 0.
        layer_precisions: exceptions to `precision` and `weights`, by layer name or glob.
        precision_constraints: "prefer" them where they are possible, or "obey" them or fail.
        shapes: for each input with dynamic dimensions, by name or glob, one shape, or the three shapes min, opt and
            max; or for a named dimension, one size or three. A list of such dicts gives the engine several profiles.
            Shapes without a dict are for every dynamic input.
        bounds: by name, the most that a tensor can hold whose contents decide a size, or the most iterations or
            selected elements of a layer.
        context: for a language model, the most tokens of a prompt and its continuation. The default is the model's
            own limit, up to 4,096.
        max_batch: for a language model, the most prompts at once. The default is 1.
        frames: a (batch, height, width), or three as min, opt and max. The image input then takes uint8 NHWC frames
            of those sizes, and the engine does what `preprocess` says. Dicts and lists are as in `shapes`.
        io_types: by name or glob, another type for an input or an output, such as "fp16". A glob may have a list,
            of a type for floats and one for integers.
        max_detections: for a model with NonMaxSuppression, how many of each image's best detections to keep. Outputs
            are padded to that with zeros, and the new output `num_detections` counts their real rows.
        padding_mask: the input that marks padded tokens, such as "attention_mask". Their outputs are then zeros, and
            the engine does no work for them.
        state: for an input, the output that is its next value, such as {"past*": "present*"} for a KV cache. Each
            context keeps these, and `reset` starts them again: as zeros or, where they grow, empty.
        calibration: sample inputs, as an iterable of dicts by input name, an .npz, or a folder of arrays or photos.
        calibration_method: "mse", the default, "entropy", "minmax", "percentile" or, say, "percentile=99.9".
        calibration_cache: a file that is written from the data, and takes their place in a build that has none.
        preprocess: how photos and frames become inputs, such as "letterbox,bgr,scale=1/255".
        ranges: by tensor name, its largest magnitude or its (least, most), in place of what calibration finds.
        max_error: the most relative error of any output over the calibration data. Layers are promoted until it holds.
            The default is 0.1 in INT8 and 0.15 in FP8; with `math.inf`, nothing is measured or promoted.
        error_metric: a function of a batch's outputs and those in FP32, whose mean `max_error` then applies to.
        tf32: whether FP32 GEMMs on a GPU may round their operands to TF32. They may by default, but for a
            module torch's own switches decide.
        workspace: the most scratch bytes that one kernel may use. The default is no limit.
        optimization_level: from 0, which times nothing, to 5, which times the most tactics.
        tactic_sources: the families of tactics to keep, or changes such as "-resident,+loops". The default is all.
        selector: narrows each kernel's tactics, and is told the winners.
        strict_selector: whether it is an error for the selector to pick no tactic that works.
        save_tactics: a file to write the choices to.
        load_tactics: such a file, to build the same engine again with no timing.
        cache_dir: where code and timings are kept. The default is $TENSORKILN_CACHE_DIR or the user's cache.
        progress: whether to show progress on standard error.

    Raises:
        ModelError: the model can't be read or is not supported.
        BuildError: an option, the calibration data or a file is wrong, or a callback failed.
        DeviceError: the device asked for is not there.
    """
    keywords = dict(locals())
    del keywords["model"], keywords["example_inputs"]
    config = BuildConfig(**keywords)
    parse_method(config.method)
    sources = TacticSources(tactic_sources)
    check_outputs(model, config)
    name, extras = Path(model).name if isinstance(model, str | os.PathLike) else _UNNAMED, dict[str, bytes]()
    if example_inputs is None and is_language_model(model):
        name, network, config, extras = import_language_model(model, config)
    else:
        network, config = _import(model, example_inputs, config)
    bundle = build_network(
        network,
        config,
        TuningCache(files.cache_folder() if cache_dir is None else Path(cache_dir)),
        Progress(shown=progress),
        name=name,
        sources=sources,
        store=None if calibration_cache is None else FileStore(calibration_cache),
    )
    bundle = dataclasses.replace(bundle, extras={**bundle.extras, **extras})
    return Engine(bundle, device=next((name for name in device_names(device) if name.startswith("cuda")), None))


def _import(model: Any, example_inputs: Any, config: BuildConfig) -> tuple[Network, BuildConfig]:
    if config.context or config.max_batch:
        raise BuildError(
            f"{option('context')} and {option('max_batch')} are for a language model's hub name or folder. "
            f"For any other model, give {option('shapes')}."
        )
    # Whoever has a module has imported torch, and nobody else should wait for that.
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.nn.Module):
        from tensorkiln.frontends.torch.modules import import_module, torchs_tf32

        network, profiles = import_module(model, example_inputs, config.profiles)
        changes = torchs_tf32(network, config.precision, config.layer_precisions) if config.tf32 is None else {}
        return network, dataclasses.replace(config, shapes=profiles, **changes)
    if (program := exported_program(model)) is not None:
        if example_inputs is not None:
            raise BuildError(
                "An exported program has its own example inputs. Leave out example_inputs, and give shapes."
            )
        network, profiles = program.imported(config.profiles)
        return network, dataclasses.replace(config, shapes=profiles)
    if example_inputs is not None:
        raise BuildError(
            f"example_inputs are for a torch.nn.Module, but the model is a {type(model).__name__}. "
            "Wrap a function in a module, or for an ONNX model give shapes instead."
        )
    return import_model(*read_model(model, skim=True)), config


@dataclass(frozen=True)
class _Fused:
    """One target's kernels, before they have tactics."""

    backend: Backend
    graphs: Sequence[ModelGraph]
    routines: Sequence[Routine]
    notes: Sequence[str]
    is_calibrated: bool


def build_network(
    network: Network,
    config: BuildConfig,
    cache: TuningCache,
    progress: Progress,
    *,
    name: str = _UNNAMED,
    sources: TacticSources | None = None,
    store: CacheStore | None = None,
    policy: Policy | None = None,
) -> Bundle:
    """`sources` are the configuration's, parsed; `store` has the calibration cache; `policy` overrides its own."""
    bounds = parse_bounds(network, config.bounds or {})
    layer_types = config.layer_types(layer.name for layer in network.all_layers())
    profiles, frames = frame_profiles(network, config)
    if config.max_detections is not None:
        network = with_padded_detections(network, config.max_detections)
    network, pairs = with_state_inputs(network, config.state or {})
    shapes = [with_the_masks_sizes(input_shapes(network, profile), config.padding_mask) for profile in profiles]
    graphs = lower_profiles(network, shapes, bounds)
    versions = [versions_of(graph, network, bounds) for graph in graphs]
    for found in versions:
        if not any(fallback.changes_ranks for fallback in found.fallbacks):
            warn_of_unreachable_maxes(found.main)
    fallback_frames = [own for own, found in zip(frames, versions, strict=True) for _ in found.fallbacks]
    types = port_types(graphs[0], config.port_types, frames[0].ranges)
    types = {name: dtype for name, dtype in types.items() if name not in {*pairs, *pairs.values()}}

    def with_ports(quantised: Sequence[ModelGraph], target_info: TargetInfo) -> list[ModelGraph]:
        """Calibration sees the model's own inputs and outputs, so its data and cache serve an engine with any."""
        padded = quantised if config.max_detections is None else list(map(with_dynamic_padding, quantised))
        typed = [with_types(graph, types) for graph in with_frames(padded, [*frames, *fallback_frames])]
        return with_state(typed, pairs, target_info)

    backends = select_backends(config.device, bf16="bf16" in config.precisions)
    sources = sources or TacticSources(config.tactic_sources)
    policy = policy or _policy(config, backends)
    tuner_for = functools.partial(Tuner, cache=cache, workspace_bytes=config.workspace, sources=sources)
    # Every target is fused before any is tuned, so that what can't be built is known early.
    fused = list(
        _fuse(network, versions, with_ports, layer_types, backends, config, store, policy, tuner_for, progress)
    )
    level = config.optimization_level if policy.times_tactics else 0
    tuning_flags = policy.recorded_flags(tuple(build_flags.tuning_flags(config, sources)))
    shape_flags = build_flags.shape_flags(network, profiles, shapes)
    flags = (
        *build_flags.kernel_flags(config, shape_flags, bounds, is_calibrated=any(own.is_calibrated for own in fused)),
        *build_flags.port_flags(config, frames),
        *tuning_flags,
    )
    metadata = tuple(MetadataEntry(*entry) for entry in network.metadata.items())
    parts, routines, regions = [], list[Routine](), []
    for own in fused:
        with tuner_for(own.backend, progress=progress, level=level) as tuner, _naming(own.backend, backends):
            if len(backends) > 1:
                how = "timing them here" if tuner.measures else "with no timing"
                progress.say(f"Choosing tactics for {own.backend.target.name}, {how}")
            with collecting_seldom():
                made = policy.make_programs(tuner, own.graphs, own.routines, own.notes)
        programs = with_cross_profile_proof(made.programs, network, versions, bounds)
        noted = zip(programs, frames, shapes, strict=True)
        programs = tuple(with_preprocess_noted(*each, config.preprocess) for each in noted)
        plan = Plan(FORMAT_VERSION, f"tensorkiln {__version__}", name, config.precision, flags, programs, metadata)
        plan = dataclasses.replace(plan, weights=config.weights, max_detections=config.max_detections)
        parts.append(Bundle(plan, made.modules, made.weights))
        routines += made.routines
        regions.append(made.recipes)
    bundle = refittable(parts, regions, network.weights, network.weight_aliases)
    if config.save_tactics is not None:
        tactic_file.write(record(bundle.plan, routines, tuning_flags), config.save_tactics)
    return bundle


def _policy(config: BuildConfig, backends: Sequence[Backend]) -> Policy:
    if config.load_tactics is not None:
        return ReplayPolicy(config.load_tactics, [backend.target for backend in backends], config.precision)
    return Policy() if config.selector is None else SelectorPolicy(config.selector, config.strict_selector)


def _fuse(
    network: Network,
    versions: Sequence[Versions],
    with_ports: Callable[[Sequence[ModelGraph], TargetInfo], Sequence[ModelGraph]],
    layer_types: Mapping[str, DType],
    backends: Sequence[Backend],
    config: BuildConfig,
    store: CacheStore | None,
    policy: Policy,
    tuner_for: Callable[..., Tuner],
    progress: Progress,
) -> Iterator[_Fused]:
    with contextlib.ExitStack() as stack:

        @functools.cache
        def local_tuner(backend: Backend | None) -> Tuner:
            local = backend or select_backend("cpu")
            return stack.enter_context(tuner_for(local, progress=Progress(shown=False), level=0))

        def runner(*choices: Backend) -> ProbeRunner:
            """On the first whose device is here, or else on this CPU."""
            here = next((backend for backend in choices if backend.device_id is not None), None)
            return ProbeRunner(lambda: local_tuner(here), policy, card_of(here) if here else None)

        graphs = [*(own.main for own in versions), *(each.graph for own in versions for each in own.fallbacks)]
        if config.padding_mask is not None:
            graphs = [with_padding_mask(graph, config.padding_mask) for graph in graphs]
        packed = quantise_weights(graphs, layer_types, config, runner(*backends), progress)
        layer_types = packed.layer_types
        resolver = PrecisionResolver(network, packed.graphs, layer_types, config, store, runner(*backends), progress)
        stack.enter_context(resolver)
        for backend in backends:
            if len(backends) > 1:
                progress.say(f"Preparing the model for {backend.target.name}")
            with _naming(backend, backends):
                target_info, notes = _traits(backend, config, layer_types)
                resolved = resolver.resolve(target_info, runner(backend))
                final = with_ports(resolved.graphs, resolved.target_info)
                routines = [rebased(compile_graph(graph, resolved.target_info)) for graph in final]
                routines = list(map(in_concurrent_groups, routines)) if backend.has_pdl else routines
                for note in dict.fromkeys(note for routine in routines for note in routine.notes):
                    notes.append(note)
                    log.warning("%s", note)
                routines, version_notes = _one_for_each_profile(versions, final, routines)
                calls = [call for routine in routines for call in routine.calls]
                notes += [*version_notes, *packed.notes, *resolved.notes, *unmet_quantising(graphs[0], calls)]
                check_constraints(calls, layer_types, notes, config)
            distinct = len({call.kernel for call in calls})
            progress.say(f"Fused {len(network.layers)} layers into {len(calls)} kernels, {distinct} of them distinct")
            yield _Fused(
                backend, final[: len(versions)], routines, notes, resolved.is_calibrated or packed.is_calibrated
            )
        resolver.write_cache()


def _one_for_each_profile(
    versions: Sequence[Versions], graphs: Sequence[ModelGraph], routines: Sequence[Routine]
) -> tuple[list[Routine], list[str]]:
    """With notes. The main graphs and routines come first, and then the fallbacks in order."""
    compiled = zip(graphs[len(versions) :], routines[len(versions) :], strict=True)
    results, notes = list[Routine](), list[str]()
    for own, graph, main in zip(versions, graphs, routines, strict=False):
        kept = []
        for each, (other, routine) in zip(own.fallbacks, compiled, strict=False):
            is_kept = each.changes_ranks or is_affordable(routine, main)
            kept += [(each.test, other, routine)] * is_kept
            notes.append(each.note if is_kept else TOO_LARGE_NOTE)
        results.append(with_fallbacks(graph, main, kept))
    return results, list(dict.fromkeys(notes))


@contextlib.contextmanager
def _naming(backend: Backend, backends: Sequence[Backend]) -> Iterator[None]:
    """Where there are several targets, a failure says which one it came up for."""
    try:
        yield
    except BuildError as error:
        if len(backends) > 1:
            error.args = (f"For {backend.target.name}: {error}",)
        raise


def _traits(backend: Backend, config: BuildConfig, layer_types: Mapping[str, DType]) -> tuple[TargetInfo, list[str]]:
    """With a note if the target lacks the precision."""
    asked = PRECISIONS[config.precision]
    float_type = PRECISIONS[config.fallback_precision] if asked.bits == 8 else asked
    target_info = backend.target_info(float_type, tf32=config.allows_tf32)
    notes = []
    if asked not in (target_info.float_type, *target_info.quantised_types):
        instead = label(target_info.float_type)
        notes.append(f"{backend.target.name} has no {label(asked)} arithmetic, so this engine computes in {instead}.")
        log.warning("%s", notes[-1])
    return dataclasses.replace(target_info, layer_types=layer_types), notes
