"""What a build is asked to do about calibration and accuracy, checked."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tensorkiln import files
from tensorkiln.calibration.methods import parse_method
from tensorkiln.calibration.photos import Preprocess
from tensorkiln.calibration.stores import Store
from tensorkiln.dtypes import Array
from tensorkiln.errors import BuildError

Data: TypeAlias = "Iterable[Mapping[str, Any]] | files.PathLike"
Metric: TypeAlias = Callable[[dict[str, Array], dict[str, Array]], float]
Ends: TypeAlias = float | tuple[float, float]

DEFAULT_METHOD = "mse"
_LARGEST_END = 1e37


@dataclass(frozen=True, kw_only=True)
class Request:
    """As `build` documents them. Raises BuildError for one of the wrong kind."""

    data: Data | None = None
    method: str = DEFAULT_METHOD
    cache: Store | None = None
    preprocess: str | None = None
    ranges: Mapping[str, Ends] = field(default_factory=dict)
    max_error: float | None = None
    metric: Metric | None = None
    constraints: str = "prefer"
    limits: Mapping[str, float] = field(default_factory=dict)
    """Largest magnitudes that count as a cache's entries would, and so may be for any tensors."""
    binds_products_only: bool = False
    """Whether the layers without a product are exempt from obeying."""
    advice: str = (
        "Give sample inputs with --calibration (from Python, calibration=), an earlier build's --calibration-cache, "
        "or each --range."
    )
    """For when there are no ranges."""

    def __post_init__(self) -> None:
        parse_method(self.method)
        if self.parsed_preprocess and self.data is None:
            raise BuildError("preprocess is for photos to calibrate with. Name their folder with --calibration.")
        if not isinstance(self.ranges, Mapping) or not all(isinstance(name, str) for name in self.ranges):
            raise BuildError(f"ranges must be a dict by tensor name, such as {{'x': (0, 6)}}, not {self.ranges!r}.")
        for name in self.ranges:
            self.ends(name)
        if self.max_error is not None and not (_is_number(self.max_error) and 0 <= self.max_error < math.inf):
            raise BuildError(f"max_error must be a number that is not negative, such as 0.02, not {self.max_error!r}.")
        if self.max_error is not None and self.data is None:
            raise BuildError("--max-error is measured over data, so give some with --calibration, even with a cache.")
        if self.metric is not None and (not callable(self.metric) or self.max_error is None):
            raise BuildError("error_metric must be a function of (outputs, reference), and needs a max_error.")
        if self.constraints not in ("prefer", "obey"):
            raise BuildError(f"precision_constraints must be 'prefer' or 'obey', not {self.constraints!r}.")

    @property
    def parsed_preprocess(self) -> Preprocess | None:
        return None if self.preprocess is None else Preprocess.parse(self.preprocess)

    @property
    def obeys(self) -> bool:
        return self.constraints == "obey"

    def ends(self, name: str) -> tuple[float, float]:
        given: Any = self.ranges[name]
        pair = (-given, given) if _is_number(given) else tuple(given) if isinstance(given, Iterable) else ()
        if len(pair) != 2 or not all(map(_is_number, pair)) or not -_LARGEST_END < pair[0] < pair[1] < _LARGEST_END:
            raise BuildError(
                f"The range given for {name!r} is {given!r}. Give its largest magnitude, or a least and a greater most."
            )
        return float(pair[0]), float(pair[1])

    def flags(self, *, calibrated: bool) -> list[str]:
        """The same whether data or its cache was used, so that both give the same engine."""
        flags = ["--calibration", "DATA"] * (calibrated or self.max_error is not None)
        for name in self.ranges:
            flags += ["--range", f"{name}={':'.join(map(repr, self.ends(name)))}"]
        flags += [] if self.max_error is None else ["--max-error", str(self.max_error)]
        return flags + ["--precision-constraints", "obey"] * self.obeys


def _is_number(item: object) -> bool:
    return isinstance(item, numbers.Real) and not isinstance(item, bool)
