"""The build configuration, with every option's default and limits.

`tensorkiln.build`, the command line and TensorRT's API all fill in a `BuildConfig`. This module needs no compiler, so
that every command can import it.
"""

from __future__ import annotations

import fnmatch
import functools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tensorkiln import files
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import BuildError
from tensorkiln.interfaces import check_count, option
from tensorkiln.selector import Selector
from tensorkiln.shape_names import EVERY_INPUT

ShapeOrRange: TypeAlias = Sequence[int] | Sequence[Sequence[int]]
BoundOrRange: TypeAlias = int | Sequence[int] | Sequence[Sequence[int]]
Profile: TypeAlias = Mapping[str, ShapeOrRange | int]
Shapes: TypeAlias = Profile | Sequence[Profile] | ShapeOrRange
Data: TypeAlias = "Iterable[Mapping[str, Any]] | files.PathLike"
Metric: TypeAlias = Callable[[dict[str, Array], dict[str, Array]], float]
DynamicRange: TypeAlias = float | tuple[float, float]

PRECISIONS = {
    "fp32": DType.FLOAT32,
    "fp16": DType.FLOAT16,
    "bf16": DType.BFLOAT16,
    "int8": DType.INT8,
    "fp8": DType.FLOAT8,
}
IO_TYPES = {name: PRECISIONS[name] for name in ("fp32", "fp16", "bf16")} | {
    dtype.value: dtype for dtype in DType if dtype not in (DType.BOOL, DType.FLOAT8) and dtype.bits >= 8
}
WEIGHT_TYPES = ("int4", "int8", "fp8")
PRECISION_CONSTRAINTS = ("prefer", "obey")
HIGHEST_LEVEL = 5
DEFAULT_METHOD = "mse"
DEFAULT_CONTEXT = 4096
# Pretrained CNNs and transformers that keep their accuracy are off by 0.01 to 0.09 in INT8, and up to 0.13 in FP8.
INT8_BUDGET, FP8_BUDGET = 0.1, 0.15
_LARGEST_MAGNITUDE = 1e37


