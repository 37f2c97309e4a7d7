"""ITimingCache, which holds the timings that a build looks up or makes.

Serialised, one is JSON: "format", "version", and "verdicts", which are the records of `tuning.cache` by their keys.
An editable one also has "choices": for each kernel's key, a tactic's hash and its time.
"""

from __future__ import annotations

import hashlib
import json
import logging
import math
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass

from tensorkiln import files
from tensorkiln.backends.code import Binary
from tensorkiln.errors import BuildError
from tensorkiln.plan import codec
from tensorkiln.trt.building.algorithms import IAlgorithm, IAlgorithmContext, IAlgorithmSelector
from tensorkiln.trt.error_policy import Scoped, expect
from tensorkiln.trt.values import IHostMemory
from tensorkiln.tuning.cache import Measurement, TuningCache

log = logging.getLogger(__name__)

_FORMAT, _VERSION = "tensorkiln timings", 1


@dataclass(frozen=True)
class TimingCacheKey:
    _text: str

    @staticmethod
    def parse(text: str) -> TimingCacheKey:
        if not re.fullmatch("0x[0-9a-f]{32}", text.lower()):
            raise ValueError(f"A key is 0x and 32 hexadecimal digits, as the log shows it, not {text!r}.")
        return TimingCacheKey(text.lower())

    def __str__(self) -> str:
        return self._text


@dataclass
class TimingCacheValue:
    tacticHash: int
    timingMSec: float


_NO_TACTIC = (1 << 64) - 1


class ITimingCache(Scoped):
    def __init__(self, serialized: bytes = b"") -> None:
        """Raises ValueError, with a phrase, for what is not one."""
        self._measurements, self._choices = _decode(serialized) if serialized else ({}, {})

    def serialize(self) -> IHostMemory:
        measurements = {key: codec.encode(self._measurements[key]) for key in sorted(self._measurements)}
        choices = {"choices": dict(sorted(self._choices.items()))} if self._choices else {}
        return IHostMemory(
            json.dumps({"format": _FORMAT, "version": _VERSION, "verdicts": measurements, **choices}).encode()
        )

    def queryKeys(self) -> list[TimingCacheKey]:
        """Of the kernels that were built under EDITABLE_TIMING_CACHE."""
        return list(map(TimingCacheKey, self._choices))

    def query(self, key: TimingCacheKey) -> TimingCacheValue:
        return TimingCacheValue(*self._choices.get(str(key), (_NO_TACTIC, -1.0)))

    def update(self, key: TimingCacheKey, value: TimingCacheValue) -> bool:
        """False for a key that it lacks, and for a value that no tactic could have."""
        is_valid = str(key) in self._choices and value.tacticHash != _NO_TACTIC and 0 <= value.timingMSec < math.inf
        if is_valid:
            self._choices[str(key)] = int(value.tacticHash), float(value.timingMSec)
        return is_valid

    def combine(self, input_cache: ITimingCache, ignore_mismatch: bool) -> bool:
        """Each timing names its own device, so there is never a mismatch."""
        self._measurements = expect(input_cache, ITimingCache, "The cache")._measurements | self._measurements
        self._choices = input_cache._choices | self._choices
        return True

    def reset(self) -> bool:
        self._measurements.clear()
        self._choices.clear()
        return True


def _decode(serialized: bytes) -> tuple[dict[str, Measurement], dict[str, tuple[int, float]]]:
    try:
        data = json.loads(serialized)
        if data["format"] == _FORMAT and data["version"] <= _VERSION:
            choices = {key: (int(tactic), float(ms)) for key, (tactic, ms) in data.get("choices", {}).items()}
            return {key: _checked(item) for key, item in data["verdicts"].items()}, choices
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise ValueError("it is damaged, or was written by NVIDIA's TensorRT") from None
    raise ValueError("it is of a format that this tensorkiln does not know")


def _checked(item: object) -> Measurement:
    """Times are copied into the engine's plan, and JSON has no NaN or infinity."""
    measurement = codec.decode(Measurement, item)
    if not (measurement.failure if measurement.time_us is None else math.isfinite(measurement.time_us)):
        raise ValueError
    return measurement


class CachedChoices(IAlgorithmSelector):
    """An editable cache: a kernel takes the tactic that it names, and else adds its winner. The log lists them all."""

    def __init__(self, cache: ITimingCache) -> None:
        self._cache = cache
        self._offers: dict[IAlgorithmContext, list[IAlgorithm]] = {}

    def select_algorithms(self, context: IAlgorithmContext, choices: list[IAlgorithm]) -> Sequence[int]:
        self._offers[context] = choices
        wanted = self._cache.query(_key_of(context)).tacticHash
        picks = [place for place, own in enumerate(choices) if own.algorithm_variant.tactic == wanted]
        if not picks and wanted != _NO_TACTIC:
            log.warning("The timing cache's tactic %#x is not one of %r, which is tuned again.", wanted, context.name)
        return picks

    def report_algorithms(self, contexts: list[IAlgorithmContext], choices: list[IAlgorithm]) -> None:
        for context, winner in zip(contexts, choices, strict=True):
            key, choice = _key_of(context), (winner.algorithm_variant.tactic, winner.timing_msec)
            self._cache._choices[str(key)] = choice
            log.info("Autotuning op %s(key: %s):", context.name, key)
            # Programs parse TensorRT's table. Only the winner's cost is known here.
            log.info("tactic_id, cost(in ms), cost/fastest_cost, prediction_correlation, kernel_name, tactic_hash")
            for place, own in enumerate(self._offers[context]):
                number = own.algorithm_variant.tactic
                costs = (winner.timing_msec, 1) if number == choice[0] else (math.nan, math.nan)
                log.info("%d, %g, %g, nan, %s, %#x", place, *costs, own._tactic.id, number)
            log.info("The selected tactic is (tactic hash, cost(in ms)):%#x, %g", *choice)


def _key_of(context: IAlgorithmContext) -> TimingCacheKey:
    shapes = [context.get_shape(place) for place in range(context.num_inputs + 1)]
    return TimingCacheKey("0x" + hashlib.sha256(ascii((context.name, shapes)).encode()).hexdigest()[:32])


class BuildCache(TuningCache):
    """The usual folder behind a timing cache, as far as the builder flags of these names allow."""

    def __init__(self, timings: ITimingCache | None, flags: Container[str]) -> None:
        super().__init__(files.cache_folder())
        self._measurements = {} if timings is None else timings._measurements
        self._keeps_code = "DISABLE_COMPILATION_CACHE" not in flags
        self._keeps_timings = "DISABLE_TIMING_CACHE" not in flags
        self._must_hit = "ERROR_ON_TIMING_CACHE_MISS" in flags

    def binary(self, key: str) -> Binary | None:
        return super().binary(key) if self._keeps_code else None

    def keep_binary(self, key: str, binary: Binary) -> None:
        if self._keeps_code:
            super().keep_binary(key, binary)

    def measurement(self, key: str) -> Measurement | None:
        if not self._keeps_timings:
            return None
        if self._must_hit and key not in self._measurements:
            raise BuildError(
                "The timing cache lacks a tactic, and ERROR_ON_TIMING_CACHE_MISS is set. "
                "Fill it by one build without that flag, on this device and with this version."
            )
        if key not in self._measurements and (found := super().measurement(key)):
            self._measurements[key] = found
        return self._measurements.get(key)

    def keep_measurement(self, key: str, measurement: Measurement) -> None:
        if self._keeps_timings:
            self._measurements[key] = measurement
            super().keep_measurement(key, measurement)
