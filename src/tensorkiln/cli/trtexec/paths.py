"""The files that trtexec reads and writes. All are checked before any work, and a failure loses none."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from tensorkiln import files
from tensorkiln.cli.outputs import refuse_to_overwrite
from tensorkiln.cli.trtexec.flags import Settings
from tensorkiln.errors import Error


def read(flag: str, path: str, size_bytes: int = -1) -> bytes:
    try:
        with Path(path).open("rb") as stream:
            return stream.read(size_bytes)
    except OSError as error:
        raise Error(f"Can't read {path!r} for --{flag}: {files.explain(error)}. Check the path.") from None


def write(flag: str, path: str, contents: bytes) -> None:
    with files.writing(f"the file of --{flag}", path, Error), files.replacing(path) as stream:
        stream.write(contents)


def sources(settings: Settings) -> list[tuple[str, str]]:
    """Each with its flag."""
    general = settings.general
    given = [("onnx", general.onnx), ("loadEngine", general.engine), ("calib", settings.building.calibration)]
    given += [("deploy", general.deploy), ("model", general.deploy and settings.caffe.weights)]
    given += [("loadInputs", path) for path in settings.running.inputs.values()]
    given += [("staticPlugins", path) for path in general.plugins]
    return [(flag, path) for flag, path in given if path]


def destinations(settings: Settings) -> list[tuple[str, str]]:
    given = {
        "saveEngine": settings.building.engine_file,
        "timingCacheFile": settings.building.timing_cache,
        "exportLayerInfo": settings.general.layers_file,
        "exportTimes": settings.running.times_file,
        "exportOutput": settings.running.outputs_file,
        "exportProfile": settings.running.profile_file,
    }
    return [(flag, path) for flag, path in given.items() if path]


def spare_weights(model: str, written: Iterable[tuple[str, str]]) -> None:
    """Refuse to write over the model's external data."""
    from tensorkiln.frontends.onnx.reader import weight_files  # An engine is run without the compiler.

    if existing := [path for _, path in written if Path(path).exists()]:
        weights = weight_files(model)
        for path in existing:
            refuse_to_overwrite(path, weights)


def check(settings: Settings, further: Iterable[tuple[str, str]] = ()) -> None:
    """`further` are destinations that no flag spells out."""
    for flag, path in sources(settings):
        if not Path(path).is_fifo():
            read(flag, path, 0)
    taken: dict[str, str] = {}
    for flag, path in (*destinations(settings), *further):
        refuse_to_overwrite(path, (source for _, source in sources(settings)))
        if (real := files.identity(path)) in taken:
            raise Error(f"--{taken[real]} and --{flag} would both write {path!r}. Choose another path for one.")
        taken[real] = flag
        with files.writing(f"the file of --{flag}", path, Error):
            files.check_writable(path)
