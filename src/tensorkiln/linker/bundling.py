"""Joining the targets' bundles into the engine's, with the recipes that a refit follows."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from tensorkiln.constants import recipes
from tensorkiln.constants.nodes import Weight
from tensorkiln.constants.recipes import Recipe
from tensorkiln.plan.multi_target import joined, moved_weights
from tensorkiln.plan.schema import Bundle


def refittable(
    parts: Sequence[Bundle],
    regions: Sequence[Mapping[int, Recipe]],
    weights: Sequence[Weight],
    aliases: Mapping[str, str | None],
) -> Bundle:
    """`regions` has each part's recipes, by offset."""
    bundle, found = joined(parts, regions), dict[int, Recipe]()
    for part, own in zip(parts, regions, strict=True):
        places = moved_weights(part.plan.programs, bundle.plan.programs_for(part.plan.targets[0]))
        found |= {places[offset]: recipe for offset, recipe in own.items()}
    return dataclasses.replace(bundle, extras=recipes.encode(recipes.gathered(weights, aliases, found)))
