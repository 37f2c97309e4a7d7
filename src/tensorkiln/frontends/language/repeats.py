"""Tracing each kind of decoder block once, as a symbolic trace takes a second for every block.

An eager run records each block's operators. One that repeats an earlier block, on its own weights and cache, is skipped
in the trace, and the network then gets a copy of that block's layers.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tensorkiln.network.lowering import needed_layers
from tensorkiln.network.network import Layer, Network, Tensor

Step = Callable[..., list[torch.Tensor]]
"""From inputs that end in two caches for each block, to outputs that do."""


class Repeats:
    def __init__(self, model: torch.nn.Module, step: Step, examples: Sequence[torch.Tensor], caches: int) -> None:
        lists = ((name, own) for name, own in model.named_modules() if isinstance(own, torch.nn.ModuleList))
        self._path: str
        self._path, blocks = next((pair for pair in lists if 2 * len(pair[1]) == caches), ("", ()))
        self._step, self._blocks = step, list(blocks)
        uses = collections.Counter(id(own) for _, own in model.named_parameters(remove_duplicate=False))
        self._weights = [
            [name for name, own in block.named_parameters() if uses[id(own)] == 1] for block in self._blocks
        ]
        firsts: dict[object, int] = {}
        found = {place: firsts.setdefault(own, place) for place, own in self._signatures(examples).items()}
        self._originals = {place: first for place, first in found.items() if place != first}
        self._marked = sorted({*self._originals, *self._originals.values()})

    @property
    def output_names(self) -> list[str]:
        """Of what `step` gives after the model's own outputs."""
        return [f"{place}:{name}" for place in self._marked for name in ("<in>", "<out>", *self._weights[place])]

    def step(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        """Without the repeats. Its further outputs are how their ends and weights are found in the network."""
        marks: list[torch.Tensor] = []

        def marked(place: int, forward: Callable[..., Any], hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            entering = hidden.clone()
            leaving = (entering if place in self._originals else forward(entering, *args, **kwargs)).clone()
            marks.extend([entering, leaving, *self._own_weights(place)])
            return leaving

        return [*self._run(marked, self._marked, inputs), *marks]

    def restored(self, network: Network) -> Network:
        """From the network of `step` to the whole model's."""
        producers = {tensor: layer for layer in network.layers for tensor in layer.outputs}

        def source(tensor: Tensor) -> Tensor:
            return producers[tensor].reads[0]

        def weight(tensor: Tensor) -> Tensor:
            return weight(source(tensor)) if tensor in producers else tensor

        count, caches = len(network.outputs) - len(self.output_names), 2 * len(self._blocks)
        outputs, marks = network.outputs[:count], {own.name: source(own) for own in network.outputs[count:]}
        pasts, presents = [own.tensor for own in network.inputs[-caches:]], outputs[-caches:]

        def given(place: int) -> list[Tensor]:
            weights = (weight(marks[f"{place}:{name}"]) for name in self._weights[place])
            return [marks[f"{place}:<in>"], *pasts[2 * place : 2 * place + 2], *weights]

        def results(place: int) -> list[Tensor]:
            return [marks[f"{place}:<out>"], *presents[2 * place : 2 * place + 2]]

        bodies = {first: _between(network, given(first), results(first)) for first in {*self._originals.values()}}
        replacements: dict[Layer, list[Layer]] = {}
        for place, first in self._originals.items():
            tensors = dict(zip(given(first) + results(first), given(place) + results(place), strict=True))
            replacements |= {producers[own]: [] for own in results(place)}
            replacements[producers[results(place)[0]]] = [
                self._copy(own, first, place, tensors) for own in bodies[first]
            ]
        layers = [own for layer in network.layers for own in replacements.get(layer, [layer])]
        whole = dataclasses.replace(network, layers=layers, outputs=outputs)
        return dataclasses.replace(whole, layers=needed_layers(whole))

    def _copy(self, layer: Layer, first: int, place: int, tensors: dict[Tensor, Tensor]) -> Layer:
        before, after = (f"{self._path}.{own}" for own in (first, place))
        name = layer.name.replace(before, after, 1) if layer.name.startswith(before) else f"{after}/{layer.name}"
        inputs = [own and tensors.get(own, own) for own in layer.inputs]
        outputs = [own and tensors.setdefault(own, Tensor(f"{after}/{own.name}")) for own in layer.outputs]
        return dataclasses.replace(layer, name=name, inputs=inputs, outputs=outputs)

    def _own_weights(self, place: int) -> list[torch.Tensor]:
        return [operator.attrgetter(name)(self._blocks[place]) for name in self._weights[place]]

    def _run(self, wrapper: Callable[..., Any], places: Sequence[int], inputs: Sequence[torch.Tensor]) -> list[Any]:
        with contextlib.ExitStack() as stack:
            for place in places:
                block = self._blocks[place]
                stack.enter_context(
                    mock.patch.object(block, "forward", functools.partial(wrapper, place, block.forward))
                )
            return self._step(*inputs)

    def _signatures(self, inputs: Sequence[torch.Tensor]) -> Mapping[int, object]:
        """For each block that is a function of one hidden state, all that it does."""
        count = len(self._blocks)
        pasts = inputs[len(inputs) - 2 * count :]
        calls = [_Call([*pasts[2 * place :][:2], *self._own_weights(place)]) for place in range(count)]
        recorder = _Recorder(calls)

        def recorded(place: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            call = recorder.call = calls[place]
            hidden, *others = pytree.tree_leaves((args[:1] or None, args[1:], kwargs))
            call.is_pure &= call.result is None and bool(args) and all(own is not hidden for own in others)
            call.numbers[id(hidden)] = len(call.numbers)
            call.result, recorder.call = forward(*args, **kwargs), None
            return call.result

        with recorder:
            presents = self._run(recorded, range(count), inputs)[-2 * count :]
        return {
            place: (*self._weights[place], *call.operators, call.key((call.result, *presents[2 * place :][:2])))
            for place, call in enumerate(calls)
            if call.is_pure and isinstance(call.result, torch.Tensor)
        }


class _Call:
    """One block's operators. Its own tensors are numbered in order, and any other stands for itself."""

    def __init__(self, private: Sequence[torch.Tensor]) -> None:
        self.numbers = {id(own): number for number, own in enumerate(private)}
        self.operators: list[object] = []
        self.result: Any = None
        self.is_pure = True
        """Whether it changes nothing outside, and nothing of its own but its result is used there."""

    def key(self, arguments: Any) -> tuple[object, ...]:
        leaves, structure = pytree.tree_flatten(arguments)
        return (
            structure,
            *(
                (self.numbers.get(id(own), (id(own), own._version)), own.shape, own.dtype)
                if isinstance(own, torch.Tensor)
                else repr(own)
                for own in leaves
            ),
        )


class _Recorder(TorchDispatchMode):
    def __init__(self, calls: Sequence[_Call]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.call: _Call | None = None
        self._owners = {own: call for call in calls for own in call.numbers}
        self._kept: list[object] = []
        """So that no tensor's id is used again."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, result = self.call, function(*args, **(kwargs or {}))
        self._kept.append((args, kwargs, result))
        for own in pytree.tree_leaves((args, kwargs)):
            owner = self._owners.get(id(own))
            if owner is not None and owner is not call and own is not owner.result:
                owner.is_pure = False
        if call is not None:
            call.operators.append((function, call.key((args, kwargs))))
            if function._schema.is_mutable:
                base = getattr(args[0], "_base", None)
                call.is_pure &= self._owners.get(id(args[0] if base is None else base)) is call
            for own in pytree.tree_leaves(result):
                if isinstance(own, torch.Tensor):
                    call.numbers.setdefault(id(own), len(call.numbers))
                    self._owners.setdefault(id(own), call)
        return result


def _between(network: Network, given: Sequence[Tensor], results: Sequence[Tensor]) -> list[Layer]:
    """The layers that depend on the contents of `given`, up to `results`. Shapes are the same in every repeat."""
    reached, layers = set[Tensor | None](given), []
    for layer in network.layers:
        if layer.operator.name != "Shape" and not reached.isdisjoint(layer.reads):
            layers.append(layer)
            reached.update(own for own in layer.outputs if own not in results)
    return layers
