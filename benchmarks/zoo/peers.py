"""The peers: torch, eager or compiled, and onnxruntime. On a GPU they are in FP16, and replayed from a CUDA graph.

cuDNN and torch.compile tune their kernels in a first run. So `prepare` runs nothing, and may share the device, while
the function that it returns needs the device to itself.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

from .models.model import Flat, Model
from .subject import floats_as
from .timing import Runner

# Freezing the weights lets torch.compile join and fold them, but does not always make it faster.
_OPTIONS = {
    "torch.compile": {},
    "frozen": {"freezing": True},
    "max-autotune": {"freezing": True, **torch._inductor.list_mode_options("max-autotune-no-cudagraphs")},
}

Run = Callable[[], Sequence[torch.Tensor]]


class Form(NamedTuple):
    module: Flat
    inputs: Sequence[torch.Tensor]
    autocasts: bool = False

    def run(self, function: Callable[..., Any]) -> Any:
        if not self.autocasts:
            return function(*self.inputs)
        with torch.autocast("cuda", torch.half, cache_enabled=False):
            return function(*self.inputs)


class _CompiledError(Exception):
    """Stops a first call between compiling and running."""


def form_of(model: Model, inputs: Mapping[str, torch.Tensor]) -> Form:
    """Halved on a GPU, or under autocast if it can't be. It changes the model's module."""
    first = next(iter(inputs.values()))
    dtype = torch.half if first.is_cuda else torch.float
    if model.fastest:
        module = Flat(model.fastest(model.module.cpu().network)).to(first.device, dtype)
        given = first.to(dtype).contiguous(memory_format=torch.channels_last) if first.is_floating_point() else first
        return Form(module.to(memory_format=torch.channels_last), [given])
    form = Form(model.module.to(first.device, dtype), list(floats_as(dtype, inputs).values()))
    try:
        with torch.backends.cudnn.flags(enabled=False):  # It would keep the algorithms that it picked now.
            form.run(form.module)
    except RuntimeError:
        return Form(model.module.float(), list(floats_as(torch.float, inputs).values()), autocasts=True)
    return form


def prepare(peer: str, form: Form) -> Callable[[], tuple[Runner, bool]]:
    """The function that it returns gives the peer's runner, and whether that replays a CUDA graph."""
    if peer == "torch":
        return lambda: _replayed(functools.partial(form.run, form.module))
    if peer == "cuDNN fused":
        from .models.standard import with_fused_cudnn

        fused = with_fused_cudnn(form.module.network)
        return lambda: _replayed(lambda: [form.run(fused)])
    finish = compiled(peer, form.module, form.run)
    return lambda: _replayed(functools.partial(form.run, finish()))


def in_onnxruntime(export: Path, inputs: Mapping[str, torch.Tensor]) -> tuple[Runner, bool]:
    """Its threads stop spinning when a run ends, or they would take cores from the other contestants."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = len(os.sched_getaffinity(0)), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(export, options, ["CPUExecutionProvider"])
    run = functools.partial(session.run, None, {port.name: inputs[port.name].numpy() for port in session.get_inputs()})
    return Runner(run, list(map(torch.from_numpy, run()))), False


def compiled(peer: str, module: nn.Module, call: Callable[[Any], object], **options: Any) -> Callable[[], Any]:
    """Compiles for the calls that `call` makes of a function. What it returns makes them again, and gives that."""
    # torch gives its own assembler only to its workers. With another one here, max-autotune would miss all that they
    # have compiled, and compile each candidate again, one at a time.
    _set_triton_ptxas_path()
    may_run = False

    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        function = torch._dynamo.lookup_backend("inductor")(graph, inputs)

        def run(*given: Any) -> Any:
            if not may_run:
                raise _CompiledError
            return function(*given)

        return run

    def finish() -> Any:
        nonlocal may_run
        may_run = True
        with torch._inductor.config.patch(_OPTIONS[peer]):
            call(function)
        return function

    # Dynamo reads `freezing` too, so giving it to the back end alone would not do.
    with torch._inductor.config.patch(_OPTIONS[peer]), contextlib.suppress(_CompiledError):
        function = torch.compile(module, backend=backend, **{"dynamic": False} | options)
        if peer != "max-autotune":  # It times kernels as it compiles.
            call(function)
    return finish


def _replayed(run: Run) -> tuple[Runner, bool]:
    results = run()
    with torch.compiler.set_stance("fail_on_recompile"):
        if not results[0].is_cuda or _waits_for_card(run):
            return Runner(run, run()), False
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = run()
    return Runner(lambda keep=run: graph.replay(), results), True


def _waits_for_card(run: Run) -> bool:
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False
