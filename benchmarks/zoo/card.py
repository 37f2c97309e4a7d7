"""The tier on a card: an engine's values against torch in FP32, and its time against eager torch in FP16."""

import copy
import fcntl
import functools
import logging
import logging.handlers
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

import tensorkiln as tk
from benchmarks.gpu.timing import Runner, in_cuda_graph, median_ms, relative_error
from tensorkiln.tuning import tuner

from .subject import Subject, floats_as

_FP16_ERROR, _FP32_ERROR = 1e-2, 1e-5
_TORCHS_ERRORS = 3
"""Where random weights magnify rounding, an engine may be this many times as far off as torch is in FP16."""
_SLOWEST_KERNELS = 5

Tensors = Mapping[str, torch.Tensor]


def settle_batch_norms(subject: Subject) -> None:
    """Take their statistics from data, so that activations have the range of a trained network's."""

    def norms(module: nn.Module) -> list[nn.Module]:
        return [own for own in module.modules() if isinstance(own, nn.modules.batchnorm._BatchNorm)]

    if not norms(subject.module):
        return
    for norm in norms(subject.module):
        if norm.affine:
            norm.bias.add_(1)  # Activations that are centred on a ReLU's corner make rounding errors grow.
    measured = copy.deepcopy(subject.module).cuda()
    for norm in norms(measured):
        norm.register_forward_pre_hook(_take_statistics)
    measured(*(tensor.cuda() for tensor in subject.model.inputs(2).values()))
    subject.module.load_state_dict(measured.state_dict())


def _take_statistics(norm: nn.Module, inputs: Sequence[torch.Tensor]) -> None:
    """Pooled noise hardly varies, so each channel also gets a share of the whole tensor's variance."""
    variance, mean = torch.var_mean(inputs[0].transpose(0, 1).flatten(1), 1)
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance + 0.1 * inputs[0].var())


def measure(subject: Subject, path: Path, level: int, compilers: int, lock: Path) -> dict[str, Any]:
    """Raises what the build or the run raises."""
    started = time.perf_counter()
    engine, said = _build(subject, path, level, compilers)
    build_s, kernels = time.perf_counter() - started, engine.inspect()["kernels"]
    inputs = {name: tensor.cuda() for name, tensor in subject.inputs(subject.entry.batch).items()}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        wanted = subject.module.cuda().float()(*floats_as(torch.float, inputs).values())
    peer, is_in_graph = _eager(subject.module, inputs)
    context, given = engine.context(), {port.name: inputs[port.name] for port in engine.inputs}
    outputs = {
        port.name: torch.empty(own.shape, dtype=getattr(torch, str(port.dtype)), device="cuda")
        for port, own in zip(engine.outputs, wanted, strict=True)
    }
    ours = _ours(context, given, outputs)
    with lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        times = median_ms({"ours": ours, "torch": peer})
    error, torch_error = (_error(own.result, wanted) for own in (ours, peer))
    is_half = any(kernel["precision"] != "fp32" for kernel in kernels)
    allowed = max(_FP16_ERROR, _TORCHS_ERRORS * torch_error) if is_half else _FP32_ERROR
    slowest = sorted(kernels, key=lambda kernel: -(kernel["time_us"] or 0))[: _SLOWEST_KERNELS * bool(level)]
    return {
        "card": torch.cuda.get_device_name(),
        "level": level,
        "build_s": build_s,
        "ms": times["ours"],
        "torch_ms": times["torch"],
        "torch_in_graph": is_in_graph,
        "floor_ms": sum(kernel["work"]["floor_us"] for kernel in kernels) / 1000,
        "error": error,
        "torch_error": torch_error,
        "is_right": error <= allowed,
        "warnings": [record.getMessage() for record in said if record.levelno >= logging.WARNING],
        "skipped": [record.getMessage() for record in said if ": skipped, as " in record.getMessage()],
        "slowest": [f"{own['time_us']} us: {own['kind']} {own['result']}, {own['tactic']}" for own in slowest],
    }


def _build(subject: Subject, path: Path, level: int, compilers: int) -> tuple[tk.Engine, list[logging.LogRecord]]:
    log, handler = logging.getLogger("tensorkiln"), logging.handlers.BufferingHandler(sys.maxsize)
    log.setLevel(logging.DEBUG)
    with mock.patch.object(log, "handlers", [handler]), mock.patch.object(tuner, "_MOST_WORKERS", compilers):
        shapes = subject.shapes() if subject.entry.dynamic else None
        return tk.build(path, device="cuda", precision="fp16", shapes=shapes, optimization_level=level), handler.buffer


def _ours(context: tk.Context, inputs: Tensors, outputs: Tensors) -> Runner:
    context.bind(inputs, outputs)
    stream = torch.cuda.current_stream()
    return Runner(lambda: context.enqueue(stream), list(outputs.values()))


def _eager(module: nn.Module, inputs: Tensors) -> tuple[Runner, bool]:
    """Halved, or under autocast if it can't be. With whether it is in a CUDA graph: not if it waits for the card."""
    run = functools.partial(module.half(), *floats_as(torch.half, inputs).values())
    try:
        result = run()
    except RuntimeError:
        autocast = torch.autocast("cuda", torch.half, cache_enabled=False)
        run = functools.partial(autocast(module.float().forward), *floats_as(torch.float, inputs).values())
        result = run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    except RuntimeError:
        return Runner(run, result), False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return in_cuda_graph(run), True


def _error(got: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]) -> float:
    """The worst output's. One NaN makes it NaN."""
    return torch.tensor([relative_error(*pair) for pair in zip(got, wanted, strict=True)]).max().item()
