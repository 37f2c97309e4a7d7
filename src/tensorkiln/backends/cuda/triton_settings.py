"""Keeping Triton's environment variables from changing our kernels.

They are meant for the user's own kernels, and are in neither the cache's keys nor an engine's requirements.
torch.compile itself sets one, to an assembler whose code may need a newer driver than the engine asks for.
"""

from __future__ import annotations

import importlib.machinery
import re
from collections.abc import Mapping
from pathlib import Path

_SETTING = re.compile(
    r"(TRITON|MLIR|LLVM|NVPTX|PTXAS)_.*|DISABLE_(LLVM_OPT|PTXAS_OPT|MMA_V\d)|ALLOW_LHS_TMEM_.*|USE_IR_LOC"
)
_BUNDLED = {
    "TRITON_PTXAS_PATH": "bin/ptxas",
    "TRITON_PTXAS_BLACKWELL_PATH": "bin/ptxas-blackwell",
    "TRITON_LIBDEVICE_PATH": "lib/libdevice.10.bc",
}


def without_triton_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """A tool's path stays where Triton was packaged without that tool."""
    return {
        name: value
        for name, value in environment.items()
        if not _SETTING.fullmatch(name) or (name in _BUNDLED and not _is_bundled(_BUNDLED[name]))
    }


def _is_bundled(tool: str) -> bool:
    spec = importlib.machinery.PathFinder.find_spec("triton")
    if spec is None or spec.origin is None:
        return False
    folder = Path(spec.origin).parent / "backends" / "nvidia"
    return (folder / tool).exists() or (folder / f"{tool}.exe").exists()
