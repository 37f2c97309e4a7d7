"""Exporting a causal language model from transformers, with a KV cache that grows by Concat."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from tensorkiln.errors import ModelError
from tensorkiln.frontends.language.decoder import ATTENTION_MASK, PAST, POSITION_IDS, PRESENT, Decoder, token_list
from tensorkiln.frontends.torch import exporting
from tensorkiln.generation.interface import INPUT_IDS, LOGITS
from tensorkiln.network.network import Network

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_EXAMPLE_BATCH, _EXAMPLE_LENGTH, _EXAMPLE_PAST = 2, 3, 7
_WAY_OUT = "Export it to ONNX yourself, and build that with its cache as state."


def load_model(source: str, precision: str) -> Any:
    """Straight into the type that the engine computes in, so that the weights are not copied again."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=_DTYPES.get(precision, torch.float32), trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"{source!r} is not a causal language model: it has no weights for {missing[0]!r}.")
    return model


def export_decoder(model: Any, precision: str, context: int) -> Decoder:
    """The model is left as it was. Weights that have the right type are shared with it."""
    name = type(model).__name__
    try:
        with _cheap_masks():
            network, vocabulary_size = _export(_for_export(model, _DTYPES.get(precision, torch.float32)))
    except ModelError as error:
        raise ModelError(f"{name} can't be exported. {error}") from error
    return Decoder(network, vocabulary_size, token_list(model.generation_config.eos_token_id), context)


def _for_export(model: Any, dtype: torch.dtype) -> Any:
    weights = {id(own): torch.nn.Parameter(own.to("cpu", dtype), requires_grad=False) for own in model.parameters()}
    model = copy.deepcopy(model, weights).cpu().eval()
    model.config._attn_implementation = "eager"  # The only one with soft caps and sinks. The passes fuse it again.
    return model


def _export(model: Any) -> tuple[Network, int]:
    parameters = inspect.signature(model.forward).parameters
    cache_keyword = "cache" if "cache" in parameters else "past_key_values"

    def step(ids: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor, *past: torch.Tensor) -> list[torch.Tensor]:
        cache = _cache_of(past)
        arguments = {INPUT_IDS: ids, ATTENTION_MASK: mask, cache_keyword: cache, "use_cache": True}
        arguments |= {key: own for key, own in ((POSITION_IDS, positions), ("logits_to_keep", 1)) if key in parameters}
        # Some rotary embeddings write to their buffers before they read them.
        buffers = {name: own.clone() for name, own in model.named_buffers()}
        logits = torch.func.functional_call(model, buffers, kwargs=arguments).logits[:, -1:]
        return [logits, *(own for layer in cache.layers for own in (layer.keys, layer.values))]

    with exporting.in_torch("It does not run with a plain KV cache", _WAY_OUT):
        logits, *past = step(*_examples(_EXAMPLE_PAST, 0))
    if not past or any(own is None or own.ndim != 4 or own.shape[2] != _EXAMPLE_PAST for own in past):
        raise ModelError(f"Its layers don't all keep a key and a value for each token. {_WAY_OUT}")
    caches = [f"{place // 2}.{('key', 'value')[place % 2]}" for place in range(len(past))]
    axes = dict.fromkeys((INPUT_IDS, POSITION_IDS, ATTENTION_MASK), (0, 1)) | {PAST + own: (0, 2) for own in caches}
    examples = [*_examples(_EXAMPLE_LENGTH, _EXAMPLE_PAST), *past]
    program = exporting.trace(model, step, examples, list(axes.values()))
    return exporting.network_of(program, axes, [LOGITS, *(PRESENT + own for own in caches)]), logits.shape[-1]


def _examples(length: int, past: int) -> list[torch.Tensor]:
    positions = torch.arange(past, past + length).repeat(_EXAMPLE_BATCH, 1)
    return [torch.zeros_like(positions), positions, positions.new_ones(_EXAMPLE_BATCH, past + length)]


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


@contextlib.contextmanager
def _cheap_masks() -> Iterator[None]:
    ALL_MASK_ATTENTION_FUNCTIONS["eager"] = _mask
    try:
        yield
    finally:
        del ALL_MASK_ATTENTION_FUNCTIONS["eager"]


def _mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int,
    mask_function: Callable[..., torch.Tensor],
    attention_mask: torch.Tensor,
    dtype: torch.dtype,
    **_: Any,
) -> torch.Tensor:
    """What positions hide gets minus infinity, so kernels skip it with no look at the data.

    Padding gets a finite number, as a padded query sees nothing else and must not become NaN.
    """
    rows, head = torch.arange(batch_size).view(-1, 1, 1, 1), torch.zeros((), dtype=torch.int64)
    queries, keys = torch.arange(q_length).view(1, 1, -1, 1) + q_offset, torch.arange(kv_length).view(1, 1, 1, -1)
    padding = torch.where(attention_mask[:, None, None, :], torch.zeros((), dtype=dtype), torch.finfo(dtype).min / 2)
    return torch.where(mask_function(rows, head, queries, keys), padding, -torch.inf)
