"""Telling an exported program from other models, without importing torch for those."""

from __future__ import annotations

import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from tensorkiln.errors import BuildError
from tensorkiln.files import is_pt2

if TYPE_CHECKING:
    from tensorkiln.frontends.torch.programs import Program


def exported_program(model: Any) -> Program | None:
    """For a `torch.export.ExportedProgram`, or the path of a .pt2 file."""
    torch = sys.modules.get("torch")
    if not is_pt2(model) and not (torch and isinstance(model, torch.export.ExportedProgram)):
        return None
    if importlib.util.find_spec("torch") is None:
        raise BuildError("Reading a .pt2 file needs PyTorch. Install tensorkiln's `torch` extra.")
    from tensorkiln.frontends.torch.programs import Program, load_program

    return Program(load_program(model) if is_pt2(model) else model)
