"""The runtime, which reads engines."""

from __future__ import annotations

import io
from typing import Any, ClassVar

from tensorkiln.plan import archive
from tensorkiln.trt.devices import NO_DLA
from tensorkiln.trt.enums import SeekPosition
from tensorkiln.trt.error_policy import Logged, Scoped, Unused, called_back, reported
from tensorkiln.trt.logger import ILogger
from tensorkiln.trt.plugins import get_plugin_registry
from tensorkiln.trt.running.allocators import IGpuAllocator
from tensorkiln.trt.running.engine import ICudaEngine

_PIECE_BYTES = 1 << 24


class IStreamReader:
    def read(self, size: int) -> bytes:
        raise NotImplementedError(f"{type(self).__name__} must define read(size).")


class IStreamReaderV2:
    def read(self, num_bytes: int, stream: int) -> bytes:
        raise NotImplementedError(f"{type(self).__name__} must define read(num_bytes, stream).")

    def seek(self, offset: int, where: SeekPosition) -> bool:
        """It is never called."""
        return False


class Runtime(Logged, Scoped):
    _ENGINE: ClassVar[type[ICudaEngine]] = ICudaEngine

    num_DLA_cores = 0
    DLA_core = Unused(0, NO_DLA)
    max_threads = Unused(1)
    gpu_allocator: IGpuAllocator | None = None
    temporary_directory = Unused("", "loading writes no files")
    tempfile_control_flags = Unused(3, "loading writes no files")
    engine_host_code_allowed = Unused(True, "every engine is trusted")

    @property
    def logger(self) -> ILogger:
        return self._own_logger

    def get_plugin_registry(self) -> Any:
        return get_plugin_registry()

    @reported(None)
    def deserialize_cuda_engine(self, serialized_engine: Any) -> ICudaEngine:
        bundle = archive.read_from(_stream_of(serialized_engine), "The serialized engine", may_be_stripped=True)
        engine = self._ENGINE(self._logger, bundle)
        engine._allocator = self.gpu_allocator
        _ = engine._loaded
        return engine


def _stream_of(source: Any) -> io.BytesIO:
    if not isinstance(source, IStreamReader | IStreamReaderV2):
        return io.BytesIO(source if isinstance(source, bytes) else memoryview(source))
    stream, arguments = io.BytesIO(), (_PIECE_BYTES,) if isinstance(source, IStreamReader) else (_PIECE_BYTES, 0)
    while piece := called_back(b"", source.read, *arguments):
        stream.write(piece)
    stream.seek(0)
    return stream
