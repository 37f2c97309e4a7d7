"""Making an entry's model, with weights that let every layer show in its result, and exporting it."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import io
import itertools
import resource
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from .catalogue import Entry, ExportError
from .models.model import Model, Varying

_MAKERS = {
    "torchvision": ("vision", "make_torchvision"),
    "timm": ("vision", "make_timm"),
    "transformers": ("hub", "make"),
    "diffusers": ("diffusion", None),
    "standard": ("standard", None),
    "stress": ("stress", None),
    "dynamic": ("stress", None),
    "layers": ("layers", "make"),
}
_TORCHSCRIPT_OPSET = 17
_LONGEST_EXPORT_S, _MOST_EXPORT_BYTES = 200, 20 << 30
_HEAVY = ("mm", "addmm", "bmm", "baddbmm", "_scaled_dot_product_flash_attention_for_cpu")


class Subject:
    def __init__(self, entry: Entry) -> None:
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        file, function = _MAKERS[entry.library]
        makers = importlib.import_module(f".models.{file}", __package__)
        model = getattr(makers, function)(entry.architecture, entry.task) if function else getattr(makers, entry.task)()
        self.entry, self.model = entry, model
        self.module: nn.Module = model.module
        _enliven(self.module)

    def settle_batch_norms(self, device: str) -> None:
        """Take their statistics from data, so that activations have the range of a trained network's."""
        if self.entry.is_standard or not _batch_norms(self.module):
            return
        for norm in _batch_norms(self.module):
            if norm.affine:
                norm.bias.add_(1)  # Activations that are centred on a ReLU's corner make rounding errors grow.
        measured = copy.deepcopy(self.module).to(device)
        for norm in _batch_norms(measured):
            norm.register_forward_pre_hook(_take_statistics)
        measured(*(tensor.to(device) for tensor in self.model.inputs(2).values()))
        self.module.load_state_dict(measured.state_dict())

    def inputs(self, batch: int) -> dict[str, torch.Tensor]:
        """In the types of the export."""
        return floats_as(torch.half if self.entry.half else torch.float, self.model.inputs(batch))

    def shapes(self) -> dict[str, list[tuple[int, ...]]]:
        """The min, opt and max of each input."""
        _, opt, _ = self.entry.batches
        profile = {}
        for name, tensor in self.model.inputs(opt).items():
            axes = _axes(self.entry, self.model, name)
            least = tuple(axes[axis].low if axis in axes else size for axis, size in enumerate(tensor.shape))
            most = tuple(axes[axis].high if axis in axes else size for axis, size in enumerate(tensor.shape))
            profile[name] = [least, tuple(tensor.shape), most]
        return profile

    def export(self, path: Path) -> str:
        """Returns how it was done. As a user would, it tries the other exporter, and then a plainer form."""
        forms = dict.fromkeys((self.entry, dataclasses.replace(self.entry, half=False, dynamic=False)))
        complaints, too_slow = dict[str, str](), set[bool]()
        for form, dynamo in itertools.product(forms, (self.entry.dynamo, not self.entry.dynamo)):
            if dynamo in too_slow:
                continue
            self.entry, name = form, "dynamo" if dynamo else "TorchScript"
            self.module.to(torch.half if form.half else torch.float)
            try:
                with _limits(), warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
                    self._export(path, dynamo)
                return f"{name}, {form.form}"
            except KeyboardInterrupt:
                complaints[name] = f"it did not finish in {_LONGEST_EXPORT_S} s"
                too_slow.add(dynamo)
            except Exception as error:
                while error.__cause__ is not None:
                    error = error.__cause__
                complaints[name] = " ".join(str(error).split())[:150]
        raise ExportError("; ".join(f"{name}: {complaint}" for name, complaint in complaints.items()))

    def _export(self, path: Path, dynamo: bool) -> None:
        # torch takes a batch of 1 to be fixed.
        batch = 1 if self.entry.is_standard and self.entry.dynamic else self.entry.batch
        example = self.inputs(max(batch, 2 * self.entry.dynamic))
        axes = {name: _axes(self.entry, self.model, name) for name in example}
        arguments = (self.module, tuple(example.values()), path)
        if dynamo:
            shapes = tuple(dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes.values())
            options = {"dynamic_shapes": (shapes,) if self.entry.dynamic else None, "opset_version": self.entry.opset}
            torch.onnx.export(*arguments, input_names=list(example), dynamo=True, verbose=False, **options)
            return
        labels = {name: {axis: size.label for axis, size in own.items()} for name, own in axes.items()}
        with _without_products():
            options = {"dynamic_axes": labels, "opset_version": _TORCHSCRIPT_OPSET}
            torch.onnx.export(*arguments, input_names=list(example), dynamo=False, **options)


def _axes(entry: Entry, model: Model, name: str) -> dict[int, Varying]:
    low, _, high = entry.batches
    return {0: Varying("batch", low, high), **model.axes.get(name, {})} if entry.dynamic else {}


def floats_as(dtype: torch.dtype, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def _batch_norms(module: nn.Module) -> list[nn.Module]:
    return [own for own in module.modules() if isinstance(own, nn.modules.batchnorm._BatchNorm)]


def _take_statistics(norm: nn.Module, inputs: Sequence[torch.Tensor]) -> None:
    """Pooled noise hardly varies, so each channel also gets a share of the whole tensor's variance."""
    variance, mean = torch.var_mean(inputs[0].transpose(0, 1).flatten(1), 1)
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance + 0.1 * inputs[0].var())


def _enliven(module: nn.Module) -> None:
    """Libraries start biases, layer scales and some last layers at or near zero, which would hide wrong values."""
    for name, parameter in module.named_parameters():
        if not parameter.numel() or parameter.flatten()[:64].std(correction=0) > 0:
            continue
        if parameter.squeeze().ndim > 1:
            parameter.normal_(0, 0.5 * parameter[0].numel() ** -0.5)
        elif "bias" in name:
            parameter.add_(0.02 * torch.randn_like(parameter))
        else:
            parameter.clamp_(min=0.2).mul_(1 + 0.05 * torch.randn_like(parameter))


@contextlib.contextmanager
def _limits() -> Iterator[None]:
    """On memory and on time. Running out of time raises KeyboardInterrupt, as torch's exporters catch all else."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_EXPORT_BYTES, before[1]))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(_LONGEST_EXPORT_S)
    try:
        yield
    finally:
        signal.alarm(0)
        resource.setrlimit(resource.RLIMIT_DATA, before)


@contextlib.contextmanager
def _without_products() -> Iterator[None]:
    """Tracing runs the model, which on a CPU takes minutes in half precision. It needs only the products' shapes."""

    def zeros(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trace = torch._C._get_tracing_state()
        torch._C._set_tracing_state(None)  # Or the trace would hold this, in place of the product.
        try:
            args, kwargs = pytree.tree_map_only(torch.Tensor, lambda own: own.to("meta"), (args, kwargs))
            return pytree.tree_map(lambda own: torch.zeros_like(own, device="cpu"), operator(*args, **kwargs))
        finally:
            torch._C._set_tracing_state(trace)

    with torch.library._scoped_library("aten", "IMPL") as library:
        # The tracer records the inner convolution, which has more flags but takes no meta tensors.
        library.impl("_convolution", lambda *args: zeros(torch.convolution, *args[:9]), "CPU")
        for name in _HEAVY:
            library.impl(name, functools.partial(zeros, getattr(torch.ops.aten, name).default), "CPU")
        yield
