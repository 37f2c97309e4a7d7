"""The user's own operators, which come before ONNX's: formulas over `tensorkiln.ops`, and run-time plugins."""

from __future__ import annotations

import importlib
import inspect
import json
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.registry import Lowering
from tensorkiln.ir import control, sizes
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import core
from tensorkiln.runtime import plugins

T = TypeVar("T")
_CREATORS = "tensorkiln.trt.parser.plugin_nodes"

formulas: dict[tuple[str, str], Lowering] = {}


class TensorType(NamedTuple):
    dtype: str
    shape: sizes.Shape


def find(domain: str, op_type: str) -> Lowering | None:
    name = plugins.full_name(domain, op_type)
    if (domain, op_type) in formulas or name not in plugins.registrations:
        return formulas.get((domain, op_type))

    def lower(*inputs: Value, **attributes: Any) -> list[Value]:
        text = reporting("turning its attributes into JSON", lambda: json.dumps(attributes, default=np.ndarray.tolist))
        types = [TensorType(value.dtype.value, value.shape) for value in inputs]
        given = reporting("its shape rule", lambda: plugins.registrations[name].shapes(*types, **json.loads(text)))
        return core.perform(control.Plugin(_checked(given), name, text), inputs)

    return Lowering(lower, inspect.signature(lower))


def from_creator(node: onnx.NodeProto) -> Lowering | None:
    """For a node that nothing else knows: the plugin of a creator with its name, in the registry of TensorRT's API."""
    lowering: Lowering | None = importlib.import_module(_CREATORS).lowering_of(node)
    return lowering


def reporting(role: str, call: Callable[[], T]) -> T:
    """Whatever the user's code raises is reported at the layer."""
    try:
        return call()
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"{role} raised {error!r}") from error


def _checked(given: Any) -> tuple[tuple[DType, sizes.Shape], ...]:
    try:
        results = tuple((DType.of(dtype), tuple(map(as_size, shape))) for dtype, shape in given)
    except (TypeError, ValueError):
        raise ModelError(f"its shape rule must return a list of (dtype, shape) pairs, not {given!r}") from None
    for extent in (extent for _, shape in results for extent in shape):
        core.require_at_least(extent, 0, "its shape rule gives a size of {left}")
    return results


def as_size(given: Any) -> sizes.Size:
    return given if isinstance(given, sizes.Expr) else operator.index(given)
