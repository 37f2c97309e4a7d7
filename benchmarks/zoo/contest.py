"""One entry on a device: its engines and peers are built beside other entries', and then checked and timed.

Only timing and tuning take turns on the device. The rest uses it for moments, even while another entry is timed.
"""

import contextlib
import functools
import shutil
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import tensorkiln as tk

from . import engines, peers, profiling, timing
from .catalogue import TOLERANCES, Entry, Settings
from .processes import Process, deadline, reason, turn
from .subject import Subject, floats_as

_CALIBRATION_ROWS = 32
_FP32_ERRORS = {"cuda": 1e-5, "cpu": 1e-4}
_TORCHS_ERRORS = 3
"""Where random weights magnify rounding, FP16 may be this many times as far off as it is in torch."""


def measure(entry: Entry, settings: Settings) -> dict[str, Any]:
    """Raises ExportError, and ModelError or ShapeError if this version refuses the model."""
    torch.backends.cudnn.benchmark = True
    with (
        tempfile.TemporaryDirectory(dir=settings.scratch) as folder,
        Process(settings.baseline) if settings.baseline else contextlib.nullcontext() as baseline,
    ):
        return _Contest(Subject(entry), settings, Path(folder), baseline).run()


class _Contest:
    """A contestant is named after a peer or a precision, or is, say, "baseline int8" or "rebuild 1 fp16"."""

    def __init__(self, subject: Subject, settings: Settings, folder: Path, baseline: Process | None) -> None:
        self.subject, self.settings, self.folder, self.baseline = subject, settings, folder, baseline
        self.turn = functools.partial(turn, settings.lock)
        self.notes: dict[str, dict[str, Any]] = {}
        self.failures: dict[str, str] = {}

    def run(self) -> dict[str, Any]:
        subject, device = self.subject, self.settings.device
        subject.settle_batch_norms(device)
        exporter = subject.export(self.folder / "model.onnx")
        entry, inputs = subject.entry, subject.inputs(subject.entry.batch)
        uses_device = entry.level > 0 or entry.precisions != ("fp16",)
        with self.turn(alone=self.settings.builds_alone) if uses_device else contextlib.nullcontext():
            for precision in entry.precisions:
                self._build(precision, {name: tuple(tensor.shape) for name, tensor in inputs.items()})
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            wanted = subject.module.to(device).float()(*floats_as(torch.float, inputs).values())
        ours = {name: self._bind(name, inputs, [tuple(own.shape) for own in wanted]) for name in self.notes}
        form, prepared = peers.form_of(subject.model, inputs), {}
        for name in (own for own in entry.peers if own != "fixed"):
            with self._attempt(name), deadline():
                if name == "onnxruntime":
                    prepared[name] = functools.partial(peers.in_onnxruntime, self.folder / "model.onnx", inputs)
                else:
                    prepared[name] = peers.prepare(name, form)
        if self.settings.profile:
            profiling.warm_up()
        torch.get_device_module(device).synchronize()
        torch.cuda.empty_cache()
        with self.turn(alone=True):
            rivals = {}
            for name, finish in prepared.items():
                with self._attempt(name):
                    rivals[name], in_graph = finish()
                    self.notes[name] = {"in_graph": in_graph}
            for name, ms in timing.median_ms(ours | rivals).items():
                self.notes[name] |= {"ms": ms, "error": timing.relative_error((ours | rivals)[name].outputs(), wanted)}
            if self.settings.profile:
                self._profile(inputs, rivals)
            machine = timing.machine(device)
            if entry.is_memory_bound and "bytes_per_ms" in machine:
                for name in ours.keys() & TOLERANCES:
                    moved = sum(tensor.nbytes for tensor in (*inputs.values(), *ours[name].outputs()))
                    self.notes[name]["bandwidth"] = moved / self.notes[name]["ms"] / machine["bytes_per_ms"]
        timed = {name: own | {"is_right": own["error"] <= self._tolerance(name)} for name, own in self.notes.items()}
        return {
            "exporter": exporter,
            "machine": machine,
            "level": entry.level,
            "timed": timed,
            "failures": self.failures,
            "needs_peers": entry.is_standard,
        }

    @contextlib.contextmanager
    def _attempt(self, name: str) -> Iterator[None]:
        """One contestant's failure leaves the others' figures."""
        try:
            yield
        except (tk.ModelError, tk.ShapeError):
            raise
        except Exception as error:
            traceback.print_exc()
            self.failures[name] = reason(error)

    def _build(self, precision: str, fixed_shapes: dict[str, tuple[int, ...]]) -> None:
        entry, settings = self.subject.entry, self.settings
        options = {"device": settings.device, "precision": precision, "optimization_level": entry.level}
        if entry.dynamic:
            options["shapes"] = self.subject.shapes()
        if precision != "fp16":
            samples = (self.subject.inputs(entry.batch) for _ in range(max(_CALIBRATION_ROWS // entry.batch, 1)))
            options["calibration"] = [{name: tensor.numpy() for name, tensor in own.items()} for own in samples]
        tactics = self.folder / f"{precision}.json"
        builds = {}
        if self.baseline:
            builds[f"baseline {precision}"] = {"cache_dir": settings.baseline / "cache", "save_tactics": tactics}
        builds[precision] = {"load_tactics": tactics} if settings.replay else {}
        if "fixed" in entry.peers and entry.dynamic:
            builds[f"fixed {precision}"] = {"shapes": fixed_shapes}
        builds |= {f"rebuild {number + 1} {precision}": {} for number in range(settings.rebuilds)}
        for name, own in builds.items():
            arguments = (self.folder / "model.onnx", self.folder / name, options | own | self._cache_for(name))
            with self._attempt(name):
                is_remote = name.startswith("baseline")
                self.notes[name] = (
                    self.baseline.call(engines.build, *arguments) if is_remote else engines.build(*arguments)
                )

    def _cache_for(self, name: str) -> dict[str, Path]:
        """Rebuilds find the code that the builds before them compiled, but no timings."""
        if self.settings.cold or (self.settings.rebuilds and name.startswith("baseline")):
            return {"cache_dir": self.folder / f"{name}.cache"}
        if not self.settings.rebuilds:
            return {}
        for timings in self.folder.glob("cache/timings-*"):
            shutil.rmtree(timings)
        return {"cache_dir": self.folder / "cache"}

    def _bind(self, name: str, inputs: dict[str, torch.Tensor], shapes: list[tuple[int, ...]]) -> timing.Contestant:
        if name.startswith("baseline"):
            return engines.Remote(self.baseline, self.folder / name, inputs, shapes)
        return engines.bound(tk.load(self.folder / name), inputs, shapes)

    def _tolerance(self, name: str) -> float:
        precision = name.rpartition(" ")[2]
        if precision in ("int8", "fp8"):
            return TOLERANCES[precision]
        if self.notes[name].get("is_all_fp32"):
            return _FP32_ERRORS[self.settings.device]
        is_strict = self.subject.entry.is_standard or "torch" not in self.notes
        return max(TOLERANCES["fp16"], 0 if is_strict else _TORCHS_ERRORS * self.notes["torch"]["error"])

    def _profile(self, inputs: dict[str, torch.Tensor], rivals: dict[str, timing.Runner]) -> None:
        with self._attempt("profile"):
            for name in self.notes.keys() & TOLERANCES:
                self.notes[name]["kernels"] = profiling.in_place(tk.load(self.folder / name), inputs)
            if graphs := [name for name in rivals if self.notes[name]["in_graph"]]:
                fastest = min(graphs, key=lambda name: self.notes[name]["ms"])
                self.notes[fastest]["busiest"] = profiling.busiest(rivals[fastest].run)
