"""A module's own checks on its inputs' shapes, such as `assert height % 32 == 0`, as Assert nodes in its ONNX model."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from tensorkiln.errors import ModelError

OWN_DOMAIN = "tensorkiln"
"""That of the Assert node."""

_OP_TYPES = {
    "Add": "Add",
    "And": "And",
    "CleanDiv": "Div",
    "Equality": "Equal",
    "FloorDiv": "Div",
    "GreaterThan": "GreaterOrEqual",
    "LessThan": "LessOrEqual",
    "Max": "Max",
    "Min": "Min",
    "Mod": "Mod",
    "Mul": "Mul",
    "Or": "Or",
    "PythonMod": "Mod",
    "StrictGreaterThan": "Greater",
    "StrictLessThan": "Less",
}
"""By the names of SymPy's classes."""


def add_conditions(model: onnx.ModelProto, shapes: Sequence[Sequence[Any]], conditions: Mapping[Any, str]) -> None:
    """`shapes` are the inputs' as they were traced, and each condition on their symbols has its message."""
    graph, numbers = model.graph, itertools.count()
    axes = {
        size: (port.name, axis)
        for port, shape in zip(graph.input, shapes, strict=False)
        for axis, size in enumerate(shape)
    }

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        """Ahead of the model's own nodes, so that a run is refused with the module's reason."""
        name = f"shape_check:{(number := next(numbers))}"
        graph.node.insert(number, onnx.helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def computed(term: Any, message: str) -> str:
        kind = type(term).__name__
        if term.is_Integer:
            return add("Constant", value_ints=[int(term)])
        if term.is_Symbol:
            name, axis = axes[term]
            return add("Shape", name, start=axis, end=axis + 1)
        if kind == "Unequality":
            return add("Not", computed(~term, message))
        if kind == "Pow" and term.exp.is_Integer and term.exp > 0:
            return functools.reduce(functools.partial(add, "Mul"), [computed(term.base, message)] * int(term.exp))
        if kind not in _OP_TYPES:
            raise ModelError(f"For some of the shapes, {message}, and an engine can't check that. Narrow shapes.")
        return functools.reduce(functools.partial(add, _OP_TYPES[kind]), [computed(own, message) for own in term.args])

    for condition, message in conditions.items():
        add("Assert", computed(condition, message), domain=OWN_DOMAIN, message=message)
    if conditions and all(item.domain != OWN_DOMAIN for item in model.opset_import):
        model.opset_import.add(domain=OWN_DOMAIN, version=1)
