"""Checking an engine against its model, and finding where it first goes wrong."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.builder import build
from tensorkiln.config import BuildConfig
from tensorkiln.errors import BuildError, EngineError, InputError
from tensorkiln.frontends.onnx import ModelSource, import_model, read_model
from tensorkiln.interfaces import option
from tensorkiln.runtime.engine import Engine
from tensorkiln.runtime.samples import random_inputs
from tensorkiln.verification.diagnosis import Finding, diagnose, parts_of, relative_error
from tensorkiln.verification.reference import Reference
from tensorkiln.verification.trial import try_reference

__all__ = ["Finding", "Verification", "verify"]

_TOLERANCES = {"tf32": 1e-2, "fp16": 1e-2, "bf16": 8e-2, "int8": 0.15, "fp8": 0.15}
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
        if self.unchecked:
            lines.append(f"That is its code for {self.device}. It was not run for {', '.join(self.unchecked)}.")
        return "\n".join(lines + ([] if self.finding is None else [str(self.finding)]))


def _check_ports_are_the_models(engine: object, options: Mapping[str, Any]) -> None:
    flags = engine._bundle.plan.build_flags if isinstance(engine, Engine) else ()
    for keyword, flag in (("frames", "--frames"), ("io_types", "--io-type"), ("max_detections", "--max-detections")):
        if options.get(keyword) not in (None, {}, [{}]) or flag in flags:
            raise BuildError(
                f"With {option(keyword)}, an engine has other inputs or outputs than its model, so the two can't be "
                "compared. Verify a build without it, whose layers are the same."
            )


def verify(
    model: ModelSource,
    engine: Engine | None = None,
    inputs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    **options: Any,
) -> Verification:
    """Compare an engine with onnxruntime if that is installed and takes the model, or else with `onnx.reference`.

    Args:
        engine: the default is to build one, with `options` as for `build`, and by default for the inputs' shapes.
        inputs: NumPy arrays by name. The default is random ones, of the shapes that the engine is tuned for.
        tolerance: the most relative L2 error of an output. The default is 1e-4, or 1e-2 if the engine uses FP16 or
            TF32, 8e-2 if it uses BF16, or 0.15 if it uses INT8 or FP8.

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
    _check_ports_are_the_models(engine, options)
    proto, path = read_model(model)
    network, reference = import_model(proto, path), Reference(proto, path)
    arrays = None if inputs is None else {name: np.asarray(item) for name, item in inputs.items()}
    if engine is None:
        if inputs is not None and not options.get("shapes"):
            options["shapes"] = {name: array.shape for name, array in inputs.items()}
        config = BuildConfig(shapes=options.get("shapes"), bounds=options.get("bounds"))
        try_reference(reference, network, config, arrays)
        engine = build(model, **options)
    elif not isinstance(engine, Engine):
        raise EngineError(f"The engine must come from `build` or `load`, not be a {type(engine).__name__}.")
    elif options:
        raise BuildError(f"The option {next(iter(options))!r} is for a new build, so it can't go with an engine.")
    own = {info.name for info in engine.inputs + engine.outputs}
    if differing := own ^ {tensor.name for tensor in (*(entry.tensor for entry in network.inputs), *network.outputs)}:
        raise EngineError(f"The engine is not of this model: only one of them has {min(differing)!r}. Rebuild it.")
    loaded = engine._load()
    arrays = random_inputs(loaded.programs, {}) if arrays is None else arrays
    got = engine.run(arrays)
    kernels = [kernel for program in loaded.programs for kernel in program.kernels]
    if tolerance is None:
        tolerance = max((_TOLERANCES.get(kernel.precision, 0) for kernel in kernels), default=0) or _STRICT_TOLERANCE
    names = {part.tensor for kernel in kernels for part in parts_of(kernel) if part.tensor}
    wanted = reference.run(arrays, names)
    errors = {name: relative_error(array, wanted[name]) for name, array in got.items()}
    passed = all(error <= tolerance for error in errors.values())
    finding = diagnose(loaded, network, arrays, wanted, None if passed else tolerance)
    unchecked = tuple(device for device in engine.devices if device != engine.device)
    return Verification(reference.name, tolerance, errors, finding, engine.device, unchecked)
