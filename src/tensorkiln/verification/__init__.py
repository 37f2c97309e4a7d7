"""Checking an engine against its model, and finding where it first goes wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln import interfaces
from tensorkiln.builder import build
from tensorkiln.config import BuildConfig
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import BuildError, EngineError, InputError, ModelError
from tensorkiln.frontends.language.sources import is_language_model
from tensorkiln.frontends.onnx import ModelSource, import_model, read_model
from tensorkiln.frontends.torch.sources import exported_program
from tensorkiln.interfaces import Interface, option
from tensorkiln.network.network import Network
from tensorkiln.plan.schema import Program
from tensorkiln.ports.detections import count_name
from tensorkiln.runtime.engine import Engine
from tensorkiln.runtime.probe import Probe
from tensorkiln.verification import ports
from tensorkiln.verification.diagnosis import Finding, diagnose, parts_of, relative_error
from tensorkiln.verification.reference import Reference
from tensorkiln.verification.trial import try_reference

if TYPE_CHECKING:
    import torch

__all__ = ["Finding", "Verification", "verify"]

_TOLERANCES = {"tf32": 1e-2, "fp16": 1e-2, "bf16": 8e-2, "int8": 0.15, "fp8": 0.15, "int4": 0.3}
_PORT_TOLERANCES = {DType.FLOAT16: _TOLERANCES["fp16"], DType.BFLOAT16: _TOLERANCES["bf16"]}
_STRICT_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Verification:
    """What `verify` found. Its text is the report that the command prints."""

    reference: str
    """What the engine was compared with."""
    tolerance: float
    errors: Mapping[str, float]
    """Each output's relative L2 error. It is infinite for another shape, integer, NaN or infinity."""
    finding: Finding | None
    """Where things first go wrong. An overflow or a NaN is reported even if the outputs match."""
    device: str
    """Which of the engine's devices was run."""
    unchecked: tuple[str, ...]
    """The others."""
    needs_real_inputs: bool = False
    """Whether it fails on made-up inputs in a reduced precision, which a right engine may do too."""

    @property
    def passed(self) -> bool:
        return all(error <= self.tolerance for error in self.errors.values())

    def __str__(self) -> str:
        lines = [f"Compared with {self.reference}, to a relative error of {self.tolerance:g}:"]
        lines += [
            f"  {name!r}: {error:.1e}{'' if error <= self.tolerance else ', WRONG'}"
            for name, error in self.errors.items()
        ]
        lines.append("The engine matches." if self.passed else "The engine does not match.")
        if self.needs_real_inputs:
            given = "--input" if interfaces.current() is Interface.COMMAND_LINE else "`inputs`"
            lines.append(
                "The inputs were random, and may lie outside the ranges that its precision was chosen or calibrated "
                f"for. Give real ones with {given} before you change the engine."
            )
        if self.unchecked:
            lines.append(f"That is its code for {self.device}. It was not run for {', '.join(self.unchecked)}.")
        return "\n".join(lines + ([] if self.finding is None else [str(self.finding)]))


