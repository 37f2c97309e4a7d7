"""An engine and its plugins, serialised for workers that may not see their files."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from tensorkiln import EngineError, PluginError, load
from tensorkiln.ray.placement import Placement, place, usable_devices
from tensorkiln.ray.runner import Runner
from tensorkiln.ray.signature import Signature
from tensorkiln.trt.plugins.compiled import libraries

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shipment:
    engine: Any
    """A reference into Ray's object store, which copies it once to each node."""
    signature: Signature
    plugins: dict[str, bytes]
    placement: Placement

    def unpack(self, *, with_plugins: bool = True) -> Runner:
        for path, source in self.plugins.items() if with_plugins else ():
            try:
                if libraries.is_library(path):
                    libraries.load(path)  # Where it lies, as it needs other libraries.
                else:
                    exec(compile(source, path, "exec"), {"__name__": Path(path).stem, "__file__": path})
            except Exception as error:
                raise PluginError(f"Running the plugins {path!r} on a worker raised {error!r}.") from None
        return Runner(ray.get(self.engine), self.signature)


class Model:
    """Read and checked before Ray starts. This machine need not be able to run it."""

    def __init__(
        self, path: str, *, device: str | None, plugins: Sequence[str], batch_size: int | None, vouched: bool
    ) -> None:
        self.path = path
        engine = load(path, lazy=True)
        self._devices = usable_devices(engine.devices, device)
        report = engine.inspect()
        if report["state"]:
            raise EngineError(
                "This engine keeps state from run to run, which would pass from one request to another. Rebuild it "
                "without --state, so that each request brings its own. For a language model, use `generate`."
            )
        if (needed := report["plugins"]) and not plugins:
            raise PluginError(f"This engine needs the plugins {', '.join(needed)}. Name their file with --plugins.")
        self._plugins = {str(Path(each).absolute()): Path(each).read_bytes() for each in plugins}
        self.signature = Signature(engine, batch_size, vouched=vouched)

    def digest(self) -> str:
        with Path(self.path).open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256")
        digest.update(b"".join(self._plugins.values()))
        return digest.hexdigest()

    def ship(self, count: int | None, threads: int | None) -> Shipment:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        placement = place(nodes, self._devices, count, threads)
        resource, each = ("GPU", 1) if placement.threads is None else ("CPU", placement.threads)
        if (free := ray.available_resources().get(resource, 0)) < placement.count * each:
            log.warning("Only %g of Ray's %ss are free, so engines will wait for other work to end.", free, resource)
        # An engine gets its device and threads as it is loaded, and only a running cluster can tell them.
        engine = load(self.path, device=placement.device, threads=placement.threads, lazy=True)
        return Shipment(ray.put(engine), self.signature, self._plugins, placement)
