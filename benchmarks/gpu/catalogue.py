"""What is measured, and what is aimed for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

PEERS = ("torch", "cuDNN fused", "frozen", "max-autotune", "torch.compile")
LATER_PEERS = PEERS[-2:]
"""A case is timed without these first, and again with each once every other case has got as far."""
TOLERANCES = {"fp16": 1e-2, "int8": 0.15, "fp8": 0.3}
"""For the relative L2 error against torch in FP32."""
TARGET_IMAGES_A_SECOND, PUBLISHED_IMAGES_A_SECOND = 75_000, 91_826
TARGET_HOST_US = 15


@dataclass(frozen=True)
class Part:
    title: str
    batches: tuple[int, ...] = ()
    """Each is a case of its own."""
    targets: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """For a model: by precision, the ratio to the fastest peer that is aimed for at each batch."""
    peers: tuple[str, ...] = ("torch", "frozen", "max-autotune", "torch.compile")
    level: int | None = None
    """Of optimisation. Models of many distinct layers have less than the default, to keep the whole run short."""


_QUICK = ("torch", "frozen", "torch.compile")
MODELS = {
    "resnet50": Part("ResNet-50", (1, 8, 128), {"fp16": (1.7, 1.5, 1.35), "int8": (2.2, 2.1, 2.3)}, PEERS),
    "bert": Part("BERT-base", (1, 8, 128), {"fp16": (1.4, 1.3, 1.25), "int8": (1.5, 1.5, 1.7), "fp8": (1.5, 1.5, 1.7)}),
    "vit": Part("ViT-B/16", (1, 8, 64), {"fp16": (1.4, 1.25, 1.2)}),
    "mobilenet": Part("MobileNetV2", (1, 8, 128), {"fp16": (1.8, 1.6, 1.4)}, level=2),
    "yolov8s": Part("YOLOv8s", (1, 8, 32), {"fp16": (1.6, 1.4, 1.25)}, level=2),
    "unet": Part("U-Net", (1, 8), {"fp16": (1, 1)}, _QUICK, level=1),
    "convnext": Part("ConvNeXt-T", (1, 64), {"fp16": (1, 1)}, _QUICK, level=1),
    "densenet": Part("DenseNet-121", (1, 64), {"fp16": (1, 1)}, _QUICK, level=1),
}
PARTS = {
    "build": Part("ResNet-50's cold builds", (8,)),
    **MODELS,
    "lengths": Part("BERT-base over random batches and lengths"),
    "range": Part("One ResNet-50 engine for batch 1:8:128, against fixed ones"),
    "calls": Part("A call's host time, and its whole time with NumPy arrays"),
}
"""In the order that they start. The last reuse the kernels and timings of the first."""


@dataclass(frozen=True)
class Case:
    part: str
    batch: int | None = None

    def __str__(self) -> str:
        return self.part if self.batch is None else f"{self.part}:{self.batch}"


@dataclass(frozen=True)
class Settings:
    peers: Sequence[str] | None = None
    precisions: Sequence[str] = tuple(TOLERANCES)
    level: int | None = None
    profile: bool = False
    workers: int | None = None
    """The most compiler processes for one case, where several cases share the machine."""
    niceness: int = 19
    """Of those processes."""

    def peers_of(self, part: str) -> list[str]:
        if self.peers is None:
            return list(PARTS[part].peers)
        return [name for name in PEERS if name in self.peers and (name != "cuDNN fused" or name in PARTS[part].peers)]

    def precisions_of(self, part: str) -> list[str]:
        return [precision for precision in PARTS[part].targets if precision in self.precisions]


def cases_of(text: str) -> list[Case]:
    """For "bert" or "bert:1,8". Raises ValueError for anything else."""
    name, _, listed = text.partition(":")
    if name not in PARTS:
        raise ValueError(f"There is no part {name!r}. The parts: {', '.join(PARTS)}.")
    if not listed:
        return [Case(name, batch) for batch in PARTS[name].batches] or [Case(name)]
    if not PARTS[name].batches:
        raise ValueError(f"The part {name!r} takes no batch.")
    if not all(batch.isdecimal() and int(batch) for batch in listed.split(",")):
        raise ValueError(f"Batches are positive numbers, as in {name}:1,8, not {listed!r}.")
    return [Case(name, int(batch)) for batch in listed.split(",")]
