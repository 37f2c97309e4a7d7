"""A graph from `torch.compile`: which arguments are weights, inputs and sizes, and how results lie in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from tensorkiln import ModelError
from tensorkiln.frontends.torch import exporting
from tensorkiln.pytorch.caches import growing_caches, room_for

_LEAST_CAPACITY = 16


@dataclass(frozen=True)
class Layout:
    """Sizes are whole numbers or SymPy expressions."""

    dtype: torch.dtype
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        shape, strides = (tuple(map(exporting.expression, sizes)) for sizes in (tensor.shape, tensor.stride()))
        return Layout(tensor.dtype, shape, strides, exporting.expression(tensor.storage_offset()))


@dataclass(frozen=True)
class Alias:
    """Where a result is. `base` counts through the arguments, and then through the computed results."""

    base: int
    layout: Layout | None
    """For a view of the base, with the offset from the base's own."""


class Graph:
    """Raises ModelError for one that is known not to suit an engine before it is traced."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        nodes = list(module.graph.find_nodes(op="placeholder"))
        values = [node.meta["example_value"] for node in nodes]
        (output,) = module.graph.find_nodes(op="output")
        results = [item.meta["example_value"] if isinstance(item, torch.fx.Node) else item for item in output.args[0]]
        _check_effects(module, results)
        exporting.check_strides(module.graph.nodes)
        _fix_floats(module, nodes)
        tensors = {at: value for at, value in enumerate(values) if isinstance(value, torch.Tensor) and nodes[at].users}
        self.changed = [at for at, value in tensors.items() if not value.is_inference() and value._version]
        """The arguments that it changes in place. Their new contents are the engine's last outputs."""
        self.host_scalars = _host_scalars(tensors, self.changed)
        placed = [*(value for at, value in tensors.items() if at not in self.host_scalars), *results]
        self.device = _device([value for value in placed if isinstance(value, torch.Tensor)])
        count, wholes = len(results), _shared_wholes(module, results)
        results += [node.meta["example_value"] for node in wholes]
        self._module = _also_returning(module, wholes) if wholes else module
        self.names = [_name(node) for node in nodes]
        self._numbers = _fix_numbers(nodes, values, tensors)
        self.sizes = {
            at: exporting.expression(value) for at, value in enumerate(values) if isinstance(value, torch.SymInt)
        }
        self.tensors = {at: Layout.of(value) for at, value in tensors.items()}
        self._bounds = {at: list(map(_bounds, value.shape)) for at, value in tensors.items()}
        constant = (
            at for at in tensors if at not in (*self.changed, *self.host_scalars) and not self._dynamic_axes(at)
        )
        self.weights = [at for at in constant if _is_weight(nodes[at])]
        self._caches = growing_caches(module, results)
        self.computed = _computed(results, tensors)
        """By place among the results."""
        bases = tensors | {len(nodes) + order: results[at] for order, at in enumerate(self.computed)}
        self.results = [
            _result(value, bases, len(nodes) + list(self.computed).index(at) if at in self.computed else None)
            for at, value in enumerate(results[:count])
        ]
        """Each is an Alias, a size or a constant."""

    @property
    def will_be_replaced(self) -> bool:
        """Whether it has a cache at a fixed length. The next token has another, so torch makes a dynamic graph."""
        return any(cache.axis not in self._dynamic_axes(at) for at, cache in self._caches.items())

    def profile(self, at: int, args: Sequence[Any]) -> list[list[int]]:
        """Min, opt and max. Dynamic sizes get room up to the next power of two, so growing ones seldom need a build.

        A cache gets far more, and so does a mask that is as long as the cache becomes.
        """
        shape = args[at].shape
        rooms = [max(1 << size.bit_length(), _LEAST_CAPACITY) for size in shape]
        if at in self._caches:
            rooms[self._caches[at].axis] = room_for(shape[self._caches[at].axis])
        elif len(shape) > 1 and any(shape[-1] == self._longer(own, args) for own in self._caches):
            rooms[-1] = room_for(shape[-1])
        return [
            [min(size, least) for size, (least, _) in zip(shape, self._bounds[at], strict=True)],
            list(shape),
            [int(min(room, most)) for room, (_, most) in zip(rooms, self._bounds[at], strict=True)],
        ]

    def sizes_in(self, args: Sequence[Any]) -> dict[Any, int]:
        """What the graph's symbols are in this call."""
        sizes = {size: args[at] for at, size in self.sizes.items()}
        sizes |= {
            size: own
            for at, layout in self.tensors.items()
            for size, own in zip(layout.shape, args[at].shape, strict=True)
        }
        return {size: value for size, value in sizes.items() if not isinstance(size, int)}

    def _longer(self, at: int, args: Sequence[Any]) -> Any:
        length = Layout.of(self._caches[at].longer).shape[self._caches[at].axis]
        return length if isinstance(length, int) else length.xreplace(self.sizes_in(args))

    def trace(self, args: Sequence[Any], inputs: Sequence[int]) -> ExportedProgram:
        """As a function of the tensors at `inputs`, with the other tensors as its weights."""
        holder = torch.nn.Module()
        held = {at: f"{self.names[at]}_{at}".replace(".", "_") for at in self.tensors if at not in inputs}
        for at, name in held.items():
            holder.register_buffer(name, args[at].detach().clone())

        def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
            given = dict(zip(inputs, tensors, strict=True)) | {at: getattr(holder, name) for at, name in held.items()}
            given |= {at: given[at].clone() for at in self.changed}
            lengths: dict[int, Any] = {}
            for at, (axis, _) in self._caches.items():  # With one symbol for their lengths, layers share kernels.
                if axis in self._dynamic_axes(at):
                    length = given[at].shape[axis]
                    torch._check(length == lengths.setdefault(args[at].shape[axis], length))  # type: ignore[no-untyped-call]
            sizes = {at: given[source].shape[axis] for at, (source, axis) in self._numbers.items()}
            results = self._module.forward(*(given.get(at, sizes.get(at, value)) for at, value in enumerate(args)))
            return [*(results[at] for at in self.computed), *(given[at] for at in self.changed)]

        return exporting.trace(holder, function, [args[at] for at in inputs], list(map(self._dynamic_axes, inputs)))

    def _dynamic_axes(self, at: int) -> list[int]:
        return [axis for axis, size in enumerate(self.tensors[at].shape) if not isinstance(size, int)]


