"""Finding the first kernel whose result is wrong, by running the engine itself one kernel at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tensorkiln import interfaces, shell
from tensorkiln.dtypes import Array, DType
from tensorkiln.interfaces import Interface, option
from tensorkiln.network.network import Network
from tensorkiln.plan.schema import KernelNote, MemberNote
from tensorkiln.runtime.loaded import LoadedEngine
from tensorkiln.runtime.probe import Probe

_LARGEST_FLOAT16 = 65504.0
_QUANTISED = ("int8", "fp8")
_REDUCED = ("tf32", "fp16", "bf16", *_QUANTISED)


@dataclass(frozen=True)
class Finding:
    """The first of the model's tensors that an engine stores wrongly."""

    cause: Literal["overflow", "nan", "mismatch"]
    layers: tuple[str, ...]
    """Those that were fused to make it, in the model's order."""
    tensor: str
    detail: str
    layer_precisions: Mapping[str, str]
    """What to add to the build's, to keep the trouble in FP32. It is empty if precision is not the cause."""

    def __str__(self) -> str:
        first, *others = self.layers or ["?"]
        fused = f" (fused with {', '.join(map(repr, others))})" if others else ""
        text = f"The first layer that goes wrong is {first!r}{fused}: tensor {self.tensor!r} {self.detail}."
        flags = " ".join(f"--layer-precision {shell.quote(f'{name}=fp32')}" for name in self.layer_precisions)
        spelled = (
            f"layer_precisions={dict(self.layer_precisions)}" if interfaces.current() is Interface.PYTHON else flags
        )
        return f"{text}\nTo keep it in FP32, build with:\n  {spelled}" if flags else text


def relative_error(got: Array, wanted: Array) -> float:
    if got.shape != wanted.shape:
        return math.inf
    if not DType.of(got.dtype).is_float:
        return 0 if np.array_equal(got, wanted) else math.inf
    ours, theirs = got.astype(np.float64), wanted.astype(np.float64)
    finite = np.isfinite(theirs)
    if not np.isfinite(ours[finite]).all() or not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return math.inf
    return float(np.linalg.norm(ours[finite] - theirs[finite]) / max(float(np.linalg.norm(theirs[finite])), 1e-30))


def diagnose(
    loaded: LoadedEngine,
    network: Network,
    inputs: Mapping[str, Array],
    wanted: Mapping[str, Array],
    tolerance: float | None,
) -> Finding | None:
    """Without a tolerance, it only looks for overflow and NaN."""
    probe = Probe(loaded, inputs)
    program = probe.execution.program
    suspects: list[KernelNote] = []
    earlier: list[KernelNote] = []
    shared_nan: Finding | None = None
    for kernel, got in probe.results():
        for part in parts_of(kernel):
            if part.tensor and (largest := _overflow(part, wanted)) is not None:
                promoted = _in_order(network, _overflowing(network, program.kernels, wanted))
                detail, layers = f"reaches {largest:.3g}, which overflows FP16", _in_order(network, [*suspects, part])
                return Finding("overflow", layers, part.tensor, detail, dict.fromkeys(promoted, "fp32"))
        suspects.append(kernel)
        if kernel.tensor is None or got is None or kernel.tensor.name not in wanted:
            continue
        name, right = kernel.tensor.name, wanted[kernel.tensor.name]
        error, has_nan = relative_error(got, right), DType.of(got.dtype).is_float and bool(np.isnan(got).any())
        if has_nan and error < math.inf:
            detail = "has NaNs in the reference too, so they come from the model or its inputs"
            shared_nan, has_nan = shared_nan or Finding("nan", _in_order(network, suspects), name, detail, {}), False
        if has_nan or (tolerance is not None and error > tolerance):
            detail = "has NaNs" if has_nan else f"is off by {error:.1e}" if error < math.inf else "differs"
            # A kernel may only be magnifying the rounding of those that feed it.
            involved = suspects + _sources(network, suspects, earlier)
            promoted = _in_order(network, involved) if any(item.precision in _REDUCED for item in involved) else ()
            if any((region.space, region.offset) == ("state", 0) for region in program.regions):
                detail += "; the model draws random numbers, which differ from the reference's"
            if any(item.precision in _QUANTISED for item in suspects[:-1]):
                detail += (
                    f"; 8-bit tensors on the way are not compared, but {option('max_error')} finds the harmful layers"
                )
            return Finding(
                "nan" if has_nan else "mismatch",
                _in_order(network, suspects),
                name,
                detail,
                dict.fromkeys(promoted, "fp32"),
            )
        earlier, suspects = earlier + suspects, []
    return shared_nan


def _largest(array: Array) -> float:
    sizes = np.abs(array.astype(np.float64))
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def parts_of(kernel: KernelNote) -> Sequence[MemberNote]:
    """A chain's members, or else the whole kernel as one."""
    if kernel.members or kernel.tensor is None:
        return kernel.members or [MemberNote(kernel.kind, kernel.layers, None, DType.FLOAT32)]
    return [MemberNote(kernel.kind, kernel.layers, kernel.tensor.name, kernel.tensor.stored.dtype)]


def _overflow(part: MemberNote, wanted: Mapping[str, Array]) -> float | None:
    if part.dtype is not DType.FLOAT16 or part.tensor is None or part.tensor not in wanted:
        return None
    return largest if (largest := _largest(wanted[part.tensor])) > _LARGEST_FLOAT16 else None


def _overflowing(network: Network, kernels: Sequence[KernelNote], wanted: Mapping[str, Array]) -> list[MemberNote]:
    """The parts that round a tensor beyond FP16's range to FP16, and those that read one."""
    parts = [part for kernel in kernels for part in parts_of(kernel)]
    names = {part.tensor for part in parts if _overflow(part, wanted)}
    touching = {
        layer.name
        for layer in network.layers
        if any(tensor and tensor.name in names for tensor in layer.inputs + layer.outputs)
    }
    return [part for part in parts if touching.intersection(part.layers)]


def _sources(network: Network, readers: Sequence[KernelNote], kernels: Sequence[KernelNote]) -> list[KernelNote]:
    """Those of `kernels` that have reduced precision, and make what the readers read."""
    names = {name for reader in readers for name in reader.layers}
    read = {tensor for layer in network.layers if layer.name in names for tensor in layer.reads}
    writers = {layer.name for layer in network.layers if read.intersection(layer.outputs)}
    return [kernel for kernel in kernels if kernel.precision in _REDUCED and writers.intersection(kernel.layers)]


def _in_order(network: Network, kernels: Iterable[KernelNote | MemberNote]) -> tuple[str, ...]:
    names = {name for kernel in kernels for name in kernel.layers}
    return tuple(layer.name for layer in network.all_layers() if layer.name in names)
