"""No integer in generated code overflows, at real sizes, in any family of tactics. That is checked with no GPU.

The printers' own proofs are not trusted here. Their index instructions are recorded and run in Python's integers, at
the corners of the profile and of the grid.
"""

import itertools
import operator
import random

import pytest

import tensorkiln as tk
from tensorkiln.backends.base import FAMILIES
from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.backends.cpu.isa import INSTRUCTION_SETS
from tensorkiln.backends.cpu.llvm.printer import LlvmPrinter
from tensorkiln.backends.cuda.arch import ARCHITECTURES
from tensorkiln.backends.cuda.backend import CudaBackend
from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter
from tensorkiln.backends.index_ranges import IndexRange
from tensorkiln.backends.printer import Printer
from tensorkiln.dtypes import DType
from tensorkiln.ir import sizes
from tensorkiln.ir.evaluate import evaluate_size
from tests.support import real_sizes, targets
from tests.support.onnx_models import Net, assert_matches, reference

pytestmark = pytest.mark.usefixtures("lasting_compilers")

OPERATIONS = {"add": operator.add, "mul": operator.mul, "div": operator.floordiv, "mod": operator.mod}
OPERATIONS |= {"min": min, "max": max}
VNNI = next(isa for isa in INSTRUCTION_SETS if isa.has_vnni)
BACKENDS = [*(CudaBackend(ARCHITECTURES[capability]) for capability in (86, 90, 100)), CpuBackend(VNNI)]


class Corner(dict):
    """Every symbol and variable at one of its ends, or anywhere between."""

    def __init__(self, pick):
        super().__init__()
        self._pick = pick

    def __missing__(self, atom):
        high = atom.high if isinstance(atom, sizes.Symbol) else max(int(evaluate_size(atom.extent, self)) - 1, 0)
        return self.setdefault(atom, self._pick(atom, atom.low, high))


def corners():
    generator = random.Random(0)
    yield Corner(lambda atom, low, high: high)
    yield Corner(lambda atom, low, high: low if isinstance(atom, sizes.Symbol) else high)
    for _ in range(4):
        yield Corner(lambda atom, low, high: generator.choice((low, high, high, generator.randint(low, high))))


class Recorder:
    """Holds each printed index's true value at every corner, and notes those that their types can't hold."""

    def __init__(self, monkeypatch):
        self.overflows, self.count = [], 0
        self._corners, self._values = list(corners()), {}
        self._spy(monkeypatch, Printer, "_index_literal", lambda _, value: self._of(value))
        self._spy(monkeypatch, Printer, "_size_argument", lambda _, size: self._of(size))
        self._spy(monkeypatch, Printer, "_atom", lambda _, atom: self._of(atom))
        for printer in (TritonPrinter, LlvmPrinter):
            self._spy(monkeypatch, printer, "cast", self._same)
            self._spy(monkeypatch, printer, "_index_instruction", self._instruction)
        self._spy(monkeypatch, TritonPrinter, "bitcast", self._same)

    def _of(self, size):
        return [int(evaluate_size(size, corner)) for corner in self._corners]

    def _same(self, printer, operand, dtype):
        return self._values.get((printer, operand.text))

    def _instruction(self, printer, operation, left, right):
        assert left.dtype is right.dtype
        self.count += 1
        return list(map(OPERATIONS[operation], self._values[printer, left.text], self._values[printer, right.text]))

    def _spy(self, monkeypatch, kind, name, meaning):
        real = getattr(kind, name)

        def spy(printer, *arguments):
            result = real(printer, *arguments)
            if result.dtype in (DType.INT32, DType.UINT32, DType.INT64) and (values := meaning(printer, *arguments)):
                self._values[printer, result.text] = values
                if not result.dtype.lowest <= min(values) <= max(values) <= result.dtype.highest:
                    self.overflows.append((name, *map(str, arguments), max(values, key=abs)))
            return result

        monkeypatch.setattr(kind, name, spy)


def one_of_each_kind(choices):
    ranked = sorted(choices.others, key=lambda tactic: -tactic.estimate_us())
    return [choices.reference, *{type(tactic): tactic for tactic in ranked}.values()]


def test_no_index_overflows_in_any_family(monkeypatch):
    recorder, families = Recorder(monkeypatch), set()
    for backend, make in itertools.product(BACKENDS, real_sizes.MODELS):
        for kernel in real_sizes.kernels_of(make, backend):
            for tactic in one_of_each_kind(backend.tactics(kernel)):
                tactic.implement()
                families.add((backend.target.backend, tactic.family))
                assert not recorder.overflows, f"{make.__name__} on {backend.target.name}, by {tactic.id}"
    assert {family for _, family in families} == set(FAMILIES)
    assert {(kind, family) for kind in ("cpu", "cuda") for family in ("products", "attention", "loops")} <= families
    assert recorder.count > 10_000


@pytest.mark.parametrize("backend", BACKENDS[-2:], ids=lambda backend: backend.target.name)
def test_a_printer_that_widens_too_late_is_caught(backend, monkeypatch):
    recorder, fits = Recorder(monkeypatch), IndexRange.fits
    monkeypatch.setattr(IndexRange, "fits", lambda own, dtype: fits(IndexRange(own.low >> 4, own.high >> 4), dtype))
    for kernel in real_sizes.kernels_of(real_sizes.image_of_any_size_past_2_to_the_31, backend):
        for tactic in one_of_each_kind(backend.tactics(kernel)):
            tactic.implement()
    assert recorder.overflows


@pytest.mark.parametrize("make", [real_sizes.vocoder, real_sizes.upscaler, real_sizes.interleave])
def test_an_interleave_keeps_its_remainder_and_needs_no_wide_arithmetic(make):
    backend = CudaBackend(ARCHITECTURES[90])
    for kernel in real_sizes.kernels_of(make, backend):
        for launch in backend.tactics(kernel).reference.implement().invocations:
            assert "int64" not in launch.source.text


def test_an_index_that_no_type_holds_fails_the_build_and_names_the_layer(monkeypatch):
    monkeypatch.setattr(IndexRange, "fits", lambda own, dtype: own.high < 1 << 20)
    net = Net()
    with pytest.raises(tk.BuildError, match=r"map 'huge'.* an index may reach .* Give smaller max shapes"):
        tk.build(net.model(net.Relu(net.input(1 << 22), name="huge")), device="cpu")


@pytest.mark.parametrize("make", real_sizes.MODELS[:4])
@pytest.mark.parametrize("target", ["cpu", targets.CARD])
def test_interleaves_are_right_at_real_sizes(make, target):
    net = Net()
    model = net.model(make(net))
    engine = targets.build_on(target, model, precision="fp16")
    (inputs,) = net.feeds()
    got, wanted = targets.run_guarded(engine, inputs), reference(model)(inputs)
    assert_matches(got, wanted, 1e-4 if target == "cpu" else 2e-2)
