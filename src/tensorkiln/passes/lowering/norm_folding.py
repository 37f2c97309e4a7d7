"""Folding a layer or RMS norm into the GEMMs around it, so that it is no kernel of its own.

The GEMM before it stores its result times the norm's scale, and the sums of each run of a row. What is left of the norm
is one factor and one offset for each row, which a GEMM after it applies to its accumulators:

    ((x - centre) * factor * scale + shift) @ W = factor * ((x * scale) @ W - centre * (scale @ W)) + shift @ W

So the weights stay as they are. One rounding to half precision takes the place of two. The variance comes from the
sum of squares in FP32, which loses far less than storing x in half precision does.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from tensorkiln.constants.tracing import peek, products_with
from tensorkiln.dtypes import Array, DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Guard
from tensorkiln.ir.kernels import MOST_GEMV_ROWS, Contraction, Slot
from tensorkiln.ir.scalars import RUN, Accumulator, Apply, Load, RunSum, Scalar, Store, Substitution, apply
from tensorkiln.ir.sizes import Axis, Size
from tensorkiln.ir.steps import Buffer, Call, Routine, Step, users_in
from tensorkiln.passes.lowering.row_norms import Moment, RowNorm, column_vector, row_norm_of
from tensorkiln.passes.lowering.slots import with_kernel

_FLOAT = DType.FLOAT32
_WIDEST = 64 * RUN
_MOST_BYTES = 2 << 20
"""That the GEMM before it stores. Beyond this, on an H100, the longer epilogues cost what the launch did."""
_WIDEST_SPREAD = 32
"""Between a scale's peak and its mean magnitude. With more, small results could lose bits as they are scaled down."""
_LEAST_VARIANCE = 2.0**-20
"""Over the mean square. Half precision can't tell apart the elements of a row with less."""
_add, _multiply = (functools.partial(apply, function) for function in (Function.ADD, Function.MULTIPLY))


def fold_norms(routine: Routine) -> Routine:
    steps: list[Step | None] = list(routine.steps)
    users = users_in(routine)
    ports = {*routine.inputs.values(), *routine.outputs.values()}
    for place, call in enumerate(routine.steps):
        if not isinstance(call, Call) or call.starts or not (norm := row_norm_of(call.kernel)) or call.written in ports:
            continue
        source, (first, *readers) = call.buffers[norm.source], users[call.written]
        producer, *others = users[source]
        fold = _Fold(call, norm, keeps_source=others != [place] or source in ports)
        is_straight = all(isinstance(own, Call | Guard | None) for own in steps[producer:place])
        is_changed = any(isinstance(own := steps[at], Call) and source in own.all_written for at in others)
        is_held = not routine.fp32_layers.isdisjoint(call.layers)
        if not (fold.is_worthwhile and first == place and readers and is_straight) or is_changed or is_held:
            continue
        if not (producing := fold.producing(steps[producer])):
            continue
        changed = {producer: producing} | {at: fold.reading(steps[at]) for at in readers}
        if None not in changed.values():
            for at, new in (*changed.items(), (place, None)):
                steps[at] = new
    return dataclasses.replace(routine, steps=[step for step in steps if step is not None])


class _Editor:
    """A GEMM that is given further buffers."""

    def __init__(self, call: Call, kernel: Contraction) -> None:
        self.call, self.kernel, self._buffers = call, kernel, list(call.buffers)

    @staticmethod
    def of(step: Step | None, rows: Size) -> _Editor | None:
        if not isinstance(step, Call) or type(kernel := step.kernel) is not Contraction or step.starts:
            return None
        is_plain = kernel.has_weights and not kernel.has_prologue and kernel.arithmetic.operands.is_half
        is_matmul = (kernel.batch.extent, kernel.m.extent, kernel.tap.extent) == (1, rows, 1)
        return _Editor(step, kernel) if is_plain and is_matmul and step.is_timeable else None

    def load(self, buffer: Buffer, offset: Size) -> Load:
        self._buffers.append(buffer)
        return Load(buffer.slot.dtype, len(self._buffers) - 1, offset)

    def vector(self, contents: Array) -> Load:
        """With an element for each column, or one for all."""
        buffer = Buffer(Slot(_FLOAT, contents.shape, constant=True), contents)
        return self.load(buffer, self.kernel.n if contents.size > 1 else 0)

    def is_at(self, load: Load, column: Axis) -> bool:
        """Whether it is of the element in that column of a dense matrix."""
        return load.indices == (self.kernel.m * column.extent + column,)

    def finished(self, layers: Sequence[str], **changes: object) -> Call:
        slots = (*self.kernel.slots, *(own.slot for own in self._buffers[len(self.kernel.slots) :]))
        call = dataclasses.replace(self.call, layers=tuple(dict.fromkeys(layers)))
        return with_kernel(call, dataclasses.replace(self.kernel, slots=slots, **changes), self._buffers)  # type: ignore[arg-type]


