"""The checks of `tensorkiln doctor`. The driver and compilers run in child processes, so a crash is a result."""

from __future__ import annotations

import contextlib
import dataclasses
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorkiln
from tensorkiln import disk_cache, files
from tensorkiln.backends.cpu.isa import INSTRUCTION_SETS
from tensorkiln.cli.doctor import probes
from tensorkiln.cli.doctor.findings import CheckResult
from tensorkiln.cli.doctor.probes import MEND_DRIVER, MEND_ENGINE, Package
from tensorkiln.cli.text import size_text
from tensorkiln.runtime import cpu
from tensorkiln.tuning.cache import LIMITS_BYTES
from tensorkiln.tuning.workers.pool import Failure, Job, Pool

_PACKAGES = (
    Package("numpy", "numpy", "_multiarray_umath"),
    Package("ml_dtypes", "ml_dtypes", "_ml_dtypes"),
    Package("onnx", "onnx", "onnx_cpp2py"),
    Package("llvmlite", "llvmlite.binding.targets", r"(lib)?llvmlite\.|libLLVM"),
    Package("triton", "triton", "libtriton", extra="cuda"),
)
_STARTING_S = 120


class _Child:
    """A process to call probes in. After one fails, the next gets a new process."""

    def __init__(self, deadline_s: float) -> None:
        self._pool = Pool(1, fragile=True)
        self._deadline_s = deadline_s

    def ask(self, check: str, doing: str, fix: str, probe: Callable[..., CheckResult], *arguments: Any) -> CheckResult:
        # The first job only imports the probes, so that the time for that is not held against the second.
        for job in (Job(callable, (probe,), _STARTING_S), Job(probe, arguments, self._deadline_s)):
            result = self._pool.run(job)
            if isinstance(result, Failure):
                return CheckResult(check, "fault", f"{doing} failed: {result.reason.rstrip('.')}.", fix)
        assert isinstance(result, CheckResult)
        return result

    def close(self) -> None:
        self._pool.close()


def examine(engine_path: str | None, plugins: Sequence[str], deadline_s: float) -> Iterator[CheckResult]:
    yield _installation()
    yield _processor()
    yield _cache()
    driver = examine_driver(deadline_s)
    yield driver
    with contextlib.closing(_Child(deadline_s)) as child:
        for package in _PACKAGES:
            yield child.ask(package.name, f"Importing {package.name}", package.fix, probes.import_package, package)
        for device in ("cpu", *(f"cuda:{card['ordinal']}" for card in driver.facts["gpus"])):
            last_resort = "install tensorkiln in a new environment" if device == "cpu" else "build with --device cpu"
            fix = f"Mend what this or a fault above names, or else {last_resort}."
            yield child.ask(f"trial {device}", "Building and running an engine", fix, probes.try_device, device, fix)
    if engine_path is not None:
        yield examine_engine(engine_path, plugins, deadline_s)


def examine_driver(deadline_s: float) -> CheckResult:
    """In two steps, so that its file and version are known even if it then crashes."""
    with contextlib.closing(_Child(deadline_s)) as child:
        loaded = last = child.ask("driver", "Loading the NVIDIA driver", MEND_DRIVER, probes.load_driver)
        if loaded.status == "ok":
            last = child.ask("driver", "Starting the NVIDIA driver", MEND_DRIVER, probes.start_driver)
    facts: dict[str, Any] = {"cuda": None, "gpus": [], **loaded.facts, **last.facts}
    summary = f"{loaded.summary}\n{last.summary}" if facts["cuda"] else last.summary
    return dataclasses.replace(last, summary=summary, files=last.files or loaded.files, facts=facts)


def examine_engine(path: str, plugins: Sequence[str], deadline_s: float) -> CheckResult:
    with contextlib.closing(_Child(deadline_s)) as child:
        return child.ask("engine", f"Loading {path}", MEND_ENGINE, probes.load_engine, path, plugins)


def _installation() -> CheckResult:
    facts = {
        "version": tensorkiln.__version__,
        "folder": str(Path(tensorkiln.__file__).parent),
        "python": platform.python_version(),
        "executable": sys.executable,
        "system": platform.platform(),
    }
    summary = "{version}, in {folder}\nPython {python}, {executable}\n{system}".format(**facts)
    return CheckResult("tensorkiln", "ok", summary, facts=facts)


def _processor() -> CheckResult:
    name, cores = cpu.processor_name(), cpu.usable_cores()
    wanted = sorted({feature for isa in INSTRUCTION_SETS for feature in isa.features})
    features = [feature for feature in wanted if not cpu.missing_features([feature])]
    targets = [f"cpu:{isa.name}" for isa in INSTRUCTION_SETS if not cpu.missing_features(isa.features)]
    facts = {"name": name, "cores": cores, "features": features, "targets": targets}
    summary = f"{name}, {cores} usable core{'s' * (cores > 1)}\nHas {' '.join(features) or 'no feature of use'}"
    if targets:
        return CheckResult("cpu", "ok", f"{summary}\nRuns {', '.join(targets)}", facts=facts)
    fix = "CPU engines need AArch64, or x86-64 with AVX2. In a virtual machine, pass the host's processor through."
    return CheckResult("cpu", "fault", summary, fix, facts=facts)


def _cache() -> CheckResult:
    folder = files.cache_folder().absolute()
    facts: dict[str, Any] = {"folder": str(folder)}
    try:
        nearest = next((path for path in (folder, *folder.parents) if path.exists()), folder)
        if not nearest.is_dir():
            raise NotADirectoryError("a file is in its way")
        parts = [folder / name for name in LIMITS_BYTES if (folder / name).exists()]
        for part in parts:
            disk_cache.owned_mode(part)
        for part in (nearest, *parts):
            files.check_writable(part / "entry")
    except OSError as error:
        summary = f"{folder} can't be written to, so every build starts afresh: {files.explain(error)}."
        return CheckResult("cache", "fault", summary, "Set TENSORKILN_CACHE_DIR to a folder of your own.", facts=facts)
    sizes = [status.st_size for part in parts for _, status in disk_cache.entries_of(part)]
    facts |= {"entries": len(sizes), "bytes": sum(sizes)}
    return CheckResult("cache", "ok", f"{folder}, {len(sizes):,} entries, {size_text(sum(sizes))}", facts=facts)
