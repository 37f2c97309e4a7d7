"""The zoo's entries: each architecture, with how it is exported and built. Listing them needs no torch."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

DRAWN = Path(__file__).with_name("drawn.json")
"""By library and task, the architectures that `draw.py` chose."""
_LARGE_BATCHES = {"classification": 32, "image-classification": 32, "masked-lm": 8, "seq2seq": 8, "ctc": 8}
_OTHER_LARGE_BATCH = 4


class ExportError(Exception):
    """Neither of torch's exporters takes the model."""


@dataclass(frozen=True)
class Entry:
    library: str
    architecture: str
    task: str = ""
    batch: int = 1
    half: bool = False
    """Whether it is exported from `.half()`. Every engine is built in FP16."""
    dynamo: bool = False
    """Which of torch's exporters is tried first."""
    dynamic: bool = False
    opset: int | None = None

    @property
    def name(self) -> str:
        return f"{self.library}/{self.architecture}"

    @property
    def form(self) -> str:
        return f"{'half' if self.half else 'FP32'}, {'dynamic' if self.dynamic else 'fixed'}, batch {self.batch}"


def _stress(architecture: str, batch: int = 1, suffix: str = "", **options: bool | int) -> Entry:
    return Entry("stress", architecture + suffix, architecture, batch, **options)


FIXED = (
    Entry("diffusers", "unet", "unet", 2, half=True),
    Entry("diffusers", "vae-decoder", "vae_decoder"),
    Entry("diffusers", "vae-encoder", "vae_encoder", half=True, dynamo=True, dynamic=True),
    Entry("diffusers", "dit", "dit", 8, dynamo=True),
    Entry("diffusers", "flux", "flux", half=True, dynamo=True),
    _stress("vocoder"),
    _stress("upscaler"),
    _stress("sam"),
    _stress("mean", 4),
    _stress("bert_large", 8),
    _stress("bert_large", 8, "-half", half=True),
    _stress("layer_norm", 8),
    _stress("layer_norm", 8, "-half", half=True),
    _stress("group_norm", 2),
    _stress("group_norm", 2, "-half", half=True),
    _stress("instance_norm_3d"),
    _stress("causal_attention", half=True),
    _stress("causal_attention", 1, "-opset23", half=True, dynamo=True, opset=23),
    _stress("attention", half=True),
    _stress("llama_prefill", half=True),
    _stress("llama_decode", half=True),
    _stress("llama_decode", 16, "-batched", half=True),
    _stress("resnext", 32),
    _stress("r3d", 4),
    _stress("t5_encoder", 8),
    _stress("few_rows", 32, half=True),
    _stress("lstm", 16),
    _stress("large_depthwise", 32),
    _stress("sort", 8),
    _stress("softmax", 8),
    _stress("cumsum", 8),
    _stress("scatter_add"),
    _stress("grid_sample", 8),
)
"""Diffusion models, and work that is known to strain a compiler. A `task` names the function that makes each."""


def _drawn() -> Iterator[Entry]:
    """The sixteen forms are dealt out in a shuffled order, so each gets an even share of every library."""
    forms = random.Random(0).sample(range(16), 16)
    libraries = json.loads(DRAWN.read_text()).items()
    drawn = [(library, name, task) for library, tasks in libraries for task, names in tasks.items() for name in names]
    for place, (library, architecture, task) in enumerate(drawn):
        is_large, half, dynamo, dynamic = (bool(forms[place % 16] >> bit & 1) for bit in range(4))
        batch = _LARGE_BATCHES.get(task, _OTHER_LARGE_BATCH) if is_large else 1
        yield Entry(library, architecture, task, batch, half, dynamo, dynamic)


def entries() -> list[Entry]:
    return [*FIXED, *_drawn()]
