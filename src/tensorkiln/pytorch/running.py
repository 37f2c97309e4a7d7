"""Running an engine on torch's own tensors and stream, with all that follows from their shapes worked out once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

import tensorkiln as tk
from tensorkiln.pytorch.graphs import Alias, Graph, Layout
from tensorkiln.pytorch.weights import address, span_bytes


class OverlapError(Exception):
    """An input that is changed in place shares memory with another. Nothing has run."""


class Contexts:
    """An engine's idle contexts, each with what it is bound to. A thread that finds none makes one."""

    def __init__(self, engine: tk.Engine) -> None:
        self.engine = engine
        self.idle: list[tuple[tk.Context, object]] = []

    def take(self) -> tuple[tk.Context, object]:
        try:
            return self.idle.pop()
        except IndexError:
            return self.engine.context(), None


class Run:
    """For one set of shapes and strides. Raises ShapeError or ModelError if the engine would not match torch."""

    def __init__(self, graph: Graph, contexts: Contexts, inputs: Sequence[int], args: Sequence[Any]) -> None:
        self._contexts, self._inputs, self._device = contexts, inputs, graph.device
        self._gpu = graph.device.index if graph.device.type == "cuda" else None
        self._changed, self._host_scalars, sizes = graph.changed, graph.host_scalars, graph.sizes_in(args)
        outputs = [_dense(_settled(layout, sizes)) for layout in graph.computed.values()]
        self._outputs = [(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in outputs]
        self._results = [_settled(result, sizes) for result in graph.results]
        self._is_plain = self._results == [Alias(len(args) + order, None) for order in range(len(outputs))]
        engine, tensors = contexts.engine, [*(args[at] for at in inputs), *outputs, *(args[at] for at in graph.changed)]
        self._spans = [(span_bytes(args[at]), at in graph.changed) for at in inputs]
        self._ports = [
            (port.name, self._described(tensor))
            for port, tensor in zip(engine.inputs + engine.outputs, tensors, strict=True)
        ]
        self._apart: list[int] = []
        self._check(engine)

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        """Raises InputError for an index out of range or a failed assertion; on a GPU, perhaps an earlier call's."""
        device, gpu, count = self._device, self._gpu, len(self._inputs)
        outputs = [
            torch.empty_strided(shape, steps, dtype=dtype, device=device) for shape, steps, dtype in self._outputs
        ]
        if self._host_scalars:  # A fill does not wait for the device, as a copy would.
            filled = {at: torch.full_like(args[at], args[at].item(), device=device) for at in self._host_scalars}
            args = [filled.get(at, own) for at, own in enumerate(args)]
        # Asking for these addresses counts as a write, which may move a tensor that is copy-on-write.
        written = [args[at].data_ptr() for at in self._changed]
        addresses = [*(address(args[at]) for at in self._inputs), *map(address, outputs), *written]
        if written:
            self._check_apart(addresses[:count])
            torch.autograd.graph.increment_version([args[at] for at in self._changed])
        context, bound = self._contexts.take()
        # torch's allocator tends to hand out the same memory again.
        binding = (self._ports, addresses)
        if bound != binding:
            views = [(name, tk.TensorView(at, *rest)) for (name, rest), at in zip(self._ports, addresses, strict=True)]
            context.bind(dict(views[:count]), dict(views[count:]))
        try:
            context.enqueue(None if gpu is None else torch._C._cuda_getCurrentRawStream(gpu))
            # A script that calls its model once would never hear of bad input.
            if bound is None and gpu is not None and not torch.cuda.is_current_stream_capturing():
                context.synchronize()
        finally:
            self._contexts.idle.append((context, binding))
        if self._is_plain:
            return outputs
        bases = [*args, *outputs]
        return [_found(result, bases) if isinstance(result, Alias) else result for result in self._results]

    def _check_apart(self, addresses: list[int]) -> None:
        """The trace took the inputs to be apart, so one would not see a change to another."""
        if addresses != self._apart:
            end = changed_end = 0
            for start, (size_bytes, is_changed) in sorted(zip(addresses, self._spans, strict=True)):
                if size_bytes and start < (end if is_changed else changed_end):
                    raise OverlapError
                end, changed_end = max(end, start + size_bytes), max(changed_end, is_changed * (start + size_bytes))
            self._apart = addresses

    def _described(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        """A TensorView but for its address. It needs no owner, as torch reuses memory only in the stream's order."""
        strides = None if tensor.is_contiguous() else tuple(stride * tensor.itemsize for stride in tensor.stride())
        return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.itemsize, strides, self._gpu, None

    def _check(self, engine: tk.Engine) -> None:
        ports = dict(self._ports)
        context, bound = self._contexts.take()
        try:
            shapes = context.output_shapes({port.name: ports[port.name][1] for port in engine.inputs})
        finally:
            self._contexts.idle.append((context, bound))
        for port in engine.outputs:
            if (found := (port.dtype, shapes[port.name])) != ports[port.name][:2]:
                raise tk.ModelError(f"Its engine would return {found}, where torch returns {ports[port.name][:2]}.")


def _settled(item: Any, sizes: Mapping[Any, int]) -> Any:
    """With numbers in place of its expressions."""
    if isinstance(item, Alias):
        return Alias(item.base, _settled(item.layout, sizes))
    if isinstance(item, Layout):
        shape, strides = (tuple(_settled(size, sizes) for size in own) for own in (item.shape, item.strides))
        return Layout(item.dtype, shape, strides, _settled(item.offset, sizes))
    if not hasattr(item, "free_symbols"):
        return item
    if not item.free_symbols <= sizes.keys():
        raise tk.ModelError(
            "The size of a result depends on data. Return tensors whose shapes follow from the inputs'."
        )
    return int(item.xreplace(sizes))


def _dense(layout: Layout) -> torch.Tensor:
    """A tensor without memory, in the order that torch would give but with no gaps or repeats."""
    return torch.empty_like(torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="meta"))


def _found(alias: Alias, bases: Sequence[torch.Tensor]) -> torch.Tensor:
    base, layout = bases[alias.base], alias.layout
    return (
        base if layout is None else base.as_strided(layout.shape, layout.strides, base.storage_offset() + layout.offset)
    )
