"""The engines that `torch.compile` keeps on disk. They hold weights and code, so only their owner may reach them."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import stat
import sys
from pathlib import Path

import torch

import tensorkiln as tk

log = logging.getLogger(__name__)

DEFAULT_LIMIT_BYTES = 8 << 30


class EngineCache:
    """A file for each key. Past the limit, those that were used longest ago are removed."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder, self._limit_bytes = folder, limit_bytes

    def load(self, key: str, device: str) -> tk.Engine | None:
        with contextlib.suppress(OSError, tk.EngineError, tk.DeviceError):
            self._make_private()
            engine = tk.load(self._folder / key, device=device, threads=torch.get_num_threads())
            with contextlib.suppress(OSError):
                os.utime(self._folder / key)
            return engine
        return None

    def keep(self, key: str, engine: tk.Engine, device: str) -> tk.Engine:
        """Gives the engine as `load` would."""
        try:
            self._make_private()
            engine.save(self._folder / key)
            (self._folder / key).chmod(0o600)
        except (OSError, tk.EngineError) as error:
            log.warning("The engine will be built again next time, as it can't be cached: %s", error)
            return engine
        engine = self.load(key, device) or engine
        self._trim()
        return engine

    def _make_private(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        if sys.platform != "win32":
            status = self._folder.stat()
            if status.st_uid != os.geteuid():
                raise PermissionError(errno.EPERM, "Another user owns it. Choose a cache_dir", str(self._folder))
            if stat.S_IMODE(status.st_mode) & 0o077:
                self._folder.chmod(0o700)

    def _trim(self) -> None:
        """Another process may be doing the same, and on Windows an engine that is in use stays."""
        entries = []
        for path in self._folder.glob("[!.]*"):
            with contextlib.suppress(OSError):
                entries.append((path.stat(), path))
        room_bytes = self._limit_bytes
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            if status.st_size <= room_bytes:
                room_bytes -= status.st_size
            else:
                with contextlib.suppress(OSError):
                    path.unlink()
