"""Work that strains a compiler: interleaves, long sums, half-precision norms, long attention and few rows."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional

from .hub import TEXT_LENGTHS, padded_text, words
from .model import Flat, Inputs, Model, Varying, first_output, image_sizes, noise

_VOCABULARY = 128_256


def _layers(inputs: Inputs, *layers: nn.Module) -> Model:
    return Model(Flat(nn.Sequential(*layers)), inputs)


def _function(inputs: Inputs, function: Callable[..., Any]) -> Model:
    return Model(Flat(nn.Identity(), lambda _, *tensors: function(*tensors)), inputs)


def _first_output(network: nn.Module, inputs: Inputs) -> Model:
    return Model(first_output(network), inputs)


def vocoder() -> Model:
    last = nn.Conv1d(128, 128, 11, padding=25, dilation=5)
    return _layers(noise(256, 4096), nn.ConvTranspose1d(256, 128, 16, 8, 4), nn.LeakyReLU(), last)


def upscaler() -> Model:
    return _layers(noise(64, 540, 960), nn.Conv2d(64, 48, 3, padding=1), nn.PixelShuffle(4))


def sam() -> Model:
    config = transformers.SamVisionConfig(initializer_range=0.02)
    return _first_output(transformers.SamVisionModel(config), noise(3, 1024, 1024))


def mean() -> Model:
    return _function(noise(3, 1080, 1920), lambda x: x.square().mean())


def bert_large() -> Model:
    config = transformers.BertConfig(
        hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096
    )
    module = first_output(transformers.BertModel(config, add_pooling_layer=False))
    return Model(module, lambda batch: padded_text(batch, 384), TEXT_LENGTHS)


def layer_norm() -> Model:
    return _layers(noise(384, 1024), nn.LayerNorm(1024))


def group_norm() -> Model:
    first, last = (nn.Conv2d(320, 320, 3, padding=1) for _ in range(2))
    return _layers(noise(320, 64, 64), first, nn.GroupNorm(32, 320), nn.SiLU(), last)


def instance_norm_3d() -> Model:
    first, last = nn.Conv3d(32, 32, 3, padding=1), nn.ConvTranspose3d(32, 16, 2, 2)
    return _layers(noise(32, 96, 96, 96), first, nn.InstanceNorm3d(32, affine=True), nn.ReLU(), last)


def _heads(count: int) -> Inputs:
    return lambda batch: {name: torch.randn(batch, count, 4096, 128) for name in ("queries", "keys", "values")}


def causal_attention() -> Model:
    return _function(_heads(32), lambda *heads: functional.scaled_dot_product_attention(*heads, is_causal=True))


def attention() -> Model:
    return _function(_heads(24), functional.scaled_dot_product_attention)


def _llama() -> nn.Module:
    """The sizes of Llama 3.2 1B."""
    config = transformers.LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def llama_prefill() -> Model:
    module = Flat(_llama(), lambda own, tokens: own(tokens, use_cache=False, logits_to_keep=1).logits)
    return Model(
        module, lambda batch: {"input_ids": words(batch, 2048)}, {"input_ids": {1: Varying("tokens", 16, 4096)}}
    )


def llama_decode() -> Model:
    def call(network: nn.Module, token: torch.Tensor, *past: torch.Tensor) -> list[object]:
        cache = transformers.DynamicCache(config=network.config)
        for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        return [network(token, past_key_values=cache).logits, [(own.keys, own.values) for own in cache.layers]]

    def inputs(batch: int) -> dict[str, torch.Tensor]:
        return {"token": words(batch, 1)} | {f"past{place}": torch.randn(batch, 8, 1024, 64) for place in range(32)}

    return Model(Flat(_llama(), call), inputs)


def resnext() -> Model:
    import torchvision

    return Model(Flat(nn.Sequential(torchvision.models.resnext50_32x4d())), noise(3, 224, 224), image_sizes(128, 448))


def r3d() -> Model:
    import torchvision

    return _layers(noise(3, 16, 112, 112), torchvision.models.video.r3d_18())


def t5_encoder() -> Model:
    config = transformers.T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12)
    return _first_output(transformers.T5EncoderModel(config), lambda batch: padded_text(batch, 512))


def few_rows() -> Model:
    return _layers(noise(8192), nn.Linear(8192, 8192))


def lstm() -> Model:
    return _first_output(nn.LSTM(512, 512, 2, batch_first=True, bidirectional=True), noise(200, 512))


def large_depthwise() -> Model:
    return _layers(noise(128, 56, 56), nn.Conv2d(128, 128, 31, padding=15, groups=128))


def sort() -> Model:
    return _function(noise(_VOCABULARY), lambda x: x.sort(descending=True).values)


def softmax() -> Model:
    return _function(noise(_VOCABULARY), lambda x: x.softmax(-1))


def cumsum() -> Model:
    return _function(noise(_VOCABULARY), lambda x: x.cumsum(-1))


def scatter_add() -> Model:
    return _function(
        lambda _: {"x": torch.randn(1_000_000, 64), "rows": torch.randint(0, 50_000, (1_000_000,))},
        lambda x, rows: x.new_zeros(50_000, 64).scatter_add(0, rows[:, None].expand_as(x), x),
    )


def grid_sample() -> Model:
    return _function(
        lambda batch: noise(32, 100, 134)(batch) | {"grid": torch.rand(batch, 16_000, 4, 2) * 2 - 1},
        lambda x, grid: functional.grid_sample(x, grid, align_corners=False),
    )
