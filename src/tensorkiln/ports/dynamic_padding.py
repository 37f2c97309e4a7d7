"""Dynamic padding, as in XLA: sizes that come from data stay on the device, so the host never waits to read them.

Each tensor with such a size is padded to its bound, and the padding may hold anything. A size becomes a scalar on the
device. It masks the padding wherever elements are combined, checked or scattered, and views that use it become gathers.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

from tensorkiln.dtypes import DType
from tensorkiln.errors import BuildError
from tensorkiln.interfaces import option
from tensorkiln.ir import control, primitives, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Guard, ModelGraph, Value, axes_of, binding
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, indexing, reductions, views
from tensorkiln.ir.sizes import Atom, Axis, Shape, Size
from tensorkiln.passes.graph.simplify import share_equal_values
from tensorkiln.text import first_few


def with_dynamic_padding(graph: ModelGraph) -> ModelGraph:
    """The same results, with no `Read`. Raises BuildError where a size from data can't stay on the device."""
    with core.within(core.Scope()) as scope:
        padder = _Padder()
        graph = share_equal_values(graph)
        names = {value: name for value, name in graph.names.items() if not sizes.unknowns(*value.shape)}
        padded = dataclasses.replace(graph, names=names).transform(padder.padded)
        for name, value in graph.outputs.items():
            if padder.is_from_data(*value.shape):
                raise BuildError(
                    f"The output {name!r} is {value}, whose size comes from data but is not the number of detections. "
                    f"If the model keeps only its first rows, ask for no more than those with "
                    f"{option('max_detections')}. Else cut it (onnx.utils.extract_model), or leave the option out."
                )
        guards = tuple(guard for guard in graph.guards if not padder.is_from_data(guard.left, guard.right))
        for guard in (guard for guard in graph.guards if guard not in guards):
            padder.check(guard)
    effects = (effect for effect in padded.effects if not isinstance(effect.primitive, control.Read))
    return dataclasses.replace(padded, guards=guards, effects=(*effects, *scope.effects))


