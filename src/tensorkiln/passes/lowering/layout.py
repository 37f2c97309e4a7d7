"""Choosing each tensor's order and type in memory, and copying where a user needs another."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tensorkiln.dtypes import DType
from tensorkiln.ir import control, primitives, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Graph, Value, binding
from tensorkiln.ir.ops import core
from tensorkiln.ir.ops.packing import packed_source
from tensorkiln.ir.ops.views import resized
from tensorkiln.ir.scalars import Lookup, Scalar
from tensorkiln.ir.sizes import Axis, Shape
from tensorkiln.ir.state import StateTensor
from tensorkiln.passes.graph.attention import score_values
from tensorkiln.passes.graph.positions import is_coordinate
from tensorkiln.passes.graph.precision import overflows_float16
from tensorkiln.passes.lowering import orders
from tensorkiln.passes.lowering.biases import computed_terms, is_ragged, stored_terms
from tensorkiln.passes.lowering.in_place import values_in_state
from tensorkiln.passes.lowering.orders import Order
from tensorkiln.passes.target_info import TargetInfo

_DIVIDING_VIEW_COST = 6
_SEARCH_COST = 12
_MOST_TRACED_COST = 32
_MOST_SELECTED_PARTS = 8
_MOST_SELECTED_HEAVY_PARTS = 4
_LONGEST_NARROW_SUM = 256
_FEWEST_GATHERED_CHANNELS = 8
_FEWEST_TRANSPOSED, _SHORTEST_TRANSPOSED = 1 << 14, 8
_Read = Callable[[Value, Shape], Scalar]
_LEADERS = (primitives.Anchor, primitives.Reduce, primitives.RowWise)


@dataclass
class Layout:
    graph: Graph
    orders: dict[Value, Order] = field(default_factory=dict)
    types: dict[Value, DType] = field(default_factory=dict)
    """The type that each value has in memory, if it comes to be stored."""
    stored: set[Value] = field(default_factory=set)
    """The values that must be stored. A concatenation among them is assembled in place from its parts."""
    operand_views: set[Value] = field(default_factory=set)
    """The views that anchors read through, which must not be stored."""
    overwritten: set[Value] = field(default_factory=set)
    """The copies that their user changes in place."""
    in_state: dict[Value, StateTensor] = field(default_factory=dict)
    """The values that lie in the context's state."""

    def extents(self, value: Value) -> Shape:
        """What its strides follow from."""
        return self.in_state[value].extents if value in self.in_state else value.shape


@dataclass(frozen=True)
class Traced:
    """An element of a chain of views, as an element of the tensor under them or else zero."""

    base: Value
    index: Shape
    conditions: Shape
    views: tuple[Value, ...]


def expression_cost(value: Value) -> int:
    """How much a value adds to a kernel's expression. Each view that divides can multiply the size of an index."""
    view = value.primitive
    if isinstance(view, primitives.Reindex) and any(map(sizes.division_count, view.index + (view.inverse or ()))):
        return _DIVIDING_VIEW_COST
    return _SEARCH_COST if isinstance(view, primitives.Search) else 1


def trace_views(value: Value, index: Sequence[sizes.Size], read: _Read | None = None) -> Traced:
    """Data may decide a view's conditions, but not its index. `read` gives those data; else they stay unknown."""
    conditions: list[sizes.Size] = []
    views: list[Value] = []
    while isinstance(view := value.primitive, primitives.Reindex):
        gathers = any(lookup in sizes.variables(position) for lookup in view.lookups for position in view.index)
        if gathers or view.fill != 0 or sum(map(expression_cost, views)) > _MOST_TRACED_COST:
            break
        values = binding(value.axes, index)
        for lookup, data in zip(view.lookups, value.operands[1:], strict=True):
            values[lookup] = Lookup(read(data, tuple(index)), lookup.extent) if read else lookup
        conditions += [sizes.substitute(condition, values) for condition in view.conditions]
        index = [sizes.recombine(sizes.substitute(position, values)) for position in view.index]
        views.append(value)
        value = value.operands[0]
    return Traced(value, tuple(index), tuple(conditions), tuple(views))


def lay_out(graph: Graph, target_info: TargetInfo) -> Layout:
    planner = _Planner(Layout(graph), target_info)
    graph = graph.transform(planner.visit)
    outputs = {name: planner.output(value) for name, value in graph.outputs.items()}
    names = {**graph.names, **{value: name for name, value in outputs.items()}}
    return dataclasses.replace(planner.layout, graph=dataclasses.replace(graph, outputs=outputs, names=names))


