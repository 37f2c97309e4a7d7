"""Refusing a command whose output would replace a file that it reads, or another of its outputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorkiln import files
from tensorkiln.errors import Error
from tensorkiln.plan.archive import is_engine


def refuse_to_overwrite(output: str, sources: Iterable[files.PathLike | None]) -> None:
    if files.is_among(output, filter(None, sources)):
        kind = "an engine" if Path(output).is_file() and is_engine(output) else "a file"
        raise Error(f"The output {output!r} is {kind} that this command reads. Check both paths.")


def check_build_paths(
    model: object, keywords: Mapping[str, Any], *others: str | None, engine: str | None = None
) -> None:
    """`keywords` are those of `build`, and `others` any more files that the command reads."""
    from tensorkiln.overwrites import build_inputs  # Other commands run without the compiler.

    outputs = {
        "engine": engine,
        "tactic file": keywords["save_tactics"],
        "calibration cache": keywords["calibration_cache"],
    }
    taken: dict[str, str] = {}
    for kind, path in outputs.items():
        if path is not None:
            replayed = None if kind == "tactic file" else keywords["load_tactics"]
            refuse_to_overwrite(path, itertools.chain(others, [replayed], build_inputs(model, keywords["calibration"])))
            if (other := taken.setdefault(files.identity(path), kind)) != kind:
                raise Error(
                    f"The {other} and the {kind} would both be {outputs[other]!r}. Choose another path for one."
                )
