"""Building a random model with random tactics, and comparing it with onnxruntime and the evaluator.

How far a right answer may stray is found for each output, by evaluating the graph with rounding noise put in.
"""

import collections
from dataclasses import dataclass
from unittest import mock

import hypothesis
import numpy as np
import onnx
import pytest
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.frontends.onnx import import_model
from tensorkiln.ir import control, primitives
from tensorkiln.ir.evaluate import evaluate
from tensorkiln.ir.functions import Function
from tensorkiln.network.lowering import lower
from tensorkiln.network.profile import input_shapes
from tensorkiln.quantisation.qdq_placement import QdqRoutes
from tensorkiln.tuning import shape_buckets, tuner
from tests.fuzz import arithmetic, halving, linear, views  # noqa: F401
from tests.fuzz.growing import Grower
from tests.support import graph_interpreter, targets
from tests.support.onnx_models import reference

_ROUNDING = {"fp32": 2**-20, "int8": 2**-8, "fp16": 2**-11, "tf32": 2**-10, "bf16": 2**-8, "fp8": 2**-4}
_ROUNDING["half"] = _ROUNDING["fp16"]
"""Not a build's precision, but that of a model whose own tensors are float16."""
_NOISY_RUNS = 4
_MARGIN = 12
_LARGEST_VALUE = 1e4
"""FP16 may overflow past this."""
_ROUNDS = frozenset({Function.MULTIPLY, Function.DIVIDE, Function.EXP, Function.TANH, Function.ERF, Function.LOG})


@dataclass(frozen=True)
class Sample:
    model: onnx.ModelProto
    shapes: dict
    feeds: list
    precision: str
    tactics: int
    """The seed that picks them."""
    is_large: bool = False

    def _repr_pretty_(self, printer, _):
        """How Hypothesis shows it."""
        graph = onnx.printer.to_text(self.model.graph)
        printer.text(f"{self.precision}, tactics {self.tactics}, shapes {self.shapes}\n{graph}")


@st.composite
def samples(draw, target, *, large=False):
    grower, most_layers = Grower(draw, large=large), 3 if large else 12
    model = grower.net.model(*grower.grow(grower.integer(1, most_layers) + grower.integer(1, most_layers)))
    precisions = ("fp32", "fp32", "fp32", "int8", "half") if target.startswith("cpu") else (*_ROUNDING, "half")
    precision = grower.choice(precisions + ("bf16",) * 5 * target.endswith("bf16"))
    model = halving.with_weights_as(np.float32, model) if precision == "half" else model
    return Sample(model, grower.net.profile, grower.net.feeds(), precision, grower.integer(0, 1 << 16), large)


def check(sample, target, *, tuned=False):
    """With `tuned`, the tuner picks the tactics, and must find none of them wrong."""
    network = import_model(sample.model, None)
    graph = lower(network, input_shapes(network, sample.shapes))
    expected = []
    ranges = _ranges(graph, sample.feeds) if sample.precision == "int8" else None
    for inputs in sample.feeds:
        wanted = _agreed_answers(sample, graph, inputs)
        noise = _Noise(sample.precision, ranges)
        allowed = noise.allowance(graph, inputs, wanted)
        if noise.largest > _LARGEST_VALUE or not np.isfinite(list(allowed.values())).all():
            hypothesis.reject()
        expected.append((inputs, wanted, allowed))
    options = {"tf32": True} if sample.precision == "tf32" else {"precision": sample.precision}
    if sample.precision in ("int8", "fp8"):
        options |= {"calibration": sample.feeds, "calibration_method": "minmax"}
    if sample.precision == "fp8":
        # Small inputs are subnormal in the scale that the largest needs.
        widest = {name: max(allowed[name] for *_, allowed in expected) for name in allowed}
        expected = [(inputs, wanted, widest) for inputs, wanted, _ in expected]
    model = sample.model
    if sample.precision == "half":
        model, options = halving.halved(model), {"precision": "fp16"}
    with pytest.MonkeyPatch.context() as patch:
        if tuned:
            patch.setattr(tuner, "log", mock.Mock())
            options["optimization_level"] = 1
        else:
            targets.pick_random_tactics(patch, sample.tactics)
            patch.setattr(shape_buckets, "LEAST_LEVEL", 0)
            patch.setattr(CpuBackend, "tunes_shape_buckets", True)
        engine = targets.build_on(target, model, shapes=sample.shapes, **options)
        said = map(str, tuner.log.mock_calls) if tuned else ()
        assert not [line for line in said if "wrong values" in line or "failed to run" in line]
    for inputs, wanted, allowed in expected:
        got = targets.run_guarded(engine, {port.name: inputs[port.name].astype(port.dtype) for port in engine.inputs})
        if sample.precision == "half":
            got = {
                name: own.astype(wanted[name].dtype) if own.dtype == np.float16 else own for name, own in got.items()
            }
        complaint = _difference(got, wanted, allowed)
        assert not complaint, f"{complaint}, for inputs of {[array.shape for array in inputs.values()]}"


def fuzz(target, graphs, seed, *, shrink=True, large=False, check=check):
    """No two graphs have the same operators. Raises what the smallest failing sample raises."""
    seen, failures = set(), []
    phases = [hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrink]

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=graphs,
        phases=phases,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(samples(target, large=large))
    def run(sample):
        # Hypothesis makes many samples by changing one a little.
        operators = tuple(node.op_type for node in sample.model.graph.node)
        hypothesis.assume(failures or operators not in seen)
        seen.add(operators)
        failures.append(sample)
        try:
            check(sample, target)
        except hypothesis.errors.UnsatisfiedAssumption:
            failures.pop()
            raise
        failures.pop()

    run()


