"""A `torch.nn.Module` and its example inputs, as the network that `build` takes."""

from __future__ import annotations

import contextlib
import inspect
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from torch.utils import _pytree as pytree

from tensorkiln import shape_names
from tensorkiln.config import Profile
from tensorkiln.dtypes import DType
from tensorkiln.errors import BuildError, ModelError
from tensorkiln.frontends.onnx import import_model, read_model
from tensorkiln.frontends.torch import exporting
from tensorkiln.frontends.torch.assumptions import Extent, Extents, check_assumptions, resized
from tensorkiln.frontends.torch.conditions import add_conditions
from tensorkiln.frontends.torch.tf32 import Switches
from tensorkiln.network.network import Network, NetworkInput, Tensor
from tensorkiln.network.profile import input_shapes


class Call:
    """The module as a function from tensors to tensors. Its other arguments keep the examples' values."""

    def __init__(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        signature = inspect.signature(module.forward)
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            names = ", ".join(signature.parameters)
            raise BuildError(f"example_inputs don't fit forward({names}): {error}.") from None
        positional = [leaf for name in given if name not in kwargs for leaf in _leaves(given[name], name)]
        named = positional[: len(pytree.tree_leaves(args))] + _leaves(kwargs, "")
        self.module = module
        self._leaves, self._structure = pytree.tree_flatten((args, kwargs))
        self.examples = _tensors(named, taken=())
        self.output_names: list[str] = []
        self.fixed_buffers: Mapping[str, tuple[int, torch.dtype]] = {}
        """By name, scalars that a trace takes as numbers, so that sizes and branches may follow from them."""

    def result(self, tensors: Iterable[torch.Tensor], buffers: dict[str, torch.Tensor]) -> Any:
        """The module's own. The `buffers` stand in for those of their names, and are left as the module leaves them."""
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        if buffers:
            return torch.func.functional_call(self.module, buffers, args, kwargs)
        return self.module(*args, **kwargs)

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        buffers = {name: torch.tensor(number, dtype=dtype) for name, (number, dtype) in self.fixed_buffers.items()}
        result = self.result(tensors, buffers)
        named = _leaves(result, "" if isinstance(result, Mapping) or hasattr(result, "_fields") else "output")
        for name, leaf in named:
            if not isinstance(leaf, torch.Tensor | None):
                raise TypeError(f"its result {name!r} is a {type(leaf).__name__}, but an engine returns only tensors")
        outputs = _tensors(named, taken=self.examples)
        self.output_names = list(outputs)
        return list(outputs.values())


def _arguments(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    if isinstance(example_inputs, tuple | list | torch.Tensor):
        return (example_inputs,) if isinstance(example_inputs, torch.Tensor) else tuple(example_inputs), {}
    raise BuildError(
        "A PyTorch module needs example_inputs: a tensor, a tuple of arguments or a dict of keyword "
        f"arguments, not {type(example_inputs).__name__}."
    )


def _leaves(tree: Any, root: str) -> list[tuple[str, Any]]:
    def word(key: Any) -> str:
        return str(next(getattr(key, field) for field in ("key", "idx", "name") if hasattr(key, field)))

    found = pytree.tree_flatten_with_path(tree)[0]
    return [("_".join(filter(None, [root, *map(word, path)])), leaf) for path, leaf in found]


def _tensors(named: Iterable[tuple[str, Any]], taken: Iterable[str]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for name, leaf in named:
        if isinstance(leaf, torch.Tensor):
            while name in tensors or name in taken:
                name += "_"
            tensors[name] = leaf
        elif hasattr(leaf, "__array_interface__") and leaf.shape:
            raise BuildError(f"The example for {name!r} is a NumPy array. Convert it with torch.from_numpy.")
    return tensors


def import_module(
    module: torch.nn.Module, example_inputs: Any, profiles: Sequence[Profile]
) -> tuple[Network, list[Profile]]:
    """With the profiles by input name, as a glob may match an input that the trace then finds fixed."""
    if isinstance(module, torch.jit.ScriptModule):
        raise ModelError("A TorchScript module can't be traced. Give the Python module, or export it to ONNX.")
    if isinstance(module, torch._dynamo.OptimizedModule):
        module = module._orig_mod
    call = Call(module, *_arguments(example_inputs))
    named: list[Profile] = [
        shape_names.resolve(own, dict.fromkeys(call.examples), BuildError).by_input for own in profiles
    ]
    try:
        return import_call(call, named), named
    except exporting.TraceError as error:
        call.fixed_buffers = _steady_integers(module, _buffers_after_a_run(call))
        if not (error.needs_values and call.fixed_buffers):
            raise
    return import_call(call, named), named


def _buffers_after_a_run(call: Call) -> dict[str, torch.Tensor]:
    """Copies of them, after an eager run. If that fails too, the examples are at fault and not the trace."""
    buffers = {name: own.clone() for name, own in call.module.named_buffers()}
    try:
        with torch.no_grad():
            call.result([own.clone() for own in call.examples.values()], buffers)
    except Exception as error:
        raise BuildError(
            f"The module fails on its example_inputs in PyTorch too: {exporting.cause_of(error)}. "
            "Give arguments that its forward() runs with, as tensors on its device."
        ) from error
    return buffers


def _steady_integers(module: torch.nn.Module, after: Mapping[str, torch.Tensor]) -> dict[str, tuple[int, torch.dtype]]:
    """The buffers that hold one whole number, such as a stride, which neither a run nor a refit changes."""
    saved = module.state_dict().keys()
    scalars = {name: own for name, own in module.named_buffers() if own.ndim == 0 and name not in saved}
    return {
        name: (int(own), own.dtype)
        for name, own in scalars.items()
        if not (own.is_floating_point() or own.is_complex()) and own.equal(after[name])
    }


def import_call(call: Call, profiles: Sequence[Profile]) -> Network:
    """The profiles are by input name."""
    names = list(call.examples)
    ranges = [_extents(call.examples, profile) for profile in profiles]
    varying = [
        [axis for axis, own in enumerate(zip(*extents, strict=True)) if _varies(own)]
        for extents in zip(*ranges, strict=True)
    ]
    examples = _fitted(list(call.examples.values()), ranges[0], varying)

    def traced(*, strict: bool) -> Network:
        with contextlib.redirect_stderr(io.StringIO()):  # Where a trace fails, torch prints all of it.
            program = exporting.trace(call.module, call, examples, varying, strict=strict)
        exported, converted = exporting.in_memory(program, dict(zip(names, varying, strict=True)), call.output_names)
        conditions: dict[Any, str] = {}
        for extents in ranges:
            conditions |= check_assumptions(converted, call, dict(zip(names, examples, strict=True)), extents)
        add_conditions(exported.model, exporting.traced_shapes(converted), conditions)
        _name_dimensions(exported.model)
        return exported.network()

    try:
        return traced(strict=False)
    except exporting.FixedSizeError:
        with contextlib.suppress(ModelError):
            return traced(strict=True)
        raise


def _name_dimensions(model: onnx.ModelProto) -> None:
    """After the first input and axis that has each, as torch's symbols mean nothing to the user."""
    names: dict[str, str] = {}
    for port in model.graph.input:
        for axis, size in enumerate(port.type.tensor_type.shape.dim):
            if size.dim_param:
                size.dim_param = names.setdefault(size.dim_param, f"{port.name}[{axis}]")


def torchs_tf32(network: Network, precision: str, layer_precisions: Mapping[str, str] | None) -> dict[str, Any]:
    """The build options `tf32` and `layer_precisions` for a module's network, where the caller has left TF32 open."""
    found = Switches.now().options(_op_types(network), precision)
    return found | {"layer_precisions": found["layer_precisions"] | dict(layer_precisions or {})}


def file_op_types(path: Path) -> dict[str, str]:
    """By the names that a build gives its layers."""
    return _op_types(import_model(*read_model(path)))


def _op_types(network: Network) -> dict[str, str]:
    return {layer.name: layer.operator.name for layer in network.all_layers()}


def _extents(examples: Mapping[str, torch.Tensor], profile: Profile) -> Extents:
    """An input that the profile leaves out has its example's shape."""
    inputs = [
        NetworkInput(Tensor(name), DType.FLOAT32, (None,) * example.ndim if name in profile else tuple(example.shape))
        for name, example in examples.items()
    ]

    def extent(size: Any) -> Extent:
        return Extent(size, size, size) if isinstance(size, int) else Extent(size.low, size.typical, size.high)

    return [list(map(extent, shape)) for shape in input_shapes(Network(inputs=inputs), profile).values()]


def _varies(extents: Sequence[Extent]) -> bool:
    return min(extent.low for extent in extents) < max(extent.high for extent in extents)


def _fitted(examples: list[torch.Tensor], extents: Extents, varying: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    """torch takes a size of 0 or 1 to be fixed, so such examples are repeated up to the opt shapes, and at least 2."""
    if all(
        max(extent.low, 2 * (axis in axes)) <= example.shape[axis] <= extent.high
        for example, own, axes in zip(examples, extents, varying, strict=True)
        for axis, extent in enumerate(own)
    ):
        return examples
    return [
        resized(example, [max(extent.typical, 2 * (axis in axes)) for axis, extent in enumerate(own)])
        for example, own, axes in zip(examples, extents, varying, strict=True)
    ]