class _Planner:
    def __init__(self, layout: Layout, target_info: TargetInfo) -> None:
        self.layout = layout
        self._target_info = target_info
        self._settled: set[Value] = set()
        """Values whose order and type an anchor relies on."""
        self._heavy: set[Value] = set()
        """Values that come from an anchor or a reduction."""
        self._written: set[Value] = set()
        """Those of them that its kernel could write, as no view on the way picks or repeats elements."""
        self._foreign: set[Value] = set()
        """Values of unknown range, such as masks and coordinates, that no anchor has had a part in."""
        self._coordinates: set[Value] = set()
        self._copies: dict[tuple[Value, Order, DType], Value] = {}
        self._for_anchors = _read_by_anchors_alone(layout.graph)
        self._vector = max(target_info.load_bytes // DType.FLOAT16.itemsize, 1)
        self._masks, self._biases = computed_terms(layout.graph), stored_terms(layout.graph, self._vector)
        self._in_state = values_in_state(layout.graph)
        attentions = (value for value in layout.graph.values() if isinstance(value.primitive, primitives.Attention))
        self._scores = {value for own in attentions for value in score_values(own.operands[0])}
        self._epilogue_orders: dict[Value, Order] = {}

    def visit(self, value: Value, original: Value) -> Value:
        if original in self._in_state:
            return self._kept(value, self._in_state[original])
        if isinstance(value.primitive, primitives.Anchor | primitives.Scores):
            value = self._with_readable_operands(value, value.primitive.arithmetic.operands)
        elif isinstance(value.primitive, control.Control | control.Result | primitives.Update):
            return self._with_dense_operands(value)
        elif isinstance(value.primitive, primitives.Concat) and self._is_worth_assembling(value):
            value = value.with_operands([self._note(_copy_of(part, value)) for part in value.operands])
            self.layout.stored.add(value)
        elif isinstance(value.primitive, primitives.Reindex) and len(value.primitive.lookups) > 1:
            value = self._with_channels_last(value, value.primitive)
        elif isinstance(value.primitive, primitives.Elementwise):
            pairs = zip(value.operands, original.operands, strict=True)
            value = value.with_operands([own if old in self._masks else self._table(own, value) for own, old in pairs])
            if self._target_info.transposes_apart and original not in self._scores:
                value = self._in_its_epilogues_order(value)
        if original in self._for_anchors:
            self._for_anchors.add(value)
        return self._bias(self._note(value), self._biases[original]) if original in self._biases else self._note(value)

    def _kept(self, value: Value, tensor: StateTensor) -> Value:
        if isinstance(value.primitive, primitives.Concat):
            value = value.with_operands([self._note(_copy_of(part, value)) for part in value.operands])
        value = self._with_dense_operands(value)
        self._settle(value, orders.row_major(value.rank), tensor.dtype)
        self.layout.in_state[value] = tensor
        return value

    def _table(self, operand: Value, user: Value) -> Value:
        """A computed matrix that is broadcast, such as rotary angles, is stored whole and in its user's order."""
        layout, base = self.layout, trace_views(operand, operand.axes).base
        order = orders.natural_order(user, layout.orders)
        own, wanted = orders.significant(layout.orders[operand], operand.shape), orders.significant(order, user.shape)
        is_repeated = sizes.typical(sizes.product(user.shape)) > sizes.typical(sizes.product(operand.shape))
        if not is_repeated or len(own) < 2 or wanted[-1] not in own or base in layout.stored:
            return operand
        is_turned = isinstance(base.primitive, primitives.Elementwise) and own[-1] != wanted[-1]
        if is_turned or isinstance(base.primitive, primitives.Concat):
            return self._copy(operand, order, layout.types[operand], operand)
        return operand

    def _in_its_epilogues_order(self, value: Value) -> Value:
        """An epilogue would gather an operand that lies in another order, or scatter its result in that one."""
        lead = next((own for own in value.operands if own in self._written and own.shape == value.shape), None)
        if lead is None:
            return value
        order = self.layout.orders[lead]

        def turned(operand: Value) -> Value:
            is_large = _is_worth_transposing(trace_views(operand, operand.axes).base)
            is_needed = operand.array is None and is_large and self._is_across(operand, order)
            return self._copy(operand, order, self.layout.types[operand], operand) if is_needed else operand

        value = value.with_operands(list(map(turned, value.operands)))
        self._epilogue_orders[value] = order
        return value

    def _bias(self, value: Value, dtype: DType) -> Value:
        """Its rows are padded to whole vectors."""
        if is_ragged(value, self._vector):
            keys = self._vector * sizes.ceil_divide(value.shape[-1], self._vector)
            with core.building(*value.layers):
                padded = self._bias(self._note(resized(value, -1, keys)), dtype)
            cropped = Value(primitives.Reindex(value.axes), (padded,), value.dtype, value.shape, value.layers)
            self.layout.operand_views.add(cropped)
            return self._note(cropped)
        if value.array is not None:
            self._settle(value, orders.row_major(value.rank), dtype)
            return value
        return self._readable(value, [value.rank - 1], min(dtype, self.layout.types[value], key=lambda own: own.bits))

    def output(self, value: Value) -> Value:
        order = orders.row_major(value.rank)
        first = self.layout.orders[value] if self._is_transposed_apart(value, order) else order
        assembled = isinstance(value.primitive, primitives.Concat) and value in self.layout.stored
        if assembled and value not in self._settled:
            self._settle(value, first, value.dtype)
        copy = self._note(_copy_of(value if first == order else self._copy(value, first, value.dtype, value), value))
        self._settle(copy, order, value.dtype)
        return copy

    def _is_transposed_apart(self, value: Value, order: Order) -> bool:
        """Whether it is first stored in its own order, so that no epilogue scatters it."""
        is_epilogue = self._target_info.transposes_apart and value in self._written
        return is_epilogue and _is_worth_transposing(value) and self._is_across(value, order)

    def _is_across(self, value: Value, order: Order) -> bool:
        """Whether that order and its own have different dimensions innermost, and neither is short."""
        both = order, self.layout.orders[value]
        innermost = {at for own in both for at in orders.significant(own, value.shape)[-1:]}
        return sum(sizes.typical(value.shape[at]) >= _SHORTEST_TRANSPOSED for at in innermost) == 2

    def _with_dense_operands(self, value: Value) -> Value:
        operands, primitive = list(value.operands), value.primitive
        if isinstance(primitive, control.Control):
            carried = primitive.carried if isinstance(primitive, control.Loop) else 0
            operands = [self._dense(item, value, overwritten=place < carried) for place, item in enumerate(operands)]
        elif isinstance(primitive, primitives.Update) and has_target(value):
            operands[-1] = self._dense(operands[-1], value, overwritten=True)
        value = self._note(value.with_operands(operands))
        self._settle(value, orders.row_major(value.rank), value.dtype)
        self.layout.stored.add(value)
        return value

    def _dense(self, source: Value, reader: Value, *, overwritten: bool) -> Value:
        is_plain = (self.layout.types[source], self.layout.extents(source)) == (source.dtype, source.shape)
        if isinstance(source.primitive, primitives.Input | control.Result) and is_plain and not overwritten:
            return source
        copy = self._note(_copy_of(source, reader))
        self._settle(copy, orders.row_major(copy.rank), copy.dtype)
        if overwritten:
            self.layout.overwritten.add(copy)
        return copy

    def _note(self, value: Value) -> Value:
        layout = self.layout
        if is_coordinate(value, self._coordinates):
            self._coordinates.add(value)
        layout.orders[value] = self._epilogue_orders.get(value) or orders.natural_order(value, layout.orders)
        layout.types[value] = self._natural_type(value)
        if isinstance(value.primitive, primitives.Copy):
            layout.stored.add(value)
        if isinstance(value.primitive, control.Result):
            self._foreign.add(value)
        elif isinstance(value.primitive, _LEADERS) or self._heavy & set(value.operands):
            self._heavy.add(value)
        elif self._is_foreign_source(value) or self._foreign & set(value.operands):
            self._foreign.add(value)
        if self._may_end_epilogue(value):
            self._written.add(value)
        if isinstance(value.primitive, primitives.Elementwise):
            for operand in value.operands:
                if operand.array is not None and operand not in self._settled:
                    self._settle(operand, layout.orders[value], operand.dtype)
        return value

    def _is_foreign_source(self, value: Value) -> bool:
        if value.array is None:
            return isinstance(value.primitive, primitives.Input | primitives.Iota | primitives.SizeTensor)
        matters = value.dtype.is_float and self._target_info.half_types and value not in self._for_anchors
        return bool(matters) and overflows_float16(value.array)

    def _may_end_epilogue(self, value: Value) -> bool:
        primitive = value.primitive
        if isinstance(primitive, primitives.Reindex):
            return primitive.inverse is not None and value.operands[0] in self._written
        return isinstance(primitive, _LEADERS) or bool(self._written & set(value.operands))

    def _natural_type(self, value: Value) -> DType:
        """What comes from a narrow anchor is stored in half precision, unless its range may grow."""
        primitive = value.primitive
        is_exempt = value in self._coordinates or self._target_info.chosen_type(value.layers) is DType.FLOAT32
        if value.dtype is not DType.FLOAT32 or is_exempt or isinstance(primitive, primitives.Scan):
            return value.dtype
        if isinstance(primitive, primitives.Anchor):
            return primitive.arithmetic.operands if primitive.arithmetic.operands.is_half else value.dtype
        if primitive == primitives.Elementwise(Function.DEQUANTISE) and value.operands[0] in self._heavy:
            return self._target_info.float_type
        if isinstance(primitive, primitives.Elementwise):
            square = primitive.function is Function.MULTIPLY and value.operands[0] is value.operands[1]
            foreign = any(operand in self._foreign and operand.dtype is value.dtype for operand in value.operands)
            if square or foreign or primitive.function in (Function.EXP, Function.CAST, Function.BITCAST):
                return value.dtype
        if isinstance(primitive, primitives.Reduce) and primitive.function in (Function.ADD, Function.MULTIPLY):
            length = sizes.product(value.operands[0].shape[axis] for axis in primitive.axes)
            if sizes.high(length) > _LONGEST_NARROW_SUM or primitive.function is Function.MULTIPLY:
                return value.dtype
        types = [self.layout.types[operand] for operand in value.operands]
        narrow = [dtype.is_half for dtype in types]
        # One wide part, such as box coordinates beside scores, keeps the whole wide. Weights don't.
        stays_wide = _joins_parts(value) and any(
            not is_narrow and part.dtype is value.dtype and (part in self._heavy or part in self._foreign)
            for part, is_narrow in zip(value.operands, narrow, strict=True)
        )
        return types[narrow.index(True)] if any(narrow) and not stays_wide else value.dtype

    def _is_worth_assembling(self, concat: Value) -> bool:
        """Parts that have kernels anyway write straight into the result. Others are selected where it is read."""
        parts = concat.operands
        most = _MOST_SELECTED_PARTS if self._heavy.isdisjoint(parts) else _MOST_SELECTED_HEAVY_PARTS
        return len(parts) > most or not self._written.isdisjoint(parts)

    def _with_channels_last(self, gather: Value, view: primitives.Reindex) -> Value:
        """A sampler reads every channel at each point. Unless they are together, each takes a memory transaction."""
        source, *positions = gather.operands
        shared = {axis for at, axis in enumerate(gather.axes) if all(own.shape[at] == 1 for own in positions)}
        channels = [
            at
            for at, position in enumerate(view.index)
            if sizes.variables(position) & shared and sizes.typical(source.shape[at]) >= _FEWEST_GATHERED_CHANNELS
        ]
        innermost = orders.significant(self.layout.orders[source], source.shape)[-1:]
        read, stored = (sizes.typical(sizes.product(own.shape)) for own in (gather, source))
        if not channels or innermost[0] in channels or 4 * read < stored:
            return gather
        order = orders.with_innermost(source.rank, channels[-1])
        return gather.with_operands([self._copy(source, order, self.layout.types[source], gather), *positions])

    def _with_readable_operands(self, anchor: Value, dtype: DType) -> Value:
        left, right, *tables = anchor.operands
        if isinstance(anchor.primitive, primitives.Scores):
            left = self._readable(left, [left.rank - 1], dtype)
            return anchor.with_operands([left, self._readable(right, [right.rank - 2, right.rank - 1], dtype)])
        if isinstance(anchor.primitive, primitives.Attention):
            tables = [self._readable(own, [1], own.dtype) for own in tables]
            return anchor.with_operands([left, self._readable(right, [right.rank - 1], dtype), *tables])
        if isinstance(anchor.primitive, primitives.Convolution):
            left_depth, right_depth, columns = 1, 1, 0
        else:
            left_depth, right_depth, columns = left.rank - 1, right.rank - 2, right.rank - 1
        left = self._readable(left, [left_depth], dtype)
        if right.array is None and not packed_source(right):
            contiguous = [columns] if self._target_info.needs_contiguous_columns else [right_depth, columns]
            right = self._readable(right, contiguous, dtype)
        return anchor.with_operands([left, right])

    def _readable(self, operand: Value, contiguous: Sequence[int], dtype: DType) -> Value:
        """`operand` as views of a stored tensor of `dtype`, contiguous along one of the given dimensions."""
        order = orders.with_innermost(operand.rank, contiguous[0])
        if isinstance(operand.primitive, primitives.Copy) and operand not in self._settled:
            self._settle(operand, order, dtype)
        if self._read_in_place(operand, contiguous, dtype):
            return operand
        view = operand.primitive
        if isinstance(view, primitives.Reindex) and view.conditions and operand.operands[0].rank == operand.rank:
            # Copying under the padding lets the copy be shared, or be the end of another kernel's epilogue.
            source, *data = operand.operands
            padded = self._note(operand.with_operands([self._copy(source, order, dtype, operand), *data]))
            if self._read_in_place(padded, contiguous, dtype):
                return padded
        return self._copy(operand, order, dtype, operand)

    def _read_in_place(self, operand: Value, contiguous: Sequence[int], dtype: DType) -> bool:
        traced = trace_views(operand, operand.axes)
        base, layout = traced.base, self.layout
        fixed = base in self._settled or isinstance(base.primitive, primitives.Input)
        # Other users must not see a value rounded for an anchor's sake.
        fixed |= dtype.bits < layout.types[base].bits and base not in self._for_anchors
        if fixed and layout.types[base] is not dtype:
            return False
        steps = zip(traced.index, orders.strides_of(layout.extents(base), layout.orders[base]), strict=True)
        offset = sizes.recombine(sizes.total(position * stride for position, stride in steps))

        def is_contiguous(axis: sizes.Size) -> bool:
            if not isinstance(axis, Axis):
                return True
            unmasked = all(axis not in sizes.variables(condition) for condition in traced.conditions)
            return unmasked and sizes.stride_along(offset, axis) == 1

        if not any(is_contiguous(operand.axes[place]) for place in contiguous):
            return False
        self._settle(base, layout.orders[base], dtype)
        layout.stored.add(base)
        layout.operand_views.update(traced.views)
        return True

    def _copy(self, source: Value, order: Order, dtype: DType, reader: Value) -> Value:
        key = (source, order, dtype)
        if key not in self._copies:
            if self._is_transposed_apart(source, order):
                source = self._copy(source, self.layout.orders[source], dtype, reader)
            self._copies[key] = self._note(_copy_of(source, reader))
            self._settle(self._copies[key], order, dtype)
        return self._copies[key]

    def _settle(self, value: Value, order: Order, dtype: DType) -> None:
        self.layout.orders[value] = order
        self.layout.types[value] = dtype
        self._settled.add(value)


def has_target(update: Value) -> bool:
    """Whether its last operand is what it changes; a scatter that writes every element has none."""
    scatter = update.primitive
    return not isinstance(scatter, primitives.Scatter) or len(update.operands) > 1 + len(scatter.lookups)


def _is_worth_transposing(value: Value) -> bool:
    return sizes.typical(sizes.product(value.shape)) >= _FEWEST_TRANSPOSED


def _joins_parts(value: Value) -> bool:
    """Whether it is a concatenation, or selects by position as an assignment to a slice does."""
    if value.primitive == primitives.Elementwise(Function.WHERE):
        return isinstance(mask := value.operands[0].primitive, primitives.Reindex) and not mask.index
    return isinstance(value.primitive, primitives.Concat)


def _read_by_anchors_alone(graph: Graph) -> set[Value]:
    found: set[Value] = set()
    outputs = set(graph.outputs.values())
    for value, users in reversed(graph.users().items()):
        views = (user for user in users if not isinstance(user.primitive, primitives.Anchor | primitives.Scores))
        if value not in outputs and all(
            isinstance(view.primitive, primitives.Reindex) and view in found for view in views
        ):
            found.add(value)
    return found


def _copy_of(source: Value, reader: Value) -> Value:
    return Value(primitives.Copy(), (source,), source.dtype, source.shape, reader.layers)
