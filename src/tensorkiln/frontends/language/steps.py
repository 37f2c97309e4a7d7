"""A whole generation step around a decoder: positions and mask before it, and sampling after it.

The last token is state, like the KV cache. A run with no `input_ids` goes on from it, so the host need not wait for one
token before it starts the next.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from tensorkiln.dtypes import DType
from tensorkiln.frontends.language import sampling
from tensorkiln.frontends.language.decoder import ATTENTION_MASK, PAST, POSITION_IDS, PRESENT, Decoder
from tensorkiln.generation import interface as names
from tensorkiln.generation.interface import Description
from tensorkiln.ir import primitives
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, random, views
from tensorkiln.ir.sizes import Size
from tensorkiln.network.network import Layer, Network, NetworkInput, Operator, Tensor

_DECODER_INPUTS = (names.INPUT_IDS, POSITION_IDS, ATTENTION_MASK, names.PADDING)
_BATCH, _LENGTH, _PAST_LENGTH = "batch", "length", "past"
_USUAL_PROMPT, _USUAL_PAST = 512, 1024


def generation_step(decoder: Decoder, description: Description) -> Network:
    own = {entry.tensor.name: entry for entry in decoder.network.inputs}
    caches = [
        dataclasses.replace(entry, dimensions=(_BATCH, entry.dimensions[1], _PAST_LENGTH, entry.dimensions[3]))
        for name, entry in own.items()
        if name.startswith(PAST) and entry.dimensions
    ]
    inputs = [
        NetworkInput(Tensor(names.INPUT_IDS), DType.INT64, (_BATCH, _LENGTH)),
        *[NetworkInput(Tensor(names.PADDING), DType.INT32, (_BATCH,))] * (description.max_batch > 1),
        *(NetworkInput(Tensor(name), DType.INT64, ()) for name in (names.TOP_K, names.SEED, names.LOGITS_TO_KEEP)),
        *(NetworkInput(Tensor(name), DType.FLOAT32, ()) for name in (names.TOP_P, names.TEMPERATURE)),
        NetworkInput(Tensor(PAST + names.TOKEN), DType.INT64, (_BATCH, 1)),
        *caches,
    ]
    given = {entry.tensor.name: entry.tensor for entry in inputs}
    fed = [own[name].tensor if name in own else Tensor(name) for name in _DECODER_INPUTS]
    logits, *presents = decoder.network.outputs
    for tensor in (*fed, logits):
        tensor.name = f"decoder_{tensor.name}"
    outputs = [Tensor(name) for name in (names.TOKEN, names.LOGITS, PRESENT + names.TOKEN)]
    before = Layer(
        "positions",
        Operator("Positions", _lower_positions),
        [given[names.INPUT_IDS], given[PAST + names.TOKEN], caches[0].tensor, given.get(names.PADDING)],
        [*fed],
    )
    settings = (names.TOP_K, names.TOP_P, names.TEMPERATURE, names.SEED, names.LOGITS_TO_KEEP)
    after = Layer(
        "sampling", Operator("Sampling", _lower_sampling), [logits, presents[0], *map(given.get, settings)], [*outputs]
    )
    layers = [before, *decoder.network.layers, after]
    # For programs in C, which can't read the description.
    metadata = {"context": str(description.context), "stop_tokens": " ".join(map(str, decoder.stop_tokens))}
    return dataclasses.replace(
        decoder.network, inputs=inputs, layers=layers, outputs=[*outputs, *presents], metadata=metadata
    )


def build_options(description: Description) -> dict[str, Any]:
    """A profile for prefill and one for decoding, with the inputs that are sizes, and the state."""
    batch, context = (1, description.max_batch, description.max_batch), description.context
    prefill = {_LENGTH: (1, min(_USUAL_PROMPT, description.chunk), description.chunk), _PAST_LENGTH: (0, 0, context)}
    decode = {_LENGTH: 0, _PAST_LENGTH: (1, min(_USUAL_PAST, context - 1), context)}
    return {
        "shapes": [{_BATCH: batch} | profile for profile in (prefill, decode)],
        "bounds": {names.TOP_K: [[0], [1], [description.vocabulary.size]], names.LOGITS_TO_KEEP: [[0], [0], [1]]},
        "state": {PAST + "*": PRESENT + "*"},
    }


def _lower_positions(_: Layer, operands: Sequence[Value | None]) -> Sequence[Value]:
    """Prompts are padded on the left, so the mask and the positions are formulas of each row's count of padding."""
    ids, last_token, cache = filter(None, operands[:3])
    ids = last_token if ids.shape[1] == 0 else ids
    (batch, length), past = ids.shape, cache.shape[2]
    places = op.add(core.positions((1, length), 1), core.size_scalar(past))
    if operands[3] is None:
        mask = views.expand(core.constant(1, DType.INT64), (batch, past + length))
        return ids, places, mask, core.constant([0], DType.INT32)
    padding = op.cast(views.unsqueeze(operands[3], [1]), DType.INT64)
    mask = op.less_equal(padding, core.positions((1, past + length), 1))
    return ids, op.maximum(op.subtract(places, padding), 0), op.cast(mask, DType.INT64), operands[3]


def _lower_sampling(_: Layer, operands: Sequence[Value | None]) -> Sequence[Value]:
    logits, cache, top_k, top_p, temperature, seed, kept = filter(None, operands)

    def chance() -> Value:
        return random.keyed_uniform(seed, core.size_scalar(cache.shape[2]), core.positions((logits.shape[0], 1), 0))

    tokens = sampling.next_tokens(logits, _size(top_k), top_p, temperature, chance)
    return tokens, op.cast(views.narrow(logits, 1, 0, _size(kept)), DType.FLOAT32), tokens


def _size(scalar: Value) -> Size:
    assert isinstance(scalar.primitive, primitives.SizeTensor)
    return scalar.primitive.elements[0]
