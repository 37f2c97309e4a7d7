"""Writing files so that a failure leaves the earlier file as it was."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from tensorkiln.errors import Error

PathLike: TypeAlias = "str | os.PathLike[str]"


@contextlib.contextmanager
def replacing(path: PathLike, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that takes the place of `path` once the block ends without an error.

    With `durable`, the data is on the disk before the rename, so a power cut can't leave an empty file.
    """
    target = _resolve(path)
    temporary = _temporary_beside(target)
    try:
        with temporary.open("xb") as stream:
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        with contextlib.suppress(FileNotFoundError):
            temporary.chmod(stat.S_IMODE(target.stat().st_mode))
        temporary.replace(target)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def check_writable(path: PathLike) -> None:
    """Raise the OSError that `replacing(path)` would, without touching `path`."""
    temporary = _temporary_beside(_resolve(path))
    temporary.touch(exist_ok=False)
    temporary.unlink()


def explain(error: OSError) -> str:
    """The cause of a file error, as a phrase."""
    return (error.strerror or str(error)).lower()


def _resolve(path: PathLike) -> Path:
    target = Path(os.path.realpath(path))
    if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(errno.EISDIR, "it is a folder")
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "its folder does not exist")
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")
    return target


def _temporary_beside(target: Path) -> Path:
    return target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")


@contextlib.contextmanager
def writing(subject: str, path: PathLike, kind: type[Error]) -> Iterator[None]:
    """Inside, a failure to write `path` becomes an error of that kind."""
    try:
        yield
    except OSError as error:
        raise kind(f"Can't write {subject} to {os.fspath(path)!r}: {explain(error)}. Choose another path.") from None
