"""Proxies for the C++ program's loggers, calibrators, selectors and monitors. Class names are part of the protocol."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.trt.building.algorithms import IAlgorithm, IAlgorithmContext, IAlgorithmSelector
from tensorkiln.trt.building.calibrators import IInt8LegacyCalibrator
from tensorkiln.trt.building.monitor import IProgressMonitor
from tensorkiln.trt.enums import CalibrationAlgoType, Severity
from tensorkiln.trt.logger import ILogger
from tensorkiln.trt.plugins.compiled.wire import Foreign


class Logger(Foreign, ILogger):
    def log(self, severity: Severity, msg: str) -> None:
        self.call("log", severity, msg)


class Calibrator(Foreign, IInt8LegacyCalibrator):
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType(self.call("algorithm"))

    def get_quantile(self) -> float:
        return float(self.call("quantile"))

    def get_batch_size(self) -> int:
        return int(self.call("batch_size"))

    def get_batch(self, names: list[str]) -> Sequence[int] | None:
        return list(self.call("batch", names))

    def read_calibration_cache(self) -> Any:
        return self.call("read_cache")

    def write_calibration_cache(self, cache: memoryview) -> None:
        self.call("write_cache", bytes(cache))

    def _fetch(self, array: Array, address: int, *, on_host: bool) -> None:
        array.reshape(-1).view(np.uint8)[:] = memoryview(self.call("fetch", address, array.nbytes, on_host))


class Selector(Foreign, IAlgorithmSelector):
    def select_algorithms(self, context: IAlgorithmContext, choices: list[IAlgorithm]) -> Sequence[int]:
        return list(self.call("select", context, choices))

    def report_algorithms(self, contexts: list[IAlgorithmContext], choices: list[IAlgorithm]) -> None:
        self.call("report", contexts, choices)


class CaffeFactory(Foreign):
    def is_plugin_v2(self, layer_name: str) -> bool:
        return bool(self.call("claims", layer_name))

    def create_plugin(self, layer_name: str, weights: Sequence[Any]) -> Any:
        return self.call("create", layer_name, [own.numpy().tobytes() for own in weights])


class Monitor(Foreign, IProgressMonitor):
    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        self.call("start", phase_name, parent_phase, num_steps)

    def step_complete(self, phase_name: str, step: int) -> bool:
        return bool(self.call("step", phase_name, step))

    def phase_finish(self, phase_name: str) -> None:
        self.call("finish", phase_name)