class _Padder:
    def __init__(self) -> None:
        self._scalars: dict[Atom, Value] = {}
        self._first_reads: dict[tuple[Value, int], sizes.Symbol] = {}
        self._equals: dict[sizes.Symbol, Size] = {}
        """For each symbol, the first that was read from the same element."""

    def is_from_data(self, *given: Size) -> bool:
        return not self._scalars.keys().isdisjoint(sizes.unknowns(*given))

    def padded(self, value: Value, old: Value) -> Value:
        """`value` is `old` with padded operands."""
        shapes = (*old.shape, *(extent for operand in old.operands for extent in operand.shape))
        with core.building(*old.layers):
            match old.primitive:
                case control.Read() as read:
                    self._read(read, views.flatten(value.operands[0]))
                    return value
                case control.Keep():
                    return value
                case control.Control() if self._scalars:
                    raise _refusal("is a branch, a loop or a plugin after a size that comes from data")
                case primitives.Reindex(index, conditions) | primitives.Scatter(index, conditions):
                    formulas = (*index, *conditions)
                case primitives.SizeTensor(elements):
                    formulas = elements
                case primitives.Iota(position):
                    formulas = (position,)
                case primitives.Suppress(rounds):
                    formulas = (rounds,)
                case _:
                    formulas = ()
            return self._rebuilt(value, old) if self.is_from_data(*shapes, *formulas) else value

    def check(self, guard: Guard) -> None:
        """On the device."""
        excess = sizes.with_symbols(guard.left - guard.right, self._equals)
        if not (sizes.is_nonnegative(excess) and (guard.relation == ">=" or excess == 0)):
            with core.building(guard.layer):
                holds = (op.equal if guard.relation == "==" else op.less_equal)(0, self._computed(excess, {}))
                indexing.require(
                    holds, guard.message.replace("{left}", str(guard.left)).replace("{right}", str(guard.right))
                )

    def _read(self, read: control.Read, elements: Value) -> None:
        for place, symbol in enumerate(read.symbols):
            element = views.select(elements, 0, place)
            self._scalars[symbol] = op.clip(element, symbol.low, symbol.high)
            self._equals[symbol] = self._first_reads.setdefault((elements, place), symbol)
            if read.advice:
                complaint = f"{symbol.label!r} is not from {symbol.low} to {symbol.high}. {read.advice}"
                indexing.require(op.equal(element, self._scalars[symbol]), complaint)

    def _rebuilt(self, value: Value, old: Value) -> Value:
        shape, operands = self._bounded(old.shape), value.operands
        first = old.operands[0].shape if operands else ()
        match old.primitive:
            case primitives.SizeTensor(elements, denominator):
                stacked = views.stack([self._computed(element, {}) for element in elements], 0)
                numbers = op.cast(views.reshape(stacked, shape), old.dtype)
                return numbers if denominator == 1 else op.divide(numbers, denominator)
            case primitives.Iota(position):
                return op.cast(views.broadcast_to(self._computed(position, self._positions(old)), shape), old.dtype)
            case primitives.Reindex() as reindex:
                return self._reindexed(reindex, old, operands)
            case primitives.Scatter() as scatter:
                return self._scattered(scatter, old, operands)
            case primitives.Concat(axis) if self.is_from_data(*(part.shape[axis] for part in old.operands)):
                return self._joined(axis, old, operands)
            case primitives.Reduce(function, axes):
                terms = self._masked(operands[0], first, axes, function.identity(old.dtype))
                return reductions.reduce(function, terms, axes)
            case primitives.CheckIndex():
                fills = zip(operands, (0, 1), strict=True)
                operands = tuple(self._masked(own, old.shape, range(old.rank), fill) for own, fill in fills)
            case primitives.MatMul():
                pairs = zip(operands, old.operands, (-1, -2), strict=True)
                operands = tuple(self._masked(own, before.shape, [axis], 0) for own, before, axis in pairs)
            case primitives.Search():
                last = Function.MINIMUM.identity(operands[0].dtype)
                operands = (self._masked(operands[0], first, [-1], last), operands[1])
            case primitives.Sort(axis, bits):
                last = (1 << bits - 1) - 1
                keys = self._masked(operands[0], first, [axis], last)
                operands = (views.resized(keys, axis, sizes.maximum(keys.shape[axis], shape[axis]), last),)
            case primitives.Convolution() if not self.is_from_data(*first[1:], *old.operands[1].shape):
                pass
            case primitives.Elementwise() | primitives.Copy() | primitives.Concat() | primitives.Scan():
                pass
            case _:
                raise _refusal("can't work on a size that comes from data")
        return core.make(old.primitive, operands, old.dtype, shape)

    def _reindexed(self, reindex: primitives.Reindex, old: Value, operands: Sequence[Value]) -> Value:
        source, shape = operands[0], self._bounded(old.shape)
        leaves = self._positions(old) | self._lookups(reindex.lookups, operands[1:])
        moved = binding(old.axes, axes_of(shape))

        def position(formula: Size, extent: Size) -> Size | Value:
            if self.is_from_data(formula) or not sizes.variables(formula) <= moved.keys():
                return self._computed(formula, leaves)
            return sizes.clamp(sizes.substitute(formula, moved), 0, extent - 1)

        if 0 in source.shape:
            return views.expand(core.constant(reindex.fill, old.dtype), shape)
        index = list(map(position, reindex.index, source.shape))
        is_gather = any(isinstance(own, Value) for own in index)
        found = (views.gather if is_gather else views.reindex)(source, shape, index)  # type: ignore[arg-type]
        for condition in reindex.conditions:
            found = op.where(op.less_equal(0, self._computed(condition, leaves)), found, reindex.fill)
        return found

    def _scattered(self, scatter: primitives.Scatter, old: Value, operands: Sequence[Value]) -> Value:
        (updates, *others), given, shape = operands, old.operands[0], self._bounded(old.shape)
        leaves = self._positions(given) | self._lookups(scatter.lookups, others)
        inside = (extent - 1 - axis for axis, extent in zip(given.axes, given.shape, strict=True))
        margin = functools.reduce(
            op.minimum, (self._computed(own, leaves) for own in (0, *scatter.conditions, *inside))
        )
        index = [*(self._computed(own, leaves) for own in scatter.index), op.negate(margin)]
        (*plain, is_dropped), lookups = views.with_lookups(index, (*shape, 2), updates.shape)
        primitive = dataclasses.replace(scatter, index=tuple(plain), conditions=(-is_dropped,), lookups=tuple(lookups))
        return core.make(primitive, [updates, *lookups.values(), *others[len(scatter.lookups) :]], old.dtype, shape)

    def _joined(self, axis: int, old: Value, parts: Sequence[Value]) -> Value:
        shape = self._bounded(old.shape)
        starts = itertools.accumulate((part.shape[axis] for part in old.operands), initial=0)
        joined = views.expand(core.constant(0, old.dtype), shape)
        for part, start in zip(parts, starts, strict=False):
            if 0 not in part.shape:
                place = op.subtract(core.positions(shape, axis), self._computed(start, {}))
                index = [place if own == axis else position for own, position in enumerate(axes_of(shape))]
                joined = op.where(op.less_equal(0, place), views.gather(part, shape, index), joined)
        return joined

    def _masked(self, value: Value, shape: Shape, axes: Iterable[int], fill: float) -> Value:
        """With `fill` beyond `shape` along those axes."""
        for axis in (axis for axis in axes if self.is_from_data(shape[axis])):
            is_real = op.less(core.positions(self._bounded(shape), axis), self._computed(shape[axis], {}))
            value = op.where(is_real, value, fill)
        return value

    def _bounded(self, shape: Shape) -> Shape:
        return tuple(sizes.high(extent) if self.is_from_data(extent) else extent for extent in shape)

    def _positions(self, old: Value) -> dict[Atom, Value]:
        shape = self._bounded(old.shape)
        return {axis: core.positions(shape, place) for place, axis in enumerate(old.axes) if isinstance(axis, Axis)}

    def _lookups(self, axes: Sequence[Axis], tensors: Sequence[Value]) -> dict[Atom, Value]:
        return {
            axis: op.maximum(op.minimum(op.cast(tensor, DType.INT64), self._computed(axis.extent - 1, {})), 0)
            for axis, tensor in zip(axes, tensors, strict=False)
        }

    def _computed(self, size: Size, leaves: Mapping[Atom, Value]) -> Value:
        """A formula as an int64 tensor. `leaves` has its variables."""
        if isinstance(size, int) or not (size.variables or self.is_from_data(size)):
            return core.size_scalar(size)
        if isinstance(size, sizes.BinaryAtom):
            left, right = self._computed(size.left, leaves), self._computed(size.right, leaves)
            match size:
                case sizes.Minimum():
                    return op.minimum(left, right)
                case sizes.Maximum():
                    return op.maximum(left, right)
                case sizes.Remainder():
                    return op.modulo(left, right)
                case sizes.Quotient():
                    is_natural = min(sizes.low(size.left), sizes.low(size.right)) >= 0
                    return op.divide(left if is_natural else op.subtract(left, op.modulo(left, right)), right)
            raise _refusal("computes a size from data in floats")
        if isinstance(size, Atom):
            return leaves[size] if size in leaves else self._scalars[size]
        products = (
            functools.reduce(op.multiply, [self._computed(own, leaves) for own in monomial], core.size_scalar(factor))
            for monomial, factor in sizes.terms(size).items()
        )
        return functools.reduce(op.add, products)


def _refusal(reason: str) -> BuildError:
    return BuildError(
        f"{option('max_detections')} keeps sizes on the device, but {first_few(core.layers())} {reason}. Cut the model "
        "before it (onnx.utils.extract_model), or leave the option out."
    )