def _check_effects(module: torch.fx.GraphModule, results: Sequence[Any]) -> None:
    if any(isinstance(value, torch.Tensor) and value.requires_grad for value in results):
        raise ModelError("It needs gradients. For inference, call it under torch.no_grad() or torch.inference_mode().")
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if switches and switches[-1].args[0] == switches[0].args[0]:
        raise ModelError("It leaves gradients switched on or off. Do that outside the compiled function.")
    if [*module.parameters(), *module.buffers()]:
        raise ModelError("It holds tensors that are not among its arguments, so changes to them would be missed.")


def _fix_floats(module: torch.fx.GraphModule, nodes: Sequence[torch.fx.Node]) -> None:
    """A Python float may arrive as a tensor. Asking for its value has torch compile again for any other."""
    for node in nodes:
        if getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False):
            for user in list(node.users):
                value = user.meta.get("example_value")
                if user.target == "item" and isinstance(value, torch.SymFloat | float):
                    user.op, user.target, user.args = "call_function", float, (float(value),)
    module.recompile()


def _fix_numbers(
    nodes: Sequence[torch.fx.Node], values: Sequence[Any], tensors: Mapping[int, torch.Tensor]
) -> dict[int, tuple[int, int]]:
    """For each number that is a tensor's size, that tensor and axis. The others are fixed, as floats are."""

    def sources() -> dict[Any, tuple[int, int]]:
        shapes = {at: Layout.of(tensor).shape for at, tensor in tensors.items()}
        return {size: (at, axis) for at, shape in shapes.items() for axis, size in enumerate(shape)}

    numbers = {at: value for at, value in enumerate(values) if not isinstance(value, torch.Tensor) and nodes[at].users}
    for at, value in numbers.items():
        if not isinstance(value, torch.SymInt):
            raise ModelError(f"Its argument {_name(nodes[at])!r} is a {type(value).__name__}, not a tensor or a size.")
        if exporting.expression(value) not in sources():
            int(value)
    axes = sources()
    sizes = {at: exporting.expression(value) for at, value in numbers.items()}
    return {at: axes[size] for at, size in sizes.items() if not isinstance(size, int)}


def _host_scalars(arguments: Mapping[int, torch.Tensor], changed: Sequence[int]) -> list[int]:
    """torch lets a GPU's tensors meet single numbers on the CPU, such as the length of a cache that is still empty."""
    if not any(value.is_cuda for value in arguments.values()):
        return []
    return [at for at, own in arguments.items() if own.is_cpu and not own.ndim and at not in changed and _is_plain(own)]


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = isinstance(tensor, torch._subclasses.FakeTensor) and tensor.layout is torch.strided
    return is_dense and not tensor.is_neg() and not tensor.is_complex()


