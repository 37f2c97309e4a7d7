"""Exporting a causal language model from transformers, with a KV cache that grows by Concat."""

from __future__ import annotations

import contextlib
import copy
import inspect
import io
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicCache, DynamicLayer

from tensorkiln import extras
from tensorkiln.errors import ModelError
from tensorkiln.frontends.language import substitutes
from tensorkiln.frontends.language.decoder import ATTENTION_MASK, PAST, POSITION_IDS, PRESENT, Decoder, token_list
from tensorkiln.frontends.language.repeats import Repeats
from tensorkiln.frontends.torch import exporting
from tensorkiln.generation.interface import INPUT_IDS, LOGITS, PADDING
from tensorkiln.interfaces import option
from tensorkiln.network.network import Network

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_EXAMPLE_BATCH, _EXAMPLE_LENGTH, _EXAMPLE_PAST = 2, 3, 7
_OLDEST_TRANSFORMERS = (5, 27)
_AS_MODULE = (
    "Any other model is built from an ONNX or .pt2 file, or in Python from its module, as by "
    "tk.build(AutoModel.from_pretrained(name), example_inputs=inputs). If the hub has ONNX files of it, get one with "
    "`hf download`."
)
_ROUNDING = 0.1
"""More than half precision accounts for."""


def load_model(source: str) -> Any:
    """In the checkpoint's own type, so that the weights are not copied."""
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", True)
    _check_causal(
        repr(source), config, is_decoder=type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder
    )
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype="auto", trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{source!r} is incomplete or no causal language model: it lacks {missing[0]!r}. {_AS_MODULE}")
    return model


def _check_causal(name: str, config: Any, *, is_decoder: bool) -> None:
    """transformers would load BERT, or the decoder alone of Whisper or BART, as if it were one."""
    if config.is_encoder_decoder or not is_decoder:
        kind = "an encoder-decoder model" if config.is_encoder_decoder else f"of the type {config.model_type!r}"
        raise ModelError(f"{name} is {kind}, not a causal language model. {_AS_MODULE}")


def export_decoder(model: Any, precision: str, *, is_padded: bool) -> Decoder:
    """The model is left as it was. Its weights are shared, and converted only as they are packed."""
    _check_causal(type(model).__name__, model.config, is_decoder=True)
    try:
        # Where a trace fails, torch prints all of it.
        with contextlib.redirect_stderr(io.StringIO()):
            dtype = _DTYPES.get(precision, torch.float32)
            network, vocabulary_size = _export(_for_export(model), dtype, is_padded=is_padded)
    except ModelError as error:
        reason = str(error).removesuffix(exporting.REWRITE_ADVICE).rstrip()
        advice = f"Choose another model, or export this one to ONNX yourself and build that with {option('state')}."
        if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST_TRANSFORMERS:
            advice = f"transformers {transformers.__version__} is too old. {extras.advice('transformers')}"
        raise ModelError(f"{type(model).__name__} can't be exported. {reason} {advice}") from error
    return Decoder(network, vocabulary_size, token_list(model.generation_config.eos_token_id), longest_context(model))


def longest_context(model: Any) -> int | None:
    return getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)


def _for_export(model: Any) -> Any:
    weights = {id(own): torch.nn.Parameter(own.cpu(), requires_grad=False) for own in model.parameters()}
    model = copy.deepcopy(model, weights).cpu().eval()
    model.config._attn_implementation = substitutes.ATTENTION
    model.config._experts_implementation = substitutes.EXPERTS
    for module in model.modules():
        if getattr(module, "rope_type", None) == "dynamic":  # It only changes beyond the longest context.
            module.rope_type = "default"
    return model


