"""Refitting: writing new weights over an engine's, on the host and on its device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln.constants import recipes, refitting
from tensorkiln.constants.nodes import Node
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InputError
from tensorkiln.plan.multi_target import moved_weights
from tensorkiln.plan.schema import Bundle
from tensorkiln.runtime.loaded import LoadedEngine
from tensorkiln.runtime.tensors import host_array, view_of


def recipes_of(bundle: Bundle) -> recipes.Recipes:
    """An engine of an earlier release has none."""
    return recipes.decode(bundle.extras) if recipes.INDEX in bundle.extras else recipes.Recipes({}, {}, {}, {}, {})


def refit(
    bundle: Bundle, loaded: LoadedEngine | None, weights: Mapping[str, Any], spare: Mapping[str, Array]
) -> dict[str, bytes]:
    """Changes the blob in place, once all that is to be written is known, and returns the extras that go with it.

    `spare` has weights as they are now.
    """
    if not isinstance(weights, Mapping):
        raise InputError(f"refit takes a dict of weights by name, not a {type(weights).__name__}.")
    old = recipes_of(bundle)
    if weights and not old.weights:
        raise refitting.RebuildNeededError(
            "The engine has no named weights, or is from a release that did not keep them. Build it again."
        )
    new = refitting.checked(old, {name: _on_host(name, tensor) for name, tensor in weights.items()})
    others: dict[Node, Array] = {old.weights[name]: array for name, array in spare.items() if name in old.weights}
    regions, updated = refitting.refitted(old, new, bundle.weights, others)
    extras = recipes.encode(updated)
    strips = [
        (offset, start, strip)
        for offset, own in regions.items()
        for start, strip in zip(np.cumsum([0, *map(len, own)]).tolist(), own, strict=False)
    ]
    if loaded is not None and loaded.device.gpu is not None:
        device, programs = loaded.device, bundle.plan.programs_for(loaded.programs[0].target)
        places = moved_weights(programs, loaded.programs)
        with device.active():
            device.synchronize_all()
            for offset, start, strip in strips:
                if offset in places:
                    device.write(loaded.weights.address + places[offset] + start, view_of(strip, "", None), 0)
            device.synchronize_all()
    for offset, start, strip in strips:
        bundle.weights[offset + start : offset + start + strip.size] = strip
    return extras


def _on_host(name: str, tensor: Any) -> Array:
    if isinstance(tensor, np.ndarray | np.generic):
        return np.asarray(tensor)
    view = view_of(tensor, f"The weight {name!r}", None)
    if view.gpu is not None:
        raise InputError(f"The weight {name!r} is on a GPU, but it is packed on the host. Copy it there first.")
    try:
        return host_array(view).view(DType(view.type_name).numpy)
    except ValueError:
        raise InputError(f"The weight {name!r} is of {view.type_name}, which no engine has. Convert it.") from None
