"""Reading a folder that onnxruntime-genai's model builder wrote: an ONNX decoder, and genai_config.json."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from tensorkiln.errors import ModelError
from tensorkiln.frontends.language.decoder import ATTENTION_MASK, PAST, POSITION_IDS, PRESENT, Decoder, token_list
from tensorkiln.frontends.onnx import import_model, read_model
from tensorkiln.generation.interface import INPUT_IDS, LOGITS
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import views
from tensorkiln.network.network import Layer, Network, NetworkInput, Operator, Tensor

CONFIG_FILE = "genai_config.json"

_AFTER_THE_HEAD = ("Add", "Cast", "Div", "Identity", "Mul", "Tanh")
"""A bias, a scale or a soft cap."""


def read_decoder(folder: Path) -> Decoder:
    try:
        settings = json.loads((folder / CONFIG_FILE).read_bytes())["model"]
        path, head_size = folder / settings["decoder"]["filename"], settings["decoder"]["head_size"]
        facts = settings["vocab_size"], token_list(settings.get("eos_token_id")), settings["context_length"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ModelError(f"Can't read {str(folder / CONFIG_FILE)!r}: {error!r}. Write the folder again.") from None
    network = import_model(*read_model(path, skim=True))
    caches = [own.tensor.name for own in network.inputs if own.tensor.name.endswith((".key", ".value"))]
    ports = {own.name for own in (*(entry.tensor for entry in network.inputs), *network.outputs)}
    needed = {INPUT_IDS, LOGITS, *caches, *(PRESENT + name.removeprefix(PAST) for name in caches or ["0.key"])}
    if odd := sorted((ports ^ needed) - {POSITION_IDS, ATTENTION_MASK}):
        raise ModelError(
            f"{str(path)!r} is not a plain decoder of text with a KV cache, as it "
            f"{'has' if odd[0] in ports else 'lacks'} {odd[0]!r}. Build that file itself, with its cache as state."
        )
    network.inputs = [_with_head_size(own, head_size) if own.tensor.name in caches else own for own in network.inputs]
    network.outputs.sort(key=lambda tensor: tensor.name != LOGITS)
    _keep_last_position(network)
    return Decoder(network, *facts)


def _with_head_size(cache: NetworkInput, size: int) -> NetworkInput:
    """The builder leaves it open, for runtimes that compress the cache."""
    *outer, own = cache.dimensions or (None,)
    return dataclasses.replace(cache, dimensions=(*outer, own if isinstance(own, int) else size))


def _keep_last_position(network: Network) -> None:
    """Before the language-model head, which would otherwise be most of the work and memory of a prefill."""
    producers = {tensor: layer for layer in network.layers for tensor in layer.outputs}
    head = producers[network.outputs[0]]
    while head.operator.name in _AFTER_THE_HEAD and head.inputs[0] in producers:
        head = producers[head.inputs[0]]
    if not head.operator.name.startswith("MatMul"):
        raise ModelError(f"The logits come from {head.name!r}, which is no matmul, so this is no plain decoder.")
    last = Layer("last_position", Operator("Slice", _lower_last_position), head.inputs[:1], [Tensor("last_position")])
    head.inputs[0] = last.outputs[0]
    network.layers.insert(network.layers.index(head), last)


def _lower_last_position(_: Layer, operands: Sequence[Value | None]) -> Sequence[Value]:
    return [views.narrow(own, 1, own.shape[1] - 1, 1) for own in filter(None, operands)]