@dataclass(frozen=True, kw_only=True)
class BuildConfig:
    """The keywords of `tensorkiln.build`, which documents them. Raises BuildError for a wrong one."""

    device: str | Sequence[str] = "auto"
    precision: str = "fp32"
    weights: str | None = None
    block_size: int | None = None
    layer_precisions: Mapping[str, str] | None = None
    precision_constraints: str = "prefer"
    shapes: Shapes | None = None
    bounds: Mapping[str, BoundOrRange] | None = None
    context: int | None = None
    max_batch: int | None = None
    frames: Shapes | None = None
    io_types: Mapping[str, str | Sequence[str]] | None = None
    max_detections: int | None = None
    padding_mask: str | None = None
    state: Mapping[str, str] | None = None
    calibration: Data | None = None
    calibration_method: str | None = None
    calibration_cache: files.PathLike | None = None
    preprocess: str | None = None
    ranges: Mapping[str, DynamicRange] | None = None
    max_error: float | None = None
    error_metric: Metric | None = None
    tf32: bool | None = None
    workspace: int | None = None
    optimization_level: int = 3
    tactic_sources: str | Iterable[str] | None = None
    selector: Selector | None = None
    strict_selector: bool = False
    save_tactics: files.PathLike | None = None
    load_tactics: files.PathLike | None = None
    cache_dir: files.PathLike | None = None
    progress: bool = False

    # Only TensorRT's API sets these.
    fallback_precision: str = "fp16"
    """In an 8-bit build, the precision of everything else, where the device has it."""
    magnitudes: Mapping[str, float] = field(default_factory=dict)
    """Dynamic ranges that count as a calibration cache's entries would, and so may be for any tensors."""
    constrains_gemms_only: bool = False
    """Whether the layers without a GEMM are exempt from obeying."""

    def __post_init__(self) -> None:
        for name in ("cache_dir", "save_tactics", "load_tactics", "calibration_cache"):
            if not isinstance(getattr(self, name), str | os.PathLike | None):
                raise BuildError(f"{name} must be a path, not {getattr(self, name)!r}.")
        examples = {
            "layer_precisions": {"*norm*": "fp32"},
            "bounds": {"length": 1000},
            "ranges": {"x": (0, 6)},
            "io_types": {"x": "fp16"},
            "state": {"past*": "present*"},
        }
        for name, example in examples.items():
            given = getattr(self, name)
            if given is not None and not (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
                raise BuildError(f"{name} must be a dict by name, such as {example}, not {given!r}.")
        if not self.profiles or not all(isinstance(profile, Mapping) for profile in self.profiles):
            raise BuildError(
                "shapes must be a dict by input name, such as {'x': (1, 3, 224, 224)}, or a list of such dicts, "
                f"not {self.shapes!r}."
            )
        self._check_ports()
        self._check_precision()
        self._check_weights()
        self._check_tuning()

    def _check_ports(self) -> None:
        if not self.frame_profiles or not all(isinstance(own, Mapping) for own in self.frame_profiles):
            raise BuildError(
                "frames must be a batch, a height and a width, such as (1, 720, 1280); three of those; a dict of them "
                f"by input name; or a list of such dicts. They are {self.frames!r}."
            )
        if self.has_frames and self.preprocess is None:
            raise BuildError(
                "Frames must be prepared as the model expects. Say how; for most detectors, that is "
                + option("preprocess", "letterbox,scale=1/255")
            )
        if self.preprocess is not None and self.calibration is None and not self.has_frames:
            raise BuildError(
                "preprocess is for photos to calibrate with, or for frames. Name their folder with "
                f"{option('calibration')}, or their sizes with {option('frames')}."
            )
        for _, dtype in self.port_types:
            if str(dtype) not in IO_TYPES:
                raise BuildError(f"{dtype!r} is not a type for an input or output. Choose {', '.join(IO_TYPES)}.")
        for before, after in (self.state or {}).items():
            if not (isinstance(after, str) and before.count("*") == after.count("*") <= 1):
                raise BuildError(
                    f"The state {before}={after} must name an input and an output, each with one * or with none."
                )
        if not isinstance(self.padding_mask, str | None):
            raise BuildError(f"padding_mask must be an input's name, not {self.padding_mask!r}.")
        if self.padding_mask is not None and self.state:
            raise BuildError(f"{option('padding_mask')} is for whole sequences, not for state or a KV cache.")
        for name, least in (("max_detections", 1), ("context", 2), ("max_batch", 1)):
            object.__setattr__(self, name, check_count(name, getattr(self, name), least, BuildError))

    def _check_precision(self) -> None:
        for precision in self.precisions:
            if not isinstance(precision, str) or precision not in PRECISIONS:
                raise BuildError(f"{precision!r} is not a supported precision. Choose {', '.join(PRECISIONS)}.")
        if self.precision_constraints not in PRECISION_CONSTRAINTS:
            raise BuildError(f"precision_constraints must be 'prefer' or 'obey', not {self.precision_constraints!r}.")
        _ = self.dynamic_ranges
        if self.max_error is not None and not (_is_number(self.max_error) and self.max_error >= 0):
            raise BuildError(f"max_error must be a number that is not negative, such as 0.02, not {self.max_error!r}.")
        if self.has_own_budget and self.calibration is None:
            raise BuildError(
                f"{option('max_error')} needs data. Give some with {option('calibration')}, even with a cache."
            )
        if self.error_metric is not None and (not callable(self.error_metric) or not self.has_own_budget):
            raise BuildError("error_metric must be a function of (outputs, reference), and needs a max_error.")

    def _check_weights(self) -> None:
        if self.weights is None:
            if self.block_size is not None:
                raise BuildError(f"{option('block_size')} is for quantising weights. Give {option('weights', 'int4')}.")
            return
        if self.weights not in WEIGHT_TYPES:
            raise BuildError(f"{self.weights!r} is not a type for weights. Choose {', '.join(WEIGHT_TYPES)}.")
        size = self.block_size
        if size is not None and (type(size) is not int or size < 0 or size % 16):
            raise BuildError(f"{option('block_size')} must be a multiple of 16, or 0 for whole channels, not {size!r}.")
        if PRECISIONS[self.precision].bits == 8:
            raise BuildError(
                f"{option('precision', self.precision)} quantises weights and activations, and {option('weights')} "
                "the weights alone. Give only one of them."
            )
        unused = {"max_error": self.has_own_budget, "calibration_cache": self.calibration_cache, "ranges": self.ranges}
        if keyword := next((keyword for keyword, is_given in unused.items() if is_given), None):
            raise BuildError(f"{option(keyword)} does not apply to {option('weights')}. Leave it out.")

    def _check_tuning(self) -> None:
        if not isinstance(self.selector, Selector | None):
            raise BuildError(f"selector must be an instance of tensorkiln.Selector, not {self.selector!r}.")
        if self.selector is not None and self.load_tactics is not None:
            raise BuildError("A selector and load_tactics would both choose the tactics. Give only one of them.")
        if self.workspace is not None and (not isinstance(self.workspace, int) or self.workspace < 0):
            raise BuildError(f"workspace must be a number of bytes, not {self.workspace!r}.")
        if not isinstance(self.optimization_level, int) or not 0 <= self.optimization_level <= HIGHEST_LEVEL:
            raise BuildError(f"optimization_level must be from 0 to {HIGHEST_LEVEL}, not {self.optimization_level!r}.")

    @property
    def precisions(self) -> tuple[str, ...]:
        """All that are asked for, for the model or for a layer."""
        return self.precision, self.fallback_precision, *(self.layer_precisions or {}).values()

    @property
    def profiles(self) -> Sequence[Profile]:
        return _profiles(self.shapes)

    @property
    def frame_profiles(self) -> Sequence[Profile]:
        return _profiles(self.frames)

    @property
    def has_frames(self) -> bool:
        return any(self.frame_profiles)

    @property
    def port_types(self) -> list[tuple[str, str]]:
        """`io_types`, as a pair for each pattern and type."""
        given = (self.io_types or {}).items()
        return [
            (name, own) for name, types in given for own in (types if isinstance(types, list | tuple) else [str(types)])
        ]

    @property
    def allows_tf32(self) -> bool:
        return self.tf32 is None or self.tf32

    @property
    def obeys(self) -> bool:
        return self.precision_constraints == "obey"

    @property
    def method(self) -> str:
        return DEFAULT_METHOD if self.calibration_method is None else self.calibration_method

    @functools.cached_property
    def dynamic_ranges(self) -> dict[str, tuple[float, float]]:
        """`ranges`, each as its min and max."""
        return {name: _min_and_max(name, given) for name, given in (self.ranges or {}).items()}

    @property
    def has_own_budget(self) -> bool:
        return self.max_error is not None and self.max_error < math.inf

    def budget(self, *, is_fp8: bool) -> float:
        """Infinite if the error is not to be measured."""
        default = FP8_BUDGET if is_fp8 else INT8_BUDGET
        return default if self.max_error is None else float(self.max_error)

    def layer_types(self, layers: Iterable[str]) -> dict[str, DType]:
        """A pattern is a layer's name or a glob. Where several match, the last counts."""
        names = dict.fromkeys(layers)
        types: dict[str, DType] = {}
        for pattern, precision in (self.layer_precisions or {}).items():
            matched = [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]
            if not matched:
                raise BuildError(f"A precision is given for {pattern!r}, which matches no layer. `inspect` lists them.")
            types |= dict.fromkeys(matched, PRECISIONS[precision])
        return types


def _profiles(given: Any) -> Sequence[Profile]:
    def is_shape(item: Any) -> bool:
        return isinstance(item, tuple | list) and len(item) > 0 and all(map(_is_number, item))

    if not isinstance(given, Sequence):
        return [{} if given is None else given]
    return [{EVERY_INPUT: given}] if is_shape(given) or (len(given) == 3 and all(map(is_shape, given))) else given


def _min_and_max(name: str, given: Any) -> tuple[float, float]:
    pair = (-given, given) if _is_number(given) else tuple(given) if isinstance(given, Iterable) else ()
    if len(pair) == 2 and all(map(_is_number, pair)) and -_LARGEST_MAGNITUDE < pair[0] < pair[1] < _LARGEST_MAGNITUDE:
        return float(pair[0]), float(pair[1])
    raise BuildError(
        f"The range given for {name!r} is {given!r}. Give its largest magnitude, or a least and a greater most."
    )


def _is_number(item: object) -> bool:
    return isinstance(item, numbers.Real) and not isinstance(item, bool)
