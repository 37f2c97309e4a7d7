"""What the translation of one Caffe layer works with: its blobs, its weights and the network."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.ir.ops.core import normalise_axis
from tensorkiln.trt.network import ILayer, INetworkDefinition, ITensor, layers


@dataclass(frozen=True)
class Blob:
    """As in TensorRT, its tensor may lack the batch, and may end in 1s: an inner product's is (maps, 1, 1)."""

    tensor: ITensor
    rank: int
    """In Caffe, which negative axes count from."""
    start: int
    """The tensor's axis for Caffe's axis 0. It is -1 for an implicit batch, and one more for an image's regions."""

    @property
    def shape(self) -> tuple[int, ...]:
        """By Caffe's axes, with the 1s."""
        return (1, *self.tensor.shape)[self.start + 1 :]

    def axis(self, given: int) -> int:
        """Caffe's, counted from the front."""
        return normalise_axis(given, self.rank if given < 0 else len(self.shape))

    def tensor_axis(self, given: int) -> int:
        """For a layer that works along it."""
        if (axis := self.axis(given) + self.start) < 0:
            raise ModelError("it works across the batch, so it needs a network with the EXPLICIT_BATCH flag")
        return axis


@dataclass
class Site:
    network: INetworkDefinition
    name: str
    bottoms: Sequence[Blob] = ()
    top_count: int = 1
    stored: list[Array] | None = None
    """The weights that are yet to be taken, or None to make them up."""
    weights_type: type[np.floating[Any]] = np.float32
    """Of convolutions and inner products."""
    batch: int = 1
    """The one that the prototxt declares."""
    added: list[ILayer] = field(default_factory=list)

    def take(self, *shape: int, fan_in: int = 0) -> Array:
        """The next of its weights. Those made up are about 1, or with `fan_in` keep the data's magnitude."""
        count = math.prod(shape)
        if self.stored is None:
            spread = np.random.default_rng(zlib.crc32(self.name.encode())).random(count, np.float32) * 2 - 1
            return spread * math.sqrt(3 / fan_in) if fan_in else 1 + spread / 10
        if not self.stored:
            raise ModelError("the caffemodel lacks its weights. Give the one that was trained with these layer names")
        if (weights := self.stored.pop(0)).size != count:
            raise ModelError(
                f"it needs weights of shape {list(shape)}, but the caffemodel's are {weights.size} numbers"
            )
        return weights

    def add(self, kind: type[ILayer], *inputs: Blob, rank: int | None = None, **attributes: Any) -> Blob:
        """The output of a new layer. Its rank in Caffe is by default the first input's."""
        layer = self.network._add(kind, [blob.tensor for blob in inputs], **attributes)
        first = (inputs or self.bottoms)[0]
        return Blob(self.outputs(layer)[0], first.rank if rank is None else rank, first.start)

    def outputs(self, layer: ILayer) -> list[ITensor]:
        """Of a layer that has just been added."""
        self.added.append(layer)
        if problem := layer._problem():
            raise ModelError(str(problem.__cause__ or problem))
        return list(filter(None, map(layer.get_output, range(layer.num_outputs))))

    def constant(self, like: Blob, axis: int, shape: Sequence[int], numbers: Array) -> Blob:
        """That broadcasts against `like`, with its first dimension at Caffe's `axis`."""
        before = like.tensor_axis(axis) if shape else 0
        sizes = (*[1] * before, *shape, *[1] * (len(like.tensor.shape) - before - len(shape)))
        return self.add(layers.IConstantLayer, shape=sizes, weights=numbers.astype(np.float32).ravel())

    def reshape(self, blob: Blob, kept: int, sizes: Sequence[int], rank: int) -> Blob:
        """Keep Caffe's first `kept` axes, and replace the others."""
        if kept + blob.start < 0:
            raise ModelError("it changes the batch, so it needs a network with the EXPLICIT_BATCH flag")
        return self.add(layers.IShuffleLayer, blob, rank=rank, reshape_dims=(*[0] * (kept + blob.start), *sizes))

    def padded(self, blob: Blob, length: int) -> Blob:
        """With 1s added, up to that many of Caffe's axes."""
        own = len(blob.shape)
        return blob if own >= length else self.reshape(blob, own, [1] * (length - own), blob.rank)

    def alike(self, blobs: Sequence[Blob]) -> list[Blob]:
        return [self.padded(blob, max(len(other.shape) for other in blobs)) for blob in blobs]


Translator: TypeAlias = Callable[..., Blob | Sequence[Blob]]


@dataclass(frozen=True)
class Rule:
    translate: Translator
    """It gets the site, each message of `parameters`, and the bottoms."""
    parameters: Sequence[str]


RULES: dict[str, Rule] = {}


def translates(types: str, *parameters: str) -> Callable[[Translator], Translator]:
    """`types` has the names in both of Caffe's formats, where the older has the layer."""

    def register(function: Translator) -> Translator:
        RULES.update(dict.fromkeys(types.split(), Rule(function, parameters)))
        return function

    return register
