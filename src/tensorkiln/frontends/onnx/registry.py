"""Which function lowers each version of each ONNX operator.

A lowering takes the node's inputs by position, with None for one that is left out, and its attributes as
keywords with the specification's defaults. It may also ask for the keyword `output_count`.
"""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx

from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError
from tensorkiln.ir.fold import sketching
from tensorkiln.ir.graph import Value
from tensorkiln.ir.primitives import Aggregate
from tensorkiln.network.network import Layer

Lowerer = TypeVar("Lowerer", bound=Callable[..., Value | Sequence[Value]])
Choice = TypeVar("Choice", bound=enum.Enum)

ANY_DOMAIN = "*"
MICROSOFT = "com.microsoft"
_OUTPUT_COUNT = "output_count"
_ATTRIBUTE_TYPES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "int": ("INT", lambda given: isinstance(given, int)),
    "float": ("FLOAT", lambda given: isinstance(given, float)),
    "str": ("STRING", lambda given: isinstance(given, str)),
    "Integers": ("INTS", lambda given: isinstance(given, tuple) and all(isinstance(item, int) for item in given)),
    "Floats": ("FLOATS", lambda given: isinstance(given, tuple) and all(isinstance(item, float) for item in given)),
}
"""By a keyword's annotation: ONNX's name for the type, and a test for it."""


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Value | Sequence[Value]]
    signature: inspect.Signature
    takes_sequences: bool = False
    checks_types: bool = False
    """Whether attributes are held to their annotations, as ONNX may have no schema to hold them to."""

    def __call__(self, layer: Layer, inputs: Sequence[Value | None]) -> Sequence[Value]:
        if not self.takes_sequences and any(item and isinstance(item.primitive, Aggregate) for item in inputs):
            raise ModelError("it takes tensors, not a sequence or an optional")
        extras = {_OUTPUT_COUNT: len(layer.outputs)} if _OUTPUT_COUNT in self.signature.parameters else {}
        try:
            results = self.function(*inputs, **layer.attributes, **extras)
        except OverflowError as error:  # Formulas have constants, such as -1 and infinity, that not every type holds.
            raise ModelError(f"it needs a number that its types can't hold ({error}). Cast its inputs") from None
        results = [results] if isinstance(results, Value) else results
        if not sketching.get() and any(own and own.dtype.bits == 4 and own.array is None for own in results):
            raise ModelError("only constant weights can have 4 bits. Dequantise them first, or quantise to 8 bits")
        return results

    def objection(self, inputs: Sequence[object | None], attributes: Mapping[str, Any]) -> str | None:
        """Why a node with these inputs and attributes can't be lowered, if it can't."""
        parameters = list(self.signature.parameters.values())
        keywords = {item.name: item for item in parameters if item.kind is item.KEYWORD_ONLY}
        keywords.pop(_OUTPUT_COUNT, None)
        takes_any = any(item.kind is item.VAR_KEYWORD for item in parameters)
        if unknown := [name for name in attributes if name not in keywords and not takes_any]:
            return f"attribute {unknown[0]!r} is not supported"
        if absent := [name for name, item in keywords.items() if item.default is item.empty and name not in attributes]:
            return f"attribute {absent[0]!r} is missing"
        for name in filter(keywords.__contains__, attributes) if self.checks_types else ():
            expected = _ATTRIBUTE_TYPES.get(str(keywords[name].annotation).removesuffix(" | None"))
            if expected and not expected[1](attributes[name]):
                return f"attribute {name!r} must be of type {expected[0]}"
        positional = [item for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD]
        variadic = [item for item in parameters if item.kind is item.VAR_POSITIONAL]
        if len(inputs) > len(positional) and not variadic:
            return f"it has {len(inputs)} inputs, but takes at most {len(positional)}"
        for place in range(max(len(inputs), len(positional))):
            optional = place < len(positional) and (
                positional[place].default is None or "None" in str(positional[place].annotation)
            )
            if place >= len(positional) and any("None" in str(item.annotation) for item in variadic):
                continue
            if not optional and (place >= len(inputs) or inputs[place] is None):
                return f"input {place} is missing"
        return None


_lowerings: dict[tuple[str, str], dict[int, Lowering]] = {}
_superseded: dict[str, tuple[int, Lowering]] = {}


def lowers(op_type: str, since: int = 1, *, domain: str = "", sequences: bool = False) -> Callable[[Lowerer], Lowerer]:
    """Register the lowering of `op_type` from opset `since` until a later registration takes over."""

    def register(function: Lowerer) -> Lowerer:
        lowering = Lowering(function, inspect.signature(function), sequences, checks_types=domain in ("", MICROSOFT))
        _lowerings.setdefault((domain, op_type), {})[since] = lowering
        return function

    return register


def lowers_before(op_type: str, opset: int) -> Callable[[Lowerer], Lowerer]:
    """Register the form that one of ONNX's operators had before `opset`."""

    def register(function: Lowerer) -> Lowerer:
        _superseded[op_type] = opset, Lowering(function, inspect.signature(function))
        return function

    return register


def is_superseded(op_type: str, opset: int) -> bool:
    return op_type in _superseded and opset < _superseded[op_type][0]


def with_attributes_of(other: Callable[..., object]) -> Callable[[Lowerer], Lowerer]:
    """Spell out a lowering's `**keywords` in its signature as those of `other`, so that any more are refused."""

    def spell_out(function: Lowerer) -> Lowerer:
        own = [item for item in inspect.signature(function).parameters.values() if item.kind is not item.VAR_KEYWORD]
        shared = [item for item in inspect.signature(other).parameters.values() if item.kind is item.KEYWORD_ONLY]
        vars(function)["__signature__"] = inspect.Signature(own + shared)
        return function

    return spell_out


def domain_name(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def find(domain: str, op_type: str, opset: int) -> Lowering | None:
    if not domain and is_superseded(op_type, opset):
        return _superseded[op_type][1]
    versions = _lowerings.get((domain, op_type)) or _lowerings.get((ANY_DOMAIN, op_type), {})
    usable = [since for since in versions if since <= opset]
    return versions[max(usable)] if usable else None


def standard(op_type: str, opset: int) -> Callable[..., Any]:
    """The function that lowers one of ONNX's own operators, for another lowering to call."""
    lowering = find("", op_type, opset)
    assert lowering is not None, f"{op_type} has no lowering in opset {opset}"
    return lowering.function


def op_types() -> list[str]:
    """The operators of model files that have a lowering of our own, rather than ONNX's definition as a function."""
    return sorted({op_type for domain, op_type in _lowerings if domain in ("", ANY_DOMAIN, MICROSOFT)})


def element_type(code: int, *, quantised: bool = False) -> DType:
    """`quantised` is whether the tensor may hold quantised values."""
    try:
        dtype = DType.of(onnx.helper.tensor_dtype_to_np_dtype(code))
    except (KeyError, ValueError):
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code) if known else str(code)
        raise ModelError(f"element type {name} is not supported") from None
    if (dtype is DType.FLOAT8 or dtype.bits == 4) and not quantised:
        name = onnx.TensorProto.DataType.Name(code)
        raise ModelError(f"element type {name} is not supported, except on its way to DequantizeLinear")
    return dtype


def choice(options: type[Choice], attribute: str, value: str) -> Choice:
    """The member of `options` that a string attribute names."""
    try:
        return options(value)
    except ValueError:
        known = ", ".join(option.value for option in options)
        raise ModelError(f"{attribute} {value!r} is not one of {known}") from None
