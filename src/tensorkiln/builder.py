"""From a model to an engine: the whole pipeline."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from pathlib import Path

from tensorkiln import files
from tensorkiln._version import __version__
from tensorkiln.backends.selection import select_backend
from tensorkiln.dtypes import DType
from tensorkiln.errors import BuildError
from tensorkiln.frontends.onnx import ModelSource, import_model, read_model
from tensorkiln.ir.kernels import Kernel
from tensorkiln.network.lowering import lower
from tensorkiln.network.profile import ShapeOrRange, input_shapes
from tensorkiln.passes import compile_graph
from tensorkiln.plan.schema import FORMAT_VERSION, Bundle, Plan, Program
from tensorkiln.runtime.engine import Engine
from tensorkiln.tuning.assembly import assemble
from tensorkiln.tuning.cache import Cache, default_folder
from tensorkiln.tuning.overlap import with_best_overlap
from tensorkiln.tuning.progress import Progress
from tensorkiln.tuning.tuner import Tuner

log = logging.getLogger(__name__)

_PRECISIONS = {"fp32": DType.FLOAT32, "fp16": DType.FLOAT16, "bf16": DType.BFLOAT16}
_DEFAULT_LEVEL, _HIGHEST_LEVEL = 3, 5


def build(
    model: ModelSource,
    *,
    device: str = "auto",
    precision: str = "fp32",
    shapes: Mapping[str, ShapeOrRange] | None = None,
    tf32: bool = True,
    workspace: int | None = None,
    optimization_level: int = _DEFAULT_LEVEL,
    cache_dir: files.PathLike | None = None,
    progress: bool = False,
) -> Engine:
    """Compile an ONNX model, given as a path, bytes or an `onnx.ModelProto`.

    Args:
        device: "auto", "cpu", "cuda", "cuda:N"; or, to build for another machine, "sm_NN", "cpu:avx2" or
            "cpu:avx512".
        precision: "fp32", "fp16" or "bf16". Inputs and outputs keep the model's types.
        shapes: for each input with dynamic dimensions, one shape, or the three shapes min, opt and max.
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
    _check_options(precision, shapes, workspace, optimization_level, cache_dir)
    stages = Progress(shown=progress)
    network = import_model(*read_model(model))
    graph = lower(network, input_shapes(network, shapes or {}))
    backend = select_backend(device)
    traits = backend.traits(_PRECISIONS[precision], tf32=tf32)
    notes = []
    if traits.float_type is not _PRECISIONS[precision]:
        notes.append(f"{backend.target.name} has no {precision.upper()} arithmetic, so this engine computes in FP32.")
        log.warning("%s", notes[-1])
    calls = compile_graph(graph, traits)
    names: dict[Kernel, str] = {}
    for call in calls:
        names.setdefault(call.kernel, f"{call.kind} {call.layers[0]!r}" if call.layers else call.kind)
    stages.say(f"Fused {len(network.layers)} layers into {len(calls)} kernels, {len(names)} of them distinct")
    cache = Cache(default_folder() if cache_dir is None else Path(cache_dir))
    with Tuner(backend, cache, stages, level=optimization_level, workspace_bytes=workspace) as tuner:
        assembled = assemble(graph, calls, tuner.tune(names), backend, notes)
        program = assembled.program
        if tuner.measures and backend.overlaps_launches:
            program = with_best_overlap(assembled, backend, cache, tuner.timer)
    flags = ["--precision", precision, *_shape_flags(program, shapes or {})]
    flags += [] if tf32 else ["--no-tf32"]
    flags += [] if workspace is None else ["--workspace", str(workspace)]
    flags += [] if optimization_level == _DEFAULT_LEVEL else ["--optimization-level", str(optimization_level)]
    name = Path(model).name if isinstance(model, str | os.PathLike) else "model.onnx"
    plan = Plan(FORMAT_VERSION, f"tensorkiln {__version__}", name, precision, tuple(flags), (program,))
    on_card = device.strip().lower() if device.strip().lower().startswith("cuda") else None
    return Engine(Bundle(plan, assembled.modules, assembled.weights), device=on_card)


def _check_options(precision: object, shapes: object, workspace: object, level: object, cache_dir: object) -> None:
    if not isinstance(cache_dir, str | os.PathLike | None):
        raise BuildError(f"cache_dir must be a path, not {cache_dir!r}.")
    if not isinstance(precision, str) or precision not in _PRECISIONS:
        raise BuildError(f"{precision!r} is not a supported precision. Choose {', '.join(_PRECISIONS)}.")
    if shapes is not None and not isinstance(shapes, Mapping):
        raise BuildError(f"shapes must be a dict by input name, such as {{'x': (1, 3, 224, 224)}}, not {shapes!r}.")
    if workspace is not None and (not isinstance(workspace, int) or workspace < 0):
        raise BuildError(f"workspace must be a number of bytes, not {workspace!r}.")
    if not isinstance(level, int) or not 0 <= level <= _HIGHEST_LEVEL:
        raise BuildError(f"optimization_level must be from 0 to {_HIGHEST_LEVEL}, not {level!r}.")


def _shape_flags(program: Program, given: Mapping[str, ShapeOrRange]) -> list[str]:
    flags: list[str] = []
    for port, bounds in zip(program.inputs, program.profile, strict=True):
        if port.name in given:
            shapes = [bounds.opt] if bounds.min == bounds.max else [bounds.min, bounds.opt, bounds.max]
            flags += ["--shape", port.name + "=" + ":".join("x".join(map(str, shape)) for shape in shapes)]
    return flags
