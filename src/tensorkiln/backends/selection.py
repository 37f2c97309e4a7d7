"""From the name of a device to its back end."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import logging
import platform
import re

from tensorkiln.backends.base import Backend
from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.backends.cpu.isa import INSTRUCTION_SETS
from tensorkiln.backends.cuda.backend import TRITON_VERSION, CudaBackend
from tensorkiln.backends.cuda.gpus import GPUS, Gpu
from tensorkiln.errors import BuildError, DeviceError, Error
from tensorkiln.runtime import cpu
from tensorkiln.runtime.cuda import driver

log = logging.getLogger(__name__)


def select_backend(device: str) -> Backend:
    name = str(device).strip().lower()
    if name == "auto":
        return _best_backend()
    if name == "cpu":
        return _host_backend()
    for isa in INSTRUCTION_SETS:
        if name == f"cpu:{isa.name}":
            return CpuBackend(isa)
    if match := re.fullmatch(r"cuda(?::(\d{1,4}))?", name):
        return _card_backend(int(match[1] or 0))
    if match := re.fullmatch(r"sm_?(\d{1,4})a?", name):
        gpu = _gpu(int(match[1]))
        _require_triton()
        return CudaBackend(gpu)
    sets = ", ".join(f"cpu:{isa.name}" for isa in INSTRUCTION_SETS)
    raise BuildError(
        f"{device!r} is not a device. Choose auto, cpu, cuda, cuda:N, a GPU target such as sm_86, or {sets}."
    )


def _best_backend() -> Backend:
    try:
        driver.find_card(0)
    except DeviceError as error:
        log.info("Building for the CPU, as there is no GPU to use. %s", error)
        return _host_backend()
    try:
        backend = _card_backend(0)
    except Error as error:
        log.warning("Building for the CPU, although there is a GPU. %s", error)
        return _host_backend()
    log.info("Building for cuda:0 (%s), the first GPU.", backend.device_id)
    return backend


def _host_backend() -> Backend:
    for isa in INSTRUCTION_SETS:
        if not cpu.missing_features(isa.features):
            return CpuBackend(isa)
    raise DeviceError(
        f"The CPU back end needs AArch64, or x86-64 with AVX2, but this processor ({platform.machine()}) is neither. "
        "To build for another machine, name its device: cpu:avx2, cpu:neon or a GPU target such as sm_86."
    )


def _card_backend(ordinal: int) -> Backend:
    card = driver.find_card(ordinal)
    gpu = dataclasses.replace(_gpu(card.capability), processors=card.processors)
    driver.require_version(gpu.driver_version)
    _require_triton()
    return CudaBackend(gpu, card)


def _gpu(capability: int) -> Gpu:
    if capability not in GPUS:
        known = ", ".join(f"sm_{number}" for number in GPUS)
        raise BuildError(f"sm_{capability} is not a supported GPU. The supported ones are {known}.")
    return GPUS[capability]


def _require_triton() -> None:
    found = "it is not installed"
    for distribution in ("triton", "triton-windows"):
        try:
            version = importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
        if version.startswith(TRITON_VERSION):
            return
        found = f"{version} is installed"
    raise BuildError(
        f"Building for a GPU needs Triton {TRITON_VERSION}, but {found}. "
        f"Install tensorkiln's `cuda` extra, or run: pip install triton=={TRITON_VERSION}"
    )
