"""The device that TensorRT's API works on, which decides what a pointer is."""

from __future__ import annotations

import os

from tensorkiln.errors import DeviceError
from tensorkiln.runtime.cpu import CpuDevice
from tensorkiln.runtime.cuda import driver
from tensorkiln.runtime.cuda.device import CudaDevice
from tensorkiln.runtime.device import Device

VARIABLE = "TENSORKILN_DEVICE"
NO_DLA = "there is no DLA"


def to_build_for() -> str:
    """Where there is a GPU it never falls back to the CPU, as the program's pointers are then the GPU's."""
    name = os.environ.get(VARIABLE, "").strip().lower() or "auto"
    if name not in ("auto", "cuda"):
        return name
    return f"cuda:{driver.current_ordinal()}" if _has_gpu() else "cpu" if name == "auto" else name


def to_run_on() -> str:
    """Of several, it is a GPU if one is here, whether or not the engine fits it; the pointers decide."""
    names = [name.strip() for name in to_build_for().split(",")]
    gpus = [name for name in names if not name.startswith("cpu")]
    if not gpus or (len(gpus) < len(names) and not _has_gpu()):
        return "cpu"
    card = next((name for name in gpus if not name.startswith("sm")), "cuda")
    return f"cuda:{driver.current_ordinal()}" if card == "cuda" and len(names) > 1 and _has_gpu() else card


def of_pointers() -> Device:
    """In a build for a GPU that is not here, they are the host's."""
    name = to_run_on()
    if name == "cpu" or not _has_gpu():
        return CpuDevice(1)
    return CudaDevice(driver.find_card(int(name.partition(":")[2] or driver.current_ordinal())))


def _has_gpu() -> bool:
    try:
        return bool(driver.cards())
    except DeviceError:
        return False
