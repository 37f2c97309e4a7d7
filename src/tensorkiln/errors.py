"""Everything tensorkiln raises on purpose. Messages say what was found and what to do about it."""

from tensorkiln.text import printable_lines


class Error(Exception):
    """The base of every tensorkiln exception."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class ModelError(Error):
    """The model can't be read, is inconsistent, or uses something unsupported."""


class BuildError(Error):
    """A build option is wrong, or no working code could be made for a kernel."""


class EngineError(Error):
    """An engine file can't be read or written."""


class DeviceError(Error):
    """The device is missing, is not the one the engine was built for, or reported a failure."""


class OutOfMemoryError(DeviceError):
    """The device has no room for an allocation."""


class InputError(Error):
    """A tensor given to an engine has the wrong name, type or place."""


class ShapeError(InputError):
    """A tensor given to an engine has a shape that the engine can't take."""


class PluginError(Error):
    """A custom operator is missing, is registered wrongly, or failed."""