def _agreed_answers(sample, graph, inputs):
    """The evaluator's. Where onnxruntime fails or differs, as it may on empty tensors, ONNX's own reference decides."""
    model, own = sample.model, graph_interpreter.evaluate_graph(graph, inputs)
    if sample.is_large:  # Both references add long sums one term after another.
        allowed = {name: 1e-2 * np.abs(right).max(initial=1) * (right.dtype.kind == "f") for name, right in own.items()}
    else:
        allowed = _Noise("fp32").allowance(graph, inputs, own)
    try:
        complaint = _difference(own, reference(model)(inputs), allowed)
    except Exception as error:
        complaint = f"onnxruntime failed: {error}"
    if complaint:
        try:
            third = dict(zip(own, map(np.asarray, ReferenceEvaluator(model).run(None, inputs)), strict=True))
        except Exception:
            hypothesis.assume(not complaint.startswith("onnxruntime failed"))
            third = None
        assert third is not None, f"The evaluator differs from onnxruntime: {complaint}"
        assert not _difference(own, third, allowed), f"The evaluator differs from both references: {complaint}"
    return own


def _difference(got, wanted, allowed):
    for name, right in wanted.items():
        if (got[name].dtype, got[name].shape) != (right.dtype, right.shape):
            return f"{name} is {got[name].dtype}{got[name].shape}, not {right.dtype}{right.shape}"
        error = _distance(got[name], right)
        if not error <= allowed[name]:
            return f"{name} is off by {error:.3g}, where {allowed[name]:.3g} is allowed"
    return None


def _distance(left, right):
    return np.abs(left.astype(np.float64) - right.astype(np.float64)).max(initial=0)


def _sources_of_gemms(graph):
    """Once they are quantised, their other users read the quantised values too."""
    routes = QdqRoutes(graph)
    return {site.value for route in routes.observed for site in route.sources} - {*graph.outputs.values()}


def _ranges(graph, feeds):
    """Each value's largest magnitude over all the feeds. INT8 rounds every feed in the steps that this needs."""
    ranges = collections.defaultdict(float)

    def observe(value, operands, known):
        result = evaluate(value, operands, known)
        for own, array in zip((*value.operands, value), (*operands, result), strict=True):
            if array.dtype == np.float32:
                ranges[own] = np.abs(array).max(initial=ranges[own])
        return result

    with mock.patch.object(graph_interpreter, "evaluate", observe), np.errstate(all="ignore"):
        for inputs in feeds:
            graph_interpreter.evaluate_graph(graph, inputs)
    return ranges


class _Noise:
    """Evaluates with errors in whatever an engine may round: GEMMs' operands, and all that follows rounding."""

    def __init__(self, precision, ranges=None):
        self._precision, self._ranges = precision, ranges
        self._rng = np.random.default_rng(0)
        self._rounded, self._quantised = set(), set()
        self.largest = 0

    def allowance(self, graph, inputs, wanted):
        if self._precision in ("int8", "fp8"):
            self._quantised = _sources_of_gemms(graph)
        with mock.patch.object(graph_interpreter, "evaluate", self._evaluate), np.errstate(all="ignore"):
            runs = [graph_interpreter.evaluate_graph(graph, inputs) for _ in range(_NOISY_RUNS)]
        return {
            name: _MARGIN * np.max([_distance(run[name], right) for run in runs]) + 4e-6 * np.abs(right).max(initial=1)
            if right.dtype.kind == "f"
            else 0
            for name, right in wanted.items()
        }

    def _evaluate(self, value, operands, known):
        primitive = value.primitive
        # The results of branches and loops do not pass through here, so they are disturbed as they are read.
        operands = [
            self._disturbed(array, own)
            if own in self._quantised and isinstance(own.primitive, control.Result)
            else array
            for own, array in zip(value.operands, operands, strict=True)
        ]
        if isinstance(primitive, primitives.Anchor):
            operands = list(map(self._disturbed, operands, value.operands))
        result = evaluate(value, operands, known)
        if result.dtype != np.float32:
            return result
        if value in self._quantised:
            result = self._disturbed(result, value)
        adds = isinstance(primitive, primitives.Reduce) and primitive.function is Function.ADD
        rounding = _ROUNDS | {Function.SQRT, Function.SIN} if self._precision == "half" else _ROUNDS
        rounds = isinstance(primitive, primitives.Anchor) or getattr(primitive, "function", None) in rounding
        if adds or rounds or not self._rounded.isdisjoint(value.operands):
            self._rounded.add(value)
            self.largest = max(self.largest, np.abs(result[np.isfinite(result)]).max(initial=0))
            return self._disturbed(result)
        return result

    def _disturbed(self, array, coded=None):
        """`coded` is the array's value, where INT8 would quantise it."""
        is_fixed_point = coded is not None and self._precision == "int8"
        size = self._ranges[coded] if is_fixed_point else np.where(np.isfinite(array), array, 0)
        errors = size * _ROUNDING[self._precision] * self._rng.uniform(-1, 1, array.shape)
        return np.asarray(array + errors, array.dtype)
