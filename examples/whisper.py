"""Transcribe English speech with Whisper, whose decoder keeps its KV cache as state. It needs the `transformers` extra.

python examples/whisper.py speech.wav

The file is 16-bit PCM at 16 kHz, such as `ffmpeg -i IN -ar 16000 speech.wav` writes. For a decoder that is already in
ONNX, `tensorkiln build decoder.onnx --state 'past*=present*'` does what `state=` does here.
"""

import sys
import wave
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from transformers import DynamicCache, EncoderDecoderCache

import tensorkiln as tk

MODEL = "openai/whisper-tiny"
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
RATE, WINDOW_SECONDS = 16000, 30

Cache = list[torch.Tensor]


class Encoder(torch.nn.Module):
    """From a spectrogram to the keys and values that each of the decoder's layers attends to."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.model

    def forward(self, features: torch.Tensor) -> dict[str, Cache]:
        speech = self.model.encoder(features).last_hidden_state
        attentions = [layer.encoder_attn for layer in self.model.decoder.layers]
        parts = [(project(speech), own.head_dim) for own in attentions for project in (own.k_proj, own.v_proj)]
        return {"speech": [part.unflatten(2, (-1, size)).transpose(1, 2) for part, size in parts]}


class Decoder(torch.nn.Module):
    """From one token to the likeliest next one."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, token: torch.Tensor, speech: Cache, past: Cache) -> dict[str, Any]:
        cache = EncoderDecoderCache(*(DynamicCache(zip(own[::2], own[1::2], strict=True)) for own in (past, speech)))
        # The keys and values of the speech are in the cache, so only the shape of this is looked at.
        encoded = speech[0].transpose(1, 2).flatten(2)
        hidden = self.model.model.decoder(token, encoder_hidden_states=encoded, cache=cache)[0]
        present = [own for layer in cache.self_attention_cache.layers for own in (layer.keys, layer.values)]
        return {"next": self.model.proj_out(hidden).argmax(-1), "present": present}


def build(model: Any, **options: Any) -> tuple[tk.Engine, tk.Engine]:
    config = model.config
    features = torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
    encoder = tk.build(Encoder(model).eval(), example_inputs=features, **options)
    speech = [torch.zeros(own.shape) for own in encoder.outputs]
    _, heads, _, size = speech[0].shape
    decoder = tk.build(
        Decoder(model).eval(),
        example_inputs=(torch.zeros(1, 1, dtype=torch.int64), speech, [own[:, :, :2] for own in speech]),
        shapes={"past*": [(1, heads, length, size) for length in (0, 32, config.max_target_positions - 1)]},
        state={"past*": "present*"},
        **options,
    )
    return encoder, decoder


def transcribe(context: tk.Context, speech: dict[str, Any], prompt: list[int], end: int, most: int) -> Iterator[int]:
    context.reset()
    token = np.zeros((1, 1), np.int64)
    outputs = {"next": np.zeros((1, 1), np.int64)}
    for place in range(most):
        token[...] = prompt[place] if place < len(prompt) else outputs["next"]
        context.run({"token": token, **speech}, outputs)
        if place >= len(prompt) - 1:
            if outputs["next"].item() == end:
                return
            yield outputs["next"].item()


def read_samples(path: str) -> np.ndarray:
    with wave.open(path) as file:
        if (file.getframerate(), file.getsampwidth()) != (RATE, 2):
            sys.exit(f"{path} must be 16-bit PCM at 16 kHz.")
        frames = np.frombuffer(file.readframes(file.getnframes()), np.int16).reshape(-1, file.getnchannels())
    return frames.mean(1, dtype=np.float32) / 32768


def main(path: str) -> None:
    samples = read_samples(path)
    processor = transformers.WhisperProcessor.from_pretrained(MODEL)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL, attn_implementation="eager")
    encoder, decoder = build(model, progress=True)
    context, prompt = decoder.context(), processor.tokenizer.convert_tokens_to_ids(PROMPT)
    end, most = model.config.eos_token_id, model.config.max_target_positions - 1
    for start in range(0, len(samples), RATE * WINDOW_SECONDS):
        window = samples[start : start + RATE * WINDOW_SECONDS]
        speech = encoder.run({"features": processor(window, sampling_rate=RATE, return_tensors="np").input_features})
        tokens = list(transcribe(context, speech, prompt, end, most))
        print(processor.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip())


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
