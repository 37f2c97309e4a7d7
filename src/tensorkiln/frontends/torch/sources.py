"""Telling an exported program from other models, without importing torch for those."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from tensorkiln import extras
from tensorkiln.errors import BuildError
from tensorkiln.files import is_pt2

if TYPE_CHECKING:
    from tensorkiln.frontends.torch.programs import Program


def exported_program(model: Any) -> Program | None:
    """For a `torch.export.ExportedProgram`, or the path of a .pt2 file."""
    torch = sys.modules.get("torch")
    if not is_pt2(model) and not (torch and isinstance(model, torch.export.ExportedProgram)):
        return None
    extras.require("torch", extra="torch", purpose="Reading a .pt2 file", kind=BuildError)
    from tensorkiln.frontends.torch.programs import Program, load_program

    return Program(load_program(model) if is_pt2(model) else model)