def verify(
    model: ModelSource | torch.export.ExportedProgram,
    engine: Engine | None = None,
    inputs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    **options: Any,
) -> Verification:
    """Compare an engine with onnxruntime if that is installed and takes the model, or else with `onnx.reference`.

    An `ExportedProgram` or a .pt2 file is compared with PyTorch, and only at its outputs.

    Args:
        engine: the default is to build one, with `options` as for `build`, and by default for the inputs' shapes.
        inputs: NumPy arrays by name. The default is random ones, of the shapes that the engine is tuned for.
            They may include the state's, which is otherwise as after a reset. Its next value is compared too.
        tolerance: the most relative L2 error of an output. The default is 1e-4, or 1e-2 if the engine uses FP16 or
            TF32, 8e-2 if it uses BF16, 0.15 if it uses INT8 or FP8, or 0.3 with `weights="int4"`.

    Raises:
        ModelError: the model can't be read or built, or no reference can run it.
        EngineError: the engine is not of this model.
    """
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise InputError(f"The tolerance must be a number that is not negative, not {tolerance!r}.")
    if inputs is not None and not (
        isinstance(inputs, Mapping) and all(isinstance(item, np.ndarray | np.generic) for item in inputs.values())
    ):
        raise InputError("The inputs to verify with must be a dict of NumPy arrays by name.")
    if is_language_model(model):
        raise ModelError(
            "The model seems to be a language model's name or folder, and `verify` has a reference only for an ONNX or "
            ".pt2 file. Check the path, or compare what `generate` gives with transformers' own."
        )
    if (exported := exported_program(model)) is None:
        proto, path = read_model(model)  # type: ignore[arg-type]
        network, reference = import_model(proto, path), Reference(proto, path)
    else:
        network, reference = exported.ports, None
    arrays = None if inputs is None else {name: np.asarray(item) for name, item in inputs.items()}
    if engine is None:
        config = BuildConfig(**options)
        if inputs is not None and not options.get("shapes") and not config.has_frames:
            options["shapes"] = {name: array.shape for name, array in inputs.items()}
        if reference is not None:
            try_reference(reference, network, replace(config, shapes=options.get("shapes")), arrays)
        engine = build(model, **options)
    elif not isinstance(engine, Engine):
        raise EngineError(f"The engine must come from `build` or `load`, not be a {type(engine).__name__}.")
    elif options:
        raise BuildError(f"The option {next(iter(options))!r} is for a new build, so it can't go with an engine.")
    plan = engine._bundle.plan
    limit = plan.max_detections
    _check_is_of_model(engine, network, is_padded=limit is not None)
    loaded = engine._load()
    arrays = ports.sample_inputs(loaded) if arrays is None else ports.with_whole_state(arrays, loaded)
    got = Probe(loaded, arrays).outputs() if loaded.programs[0].state else engine.run(arrays)
    prepared = ports.model_inputs(arrays, network.inputs, loaded)
    kernels = (kernel for program in loaded.programs for kernel in program.kernels)
    names = {part.tensor for kernel in kernels for part in parts_of(kernel) if part.tensor}
    if reference is None:
        assert exported is not None
        if limit is not None:
            raise BuildError(f"PyTorch can't pad detections. Verify a build without {option('max_detections')}.")
        wanted, source = exported.run(prepared), exported.runtime
    elif limit is None:
        wanted, source = reference.run(prepared, names), reference.name
    else:
        wanted, source = ports.run_with_best_detections(reference, network, limit, prepared, names), reference.name
        wanted |= {name: ports.zero_padded(wanted[name], array.shape) for name, array in got.items()}
    wanted |= {own.output: prepared[own.input] for own in loaded.programs[0].state if not wanted[own.output].size}
    wanted = ports.with_padded_tokens_zeroed(wanted, got, arrays, loaded)
    usual_tolerance = _tolerance(loaded.programs, wanted, plan.weights)
    tolerance = usual_tolerance if tolerance is None else tolerance
    errors = {name: relative_error(array, wanted[name]) for name, array in got.items()}
    passed = all(error <= tolerance for error in errors.values())
    finding = None if reference is None else diagnose(loaded, network, arrays, wanted, None if passed else tolerance)
    unchecked = tuple(device for device in engine.devices if device != engine.device)
    needs_real_inputs = not passed and inputs is None and usual_tolerance > _STRICT_TOLERANCE
    return Verification(source, tolerance, errors, finding, engine.device, unchecked, needs_real_inputs)


def _check_is_of_model(engine: Engine, network: Network, *, is_padded: bool) -> None:
    own = {info.name for info in engine.inputs + engine.outputs} - ({count_name(network)} if is_padded else set())
    own |= {name for tensor in engine._program.state for name in (tensor.input, tensor.output)}
    if differing := own ^ {tensor.name for tensor in (*(entry.tensor for entry in network.inputs), *network.outputs)}:
        raise EngineError(f"The engine is not of this model: only one of them has {min(differing)!r}. Rebuild it.")


def _tolerance(programs: Sequence[Program], wanted: Mapping[str, Array], weights: str | None) -> float:
    """For the least precise of the kernels, of the weights, and of the outputs that are narrower than the model's."""
    types = {port.name: port.dtype for port in programs[0].outputs} | {
        own.output: own.dtype for own in programs[0].state
    }
    narrowed = (dtype for name, dtype in types.items() if dtype.numpy != wanted[name].dtype)
    return max(
        _STRICT_TOLERANCE,
        *(_TOLERANCES.get(kernel.precision, 0) for program in programs for kernel in program.kernels),
        *(_TOLERANCES["int8"] for own in programs for kernel in own.kernels if kernel.tactic.startswith("dots/")),
        _TOLERANCES[weights] if weights else 0,
        *(_PORT_TOLERANCES.get(dtype, 0) for dtype in narrowed),
    )
