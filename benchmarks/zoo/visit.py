"""One entry, from making it to its result, in a worker process."""

import contextlib
import gc
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorkiln as tk

from . import plans
from .catalogue import Entry, ExportError


def without_card(entry: Entry, exports: Path | None = None) -> dict[str, Any]:
    """An export that is in the folder `exports` is used again."""

    def work(folder: Path, result: dict[str, Any]) -> None:
        path, notes = folder / "model.onnx", folder / "export.json"
        if not notes.exists():
            from .subject import Subject

            subject = Subject(entry)
            notes.write_text(json.dumps({"exporter": subject.export(path), "shapes": subject.shapes()}))
            del subject
        export = json.loads(notes.read_text())
        result["exporter"] = export["exporter"]
        result["flags"] = plans.examine(path, export["shapes"])

    return _visit(work, exports and exports / entry.name)


def on_card(entry: Entry, level: int, compilers: int, lock: Path) -> dict[str, Any]:
    import torch

    from . import card
    from .subject import Subject

    def work(folder: Path, result: dict[str, Any]) -> None:
        subject = Subject(entry)
        card.settle_batch_norms(subject)
        started = time.perf_counter()
        result["exporter"] = subject.export(folder / "model.onnx")
        result["export_s"] = time.perf_counter() - started
        result |= card.measure(subject, folder / "model.onnx", level, compilers, lock)

    result = _visit(work, None)
    torch.cuda.empty_cache()
    return result


def _visit(work: Callable[[Path, dict[str, Any]], None], kept: Path | None) -> dict[str, Any]:
    """Any other exception is a crash, which the pool reports."""
    started, result = time.perf_counter(), dict[str, Any]()
    with contextlib.nullcontext(kept) if kept else tempfile.TemporaryDirectory() as folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        try:
            work(Path(folder), result)
        except ExportError as error:
            result["unexportable"] = str(error)
        except (tk.ModelError, tk.ShapeError) as error:
            result["refused"] = str(error).partition("\n")[0][:400]
    gc.collect()
    return result | {"seconds": time.perf_counter() - started}
