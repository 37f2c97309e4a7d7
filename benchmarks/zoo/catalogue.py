"""The zoo's entries: each architecture, with how it is exported, built and timed. Listing them needs no torch."""

import dataclasses
import fnmatch
import itertools
import json
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

DRAWN = Path(__file__).with_name("drawn.json")
"""By library and task, the architectures that `draw.py` chose."""
PEERS = ("torch", "cuDNN fused", "frozen", "max-autotune", "torch.compile", "onnxruntime", "fixed")
"""onnxruntime is for the CPU. `fixed` is an engine of ours for one shape, beside a dynamic one."""
TOLERANCES = {"fp16": 1e-2, "int8": 0.15, "fp8": 0.3}
"""By precision, for the relative L2 error against torch in FP32."""
_LARGE_BATCHES = {"classification": 32, "image-classification": 32, "masked-lm": 8, "seq2seq": 8, "ctc": 8}
_OTHER_LARGE_BATCH = 4
_REDUCTIONS = ("group_norm", "instance_norm", "layer_norm", "rms_norm", "softmax", "mean", "argmax")


class ExportError(Exception):
    """Neither of torch's exporters takes the model."""


@dataclass(frozen=True)
class Entry:
    library: str
    architecture: str
    task: str = ""
    batch: int = 1
    half: bool = False
    """Whether it is exported from `.half()`."""
    dynamo: bool = False
    """Which of torch's exporters is tried first."""
    dynamic: bool = False
    opset: int | None = None
    level: int = 0
    precisions: tuple[str, ...] = ("fp16",)
    peers: tuple[str, ...] = ("torch", "frozen")
    profile: tuple[int, int, int] | None = None
    """The min, opt and max batch, where they don't follow from the one that is timed."""
    suffix: str = ""

    def at(self, batch: int) -> "Entry":
        return dataclasses.replace(self, batch=batch, suffix=f":{batch}")

    @property
    def is_standard(self) -> bool:
        """These are exported with a dynamic batch but built for one, and settle their own batch norms."""
        return self.library == "standard"

    @property
    def is_memory_bound(self) -> bool:
        return self.library == "layers" and self.task in _REDUCTIONS

    @property
    def batches(self) -> tuple[int, int, int]:
        """The min, opt and max."""
        if self.profile or self.is_standard or not self.dynamic:
            return self.profile or (self.batch,) * 3
        return 1, self.batch, max(2 * self.batch, 4)

    @property
    def name(self) -> str:
        return f"{self.library}/{self.architecture}{self.suffix}"

    @property
    def form(self) -> str:
        return f"{'half' if self.half else 'FP32'}, {'dynamic' if self.dynamic else 'fixed'}, batch {self.batch}"


@dataclass(frozen=True)
class Settings:
    """What all the entries of a run share. `python -m benchmarks.zoo --help` explains them."""

    scratch: Path
    device: str | None = None
    exports: Path | None = None
    baseline: Path | None = None
    replay: bool = False
    builds_alone: bool = False
    cold: bool = False
    rebuilds: int = 0
    profile: bool = False

    @property
    def lock(self) -> Path:
        return self.scratch / "lock"


def _stress(architecture: str, batch: int = 1, suffix: str = "", **options: bool | int) -> Entry:
    return Entry("stress", architecture + suffix, architecture, batch, **options)


def _sized(library: str, architecture: str, task: str, batch: int) -> Entry:
    """With a dynamic length or image size, against an engine for the one that is timed."""
    return Entry(
        library, architecture, task, batch, half=True, dynamic=True, peers=("torch", "fixed"), profile=(batch,) * 3
    )


def _standard(task: str, batches: Iterable[int], suffix: str = "", **options: object) -> Iterator[Entry]:
    usual = {"dynamic": True, "level": 3, "peers": ("torch", "frozen", "max-autotune", "torch.compile")}
    return map(Entry("standard", task + suffix, task, **usual | options).at, batches)


