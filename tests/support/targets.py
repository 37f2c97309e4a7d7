"""The places that the shared suite runs: CPUs, Triton's interpreter, a card, and older GPUs' PTX on a card."""

import dataclasses
import math
import random
from unittest import mock

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln import builder
from tensorkiln.backends.base import Choices
from tensorkiln.backends.code import Binary
from tensorkiln.backends.cpu.backend import CpuBackend
from tensorkiln.backends.cpu.isa import INSTRUCTION_SETS
from tensorkiln.backends.cuda.arch import ARCHITECTURES
from tensorkiln.backends.cuda.backend import CudaBackend
from tensorkiln.backends.cuda.toolchain.compiler import compile_triton
from tensorkiln.ir.kernels import FusedKernel
from tensorkiln.plan.schema import Target
from tensorkiln.plan.validation import validate
from tensorkiln.runtime import cpu
from tensorkiln.runtime.cuda import driver
from tensorkiln.tuning import tuner

_GUARD = 64


def has_gpu():
    try:
        return bool(driver.cards())
    except tk.DeviceError:
        return False


def _cpu(isa):
    missing = cpu.missing_features(isa.features)
    return pytest.param(f"cpu:{isa.name}", marks=pytest.mark.skipif(bool(missing), reason=f"the CPU lacks {missing}"))


_NATIVE = [isa for isa in INSTRUCTION_SETS if isa.is_x86 == bool(cpu.missing_features(["ASIMD"]))]
CPUS = [_cpu(isa) for isa in _NATIVE if not (isa.has_vnni or isa.has_sdot)]
VNNI_CPUS = [_cpu(isa) for isa in _NATIVE if (isa.has_vnni or isa.has_sdot) and not isa.has_bf16]
"""Their code differs from the others' in INT8 GEMMs alone."""
BF16_CPUS = [_cpu(isa) for isa in _NATIVE if isa.has_bf16]
BASELINE_CPU = f"cpu:{_NATIVE[-1].name}"
CARD = pytest.param("cuda", marks=pytest.mark.gpu)
EVERYWHERE = [*CPUS, "interpreter", CARD]
EVERYWHERE_IN_INT8 = [*VNNI_CPUS, *EVERYWHERE]
OLDER_GPUS = [pytest.param(f"ptx:{capability}", marks=pytest.mark.gpu) for capability in (61, 75, 80, 86, 89)]
on_each_backend = pytest.mark.parametrize("target", ["cpu", "interpreter", CARD], indirect=True)


@dataclasses.dataclass(frozen=True)
class PtxBackend(CudaBackend):
    """Makes an older GPU's PTX, which the driver compiles for the card that is here."""

    @property
    def target(self):
        return Target("cuda", f"sm_{self.card.capability}")

    @property
    def compiler_id(self):
        return "the PTX of " + super().compiler_id

    @property
    def toolchain(self):
        return self

    def compile(self, source):
        compiled = compile_triton(source, self.arch.capability)
        assert compiled.shared_bytes <= self.arch.shared_bytes
        return Binary(compiled.ptx.encode(), compiled.threads, compiled.shared_bytes)


def build_on(target, model, **options):
    """Builds at level 0 in strict FP32 unless told otherwise. The interpreter needs the `fake_driver` fixture.

    There is no error budget without a `max_error`, as lifting would hide a wrong 8-bit kernel. None is the default one.
    """
    options = {"optimization_level": 0, "tf32": False, "max_error": math.inf} | options
    if not target.startswith("ptx:"):
        engine = tk.build(model, device="sm_90" if target == "interpreter" else target, **options)
        validate(engine._bundle)  # As loading it would.
        return engine
    backend = PtxBackend(ARCHITECTURES[int(target[4:])], driver.find_card(0))
    with mock.patch.object(builder, "select_backends", return_value=[backend]):
        return tk.build(model, **options)


def pick_tactics(monkeypatch, pick):
    """Have `pick` narrow each kernel's list of tactics, which starts with the reference tactic, to one."""

    def patch(backend):
        offer = backend.tactics

        def tactics(self, kernel):
            choices = offer(self, kernel)
            if isinstance(kernel, FusedKernel):  # With its reference tactic alone, it would never be made.
                return Choices(choices.reference, choices.others and [pick(choices.others)])
            return Choices(pick([choices.reference, *choices.others]))

        monkeypatch.setattr(backend, "tactics", tactics)

    patch(CpuBackend)
    patch(CudaBackend)


def pick_random_tactics(monkeypatch, seed):
    generator = random.Random(seed)

    def pick(tactics):
        # The slowest would take the interpreter minutes.
        best = min(tactic.estimate_us() for tactic in tactics)
        return generator.choice([tactic for tactic in tactics if tactic.estimate_us() <= 5 * tuner._HOPELESS * best])

    pick_tactics(monkeypatch, pick)


def _between_guards(array):
    whole = np.full(array.nbytes + 2 * _GUARD, 0xFF, np.uint8)
    inner = whole[_GUARD : _GUARD + array.nbytes].view(array.dtype).reshape(array.shape)
    inner[...] = array
    return whole, inner


def run_guarded(engine, inputs):
    """Run with a poisoned arena and poison around every tensor, and check that the poison is still there."""
    context = engine.context()
    arena = context._workspace.arena
    with context._device.active():
        context._device.fill(arena.address, 0xFF, arena.bytes, context._stream.handle)
    sizes = {item["name"]: inputs[item["name"]] for item in engine.inspect()["inputs"] if item["values"]}
    shapes = context.output_shapes({name: array.shape for name, array in inputs.items()}, sizes)
    given = {name: _between_guards(array) for name, array in inputs.items()}
    results = {
        info.name: _between_guards(np.full(shapes[info.name], 77).astype(info.dtype))
        for info in engine.outputs
        if -1 not in shapes[info.name]
    }
    outputs = context.run(*({name: inner for name, (_, inner) in tensors.items()} for tensors in (given, results)))
    for whole, _ in (*given.values(), *results.values()):
        assert (whole[:_GUARD] == 0xFF).all()
        assert (whole[-_GUARD:] == 0xFF).all()
    for name, array in inputs.items():
        assert given[name][1].tobytes() == array.tobytes(), "an input was written to"
    return outputs


def gemm_precisions(engine):
    """Of each convolution and matmul, in order."""
    kernels = engine.inspect()["kernels"]
    parts = ((kernel["precision"], part["kind"]) for kernel in kernels for part in kernel["members"] or [kernel])
    return [precision for precision, kind in parts if kind in ("convolution", "matmul")]
