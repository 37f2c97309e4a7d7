"""The device that TensorRT's API works on, which decides what a pointer is."""

from __future__ import annotations

import os

from tensorkiln.errors import DeviceError
from tensorkiln.runtime.cuda import driver

VARIABLE = "TENSORKILN_DEVICE"
NO_DLA = "there is no DLA"


def to_build_for() -> str:
    """Where there is a GPU it never falls back to the CPU, as the program's pointers are then the GPU's."""
    name = os.environ.get(VARIABLE, "").strip().lower() or "auto"
    if name not in ("auto", "cuda"):
        return name
    try:
        driver.find_card(0)
    except DeviceError:
        return "cpu" if name == "auto" else name
    return f"cuda:{driver.current_ordinal()}"


def to_run_on() -> str:
    name = to_build_for()
    return "cpu" if name.startswith("cpu") else "cuda" if name.startswith("sm") else name
