"""From a model to an engine: the whole pipeline."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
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
from tensorkiln.tuning.assembly import assemble
from tensorkiln.tuning.cache import Cache, default_folder
from tensorkiln.tuning.overlap import with_best_overlap
from tensorkiln.tuning.progress import Progress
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
        cache_dir: where code and timings are kept. The default is $TENSORKILN_CACHE_DIR or the user's cache.
        progress: whether to show progress on standard error.

    Raises:
        ModelError: the model can't be read or is not supported.
        BuildError: an option is wrong.
        DeviceError: the device asked for is not there.
    """
    options = Options(precision, layer_precisions, shapes, bounds, tf32, workspace, optimization_level, cache_dir)
    stages = Progress(shown=progress)
    network = import_model(*read_model(model))
    limits, layer_types = parse_bounds(network, bounds or {}), options.layer_types(network)
    graphs = [lower(network, input_shapes(network, profile), limits) for profile in options.profiles]
    backend = select_backend(device)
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
    with Tuner(backend, cache, stages, level=optimization_level, workspace_bytes=workspace) as tuner:
        assembled = assemble(list(zip(graphs, routines, strict=True)), tuner.tune(calls), backend, notes)
        programs = assembled.programs
        if tuner.measures and backend.overlaps_launches:
            programs = tuple(with_best_overlap(program, assembled, backend, cache, tuner.timer) for program in programs)
    name = Path(model).name if isinstance(model, str | os.PathLike) else "model.onnx"
    plan = Plan(FORMAT_VERSION, f"tensorkiln {__version__}", name, precision, options.flags(programs, limits), programs)
    on_card = device.strip().lower() if device.strip().lower().startswith("cuda") else None
    return Engine(Bundle(plan, assembled.modules, assembled.weights), device=on_card)
