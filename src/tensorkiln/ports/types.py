"""Inputs and outputs of other types than the model's, with casts that fuse into their neighbours."""

from __future__ import annotations

import dataclasses
import fnmatch
from collections.abc import Collection, Iterable, Mapping

from tensorkiln.config import IO_TYPES
from tensorkiln.dtypes import DType
from tensorkiln.errors import BuildError
from tensorkiln.interfaces import option
from tensorkiln.ir import primitives
from tensorkiln.ir.graph import ModelGraph, Value
from tensorkiln.ir.ops import arithmetic, core


def port_types(graph: ModelGraph, given: Iterable[tuple[str, str]], frames: Collection[str]) -> dict[str, DType]:
    """By name. A glob changes floats to a float type and integers to an integer one. The last match counts.

    Nothing may lose its fractions, so only an input can be an integer where the model has a float.
    """
    ports = {name: value.dtype for name, value in {**graph.outputs, **graph.inputs}.items() if name not in frames}
    types: dict[str, DType] = {}
    for pattern, spelling in given:
        dtype = IO_TYPES[spelling]
        if pattern in frames:
            raise BuildError(f"Input {pattern!r} takes frames, which are uint8. Leave it out of {option('io_types')}.")
        if pattern in ports:
            is_float = ports[pattern].is_float
            if is_float != dtype.is_float and (dtype.is_float or pattern in graph.outputs):
                kind = "a float" if is_float else "an integer"
                raise BuildError(
                    f"{pattern!r} is {ports[pattern]} in the model, so it can't be {dtype}. Give {kind} type."
                )
            types[pattern] = dtype
        elif matched := [
            name for name, own in ports.items() if fnmatch.fnmatchcase(name, pattern) and _are_alike(own, dtype)
        ]:
            types |= dict.fromkeys(matched, dtype)
        else:
            raise BuildError(
                f"The type {dtype} is given for {pattern!r}, which matches no input or output of that kind. The model "
                f"has {', '.join(f'{name!r} ({own})' for name, own in ports.items())}."
            )
    return types


def _are_alike(one: DType, other: DType) -> bool:
    return (one.is_float, one.is_integer) == (other.is_float, other.is_integer)


def with_types(graph: ModelGraph, types: Mapping[str, DType]) -> ModelGraph:
    for name, dtype in types.items():
        with core.building(f"{name} (cast)"):
            if (old := graph.inputs.get(name)) is not None and old.dtype is not dtype:
                port = Value(primitives.Input(name), (), dtype, old.shape)
                graph = graph.with_input(name, port, arithmetic.cast(port, old.dtype))
            if name in graph.outputs:
                cast = arithmetic.cast(graph.outputs[name], dtype)
                graph = dataclasses.replace(graph, outputs={**graph.outputs, name: cast})
    return graph
