"""Building a traced graph's engine, or finding it on disk as `engines-1/KEY` in the cache."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram

import tensorkiln as tk
from tensorkiln import files
from tensorkiln.frontends.torch import exporting, modules
from tensorkiln.frontends.torch.assumptions import Assumptions
from tensorkiln.frontends.torch.tf32 import Switches
from tensorkiln.pytorch import weights
from tensorkiln.pytorch.cache import DEFAULT_LIMIT_BYTES, EngineCache

log = logging.getLogger(__name__)

Ranges: TypeAlias = Mapping[str, Sequence[Sequence[int]]]
"""By input, its min, opt and max."""

_SHAPING = ("precision", "weights", "block_size", "tf32", "workspace", "optimization_level", "tactic_sources")
"""The options that change an engine."""
_OPTIONS = (*_SHAPING, "cache_dir", "cache_limit", "progress")


class EngineFactory:
    """Makes engines with one set of `build`'s options. Raises BuildError if they are wrong."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise tk.BuildError(
                f"torch.compile's option {unknown[0]!r} is not one of tensorkiln's: {', '.join(_OPTIONS)}. "
                "For other build options, use tensorkiln.build(module, example_inputs=...)."
            )
        if (precision := options.get("precision")) in ("int8", "fp8"):
            raise tk.BuildError(
                f"{precision} needs calibration data, which torch.compile can't pass on. "
                "Use tensorkiln.build(module, example_inputs=..., calibration=...)."
            )
        self._options = dict(options)
        if self._options.get("tf32") is None:
            self._options.pop("tf32", None)
        limit_bytes = self._options.pop("cache_limit", DEFAULT_LIMIT_BYTES)
        if not isinstance(limit_bytes, int) or limit_bytes < 0:
            raise tk.BuildError(f"cache_limit must be a number of bytes, not {limit_bytes!r}.")
        # A build that fails later only leaves its graph to torch. It checks its options before it reads the model.
        with contextlib.suppress(tk.ModelError):
            tk.build(b"", **self._options)
        self._flags = [(name, options[name]) for name in _SHAPING if name in options]
        self._cache = EngineCache(Path(options.get("cache_dir") or files.cache_folder(), "engines-1"), limit_bytes)

    def switches(self, device: torch.device) -> Switches | None:
        """torch's own for TF32, where they decide."""
        return Switches.now() if device.type == "cuda" and "tf32" not in self._options else None

    def engine(
        self,
        program: ExportedProgram,
        digests: Iterable[bytes],
        shapes: Ranges,
        outputs: Sequence[str],
        device: torch.device,
    ) -> tuple[tk.Engine, Assumptions]:
        """`digests` are those of the program's weights, and `shapes` has all its inputs in order."""
        name = "cpu" if device.type == "cpu" else str(device)
        switches = self.switches(device)
        key = self._key(program, digests, shapes, name, switches)
        inputs = {
            port: [axis for axis, size in enumerate(least) if size != most[axis]]
            for port, (least, _, most) in shapes.items()
        }
        # What an operator from elsewhere does can change without its name changing.
        is_known = all(str(node.target).startswith(("aten.", "prims.")) for node in exporting.operator_nodes(program))
        engine = self._cache.load(key, name) if is_known else None
        if engine is not None:
            log.info("Loaded the engine %s", key)
            # Only converting shows what is assumed about dynamic sizes.
            if not any(inputs.values()):
                return engine, Assumptions(program)
        with exporting.onnx_file(program, inputs, outputs) as (model, converted):
            return engine or self._build(model, shapes, name, switches, key), Assumptions(converted)

    def _build(self, model: Path, shapes: Ranges, device: str, switches: Switches | None, key: str) -> tk.Engine:
        options = self._options
        if switches is not None:
            options = options | switches.options(modules.file_op_types(model), options.get("precision", "fp32"))
        engine = tk.build(model, device=device, shapes=shapes, **options)
        log.info("Built an engine for %s", shapes)
        return self._cache.keep(key, engine, device)

    def _key(
        self, program: ExportedProgram, digests: Iterable[bytes], shapes: Ranges, device: str, switches: Switches | None
    ) -> str:
        graphs = [module for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
        constants = [value for value in program.constants.values() if isinstance(value, torch.Tensor)]
        parts = (
            [(module.code, [_kind(node) for node in module.graph.nodes]) for module in graphs],
            [*digests, *map(weights.digest, constants)],
            shapes,
            (self._flags, switches),
            torch.backends.cpu.get_cpu_capability() if device == "cpu" else torch.cuda.get_device_name(device),
            (tk.__version__, torch.__version__, _version("onnxscript")),
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def _kind(node: torch.fx.Node) -> object:
    """What the code does not show: autocast changes types, and strides decide whether a reshape is a view."""
    value = node.meta.get("val")
    return (value.dtype, value.stride()) if isinstance(value, torch.Tensor) else None


def _version(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None
