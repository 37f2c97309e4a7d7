"""Tactics that go wrong, each in one way. They are otherwise like the reference tactic, and claim to be faster."""

import dataclasses
import os
import re
import signal
import time

from tensorkiln.backends.base import Choices, Tactic
from tensorkiln.backends.code import Source
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import Slot


@dataclasses.dataclass(frozen=True)
class Faulty(Tactic):
    family = "faulty"
    reference: Tactic
    fault: str
    prefix: str = ""

    @property
    def settings(self):
        return self.prefix + self.fault

    def estimate_us(self):
        return self.reference.estimate_us() / 2

    def implement(self):
        return FAULTS[self.fault](self.reference)


def inject(monkeypatch, backend, *faults):
    """Offer these faulty tactics for every kernel, and otherwise only the reference tactic."""
    offer = backend.tactics

    def tactics(self, kernel):
        reference = offer(self, kernel).reference
        return Choices(reference, [Faulty(reference, fault) for fault in faults])

    monkeypatch.setattr(backend, "tactics", tactics)


def _with_store(reference, **changes):
    store = dataclasses.replace(reference.kernel.store, **changes)
    return dataclasses.replace(reference, kernel=dataclasses.replace(reference.kernel, store=store)).implement()


def _with_source(reference, change):
    implementation = reference.implement()
    (invocation,) = implementation.invocations
    return dataclasses.replace(
        implementation, invocations=(dataclasses.replace(invocation, source=change(invocation.source)),)
    )


def _with_text(reference, on_cpu, on_gpu):
    """Run a statement at the end of the kernel."""

    def change(source):
        buffer = re.search(r'(buffer\d+): "\*fp32"', source.text)
        text = source.text + on_gpu.format(buffer[1]) if buffer else source.text.replace("  ret void", on_cpu)
        return dataclasses.replace(source, text=text)

    return _with_source(reference, change)


@dataclasses.dataclass(frozen=True)
class _Trap(Source):
    """Goes off in the worker that unpickles it."""

    call: tuple = ()

    def __reduce__(self):
        return self.call


def _slightly_off(reference):
    value = reference.kernel.store.value
    return _with_store(reference, value=scalars.apply(Function.MULTIPLY, value, scalars.literal(1.001, value.dtype)))


def _one_off(reference):
    store = reference.kernel.store
    is_there = scalars.Within(DType.BOOL, (store.offset - 333, 333 - store.offset))
    wrong = scalars.apply(Function.ADD, store.value, scalars.literal(0.01, store.value.dtype))
    return _with_store(reference, value=scalars.apply(Function.WHERE, is_there, wrong, store.value))


def _unlaunchable(reference):
    """Too many blocks for a GPU, and too many pieces for a CPU to count."""
    implementation = reference.implement()
    invocations = tuple(dataclasses.replace(item, grid=2**70) for item in implementation.invocations)
    return dataclasses.replace(implementation, invocations=invocations)


_CLOCK = 'tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], tl.int64, False, 1)'
FAULTS = {
    "generator-raises": lambda reference: 1 / 0,
    "too-much-workspace": lambda reference: dataclasses.replace(
        reference.implement(), workspace=(Slot(DType.INT8, (2**20 + 1,)),)
    ),
    "does-not-compile": lambda reference: _with_source(
        reference, lambda source: dataclasses.replace(source, text="nonsense(")
    ),
    "compiler-crashes": lambda reference: _with_source(reference, lambda _: _Trap("crash", call=(os.abort, ()))),
    "compiler-is-killed": lambda reference: _with_source(
        reference, lambda _: _Trap("kill", call=(signal.raise_signal, (9,)))
    ),
    "compiler-hangs": lambda reference: _with_source(reference, lambda _: _Trap("hang", call=(time.sleep, (3600,)))),
    "does-not-launch": _unlaunchable,
    "hangs": lambda reference: _with_text(
        reference,
        "  br label %forever\nforever:\n  br label %forever",
        # Half a minute is past the deadline, and can't tie up a card if the worker outlives it.
        f"    start = {_CLOCK}\n    while {_CLOCK} - start < 30_000_000_000:\n        tl.debug_barrier()\n",
    ),
    "crashes": lambda reference: _with_text(
        reference,
        "  call void @llvm.trap()\n  ret void",
        '    tl.inline_asm_elementwise("trap; // $0", "=r", [], tl.int32, False, 1)\n',
    ),
    "illegal-address": lambda reference: _with_text(
        reference,
        "  store volatile i32 0, ptr inttoptr (i64 8 to ptr)\n  ret void",
        "    tl.store({0} + (1 << 45), 0.0)\n",
    ),
    "wrong-values": _slightly_off,
    "one-wrong-value": _one_off,
    "writes-past-the-end": lambda reference: _with_store(reference, offset=reference.kernel.store.offset + 1),
    "leaves-a-gap": lambda reference: _with_store(reference, conditions=(reference.kernel.store.offset - 1,)),
}
