"""Writing files so that a failure leaves the earlier file as it was."""

from __future__ import annotations

import codecs
import contextlib
import errno
import os
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from tensorkiln.errors import Error

PathLike: TypeAlias = "str | os.PathLike[str]"

LFS_POINTER = "a Git LFS pointer, not the file itself. Run `git lfs pull`"

_DESCRIPTORS = Path("/proc/self/fd")
_NOT_IN_WINDOWS_NAMES = '<>:"|?*'
_START_BYTES = 512
_RETRY_DELAYS_S = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)


@contextlib.contextmanager
def replacing(path: PathLike, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that takes the place of `path` once the block ends without an error.

    With `durable`, the data is on the disk before the rename, so a power cut can't leave an empty file.
    """
    target = _resolve(path)
    temporary, nameless = _temporary_beside(target), _nameless_in(target.parent)
    try:
        with nameless or temporary.open("xb") as stream:
            yield stream
            stream.flush()
            if durable:
                os.fsync(stream.fileno())
            # A link can't replace a file, so only then is there a moment with a temporary name.
            if nameless and _link(nameless, target):
                return
            if nameless and not _link(nameless, temporary):  # A security policy may forbid links.
                _copy(nameless, temporary)
        _take_place(temporary, target)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _nameless_in(folder: Path) -> BinaryIO | None:
    """A file of which even a kill leaves nothing, where the system has them."""
    if hasattr(os, "O_TMPFILE") and _DESCRIPTORS.is_dir():
        with contextlib.suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b")
    return None


def _link(nameless: BinaryIO, path: Path) -> bool:
    try:
        # Only with a descriptor does Python call linkat, which can follow the link. The path overrides it.
        os.link(_DESCRIPTORS / str(nameless.fileno()), path, src_dir_fd=nameless.fileno())
    except OSError:
        return False
    return True


def _copy(stream: BinaryIO, path: Path) -> None:
    stream.seek(0)
    with path.open("xb") as copy:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        os.fsync(copy.fileno())


if sys.platform == "win32":

    def _take_place(temporary: Path, target: Path) -> None:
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

    def _take_place(temporary: Path, target: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            temporary.chmod(stat.S_IMODE(target.stat().st_mode))
        temporary.replace(target)


def check_writable(path: PathLike) -> None:
    """Raise the OSError that `replacing(path)` would, without touching `path`."""
    temporary = _temporary_beside(_resolve(path))
    if nameless := _nameless_in(temporary.parent):
        nameless.close()
    else:
        temporary.touch(exist_ok=False)
        temporary.unlink()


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
    if target.is_symlink():
        raise OSError(errno.ELOOP, "its links form a loop")
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")
    if _is_kept_for_its_owner(target):
        raise PermissionError(errno.EPERM, "it is another user's, in a folder where only they may replace it")
    return target


def _is_kept_for_its_owner(target: Path) -> bool:
    """As in /tmp, where making a new file succeeds and only the rename fails."""
    if sys.platform == "win32" or not target.exists():
        return False
    folder = target.parent.stat()
    return bool(folder.st_mode & stat.S_ISVTX) and os.geteuid() not in (0, folder.st_uid, target.stat().st_uid)


def _temporary_beside(target: Path) -> Path:
    return target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")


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
