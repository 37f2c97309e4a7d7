"""Checking that a reference can run the model, before a build that may take minutes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tensorkiln.config import BuildConfig
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError, ModelError
from tensorkiln.ir import sizes
from tensorkiln.network.bounds import Bound, parse_bounds
from tensorkiln.network.missing_bounds import lower_profiles
from tensorkiln.network.network import Network
from tensorkiln.network.profile import input_shapes
from tensorkiln.ports.frames import frame_profiles
from tensorkiln.verification.reference import Reference


def try_reference(
    reference: Reference, network: Network, config: BuildConfig, inputs: Mapping[str, Array] | None
) -> None:
    """Without inputs for the model itself, it gets random ones of the opt shape. Raises ModelError if it fails."""
    (profile, *_), _ = frame_profiles(network, config)
    shapes, bounds = input_shapes(network, profile), parse_bounds(network, config.bounds or {})
    if inputs is None or config.has_frames or config.port_types or config.state:
        inputs = _random_inputs(network, shapes, bounds)
    for entry in network.inputs:
        if (name := entry.tensor.name) not in inputs:
            raise InputError(f"The model also needs the input {name!r}. Add an array of that name.")
        if (given := inputs[name].dtype.name) != entry.dtype.value:
            raise InputError(f"Input {name!r} is {given}, but the model takes {entry.dtype}. Convert it with astype.")
    try:
        reference.run(inputs)
    except ModelError:
        lower_profiles(network, [shapes], bounds)  # If the model itself is at fault, this names the layer.
        raise


def _random_inputs(
    network: Network, shapes: Mapping[str, sizes.Shape], bounds: Mapping[str, Bound]
) -> dict[str, Array]:
    """Like those that the engine will get."""
    generator, inputs = np.random.default_rng(0), {}
    for entry in network.inputs:
        name = entry.tensor.name
        shape = tuple(map(sizes.typical, shapes[name]))
        numbers = (
            generator.standard_normal(shape, np.float32) if entry.dtype.is_float else generator.integers(0, 2, shape)
        )
        inputs[name] = np.asarray(
            np.resize(bounds[name].typical, shape) if name in bounds else numbers, entry.dtype.numpy
        )
    return inputs
