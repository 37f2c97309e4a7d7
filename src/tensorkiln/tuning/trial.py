"""Checking one tactic against the plain one and timing it. This runs in a worker, on made-up data."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.base import Backend, Binary, Implementation, Packing, SizeArgument, packed
from tensorkiln.dtypes import Array, DType
from tensorkiln.ir import sizes
from tensorkiln.ir.kernels import Chain, Kernel, Slot
from tensorkiln.runtime.device import Device, Dispatch, Memory, Script
from tensorkiln.runtime.tensors import view_of
from tensorkiln.tuning import comparison
from tensorkiln.tuning.cache import Verdict

_GUARD_BYTES = 4096
_POISON = 0xFF
"""A NaN in every float type."""
_PATTERN_LENGTH = 100_003
_CHECKS = 3
_TIMING_US = 20_000
_MOST_WEIGHT_COPIES = 8
_MOST_HALVINGS = 5


@dataclass(frozen=True)
class Runnable:
    implementation: Implementation
    binaries: tuple[Binary, ...]
    """One for each invocation."""


@dataclass(frozen=True)
class Setting:
    """What all the trials of one kernel share."""

    key: str
    backend: Backend
    support: tuple[Binary, ...]
    slots: tuple[Slot, ...]
    comparers: Mapping[int, Runnable]
    """For each slot that it stores to."""
    reference: Runnable
    scales: Mapping[int, float]
    """What the made-up data in some slots are multiplied by."""


def weight_scales(kernel: Kernel) -> dict[int, float]:
    """Powers of two that keep a chain's results near 1, so that a rounding in one product stays small in the next."""
    members = kernel.products if isinstance(kernel, Chain) and kernel.arithmetic.operands.is_float else ()
    return {
        member.right.buffer: 2.0 ** -min(math.prod(member.typical_extents[-2:]).bit_length() // 2, _MOST_HALVINGS)
        for member in members
    }


def run_trial(setting: Setting, candidate: Runnable) -> Verdict:
    device = opened_device(setting.backend)
    with device.active():
        return _bench(setting).judge(candidate)


@functools.cache
def opened_device(backend: Backend) -> Device:
    return backend.open_device()


_benches: dict[str, _Bench] = {}


def _bench(setting: Setting) -> _Bench:
    if setting.key not in _benches:
        _benches.clear()
        _benches[setting.key] = _Bench(setting, opened_device(setting.backend))
    return _benches[setting.key]


@functools.lru_cache(maxsize=64)
def _pattern(dtype: DType, seed: int, scale: float = 1) -> Array:
    """Small multiples of a quarter, never zero. Their products and sums are exact in every precision.

    Kernels clamp the indices that they read, so any integers are valid ones.
    """
    generator = np.random.default_rng(seed)
    if dtype.is_float:
        return np.asarray(generator.choice([-4, -3, -2, -1, 1, 2, 3, 4], _PATTERN_LENGTH) / 4 * scale, dtype.numpy)
    if dtype is DType.INT8:
        # Sums of larger codes would mostly saturate as they are quantised, and hide what is wrong with them.
        return np.asarray(generator.choice([-2, -1, 1, 2], _PATTERN_LENGTH), dtype.numpy)
    return generator.integers(0, 2 if dtype is DType.BOOL else 16, _PATTERN_LENGTH).astype(dtype.numpy)


@dataclass(frozen=True)
class _Result:
    got: Memory
    wanted: Memory
    counts: Memory
    count_bytes: int
    compare: Script


class _Bench:
    def __init__(self, setting: Setting, device: Device) -> None:
        self._setting = setting
        self._device = device
        self._own_stream = device.new_stream()
        self._stream = self._own_stream.handle
        self._packed: dict[tuple[int, Packing], Memory] = {}
        slots = enumerate(setting.slots)
        self._buffers = {place: self._filled(place, slot) for place, slot in slots if place not in setting.comparers}
        self._results = {place: self._result(setting.slots[place], own) for place, own in setting.comparers.items()}
        wanted = {place: result.wanted for place, result in self._results.items()}
        memory = self._memory(setting.reference.implementation, wanted)
        device.script(self._dispatches(setting.reference, [[item.address for item in memory]])).run(self._stream)
        device.synchronize(self._stream)

    def _result(self, slot: Slot, comparer: Runnable) -> _Result:
        block_bytes = comparison.CHUNK * comparison.WIDTH * slot.dtype.itemsize
        chunks = -(-(slot.typical_bytes + 2 * _GUARD_BYTES) // block_bytes)
        got, wanted = (self._guarded(chunks * block_bytes - 2 * _GUARD_BYTES) for _ in range(2))
        counts = self._device.allocate(chunks * comparison.WIDTH)
        addresses = [got.address - _GUARD_BYTES, wanted.address - _GUARD_BYTES, counts.address]
        compare = self._device.script(self._dispatches(comparer, [addresses], {comparison.CHUNKS: chunks}))
        return _Result(got, wanted, counts, chunks * comparison.WIDTH, compare)

    def judge(self, candidate: Runnable) -> Verdict:
        device, implementation = self._device, candidate.implementation
        got = {place: result.got for place, result in self._results.items()}
        memory = self._memory(implementation, got)
        # In a network each kernel finds its weights cold, so each launch that is timed gets a copy of its own.
        is_small = all(result.bytes < 16 << 20 for result in got.values())
        copies = _MOST_WEIGHT_COPIES if device.gpu is not None and is_small else 1
        versions = [memory] + [
            [self._duplicate(item) if place in implementation.packings else item for place, item in enumerate(memory)]
            for _ in range(copies - 1)
        ]
        script = device.script(
            self._dispatches(candidate, [[item.address for item in version] for version in versions])
        )
        times: list[float] = []
        for _ in range(_CHECKS):
            for scratch in (*got.values(), *memory[len(self._setting.slots) :]):
                self._poison(scratch)
            times += device.time_us(script, self._stream, 1, cold=True)
            if wrong := sum(map(self._count_differences, self._results.values())):
                return Verdict(failure=f"it gave {wrong:,} wrong values")
        more = min(int(_TIMING_US / max(min(times), 1)) - _CHECKS, 12)
        times += device.time_us(script, self._stream, more, cold=True) if more > 0 else []
        # Other work only ever adds to a CPU's time. So do a GPU's late launches, but its clock wanders both ways.
        return Verdict(round(sorted(times)[0 if device.gpu is None else len(times) // 4] / copies, 3))

    def _count_differences(self, result: _Result) -> int:
        counts = np.empty(result.count_bytes, np.uint8)
        result.compare.run(self._stream)
        self._device.read(view_of(counts, "", None), result.counts.address, self._stream)
        return int(counts.sum(dtype=np.int64))

    def _dispatches(
        self, runnable: Runnable, address_sets: Sequence[Sequence[int]], known: Mapping[sizes.Symbol, int] | None = None
    ) -> list[Dispatch]:
        backend = self._setting.backend
        linked = backend.link(self._setting.support, runnable.binaries)
        functions = self._device.load(linked.modules, linked.entries)

        def number(size: sizes.Size) -> int:
            return sizes.typical(sizes.with_symbols(size, known or {}))

        return [
            Dispatch(
                function,
                number(invocation.grid),
                [
                    number(item.size) if isinstance(item, SizeArgument) else 0 if item is None else addresses[item]
                    for item in invocation.arguments
                ],
                backend.overlaps_launches,
            )
            for addresses in address_sets
            for function, invocation in zip(functions, runnable.implementation.invocations, strict=True)
            if number(invocation.grid) > 0
        ]

    def _memory(self, implementation: Implementation, results: dict[int, Memory]) -> list[Memory]:
        buffers = self._buffers | results
        for place, packing in implementation.packings.items():
            if (place, packing) not in self._packed:
                slot = self._setting.slots[place]
                pattern = _pattern(slot.dtype, place, self._setting.scales.get(place, 1))
                contents = packed(np.resize(pattern, math.prod(map(sizes.low, slot.shape))), slot, packing)
                if len(self._packed) > 2 * len(implementation.packings):
                    self._packed.clear()
                self._packed[place, packing] = self._guarded(contents.nbytes)
                self._device.write(self._packed[place, packing].address, view_of(contents, "", None), self._stream)
            buffers[place] = self._packed[place, packing]
        return [buffers[place] for place in sorted(buffers)] + [
            self._guarded(slot.typical_bytes) for slot in implementation.workspace
        ]

    def _guarded(self, size_bytes: int) -> Memory:
        """Poisoned memory with more on both sides, so that stray reads and writes show in the comparison."""
        whole = self._device.allocate(size_bytes + 2 * _GUARD_BYTES)
        memory = dataclasses.replace(whole, address=whole.address + _GUARD_BYTES, bytes=size_bytes)
        self._poison(memory)
        return memory

    def _poison(self, memory: Memory) -> None:
        self._device.fill(memory.address - _GUARD_BYTES, _POISON, memory.bytes + 2 * _GUARD_BYTES, self._stream)

    def _duplicate(self, memory: Memory) -> Memory:
        copy = self._device.allocate(memory.bytes)
        self._device.copy(copy.address, memory.address, memory.bytes, self._stream)
        return copy

    def _filled(self, place: int, slot: Slot) -> Memory:
        memory = self._guarded(slot.typical_bytes)
        start = _pattern(slot.dtype, place)[: memory.bytes // slot.dtype.itemsize]
        self._device.write(memory.address, view_of(start, "", None), self._stream)
        done = start.nbytes
        while done < memory.bytes:
            self._device.copy(memory.address + done, memory.address, min(done, memory.bytes - done), self._stream)
            done *= 2
        return memory