_QUICK = {"level": 1, "peers": ("torch", "frozen", "torch.compile")}
STANDARD = (
    *_standard("resnet50", (1, 8, 128), precisions=("fp16", "int8"), peers=PEERS[:-2]),
    *_standard("bert", (1, 8, 128), precisions=("fp16", "int8", "fp8")),
    *_standard("vit", (1, 8, 64)),
    *_standard("whisper", (1, 8)),
    *_standard("mobilenet", (1, 8, 128), level=2),
    *_standard("yolov8s", (1, 8, 32), level=2),
    *_standard("unet", (1, 8), **_QUICK),
    *_standard("convnext", (1, 64), **_QUICK),
    *_standard("densenet", (1, 64), **_QUICK),
    *_standard("resnet50", (1, 8, 128), "-range", profile=(1, 8, 128), peers=("fixed",)),
)
"""The networks that inference is usually compared on. Those of many distinct layers are tuned less, to save time."""
FIXED = (
    Entry("diffusers", "unet", "unet", 2, half=True),
    Entry("diffusers", "vae-decoder", "vae_decoder"),
    Entry("diffusers", "sdxl-unet", "sdxl_unet", 2, half=True, dynamo=True),
    Entry("diffusers", "vae-decoder-1024", "vae_decoder_1024"),
    Entry("diffusers", "flux-fp8", "flux", half=True, dynamo=True, precisions=("fp8",)),
    Entry("diffusers", "vae-encoder", "vae_encoder", half=True, dynamo=True, dynamic=True),
    Entry("diffusers", "dit", "dit", 8, dynamo=True),
    Entry("diffusers", "flux", "flux", half=True, dynamo=True),
    _sized("diffusers", "unet-sizes", "unet", 2),
    _sized("diffusers", "vae-decoder-sizes", "vae_decoder", 1),
    _sized("dynamic", "resnext-sizes", "resnext", 32),
    _sized("dynamic", "bert-lengths", "bert_large", 8),
    _sized("dynamic", "llama-lengths", "llama_prefill", 1),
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
    _stress("softmax", 8, "-half", half=True),
    _stress("cumsum", 8),
    _stress("cumsum", 8, "-half", half=True),
    _stress("scatter_add"),
    _stress("scatter_add", 1, "-half", half=True),
    _stress("grid_sample", 8),
)
"""Diffusion models, and work that is known to strain a compiler. A `task` names the function that makes each."""


def _layers() -> Iterator[Entry]:
    """Attention over 16,384 tokens in all, and norms and reductions of 64 MiB, which a GPU's L2 can't hold."""
    for mask, depth, tokens in itertools.product(("full", "causal"), (64, 128), (512, 2048, 4096, 16_384)):
        yield Entry("layers", f"attention-{mask}-{depth}-{tokens}", "attention", 16_384 // tokens, half=True)
    for kind, rows, layout in itertools.product(_REDUCTIONS, ("long", "short"), ("inner", "outer")):
        yield Entry("layers", f"{kind}-{rows}-{layout}", kind, 4, half=True)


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
    return [*STANDARD, *FIXED, *_layers(), *_drawn()]


def select(pattern: str) -> list[Entry]:
    """For a glob, perhaps with batches, as in "timm/*" or "standard/bert:1,8". Raises ValueError if nothing fits."""
    glob, _, listed = pattern.partition(":")
    found = [own for own in entries() if fnmatch.fnmatch(own.name.partition(":")[0], glob)]
    if not found:
        raise ValueError(f"No entry matches {glob!r}. --list prints their names.")
    if not listed:
        return found
    if not all(batch.isdecimal() and int(batch) for batch in listed.split(",")):
        raise ValueError(f"Batches are positive numbers, as in {glob}:1,8, not {listed!r}.")
    return list(dict.fromkeys(own.at(int(batch)) for own in found for batch in listed.split(",")))
