"""Checking and timing one tactic on synthetic data, in a worker process."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends import varlen
from tensorkiln.backends.base import LATE, WAITS, Address, Backend, Implementation, LaunchArgument, Packing
from tensorkiln.backends.code import Binary
from tensorkiln.dtypes import Array, DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.kernels import AttentionKernel, Chain, Contraction, GemvKernel, Kernel, Slot
from tensorkiln.ir.packed_weights import WORD, Code
from tensorkiln.ir.scalars import Store
from tensorkiln.linker.choices import Runnable
from tensorkiln.runtime.device import Device, Dispatch, LaunchList, Memory
from tensorkiln.runtime.tensors import view_of
from tensorkiln.tuning.cache import Measurement
from tensorkiln.tuning.measuring import comparison
from tensorkiln.tuning.measuring.judge import POISON, Judge, Reader
from tensorkiln.tuning.oracle.evaluator import Oracle

_GUARD_BYTES = 4096
_PATTERN_LENGTH = 100_003
_CHECKS = 3
_TIMING_US = 20_000
_MOST_IDLE_BYTES = 64 << 20
"""Of packed weights that are kept for a later trial."""
_MOST_WEIGHT_COPIES = 8
_MOST_HALVINGS = 5


@dataclass(frozen=True)
class TrialSetup:
    """What all the trials of one kernel share."""

    key: str
    backend: Backend
    support: tuple[Binary, ...]
    kernel: Kernel
    comparers: Mapping[int, Runnable]
    """For each slot that it stores to."""


@dataclass(frozen=True)
class Witness:
    """Another tactic, whose whole result a candidate's is compared with."""

    id: str
    runnable: Runnable


@dataclass(frozen=True)
class WrongWitness:
    """The outcome of a trial that has to be repeated with another witness."""

    failure: str


