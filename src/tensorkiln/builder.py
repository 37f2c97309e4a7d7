"""From a model to an engine: the whole pipeline."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tensorkiln import files
from tensorkiln._version import __version__
from tensorkiln.backends.selection import select_backend
from tensorkiln.frontends.onnx import ModelSource, import_model, read_model
from tensorkiln.network.bounds import BoundOrRange, parse_bounds
from tensorkiln.network.lowering import lower
from tensorkiln.network.profile import input_shapes
from tensorkiln.options import DEFAULT_LEVEL, PRECISIONS, Options, Profile
from tensorkiln.passes import compile_graph
from tensorkiln.plan.schema import FORMAT_VERSION, Bundle, Plan
from tensorkiln.runtime.engine import Engine
from tensorkiln.tuning import tactic_file
from tensorkiln.tuning.cache import Cache, default_folder
from tensorkiln.tuning.programs import make_programs
from tensorkiln.tuning.progress import Progress
from tensorkiln.tuning.replay import Replay, record
from tensorkiln.tuning.selector import Selector
from tensorkiln.tuning.sources import TacticSources
from tensorkiln.tuning.tuner import Tuner

log = logging.getLogger(__name__)


def build(
    model: ModelSource,
    *,
    device: str = "auto",
    precision: str = "fp32",
    layer_precisions: Mapping[str, str] | None = None,
    shapes: Profile | Sequence[Profile] | None = None,
    bounds: Mapping[str, BoundOrRange] | None = None,
    tf32: bool = True,
    workspace: int | None = None,
    optimization_level: int = DEFAULT_LEVEL,
    tactic_sources: str | Iterable[str] | None = None,
    selector: Selector | None = None,
    strict_selector: bool = False,
    save_tactics: files.PathLike | None = None,
    load_tactics: files.PathLike | None = None,
    cache_dir: files.PathLike | None = None,
    progress: bool = False,
) -> Engine:
    """Compile an ONNX model, given as a path, bytes or an `onnx.ModelProto`.

    Args:
        device: "auto", "cpu", "cuda", "cuda:N"; or, to build for another machine, "sm_NN", "cpu:avx2" or
            "cpu:avx512".
        precision: "fp32", "fp16" or "bf16". Inputs and outputs keep the model's types.
        layer_precisions: exceptions to `precision`, by layer name or glob.
        shapes: for each input with dynamic dimensions, one shape, or the three shapes min, opt and max. A list of
            such dicts gives the engine several profiles.
        bounds: by name, the most that a tensor can hold whose contents decide a size, or the most iterations or
            selected elements of a layer.
        tf32: whether FP32 products on a GPU may round their operands to TF32.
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
        BuildError: an option or a tactic file is wrong, or the selector failed.
        DeviceError: the device asked for is not there.
    """
    options = Options(
        precision=precision,
        layer_precisions=layer_precisions,
        shapes=shapes,
        bounds=bounds,
        tf32=tf32,
        workspace=workspace,
        level=optimization_level,
        cache_dir=cache_dir,
        selector=selector,
        strict_selector=strict_selector,
        sources=TacticSources(tactic_sources),
        save_tactics=save_tactics,
        load_tactics=load_tactics,
    )
    if save_tactics is not None:
        tactic_file.check_destination(save_tactics)
    stages = Progress(shown=progress)
    network = import_model(*read_model(model))
    limits, layer_types = parse_bounds(network, bounds or {}), options.layer_types(network)
    graphs = [lower(network, input_shapes(network, profile), limits) for profile in options.profiles]
    backend = select_backend(device)
    replay = None if load_tactics is None else Replay(load_tactics, backend.target, precision)
    traits = dataclasses.replace(backend.traits(PRECISIONS[precision], tf32=tf32), layer_types=layer_types)
    notes = []
    if traits.float_type is not PRECISIONS[precision]:
        notes.append(f"{backend.target.name} has no {precision.upper()} arithmetic, so this engine computes in FP32.")
        log.warning("%s", notes[-1])
    routines = [compile_graph(graph, traits) for graph in graphs]
    calls = [call for routine in routines for call in routine.calls]
    distinct = len({call.kernel for call in calls})
    stages.say(f"Fused {len(network.layers)} layers into {len(calls)} kernels, {distinct} of them distinct")
    cache = Cache(default_folder() if cache_dir is None else Path(cache_dir))
    level, tuning_flags = (0, replay.file.tuning_flags) if replay else (optimization_level, options.tuning_flags)
    with Tuner(backend, cache, stages, level=level, workspace_bytes=workspace, sources=options.sources) as tuner:
        profiles = list(zip(graphs, routines, strict=True))
        assembled = make_programs(tuner, profiles, "engine", adviser=options.adviser, replay=replay, notes=notes)
    name = Path(model).name if isinstance(model, str | os.PathLike) else "model.onnx"
    flags = options.kernel_flags(assembled.programs, limits) + tuning_flags
    plan = Plan(FORMAT_VERSION, f"tensorkiln {__version__}", name, precision, flags, assembled.programs)
    if save_tactics is not None:
        tactic_file.write(record(plan, routines, tuning_flags), save_tactics)
    on_card = device.strip().lower() if device.strip().lower().startswith("cuda") else None
    return Engine(Bundle(plan, assembled.modules, assembled.weights), device=on_card)