class _Fold:
    """The scale is divided by its largest magnitude, the `peak`, so that the scaled result can't overflow."""

    def __init__(self, call: Call, norm: RowNorm, *, keeps_source: bool) -> None:
        self._keeps_source = keeps_source
        self._call, self._norm, self._source = call, norm, call.buffers[norm.source]
        self._scale, self._shift = (
            None if at is None else _vector(call.buffers[at]) for at in (norm.scale, norm.shift)
        )
        self._peak = None if self._scale is None else np.maximum(abs(self._scale).max(keepdims=True), np.float32(1e-30))
        self._sums = {power: Buffer(Slot(_FLOAT, (norm.width // RUN, norm.rows))) for power in norm.powers}

    @property
    def is_worthwhile(self) -> bool:
        norm, result = self._norm, self._call.written.slot
        is_half = result.dtype.is_half and self._source.slot.dtype is result.dtype
        is_small = norm.width <= _WIDEST and result.typical_bytes * (1 + self._keeps_source) <= _MOST_BYTES
        if not (is_half and is_small and norm.width % RUN == 0 and sizes.typical(norm.rows) > MOST_GEMV_ROWS):
            return False
        return self._scale is None or bool((own := abs(peek(self._scale))).max() <= _WIDEST_SPREAD * own.mean())

    def producing(self, step: Step | None) -> Call | None:
        if not (gemm := _Editor.of(step, self._norm.rows)) or gemm.call.all_written != [self._source]:
            return None
        kernel, store = gemm.kernel, gemm.kernel.store
        if kernel.n.extent != self._norm.width or not gemm.is_at(store.address, kernel.n):
            return None
        is_cast = isinstance(store.value, Apply) and store.value.function is Function.CAST
        result = scalars.cast(store.value.operands[0] if is_cast else store.value, _FLOAT)
        scaled = result if self._scale is None else _multiply(result, gemm.vector(self._scale / self._peak))
        slot = gemm.load(self._call.written, store.offset).buffer
        stores = [Store(slot, store.offset, scalars.cast(scaled, store.value.dtype)), *[store] * self._keeps_source]
        for power, sums in self._sums.items():
            address = gemm.load(sums, kernel.n // RUN * kernel.m.extent + kernel.m)
            total = RunSum(_FLOAT, result if power == 1 else _multiply(result, result))
            stores.insert(0, Store(address.buffer, address.offset, total, (-(kernel.n % RUN),)))
        call = gemm.finished((*gemm.call.layers, *self._call.layers), store=scalars.all_of(stores))
        return call if self._keeps_source else dataclasses.replace(call, location=None)

    def reading(self, step: Step | None) -> Call | None:
        """For a GEMM that has the norm's result as its data, or in its epilogue, as a residual."""
        if not (gemm := _Editor.of(step, self._norm.rows)) or self._call.written in gemm.call.all_written:
            return None
        kernel, width, result = gemm.kernel, self._norm.width, self._call.written
        residuals = [own for own in scalars.loads(kernel.store.value) if gemm.call.buffers[own.buffer] is result]
        is_data = gemm.call.buffers[kernel.left.buffer] is result
        reads = [*((own, kernel.n) for own in residuals), *[(kernel.left, kernel.k)] * is_data]
        if not all(gemm.is_at(load, column) and column.extent == width for load, column in reads):
            return None
        moments = Substitution({}, replace=scalars.swapping(self._moments(gemm)))
        centre, factor = self._norm.centre and moments.scalar(self._norm.centre), moments.scalar(self._factor)
        offset = centre and apply(Function.NEGATE, _multiply(centre, factor))
        factor = factor if self._peak is None else _multiply(factor, gemm.vector(self._peak))

        def normalised(scaled: Scalar, scale: Array, shift: Array | None) -> Scalar:
            terms = [gemm.vector(shift)] if shift is not None else list[Scalar]()
            terms += [_multiply(offset, gemm.vector(scale))] if offset else []
            return functools.reduce(_add, [*terms, _multiply(factor, scaled)])

        scale = np.ones(width, np.float32) if self._scale is None else self._scale
        swaps: dict[Scalar, Scalar] = {
            own: scalars.cast(normalised(scalars.cast(own, _FLOAT), scale, self._shift), own.dtype) for own in residuals
        }
        swaps |= {scalars.cast(own, _FLOAT): value.operands[0] for own, value in swaps.items()}
        if is_data:
            biased, bias = _with_bias(gemm)
            weights, vectors = gemm.call.buffers[kernel.right.buffer], [scale, *_present(self._shift)]
            scales, *shifts = products_with(_as_stored(weights), np.stack(vectors))
            shifts += _present(bias)
            swaps[biased] = normalised(
                Accumulator(_FLOAT), scales, functools.reduce(np.add, shifts) if shifts else None
            )
        store = Substitution({}, replace=scalars.swapping(swaps)).store(kernel.store)
        return gemm.finished((*self._call.layers * is_data, *gemm.call.layers), store=store)

    @property
    def _factor(self) -> Scalar:
        """Zero for a row of equal numbers, where it would magnify the roundings that the centre does not cancel."""
        if self._norm.centre is None or self._norm.powers != [1, 2]:
            return self._norm.factor
        total, squares = Moment(_FLOAT, 1), Moment(_FLOAT, 2)
        of_mean = _multiply(_multiply(total, scalars.literal(1 / self._norm.width, _FLOAT)), total)
        spread = apply(Function.ABSOLUTE, apply(Function.SUBTRACT, squares, of_mean))
        is_flat = apply(Function.LESS, spread, _multiply(squares, scalars.literal(_LEAST_VARIANCE, _FLOAT)))
        return apply(Function.WHERE, is_flat, scalars.literal(0, _FLOAT), self._norm.factor)

    def _moments(self, gemm: _Editor) -> dict[Scalar, Scalar]:
        run, m = Axis("run", self._norm.width // RUN), gemm.kernel.m
        loads = {power: gemm.load(sums, run * m.extent + m) for power, sums in self._sums.items()}
        return {
            Moment(_FLOAT, power): scalars.Reduction(_FLOAT, Function.ADD, (run,), own) for power, own in loads.items()
        }


def _vector(constant: Buffer) -> Array:
    assert constant.contents is not None
    return constant.contents.reshape(-1).astype(np.float32)


def _as_stored(constant: Buffer) -> Array:
    """So that a refit can read it back from the engine."""
    assert constant.contents is not None
    return constant.contents.reshape(tuple(map(sizes.low, constant.slot.shape))).astype(constant.slot.dtype.numpy)


def _present(vector: Array | None) -> list[Array]:
    return [] if vector is None else [vector]


def _with_bias(gemm: _Editor) -> tuple[Scalar, Array | None]:
    """The accumulator's sum with a constant bias, and that bias, if it has no other use; else the accumulator."""
    kernel, total = gemm.kernel, Accumulator(_FLOAT)
    users = [node for node in kernel.nodes if total in node.operands]
    if len(users) == 1 and isinstance(user := users[0], Apply) and user.function is Function.ADD:
        slot = column_vector(kernel, user.arguments[user.arguments[0] == total], kernel.n)
        if slot is not None:
            return user, _vector(gemm.call.buffers[slot])
    return total, None
