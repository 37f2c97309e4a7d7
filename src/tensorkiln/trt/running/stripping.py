"""Engines without their weights, which a refit puts back."""

from __future__ import annotations

import dataclasses
import json
import math

from tensorkiln.errors import EngineError
from tensorkiln.plan.archive import STRIPPED
from tensorkiln.plan.schema import Bundle
from tensorkiln.trt.enums import SerializationFlag, mask_of
from tensorkiln.trt.error_policy import expect

REFIT_INDEX = "refit/index.json"
_RECIPES = "recipes/"
"""They hold copies of small weights, and the first refit writes them again."""
_SHAPE_TYPES, _MOST_SIZES = ("int32", "int64", "bool"), 64
"""What a shape tensor can hold. A program takes such constants for part of the network, and does not refit them."""


def weights_member(number: int) -> str:
    return f"refit/{number}.bin"


def stripped(bundle: Bundle) -> Bundle:
    """Of the network's weights, it keeps only shapes, and those that a refitter has no name or role for."""
    if REFIT_INDEX not in bundle.extras:
        raise EngineError("Only a refittable engine can go without its weights. Build it with BuilderFlag.REFIT.")
    index = json.loads(bundle.extras[REFIT_INDEX])
    names = {name for own in index["named_weights"].values() for name in own}
    # A parsed model's weights are given back by name, and what has only a role there is a constant of the parser's.
    names |= {name for *_, name in index["roles"] if not index.get("is_parsed")}
    small = {name: dtype for name, dtype, shape in index["weights"] if math.prod(shape) <= _MOST_SIZES}
    names -= {name for name, dtype in small.items() if dtype in _SHAPE_TYPES}
    dropped = {weights_member(number) for number, (name, *_) in enumerate(index["weights"]) if name in names}
    kept = {name: own for name, own in bundle.extras.items() if name not in dropped and not name.startswith(_RECIPES)}
    return dataclasses.replace(
        bundle, weights=bundle.weights[:0], extras=kept | {STRIPPED: b"%d" % bundle.weights.size}
    )


class ISerializationConfig:
    def __init__(self, flags: int) -> None:
        self.flags = flags

    def set_flag(self, flag: SerializationFlag) -> bool:
        self.flags |= mask_of([expect(flag, SerializationFlag, "A flag")])
        return True

    def clear_flag(self, flag: SerializationFlag) -> bool:
        self.flags &= ~mask_of([expect(flag, SerializationFlag, "A flag")])
        return True

    def get_flag(self, flag: SerializationFlag) -> bool:
        return bool(self.flags & mask_of([expect(flag, SerializationFlag, "A flag")]))