def _export(model: Any, dtype: torch.dtype, *, is_padded: bool) -> tuple[Network, int]:
    parameters = inspect.signature(model.forward).parameters

    def step(*inputs: torch.Tensor) -> list[torch.Tensor]:
        ids, positions, mask, padding, *past = inputs
        cache = _cache_of(past)
        arguments = {INPUT_IDS: ids, ATTENTION_MASK: mask, "cache": cache, "use_cache": True}
        # For the last position alone, eager mode would copy the head's weights for each row.
        optional = {POSITION_IDS: positions, "logits_to_keep": int(torch.compiler.is_exporting())}
        arguments |= {key: own for key, own in optional.items() if key in parameters}
        # Some rotary embeddings write to their buffers before they read them.
        buffers = {name: own.clone() for name, own in model.named_buffers()}
        if torch.compiler.is_exporting():  # A real run would hold a converted copy of the whole model.
            halves = {name: own for name, own in buffers.items() if own.dtype in _DTYPES.values()}
            buffers |= {name: own.to(dtype) for name, own in (*model.named_parameters(), *halves.items())}
        with substitutes.installed(padding if is_padded else None):
            logits = torch.func.functional_call(model, buffers, kwargs=arguments).logits[:, -1:]
        return [logits, *(own for layer in cache.layers for own in (layer.keys, layer.values))]

    logits, *past = _tried(step, padding=2 * is_padded)
    caches = [f"{place // 2}.{('key', 'value')[place % 2]}" for place in range(len(past))]
    axes = {name: [0, 1] for name in (INPUT_IDS, POSITION_IDS, ATTENTION_MASK)} | {PADDING: [0]}
    axes |= {PAST + own: [0, 2] for own in caches}
    examples = [*_examples(_EXAMPLE_LENGTH, _EXAMPLE_PAST), *past]
    with exporting.in_torch("It can't go on from its cache"):
        repeats = Repeats(model, step, examples, len(past))
    examples[-len(past) :] = (own.to(dtype) for own in past)
    program = exporting.trace(model, repeats.step, examples, list(axes.values()))
    outputs = [LOGITS, *(PRESENT + own for own in caches), *repeats.output_names]
    return repeats.restored(exporting.network_of(program, axes, outputs)), logits.shape[-1]


def _tried(step: Callable[..., list[torch.Tensor]], padding: int) -> list[torch.Tensor]:
    """A first step, on two prompts that start alike. What is cached for that start must be alike too."""
    _, positions, mask, counts = _examples(_EXAMPLE_PAST, 0)
    positions[1], mask[1, :padding], counts[1] = (positions[1] - padding).clamp(min=0), 0, padding
    ids = positions % 2 + 1
    ids[1, padding + _EXAMPLE_LENGTH :] = 0
    with exporting.in_torch("It fails with a plain KV cache, as models with recurrent layers do"):
        logits, *past = step(ids, positions, mask, counts)
    if not past or any(own is None or own.ndim != 4 or own.shape[2] != _EXAMPLE_PAST for own in past):
        raise ModelError("Its layers don't all cache a key and a value for each token.")
    one, other = (past[-1][row].narrow(1, row * padding, _EXAMPLE_LENGTH).float() for row in range(2))
    if (one - other).norm() > _ROUNDING * one.norm():
        other_cause = f", or on the padding that {option('max_batch')} needs" if padding else ""
        raise ModelError(f"A token's results depend on the tokens after it{other_cause}.")
    return [logits, *past]


def _examples(length: int, past: int) -> list[torch.Tensor]:
    positions = torch.arange(past, past + length).repeat(_EXAMPLE_BATCH, 1)
    mask, padding = positions.new_ones(_EXAMPLE_BATCH, past + length), torch.zeros(_EXAMPLE_BATCH, dtype=torch.int32)
    return [torch.zeros_like(positions), positions, mask, padding]


def _cache_of(past: Sequence[torch.Tensor]) -> DynamicCache:
    """Every layer keeps all of its keys. A sliding window is then only a mask, which becomes a range of keys."""
    cache = DynamicCache()
    for own in past:
        for axis in (0, 2):
            torch._check(own.shape[axis] == past[0].shape[axis])  # type: ignore[no-untyped-call]
    for keys, values in zip(past[::2], past[1::2], strict=True):
        layer = DynamicLayer()
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
        cache.layers.append(layer)
    return cache
