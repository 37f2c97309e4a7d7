"""Atomic file writes, and the wording of file errors."""

from __future__ import annotations

import codecs
import contextlib
import errno
import os
import stat
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from tensorkiln.errors import Error

PathLike: TypeAlias = "str | os.PathLike[str]"

LFS_POINTER = "a Git LFS pointer, not the file itself. Run `git lfs pull`"

_NOT_IN_WINDOWS_NAMES = '<>:"|?*'
_START_BYTES = 512
_RETRY_DELAYS_S = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
_UMASK_LOCK = threading.Lock()


@contextlib.contextmanager
def replacing(path: PathLike, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that takes the place of `path` once the block ends without an error.

    With `durable`, the data is on the disk before the rename, so a power cut can't leave an empty file.
    """
    target = _resolve(path)
    descriptor, temporary = _temporary_beside(target)
    try:
        with os.fdopen(descriptor, "wb") as stream:
            yield stream
            stream.flush()
            if durable:
                os.fsync(descriptor)
        _replace(Path(temporary), target)
    finally:
        Path(temporary).unlink(missing_ok=True)


if sys.platform == "win32":

    def _replace(temporary: Path, target: Path) -> None:
        """Neither may be open, as they often are for a moment: in a virus scanner, an indexer or another build."""
        for delay_s in _RETRY_DELAYS_S:
            try:
                temporary.replace(target)
            except PermissionError:
                time.sleep(delay_s)
            else:
                return
        raise PermissionError(errno.EACCES, "it is read-only, or another program has it open")

else:

    def _replace(temporary: Path, target: Path) -> None:
        """It keeps the earlier file's permissions, or gets those of any new file."""
        with _UMASK_LOCK:  # The only way to read the umask is to set it.
            os.umask(umask := os.umask(0o077))
        with contextlib.suppress(OSError):  # FAT and some network mounts have no permissions to set.
            temporary.chmod(stat.S_IMODE(target.stat().st_mode) if target.exists() else 0o666 & ~umask)
        temporary.replace(target)


def check_writable(path: PathLike) -> None:
    """Raise OSError if `replacing(path)` could not start, without touching `path`."""
    descriptor, temporary = _temporary_beside(_resolve(path))
    os.close(descriptor)
    Path(temporary).unlink()


def explain(error: OSError) -> str:
    """The cause of a file error, as a phrase."""
    if sys.platform == "win32" and error.errno == errno.EACCES and error.filename and os.path.isdir(error.filename):  # noqa: PTH112
        return "it is a folder"
    return (error.strerror or str(error)).lower()


def stand_in(start: bytes) -> str | None:
    """What a file is, and the way out, if it starts as those do that a download leaves in the real one's place."""
    start = start.removeprefix(codecs.BOM_UTF8).lstrip()
    if start.startswith(b"version https://git-lfs"):
        return LFS_POINTER
    return "a web page or XML. Download the raw file" if start.startswith(b"<") else None


def stand_in_at(path: PathLike) -> str | None:
    """Likewise. A pipe is left alone, as what is read from it is gone."""
    with contextlib.suppress(OSError):
        if Path(path).is_file():
            with Path(path).open("rb") as stream:
                return stand_in(stream.read(_START_BYTES))
    return None


def identity(path: PathLike) -> str:
    """The same for every spelling of a path, whether or not the file exists yet."""
    return os.path.normcase(os.path.realpath(path))


def is_among(path: PathLike, others: Iterable[PathLike]) -> bool:
    """Whether it exists, and is one of the others under any name. If it does not exist, they are not looked at."""
    if os.path.exists(path):  # noqa: PTH110  (Path's raises for a name that is too long.)
        for other in others:
            with contextlib.suppress(OSError, ValueError):
                if Path(path).samefile(other):
                    return True
    return False


def _resolve(path: PathLike) -> Path:
    if sys.platform == "win32" and set(Path(path).name) & set(_NOT_IN_WINDOWS_NAMES):
        raise OSError(errno.EINVAL, f"a file's name can't hold any of {_NOT_IN_WINDOWS_NAMES}")
    target = Path(os.path.realpath(path))
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(errno.EISDIR, "it is a folder")
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "its folder does not exist")
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(target.stat().st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
    return target


def _temporary_beside(target: Path) -> tuple[int, str]:
    return tempfile.mkstemp(".tmp", f".{target.name[:40]}.", target.parent)


@contextlib.contextmanager
def writing(subject: str, path: PathLike, kind: type[Error]) -> Iterator[None]:
    """Inside, a failure to write `path` becomes an error of that kind."""
    try:
        yield
    except OSError as error:
        raise kind(f"Can't write {subject} to {os.fspath(path)!r}: {explain(error)}. Choose another path.") from None


def cache_folder() -> Path:
    if chosen := os.environ.get("TENSORKILN_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or os.path.expanduser("~/.cache"), "tensorkiln")  # noqa: PTH111


def is_pt2(source: object) -> bool:
    """Whether it names a file of `torch.export.save`."""
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".pt2"
