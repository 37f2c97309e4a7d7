"""The engine file.

It is an uncompressed ZIP64 archive whose members' data start on 256-byte boundaries:

    plan.json       the plan (see `schema`), in UTF-8; its `format_version` is read before anything else
    kernels/NAME    code modules: cubins, and one position-independent blob for each CPU target
    weights.bin     every constant, packed for its kernel; targets share those that are equal
    extras/NAME     what a front end keeps with the engine, if anything

ZIP's CRC-32 of each member is checked. Its index has none, so that is checked against the members' own headers.
Nothing depends on the time or the machine that wrote it.
"""

from __future__ import annotations

import contextlib
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from tensorkiln import files
from tensorkiln.dtypes import Array
from tensorkiln.errors import EngineError
from tensorkiln.plan import blob, codec
from tensorkiln.plan.memory import aligned_bytes
from tensorkiln.plan.migrations import migrated
from tensorkiln.plan.schema import BUFFER_ALIGNMENT, FORMAT_VERSION, Bundle, Plan
from tensorkiln.plan.validation import validate

_PLAN, _KERNELS, _WEIGHTS, _EXTRAS = "plan.json", "kernels/", "weights.bin", "extras/"
STRIPPED = "stripped"
"""An extra that has, in decimal, the size of the weights that were left out."""
_TENSORRT_TAGS = (b"ptrt", b"ftrt")
_ONNX_TAG = b"\x08"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LOCAL_TAG = b"PK\3\4"
_START_BYTES = _LOCAL_HEADER.size + len(_PLAN)
_ZIP64_EXTRA_BYTES = 20
_PADDING_EXTRA = struct.Struct("<HH")
_PADDING_ID = 0xD935
_REBUILD = "Copy it again, or rebuild it with `tensorkiln build`."


def check_destination(path: files.PathLike) -> None:
    """Raise EngineError now if an engine could not be written to `path` later."""
    with files.writing("the engine", path, EngineError):
        files.check_writable(path)


def _check_is_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise EngineError(f"An engine file is named by a path, not by a {type(path).__name__}.")


def write_engine(bundle: Bundle, path: files.PathLike) -> None:
    _check_is_path(path)
    with files.writing("the engine", path, EngineError), files.replacing(path) as stream:
        write_to(stream, bundle)


def write_to(stream: BinaryIO, bundle: Bundle) -> None:
    plan = json.dumps(codec.encode(bundle.plan), separators=(",", ":"), ensure_ascii=False)
    # A file's name need not be Unicode, and the C++ runtime takes nothing else.
    members: dict[str, Iterable[bytes | memoryview]] = {_PLAN: [plan.encode(errors="replace")]}
    members |= {_KERNELS + name: [code] for name, code in bundle.modules.items()}
    members[_WEIGHTS] = (chunk.data for chunk in blob.chunks(bundle.weights))
    members |= {_EXTRAS + name: [contents] for name, contents in bundle.extras.items()}
    with zipfile.ZipFile(stream, "w") as archive:
        for name, contents in members.items():
            with archive.open(_aligned_member(name, stream.tell()), "w", force_zip64=True) as member:
                member.writelines(contents)


def _aligned_member(name: str, position: int) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name)
    member.create_system = 3
    header = _LOCAL_HEADER.size + len(name) + _PADDING_EXTRA.size + _ZIP64_EXTRA_BYTES
    padding = -(position + header) % BUFFER_ALIGNMENT
    member.extra = _PADDING_EXTRA.pack(_PADDING_ID, padding) + bytes(padding)
    return member


def is_engine(path: files.PathLike) -> bool:
    """By how it starts. Raises OSError."""
    with Path(path).open("rb") as stream:
        return _starts_an_engine(stream.read(_START_BYTES))


def is_onnx(path: files.PathLike) -> bool:
    """Whether it starts as an ONNX model does. A pipe is left alone, as what is read from it is gone."""
    with contextlib.suppress(OSError):
        if Path(path).is_file():
            with Path(path).open("rb") as stream:
                return stream.read(1) == _ONNX_TAG
    return False


def _starts_an_engine(start: bytes) -> bool:
    return start.startswith(b"PK") and start.endswith(_PLAN.encode())


