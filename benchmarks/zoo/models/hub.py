"""Models from transformers, each in its default configuration."""

from typing import Any

import torch
import transformers
from torch import nn

from .model import Flat, Inputs, Model, Varying

_CLASSES = {
    "masked-lm": "AutoModelForMaskedLM",
    "causal-lm": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "image-classification": "AutoModelForImageClassification",
    "semantic-segmentation": "AutoModelForSemanticSegmentation",
    "object-detection": "AutoModelForObjectDetection",
    "depth": "AutoModelForDepthEstimation",
    "ctc": "AutoModelForCTC",
    "audio-classification": "AutoModelForAudioClassification",
    "speech-seq2seq": "AutoModelForSpeechSeq2Seq",
}
_SIDES = {"image-classification": 224, "semantic-segmentation": 512, "object-detection": 640, "depth": 384}
_OUTPUTS = ("logits", "pred_boxes", "predicted_depth")
_TOKENS, _DECODED_TOKENS, _SAMPLES_A_SECOND = 384, 64, 16_000
_MOST_WHOLE_PARAMETERS, _FEW_LAYERS = 400e6, 2
"""A larger model keeps only its first layers, which the others repeat."""
TEXT_LENGTHS = {name: {1: Varying("tokens", 8, 512)} for name in ("input_ids", "attention_mask")}


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def architectures(task: str) -> list[str]:
    return list(getattr(transformers, _CLASSES[task])._model_mapping._model_mapping)


def make(architecture: str, task: str) -> Model:
    kind, config = getattr(transformers, _CLASSES[task]), transformers.AutoConfig.for_model(architecture)
    config.use_cache = False
    if task == "image-classification":
        config.num_labels = 1000
    with torch.device("meta"):
        if parameter_count(kind.from_config(config)) > _MOST_WHOLE_PARAMETERS:
            config.num_hidden_layers = _FEW_LAYERS
    network = kind.from_config(config).float()
    inputs, axes = _inputs(config, task, network.main_input_name)
    names = list(inputs(1))

    def call(own: nn.Module, *tensors: torch.Tensor) -> list[torch.Tensor]:
        result = own(**dict(zip(names, tensors, strict=True)))
        return [result[name] for name in _OUTPUTS if name in result]

    return Model(Flat(network, call), inputs, axes)


def words(batch: int, length: int, vocabulary: int = 1000) -> torch.Tensor:
    return torch.randint(5, min(vocabulary, 1000), (batch, length))


def padded_text(batch: int, length: int, vocabulary: int = 1000) -> dict[str, torch.Tensor]:
    """Each row after the first ends in more padding."""
    lengths = length - torch.arange(batch) * length // (2 * batch)
    return {
        "input_ids": words(batch, length, vocabulary),
        "attention_mask": (torch.arange(length) < lengths[:, None]).long(),
    }


def _inputs(config: Any, task: str, main: str) -> tuple[Inputs, dict[str, dict[int, Varying]]]:
    def inputs(batch: int) -> dict[str, torch.Tensor]:
        if task in _SIDES:
            side = getattr(config, "image_size", None) or _SIDES[task]
            return {main: torch.randn(batch, 3, *([side] * 2 if isinstance(side, int) else side))}
        if main == "input_ids":
            given = padded_text(batch, _TOKENS, config.vocab_size)
        elif main == "input_values":
            given = {main: torch.randn(batch, 10 * _SAMPLES_A_SECOND)}
        else:
            given = {main: torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)}
        return given | ({"decoder_input_ids": words(batch, _DECODED_TOKENS)} if task.endswith("seq2seq") else {})

    return inputs, TEXT_LENGTHS | {"input_values": {1: Varying("samples", _SAMPLES_A_SECOND, 30 * _SAMPLES_A_SECOND)}}
