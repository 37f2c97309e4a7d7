"""The interface that the user is working through, so that advice spells a build option as that interface does."""

from __future__ import annotations

import contextlib
import contextvars
import enum
import numbers
from collections.abc import Iterator

from tensorkiln.errors import Error


class Interface(enum.Enum):
    PYTHON = enum.auto()
    COMMAND_LINE = enum.auto()
    TRTEXEC = enum.auto()
    TENSORRT = enum.auto()


_current = contextvars.ContextVar("interface", default=Interface.PYTHON)
current = _current.get

_FLAGS = {"shapes": "shape", "bounds": "bound", "ranges": "range", "io_types": "io-type"}
"""Those that are not their keyword with hyphens."""
_TENSORRT_SPELLINGS = {
    "shapes": ("--minShapes and --maxShapes", "IOptimizationProfile.set_shape"),
    "bounds": ("--bound", "IOptimizationProfile.set_shape_input"),
    "calibration": ("--calib", "config.int8_calibrator"),
    "workspace": ("--memPoolSize=workspace:N", "config.set_memory_pool_limit"),
    "optimization_level=0": ("--builderOptimizationLevel=0", "config.builder_optimization_level = 0"),
    "precision=int8": ("--int8", "BuilderFlag.INT8"),
    "precision_constraints=prefer": ("--precisionConstraints=prefer", "BuilderFlag.PREFER_PRECISION_CONSTRAINTS"),
}
"""In trtexec, and in the API."""


@contextlib.contextmanager
def using(interface: Interface) -> Iterator[None]:
    """trtexec works through TensorRT's API, which its user never sees."""
    token = _current.set(Interface.TRTEXEC if current() is Interface.TRTEXEC else interface)
    try:
        yield
    finally:
        _current.reset(token)


def option(keyword: str, value: str | int | None = None) -> str:
    """A keyword of `tensorkiln.build`, perhaps with a value. Where TensorRT lacks it, the command that has it."""
    interface = current()
    if interface is Interface.PYTHON:
        return f"`{keyword}`" if value is None else f"{keyword}={value!r}"
    flag = "--" + _FLAGS.get(keyword, keyword.replace("_", "-"))
    if value is not None:
        flag += ("=" if str(value).startswith("-") else " ") + str(value)
    if interface is Interface.COMMAND_LINE:
        return flag
    spellings = _TENSORRT_SPELLINGS.get(keyword if value is None else f"{keyword}={value}")
    return spellings[interface is Interface.TENSORRT] if spellings else f"`tensorkiln build {flag}`"


def check_count(keyword: str, count: object, least: int, kind: type[Error]) -> int | None:
    """For an option that is None or a whole number, which may be NumPy's."""
    if count is None:
        return None
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < least:
        raise kind(f"{option(keyword)} must be a whole number from {least} up, not {count!r}.")
    return int(count)
