"""A build configuration as the command-line flags that give the same engine, which its plan records."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tensorkiln.config import BuildConfig
from tensorkiln.network.bounds import Bound
from tensorkiln.network.network import Network
from tensorkiln.network.profile import given_shapes
from tensorkiln.plan.schema import Program
from tensorkiln.tuning.sources import TacticSources


def kernel_flags(
    config: BuildConfig,
    network: Network,
    programs: Sequence[Program],
    bounds: Mapping[str, Bound],
    *,
    is_calibrated: bool,
) -> Iterator[str]:
    """Those that decide which kernels there are. Calibration data and their cache give the same flags."""
    yield from ("--precision", config.precision)
    given = [given_shapes(network, profile) for profile in config.profiles]
    named = {
        own.tensor.name for own in network.inputs for each in given if each.covers(own.tensor.name, own.dimensions)
    }
    for program in programs:
        for port, own in zip(program.inputs, program.profile, strict=True):
            if port.name in named and own.opt:
                shapes = [own.opt] if own.min == own.max else [own.min, own.opt, own.max]
                yield from ("--shape", spelled(port.name, shapes))
    for name, bound in bounds.items():
        yield from ("--bound", spelled(name, [bound.low, bound.typical, bound.high]))
    for pattern, precision in (config.layer_precisions or {}).items():
        yield from ("--layer-precision", f"{pattern}={precision}")
    if not config.allows_tf32:
        yield "--no-tf32"
    if is_calibrated or config.has_own_budget:
        yield from ("--calibration", "DATA")
    for name, (least, most) in config.dynamic_ranges.items():
        yield from ("--range", f"{name}={least!r}:{most!r}")
    if config.has_own_budget or (is_calibrated and config.max_error is not None):
        yield from ("--max-error", str(config.max_error))
    if config.obeys:
        yield from ("--precision-constraints", "obey")


def tuning_flags(config: BuildConfig, sources: TacticSources) -> Iterator[str]:
    """Those that steer the choice of each kernel's tactic."""
    if config.workspace is not None:
        yield from ("--workspace", str(config.workspace))
    if config.optimization_level != BuildConfig.optimization_level:
        yield from ("--optimization-level", str(config.optimization_level))
    yield from sources.flags


def spelled(name: str, rows: Sequence[Sequence[int]]) -> str:
    return name + "=" + ":".join("x".join(map(str, row)) for row in rows)