def _weight_scales(kernel: Kernel) -> dict[int, float]:
    """Powers of two that keep a chain's results near 1, so that a rounding in one GEMM stays small in the next."""
    members = kernel.gemms if isinstance(kernel, Chain) and kernel.arithmetic.operands.is_float else ()
    return {
        member.right.buffer: 2.0 ** -min(math.prod(member.typical_extents[-2:]).bit_length() // 2, _MOST_HALVINGS)
        for member in members
    }


def run_witness(setup: TrialSetup, witness: Witness) -> None:
    """By itself, so that a crash is not blamed on a candidate."""
    with opened_device(setup.backend).active():
        _bench(setup).run_witness(witness)


def run_trial(setup: TrialSetup, candidate: Runnable, witness: Witness | None) -> Measurement | WrongWitness:
    with opened_device(setup.backend).active():
        return _bench(setup).run_trial(candidate, witness)


def open_device(backend: Backend) -> None:
    """Ahead of the first trial, as it can take seconds."""
    opened_device(backend)


@functools.cache
def opened_device(backend: Backend) -> Device:
    return backend.open_device()


_benches: dict[str, _Bench] = {}


def _bench(setup: TrialSetup) -> _Bench:
    if setup.key not in _benches:
        _benches.clear()
        _benches[setup.key] = _Bench(setup, opened_device(setup.backend))
    return _benches[setup.key]


@functools.lru_cache(maxsize=64)
def _pattern(dtype: DType, seed: int, scale: float = 1) -> Array:
    """Small multiples of a quarter, never zero. Their products and sums are exact in every precision.

    Kernels clamp the indices that they read, so any integers are valid ones.
    """
    generator = np.random.default_rng(seed)
    if dtype.is_float:
        return np.asarray(generator.choice([-4, -3, -2, -1, 1, 2, 3, 4], _PATTERN_LENGTH) / 4 * scale, dtype.numpy)
    if dtype is DType.INT8:
        # Sums of larger integers would mostly saturate as they are quantised, and hide what is wrong with them.
        return np.asarray(generator.choice([-2, -1, 1, 2], _PATTERN_LENGTH), dtype.numpy)
    return generator.integers(0, 2 if dtype is DType.BOOL else 16, _PATTERN_LENGTH).astype(dtype.numpy)


@functools.cache
def _code_pattern(code: Code) -> Array:
    """Words of the codes whose numbers are small, so that sums of their products are exact too."""
    numbers = abs(code.numbers - code.usual_zero)
    small = np.flatnonzero((numbers <= 8) & (numbers * 2 % 1 == 0)).astype(np.uint32)
    codes = np.random.default_rng(0).choice(small, (_PATTERN_LENGTH, code.per_word))
    return np.asarray((codes << np.arange(0, WORD.bits, code.bits)).sum(1).astype(WORD.numpy))


@functools.cache
def _whole_steps_pattern(dtype: DType) -> Array:
    """Data that INT8 holds exactly, as every run of them reaches 127 steps."""
    steps = _pattern(DType.FLOAT32, 0) * 96
    steps[::4] = np.copysign(127, steps[::4])
    return np.asarray(steps / 128, dtype.numpy)


def _sequence_patterns(kernel: Kernel) -> dict[int, Array]:
    """Sequences of uneven lengths around the typical one, longest first. Where they are not whole, they are causal."""
    if not isinstance(kernel, AttentionKernel) or (own := kernel.sequences) is None or kernel.key_range is None:
        return {}
    queries, keys, count, most = map(sizes.typical, (kernel.m.extent, kernel.key.extent, own.count, own.most_keys))
    filled = max(min(count, queries, keys), 1)
    room = min(sizes.typical(own.most_queries) / queries, most / keys if own.is_whole else 1) * filled
    spread = max(min(0.5, room - 1, min(queries, keys) / filled - 1), 0) * (filled > 1)
    empty = sizes.typical(varlen.sequence_count(kernel)) - filled
    shares = np.cumsum([0, *np.linspace(1 + spread, 1 - spread, filled), *[0] * empty]) / filled
    rows, seen = (np.floor(shares * whole + 0.501).astype(np.int32) for whole in (queries, keys))
    after = np.searchsorted(rows, np.arange(queries), side="right")
    ahead = 0 if own.is_whole else rows[after] - 1 - np.arange(queries)
    stops = np.maximum(seen[after] - ahead, seen[after - 1] + 1)
    ends = np.maximum(seen[after - 1], stops - most), stops
    loads = (scalars.loads(scalars.Index(DType.INT32, bound))[0] for bound in kernel.key_range)
    patterns = {load.buffer: end.astype(load.dtype.numpy) for load, end in zip(loads, ends, strict=True)}
    return patterns | {kernel.spans[0].buffer: np.stack([rows[:-1], rows[1:], seen[:-1], seen[1:]], 1).ravel()}


def _packed_patterns(kernel: Kernel) -> dict[int, Array]:
    if not isinstance(kernel, Contraction) or kernel.packed is None:
        return {}
    code, patterns = kernel.packed.encoding.code, dict[int, Array]()
    side = kernel.side.packed if isinstance(kernel, GemvKernel) and kernel.side else None
    for words, scales, *zeros in (own.loads.present for own in (kernel.packed, side) if own):
        patterns |= {words.buffer: _code_pattern(code), scales.buffer: _pattern(scales.dtype, scales.buffer)}
        for own in zeros:
            patterns[own.buffer] = (_pattern(DType.UINT8, 0) + np.uint8(code.usual_zero - 8)).astype(own.dtype.numpy)
    if kernel.packed.encoding.allows_int8_data:
        patterns[kernel.left.buffer] = _whole_steps_pattern(kernel.left.dtype)
    return patterns


@dataclass
class _Result:
    got: Memory
    witnessed: Memory
    gaps: Memory
    compare: LaunchList
    judge: Judge
    dtype: DType
    cleared: Array | None = None
    """In this trial, the last gaps for which both results were found to be right."""


class _Bench:
    def __init__(self, setup: TrialSetup, device: Device) -> None:
        self._setup = setup
        self._device = device
        self._own_stream = device.new_stream()
        self._stream = self._own_stream.handle
        self._slots, self._scales = setup.kernel.slots, _weight_scales(setup.kernel)
        self._packed_patterns = _packed_patterns(setup.kernel)
        self._patterns = self._packed_patterns | _sequence_patterns(setup.kernel)
        self._sizes: dict[sizes.Size, Memory] = {}
        self._packed: dict[tuple[int, Packing], Memory] = {}
        self._buffers: dict[int, Memory] = {}
        read = (place for place in range(len(self._slots)) if place not in setup.comparers)
        oracle = Oracle(setup.kernel, {place: self._pattern(place) for place in read})
        self._results = {store.buffer: self._result(store, oracle) for store in setup.kernel.stores}
        self._witness: str | None = None

    def _pattern(self, place: int) -> Array:
        if place in self._patterns:
            return self._patterns[place]
        return _pattern(self._slots[place].dtype, place, self._scales.get(place, 1))

    def _result(self, store: Store, oracle: Oracle) -> _Result:
        slot, comparer = self._slots[store.buffer], self._setup.comparers[store.buffer]
        block_bytes = comparison.CHUNK * comparison.WIDTH * slot.dtype.itemsize
        chunks = sizes.ceil_divide(slot.typical_bytes + 2 * _GUARD_BYTES, block_bytes)
        got, witnessed = (self._guarded(chunks * block_bytes - 2 * _GUARD_BYTES) for _ in range(2))
        gaps = dataclasses.replace(self._device.allocate(count := chunks * comparison.WIDTH), bytes=count)
        addresses = [got.address - _GUARD_BYTES, witnessed.address - _GUARD_BYTES, gaps.address]
        compare = self._device.launch_list(self._dispatches(comparer, [addresses], {comparison.CHUNKS: chunks}))
        tolerance = comparison.tolerance_for(self._setup.kernel, store)
        judge = Judge(oracle, store.buffer, slot.typical_bytes // slot.dtype.itemsize, tolerance)
        return _Result(got, witnessed, gaps, compare, judge, slot.dtype)

    def run_witness(self, witness: Witness) -> None:
        if witness.id != self._witness:
            results = {place: result.witnessed for place, result in self._results.items()}
            for result in results.values():
                self._poison(result)
            memory = self._memory(witness.runnable.implementation, results)
            launch_list = self._device.launch_list(
                self._dispatches(witness.runnable, [[item.address for item in memory]])
            )
            launch_list.run(self._stream)
            self._device.synchronize(self._stream)
            self._witness = witness.id

    def run_trial(self, candidate: Runnable, witness: Witness | None) -> Measurement | WrongWitness:
        if witness is not None:
            self.run_witness(witness)
        device, implementation = self._device, candidate.implementation
        got = {place: result.got for place, result in self._results.items()}
        memory = self._memory(implementation, got)
        # In a network each kernel finds its weights cold, so each launch that is timed gets a copy of its own.
        is_small = all(result.bytes < 16 << 20 for result in got.values())
        copies = _MOST_WEIGHT_COPIES if device.gpu is not None and is_small else 1
        apart = (*implementation.packings, *self._packed_patterns)
        weights = {place: self._copies(memory[place], copies) for place in apart}
        versions = [
            [weights[place][copy] if place in weights else item for place, item in enumerate(memory)]
            for copy in range(copies)
        ]
        launch_list = device.launch_list(
            self._dispatches(candidate, [[item.address for item in version] for version in versions])
        )
        times: list[float] = []
        for check in range(_CHECKS):
            for scratch in (*got.values(), *memory[len(self._slots) :]):
                self._poison(scratch)
            times += device.time_us(launch_list, self._stream, 1, cold=True)
            for result in self._results.values():
                if check == 0:
                    result.cleared = None
                    if fault := result.judge.sampled_fault(self._reader(result.got, result.dtype)):
                        return Measurement(failure=fault)
                if witness is not None and (outcome := self._compare(result)):
                    return outcome
        more = min(int(_TIMING_US / max(min(times), 1)) - _CHECKS, 12)
        times += device.time_us(launch_list, self._stream, more, cold=True) if more > 0 else []
        # Other work only ever adds to a CPU's time. So do a GPU's late launches, but its clock wanders both ways.
        return Measurement(round(sorted(times)[0 if device.gpu is None else len(times) // 4] / copies, 3))

    def _compare(self, result: _Result) -> Measurement | WrongWitness | None:
        result.compare.run(self._stream)
        gaps = self._reader(result.gaps, DType.UINT8)(0, result.gaps.bytes)
        if not gaps.any() or (result.cleared is not None and np.array_equal(gaps, result.cleared)):
            return None
        readers = (self._reader(own, result.dtype) for own in (result.got, result.witnessed))
        fault, witness_fault = result.judge.disputed_faults(gaps, -_GUARD_BYTES // result.dtype.itemsize, *readers)
        result.cleared = gaps
        return Measurement(failure=fault) if fault else WrongWitness(witness_fault) if witness_fault else None

    def _reader(self, memory: Memory, dtype: DType) -> Reader:
        def read(offset: int, count: int) -> Array:
            raw = np.empty(count * dtype.itemsize, np.uint8)
            self._device.read(view_of(raw, "", None), memory.address + offset * dtype.itemsize, self._stream)
            return raw.view(dtype.numpy)

        return read

    def _dispatches(
        self, runnable: Runnable, address_sets: Sequence[Sequence[int]], known: Mapping[sizes.Symbol, int] | None = None
    ) -> list[Dispatch]:
        backend = self._setup.backend
        linked = backend.link(self._setup.support, runnable.binaries)
        functions = self._device.load(linked.modules, linked.entries)

        def number(size: sizes.Size) -> int:
            return sizes.typical(sizes.with_symbols(size, known) if known else size)

        def argument(item: LaunchArgument, addresses: Sequence[int], *, is_late: bool) -> int:
            if item is None:
                return 0
            if isinstance(item, Address):
                return addresses[item.slot] + item.offset_bytes
            if item == WAITS and is_late:
                return LATE
            return self._holder(item.size).address if item.is_address else number(item.size)

        return [
            Dispatch(
                function,
                number(invocation.grid),
                [argument(item, addresses, is_late=invocation.can_start_early) for item in invocation.arguments],
                backend.has_pdl,
            )
            for addresses in address_sets
            for function, invocation in zip(functions, runnable.implementation.invocations, strict=True)
            if number(invocation.grid) > 0
        ]

    def _holder(self, size: sizes.Size) -> Memory:
        if size not in self._sizes:
            contents = np.array([sizes.typical(size)], np.int64)
            self._sizes[size] = self._device.allocate(contents.nbytes)
            self._device.write(self._sizes[size].address, view_of(contents, "", None), self._stream)
        return self._sizes[size]

    def _packed_weights(self, place: int, packing: Packing) -> Memory:
        slot, pattern = self._slots[place], self._pattern(place)
        (batch, count, *depth), memory = map(sizes.low, slot.shape), self._guarded(packing.length * slot.dtype.itemsize)
        address = memory.address
        for columns, own in packing.strips(slot.most_bytes):
            taken = range(count)[columns]
            part = np.resize(np.roll(pattern, -taken.start * math.prod(depth)), (batch, len(taken), *depth))
            contents = own.apply(part.astype(slot.dtype.numpy, copy=False))
            self._device.write(address, view_of(contents, "", None), self._stream)
            address += contents.nbytes
        return memory

    def _memory(self, implementation: Implementation, results: dict[int, Memory]) -> list[Memory]:
        buffers, wanted = dict(results), implementation.packings.items()
        for key in [key for key, own in self._packed.items() if key not in wanted and own.bytes > _MOST_IDLE_BYTES]:
            del self._packed[key]
        for place, packing in wanted:
            if (place, packing) not in self._packed:
                if len(self._packed) > 2 * len(wanted):
                    self._packed.clear()
                self._packed[place, packing] = self._packed_weights(place, packing)
            buffers[place] = self._packed[place, packing]
        for place, slot in enumerate(self._slots):
            if place not in buffers:
                buffers[place] = self._buffers[place] = self._buffers.get(place) or self._filled(place, slot)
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
        self._device.fill(memory.address - _GUARD_BYTES, POISON, memory.bytes + 2 * _GUARD_BYTES, self._stream)

    def _copies(self, memory: Memory, count: int) -> list[Memory]:
        """The first is itself. The others share one allocation, as a driver takes long over each."""
        if count == 1:
            return [memory]
        stride = sizes.round_up(memory.bytes, _GUARD_BYTES)
        whole = self._device.allocate((count - 1) * stride)
        others = [Memory(whole.address + number * stride, memory.bytes, whole) for number in range(count - 1)]
        for other in others:
            self._device.copy(other.address, memory.address, memory.bytes, self._stream)
        return [memory, *others]

    def _filled(self, place: int, slot: Slot) -> Memory:
        memory = self._guarded(slot.typical_bytes)
        start = self._pattern(place)[: memory.bytes // slot.dtype.itemsize]
        self._device.write(memory.address, view_of(start, "", None), self._stream)
        done = start.nbytes
        while done < memory.bytes:
            self._device.copy(memory.address + done, memory.address, min(done, memory.bytes - done), self._stream)
            done *= 2
        return memory
