"""ONNX's node conformance cases, and how one fares."""

import contextlib
import enum
import functools
import warnings

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

import tensorkiln as tk
from tensorkiln import backend
from tensorkiln.tuning import tuner
from tests.support.compilers import LastingWorkers

NUMPY_TYPES = {
    getattr(TensorProto, name)
    for name in (
        "BOOL",
        "FLOAT16",
        "FLOAT",
        "DOUBLE",
        *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)),
    )
}
RANDOM_OPS = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


class Outcome(enum.Enum):
    PASSED = "passed"
    REFUSED = "refused"
    ROUNDED_APART = "right, but rounded apart from the case"
    WRONG = "wrong"
    CRASHED = "crashed"


@functools.cache
def all_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases()}


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_of(attribute.g)


def is_random(case):
    return any(node.op_type in RANDOM_OPS for node in nodes_of(case.model.graph))


def is_plain(case):
    """Tensors of NumPy's own types, in the default domain, with no training, random, sequence or optional operator."""
    graph, nodes = case.model.graph, list(nodes_of(case.model.graph))
    return (
        all(item.type.tensor_type.elem_type in NUMPY_TYPES for item in (*graph.input, *graph.output))
        and not any(node.domain or node.op_type.startswith(("Sequence", "Optional")) for node in nodes)
        and not is_random(case)
        and "training" not in case.name
    )


def _unexpanded(name):
    return all_cases().get(name.split("_expanded")[0], all_cases()[name])


def operator_of(name):
    """The one that a case is about; an expanded case is about the same one as the case that it expands."""
    graph = _unexpanded(name).model.graph
    return ([node.op_type for node in graph.node if node.op_type != "Constant"] or ["Constant"])[-1]


def start_worker():
    tuner.Pool = LastingWorkers(1).stand_in


def judge(case, device="CPU", **options):
    """The outcome, and a line about it."""
    try:
        prepared = backend.prepare(case.model, device, **options)
        results = [prepared.run(list(inputs)) for inputs, _ in case.data_sets]
    except tk.ModelError as error:
        return Outcome.REFUSED, " ".join(str(error).split())
    except Exception as error:
        return Outcome.CRASHED, repr(error)
    if not (complaint := _complaint(case, results, [wanted for _, wanted in case.data_sets])):
        return Outcome.PASSED, ""
    with contextlib.suppress(Exception):
        exact = [_in_float64(_unexpanded(case.name).model, *data_set) for data_set in case.data_sets]
        if not _complaint(case, results, exact):
            return Outcome.ROUNDED_APART, "it matches ONNX's reference in float64"
    return Outcome.WRONG, complaint


def _array(item):
    return numpy_helper.to_array(item) if isinstance(item, TensorProto) else np.asarray(item)


def _in_float64(model, inputs, wanted):
    arrays = [array.astype(np.float64) if array.dtype.kind == "f" else array for array in map(_array, inputs)]
    results = ReferenceEvaluator(model).run(
        None, {item.name: array for item, array in zip(model.graph.input, arrays, strict=True)}
    )
    return [result.astype(_array(like).dtype) for result, like in zip(results, wanted, strict=True)]


def _complaint(case, results, expectations):
    try:
        for got, wanted in zip(results, expectations, strict=True):
            for one, other in zip(got, wanted, strict=True):
                _compare(case, one, _array(other))
    except AssertionError as error:
        return " ".join(str(error).split())[:400]
    return ""


def _compare(case, got, wanted):
    """As ONNX's own runner does. Random numbers can only be held to their type and shape."""
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (
        f"{got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
    )
    if wanted.dtype.name == "bfloat16":
        np.testing.assert_allclose(got.astype(np.float32), wanted.astype(np.float32), max(case.rtol, 2**-6), case.atol)
    elif not is_random(case):
        np.testing.assert_allclose(got, wanted, case.rtol, case.atol)