def _device(tensors: Sequence[torch.Tensor]) -> torch.device:
    if not all(map(_is_plain, tensors)):
        raise ModelError("It has a sparse, complex or subclassed tensor. Engines take plain, real ones.")
    devices = {tensor.device for tensor in tensors}
    if len(devices) != 1 or next(iter(devices)).type not in ("cpu", "cuda"):
        found = " and ".join(sorted(map(str, devices))) or "no device"
        raise ModelError(f"Its tensors are on {found}. Put them all on the CPU or on one NVIDIA GPU.")
    return devices.pop()


def _name(node: torch.fx.Node) -> str:
    """Such as "self.fc.weight", from "L_self_modules_fc_parameters_weight_"."""
    name = str(node.target).removeprefix("L_").removesuffix("_")
    for table in ("_modules_", "_parameters_", "_buffers_"):
        name = name.replace(table, ".")
    return name


def _is_weight(node: torch.fx.Node) -> bool:
    return isinstance(node.meta["example_value"], torch.nn.Parameter) or "_buffers_" in str(node.target)


def _bounds(size: Any) -> tuple[int, float]:
    if isinstance(size, int):
        return size, size
    found = size.node.shape_env.bound_sympy(size.node.expr)
    return int(max(found.lower, 0)), float(found.upper)


def _shared_wholes(module: torch.fx.GraphModule, results: Sequence[Any]) -> list[torch.fx.Node]:
    """The tensors that several results are parts of. The parts may overlap, and a write to one must show in all."""
    parts = [value.untyped_storage() for value in results if isinstance(value, torch.Tensor) and not _is_whole(value)]
    shared, wholes = {storage for storage in parts if parts.count(storage) > 1}, []
    for node in module.graph.nodes:
        value = node.meta.get("example_value")
        if shared and isinstance(value, torch.Tensor) and value.untyped_storage() in shared and _is_whole(value):
            shared.remove(value.untyped_storage())
            wholes.append(node)
    return wholes


def _also_returning(module: torch.fx.GraphModule, nodes: Sequence[torch.fx.Node]) -> torch.fx.GraphModule:
    graph, copies = torch.fx.Graph(), dict[torch.fx.Node, torch.fx.Node]()
    results: Any = graph.graph_copy(module.graph, copies)
    graph.output((*results, *(copies[node] for node in nodes)))
    return torch.fx.GraphModule(module, graph)


def _computed(results: Sequence[Any], arguments: Mapping[int, torch.Tensor]) -> dict[int, Layout]:
    """The results that an engine must give. The rest are views of these or of arguments, and have to stay views."""
    taken = [tensor.untyped_storage() for tensor in arguments.values()]
    tensors = {at: value for at, value in enumerate(results) if isinstance(value, torch.Tensor)}
    computed = {}
    for at, tensor in sorted(tensors.items(), key=lambda item: not _is_whole(item[1])):
        if tensor.untyped_storage() not in taken:
            computed[at] = Layout.of(tensor)
            taken += [tensor.untyped_storage()] if _is_whole(tensor) else []
    return dict(sorted(computed.items()))


def _is_whole(tensor: torch.Tensor) -> bool:
    """Whether it has each element of its storage once."""
    size_bytes, layout = exporting.expression(tensor.untyped_storage().nbytes()), Layout.of(tensor)
    span = 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
    differences = (span * tensor.itemsize - size_bytes, span - exporting.expression(tensor.numel()))
    return all(item == 0 or (not isinstance(item, int) and item.expand() == 0) for item in differences)


def _result(value: Any, bases: Mapping[int, torch.Tensor], own: int | None) -> Any:
    if isinstance(value, torch.SymFloat | torch.SymBool):
        raise ModelError("It returns a Python float or bool that it computes. Return a tensor.")
    if not isinstance(value, torch.Tensor):
        return exporting.expression(value)
    if own is not None:
        return Alias(own, None)
    base = next(at for at, tensor in bases.items() if tensor.untyped_storage() is value.untyped_storage())
    if bases[base].dtype != value.dtype:
        raise ModelError("It returns a view of a tensor as another type. Return a clone() of it.")
    layout = Layout.of(value)
    offset = layout.offset - Layout.of(bases[base]).offset
    return Alias(base, Layout(layout.dtype, layout.shape, layout.strides, offset))
