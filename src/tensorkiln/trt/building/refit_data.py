"""What a refittable engine stores among its extras: its network, weights, build settings and INT8 ranges."""

from __future__ import annotations

import json
from collections.abc import Mapping

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import BuildError, EngineError
from tensorkiln.plan.archive import STRIPPED
from tensorkiln.quantisation.calibration import ranges
from tensorkiln.quantisation.calibration.stores import CacheStore
from tensorkiln.trt.blueprint import Blueprint
from tensorkiln.trt.building.recipe import Recipe, tensorrt_config
from tensorkiln.trt.enums import WeightsRole
from tensorkiln.trt.running.stripping import REFIT_INDEX, weights_member

_MODEL, _CACHE = "refit/network.onnx", "refit/calibration.cache"
_STORED_OPTIONS = {
    **{name: name for name in ("device", "precision", "tf32", "layer_precisions", "shapes", "bounds", "workspace")},
    "beside_codes": "fallback_precision",
    "limits": "magnitudes",
}
"""By its key in the index, the field of `BuildConfig`. Released engines have these keys."""


def pack(blueprint: Blueprint, recipe: Recipe, cache: CacheStore | None) -> dict[str, bytes]:
    options = {key: getattr(recipe.config, name) for key, name in _STORED_OPTIONS.items()}
    index = {
        "recipe": options
        | {"obeys": recipe.config.obeys, "formats": recipe.formats, "shape_outputs": recipe.shape_outputs},
        "weights": [[name, array.dtype.name, array.shape] for name, array in blueprint.weights.items()],
        "roles": [[layer, role.name, name] for (layer, role), name in blueprint.roles.items()],
        "named_weights": dict(blueprint.named_weights),
    } | ({"is_parsed": True} if blueprint.is_parsed else {})
    extras = {REFIT_INDEX: json.dumps(index).encode(), _MODEL: blueprint.model.SerializeToString()}
    if contents := cache and cache.read():
        # The ranges and the promoted layers outlast the weights that they were found with.
        whole = ranges.decode(contents)
        extras[_CACHE] = ranges.encode(ranges.CalibrationCache(whole.ranges, checks=whole.checks))
    return extras | pack_weights(blueprint, blueprint.weights)


def pack_weights(blueprint: Blueprint, some: Mapping[str, Array]) -> dict[str, bytes]:
    return {
        weights_member(number): some[name].tobytes() for number, name in enumerate(blueprint.weights) if name in some
    }


def unpack(extras: Mapping[str, bytes]) -> tuple[Blueprint, Recipe, bytes]:
    try:
        index = json.loads(extras[REFIT_INDEX])
        weights, missing = dict[str, Array](), set[str]()
        for number, (name, dtype, shape) in enumerate(index["weights"]):
            if STRIPPED in extras and weights_member(number) not in extras:
                weights[name] = np.zeros(shape, DType(dtype).numpy)
                missing.add(name)
            else:
                weights[name] = np.frombuffer(extras[weights_member(number)], DType(dtype).numpy).reshape(shape)
        roles = {(layer, WeightsRole[role]): name for layer, role, name in index["roles"]}
        model, is_parsed = onnx.ModelProto.FromString(extras[_MODEL]), index.get("is_parsed", False)
        blueprint = Blueprint(model, weights, roles, index["named_weights"], is_parsed=is_parsed, missing=missing)
        stored = index["recipe"]
        options = {name: stored[key] for key, name in _STORED_OPTIONS.items()}
        config = tensorrt_config(**options, precision_constraints="obey" if stored["obeys"] else "prefer")
        return blueprint, Recipe(config, stored["formats"], stored["shape_outputs"]), extras.get(_CACHE, b"")
    except (LookupError, ValueError, TypeError, DecodeError, BuildError):
        raise EngineError("What the engine keeps for refitting is damaged. Build it again.") from None
