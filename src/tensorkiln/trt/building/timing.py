"""ITimingCache, which holds the timings that a build looks up or makes.

Serialised, one is JSON: "format", "version", and "verdicts", which are the records of `tuning.cache` by their keys.
"""

from __future__ import annotations

import json
import math
from collections.abc import Container

from tensorkiln import files
from tensorkiln.backends.code import Binary
from tensorkiln.errors import BuildError
from tensorkiln.plan import codec
from tensorkiln.trt.error_policy import Scoped, expect
from tensorkiln.trt.values import IHostMemory
from tensorkiln.tuning.cache import Measurement, TuningCache

_FORMAT, _VERSION = "tensorkiln timings", 1


class ITimingCache(Scoped):
    def __init__(self, serialized: bytes = b"") -> None:
        """Raises ValueError, with a phrase, for what is not one."""
        self._measurements = _decode(serialized) if serialized else {}

    def serialize(self) -> IHostMemory:
        measurements = {key: codec.encode(self._measurements[key]) for key in sorted(self._measurements)}
        return IHostMemory(json.dumps({"format": _FORMAT, "version": _VERSION, "verdicts": measurements}).encode())

    def combine(self, input_cache: ITimingCache, ignore_mismatch: bool) -> bool:
        """Each timing names its own device, so there is never a mismatch."""
        self._measurements = expect(input_cache, ITimingCache, "The cache")._measurements | self._measurements
        return True

    def reset(self) -> bool:
        self._measurements.clear()
        return True


def _decode(serialized: bytes) -> dict[str, Measurement]:
    try:
        data = json.loads(serialized)
        if data["format"] == _FORMAT and data["version"] <= _VERSION:
            return {key: _checked(item) for key, item in data["verdicts"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("it is damaged, or was written by NVIDIA's TensorRT") from None
    raise ValueError("it is of a format that this tensorkiln does not know")


def _checked(item: object) -> Measurement:
    """Times are copied into the engine's plan, and JSON has no NaN or infinity."""
    measurement = codec.decode(Measurement, item)
    if not (measurement.failure if measurement.time_us is None else math.isfinite(measurement.time_us)):
        raise ValueError
    return measurement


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
