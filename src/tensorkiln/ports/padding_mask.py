"""A padding mask: the outputs of padded tokens are zeros, which lets the passes skip those tokens."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping

from tensorkiln.errors import BuildError
from tensorkiln.interfaces import option
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import ModelGraph, PaddingMask, Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, indexing
from tensorkiln.ir.tokens import TokenAxes, Tokens, without_padding
from tensorkiln.passes.graph.attention import recognise_attention
from tensorkiln.passes.graph.simplify import simplify
from tensorkiln.passes.graph.token_liveness import hidden_keys
from tensorkiln.passes.target_info import TargetInfo
from tensorkiln.ports.mask_lengths import with_lengths_as_the_mask
from tensorkiln.text import first_few


def with_the_masks_sizes(shapes: Mapping[str, sizes.Shape], name: str | None) -> dict[str, sizes.Shape]:
    """An exporter may give each input's dimensions names of their own, and tokens can't be followed across those.

    So a dynamic size of the mask that no other input has takes the place of the first one in each with its range.
    """
    tied = {own: list(shape) for own, shape in shapes.items()}
    mask, others = shapes.get(name or "", ()), [shape for own, shape in tied.items() if own != name]
    for size in [own for own in mask if isinstance(own, sizes.Symbol) and not any(own in shape for shape in others)]:
        for shape in others:
            alike = (axis for axis, own in enumerate(shape) if _range(own) == _range(size) and own not in mask)
            for axis in itertools.islice(alike, 1):
                shape[axis] = size
    return {own: tuple(shape) for own, shape in tied.items()}


def _range(size: sizes.Size) -> tuple[int, int, int]:
    return sizes.low(size), sizes.typical(size), sizes.high(size)


def with_padding_mask(graph: ModelGraph, name: str) -> ModelGraph:
    """Raises BuildError if that input can't be one."""
    if name not in graph.inputs:
        inputs = first_few(list(graph.inputs), 8)
        raise BuildError(f"{option('padding_mask')} names {name!r}, which is not an input. They are {inputs}.")
    if (mask := graph.inputs[name]).rank < 2 or sizes.product(mask.shape[1:-1]) != 1:
        raise BuildError(f"{option('padding_mask')} needs an input of [sequences, positions], but {name!r} is {mask}.")
    if sizes.low(sizes.product(mask.shape)) < 1:
        raise BuildError(f"With {option('padding_mask')}, the min shape of {name!r} must have at least one token.")
    tokens = _tokens(graph, PaddingMask(name))
    if not (alike := {own for own, value in graph.inputs.items() if own != name and tokens.candidates(value.shape)}):
        raise BuildError(
            f"The padding mask {name!r} is {mask}, but no other input has those sequences and positions. "
            f"Give it and the tokens the same {option('shapes')}."
        )
    graph = with_lengths_as_the_mask(graph, name)
    fused = recognise_attention(simplify(graph, TargetInfo()), TargetInfo())
    assert isinstance(fused, ModelGraph)
    unmasked = _unmasked_inputs(fused, name, alike) if len(alike) > 1 else frozenset()
    graph = dataclasses.replace(graph, padding_mask=PaddingMask(name, _real_number(fused, name), unmasked))
    outputs = without_padding(graph, graph.outputs)
    names = {value: own for value, own in graph.names.items() if own not in outputs or outputs[own] is value}
    names |= {value: own for own, value in outputs.items()}
    with core.within(core.Scope()) as scope, core.building(name):
        is_valid = op.either(op.equal(mask, 0), op.equal(mask, 1))
        indexing.require(is_valid, f"The padding mask {name!r} must hold only 0 and 1.")
    return dataclasses.replace(graph, outputs=outputs, names=names, effects=(*graph.effects, *scope.effects))


def _tokens(graph: ModelGraph, mask: PaddingMask) -> Tokens:
    return Tokens(dataclasses.replace(graph, padding_mask=mask))


def _real_number(graph: ModelGraph, name: str) -> int:
    """1, unless the model's attention hides the keys that have it, as with PyTorch's `key_padding_mask`."""
    attentions = (value for value in graph.values() if isinstance(value.primitive, primitives.Attention))
    either = [_tokens(graph, PaddingMask(name, real)) for real in (1, 0)]
    with core.within(core.Scope()):
        return next(
            (own.real for attention in attentions for own in either if hidden_keys(own, attention.operands[0])), 1
        )


def _unmasked_inputs(graph: ModelGraph, name: str, alike: set[str]) -> frozenset[str]:
    """Those of the inputs with the mask's sizes whose tokens the model never applies it to, if it does to others."""
    followed = {
        own: _tokens(graph, PaddingMask(name, unmasked=frozenset(graph.inputs) - {own})) for own in (name, *alike)
    }
    mask, from_mask, meetings = followed[name], {graph.inputs[name]}, list[tuple[Value, TokenAxes]]()
    for value in graph.values():
        if not from_mask.isdisjoint(value.operands) and not isinstance(value.primitive, primitives.Anchor):
            from_mask.add(value)
            meetings += [(value, axes) for axes in mask.candidates(value.shape) if mask.leads_to_input(value, axes)]
    masked = {own for own in alike if any(itertools.starmap(followed[own].leads_to_input, meetings))}
    return frozenset(alike - masked if masked else ())