def read_engine(path: files.PathLike) -> Bundle:
    _check_is_path(path)
    subject = repr(os.fspath(path))
    try:
        with Path(path).open("rb") as stream:
            return read_from(stream, subject)
    except OSError as error:
        hint = " If that is a model's hub name or folder, build an engine from it first, with `tensorkiln build`."
        raise EngineError(
            f"Can't read the engine {subject}: {files.explain(error)}. Check the path.{hint * (not Path(path).suffix)}"
        ) from None


def read_from(stream: BinaryIO, subject: str, *, may_be_stripped: bool = False) -> Bundle:
    """A stripped engine gets zeros for its weights."""
    start = stream.read(_START_BYTES)
    if not start:
        raise EngineError(f"{subject} is empty. {_REBUILD}")
    if start.startswith(_TENSORRT_TAGS):
        raise EngineError(
            f"{subject} is a plan built by NVIDIA's TensorRT, which tensorkiln can't run. "
            "Delete it, and build the engine again from its model with tensorkiln."
        )
    if found := files.stand_in(start):
        raise EngineError(f"{subject} is {found}.")
    if not _starts_an_engine(start):
        is_model = start.startswith(_ONNX_TAG)
        hint = "It may be an ONNX model: build an engine from it" if is_model else "Build one from an ONNX model"
        raise EngineError(f"{subject} is not a tensorkiln engine. {hint} with `tensorkiln build`.")
    try:
        members = dict(_members(stream))
        if _PLAN not in members or _WEIGHTS not in members:
            raise ValueError("a part is missing")
        plan = _decode_plan(members[_PLAN].tobytes(), subject)
        modules, extras = (
            {name.removeprefix(folder): data.tobytes() for name, data in members.items() if name.startswith(folder)}
            for folder in (_KERNELS, _EXTRAS)
        )
        if STRIPPED in extras:
            if not may_be_stripped:
                raise EngineError(
                    f"{subject} was saved without its weights. Refit it with TensorRT's API and serialize it again, "
                    "or build it without STRIP_PLAN."
                )
            members[_WEIGHTS] = aligned_bytes(int(extras[STRIPPED]))
            members[_WEIGHTS].fill(0)
        bundle = Bundle(plan, modules, members[_WEIGHTS], extras)
        validate(bundle)
    except (zipfile.BadZipFile, NotImplementedError, struct.error, OSError):
        raise EngineError(f"{subject} is cut short or damaged. {_REBUILD}") from None
    except (ValueError, RecursionError) as error:
        raise EngineError(f"{subject} is damaged: {error}. {_REBUILD}") from None
    return bundle


def _members(stream: BinaryIO) -> Iterator[tuple[str, Array]]:
    size = stream.seek(0, os.SEEK_END)
    with zipfile.ZipFile(stream) as archive:
        starts = {member.header_offset for member in archive.infolist()}
        for member in archive.infolist():
            data = _member_bytes(stream, member, size)
            if stream.tell() not in starts and stream.read(len(_LOCAL_TAG)) == _LOCAL_TAG:
                raise ValueError("a part is missing from its index")
            yield member.filename, data


def _member_bytes(stream: BinaryIO, member: zipfile.ZipInfo, file_bytes: int) -> Array:
    """Read a member straight into aligned memory, so that the weights are never copied."""
    if member.compress_type != zipfile.ZIP_STORED:
        raise ValueError("it has been compressed")
    if not 0 <= member.header_offset <= file_bytes - member.file_size:
        raise zipfile.BadZipFile
    stream.seek(member.header_offset)
    _, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    if stream.read(name_bytes) != member.filename.encode():
        raise zipfile.BadZipFile
    stream.seek(extra_bytes, os.SEEK_CUR)
    data = aligned_bytes(member.file_size)
    count = stream.readinto(data.data)  # type: ignore[attr-defined]
    if count != data.size or zlib.crc32(data.data) != member.CRC:
        raise ValueError(f"the checksum of {member.filename!r} is wrong")
    return data


def _decode_plan(text: bytes, subject: str) -> Plan:
    data = json.loads(text)
    version = data.get("format_version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise EngineError(
            f"{subject} has format version {version}, but this tensorkiln reads up to {FORMAT_VERSION}. "
            "Upgrade tensorkiln, or rebuild the engine with this version."
        )
    if type(version) is not int or version < 1:
        raise ValueError("its format version is not valid")
    return codec.decode(Plan, migrated(data))
