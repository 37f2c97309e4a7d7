"""Each primitive's meaning, in NumPy: the constant folder, and the oracle in tests. Never a back end."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tensorkiln import float_ordinals
from tensorkiln.constants.tracing import as_array, node_of
from tensorkiln.dtypes import LARGEST_FLOAT8, Array, DType
from tensorkiln.ir import packed_weights, primitives, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import Value, axes_of
from tensorkiln.ir.sizes import Atom, Size

T = TypeVar("T")
Known = Mapping[Atom, Any]


def evaluate(value: Value, operands: Sequence[Array], known: Known) -> Array:
    """The contents of `value`, given its operands' and the symbols'."""
    shape = tuple(int(evaluate_size(size, known)) for size in value.shape)
    with np.errstate(all="ignore"):
        result = as_array(_compute(value, shape, operands, known)).astype(value.dtype.numpy, copy=False)
    return result if result.shape == shape else np.broadcast_to(result, shape)


def evaluate_size(size: Size, known: Known) -> Any:
    """The value of `size`, where atoms may stand for arrays."""
    if isinstance(size, sizes.BinaryAtom):
        left, right = evaluate_size(size.left, known), evaluate_size(size.right, known)
        with np.errstate(divide="ignore"):
            return SIZE_FUNCTIONS[size.operation](left, right)
    if isinstance(size, Atom):
        return known[size]
    return sum(
        math.prod((evaluate_size(atom, known) for atom in monomial), start=factor)
        for monomial, factor in sizes.terms(size).items()
    )


def evaluate_on_grid(given: Sequence[Size], samples: Mapping[sizes.Symbol, ArrayLike]) -> list[Any]:
    """Each size at every combination of the symbols' samples."""
    known: dict[Atom, Any] = dict(zip(samples, np.ix_(*map(np.asarray, samples.values())), strict=True))
    return [evaluate_size(size, known) for size in given]


def source_elements(value: Value, elements_of: Callable[[Value], Sequence[T] | None]) -> list[list[T]] | None:
    """For each element, those of the operands that it is made from, if `elements_of` knows them all.

    Only for values of fixed shapes that move, reduce or map elements, with no padding and no lookup of data.
    """
    pool: list[T] = []
    for operand in value.operands:
        if (found := elements_of(operand)) is None:
            return None
        pool += found
    places = _source_places(value)
    return None if places is None else [[pool[place] for place in row] for row in places]


def _source_places(value: Value) -> Array | None:
    """The elements are numbered through all the operands in turn, and their numbers moved as they would be."""
    if not has_fixed_sizes(value) or sizes.symbols(*(size for own in value.operands for size in own.shape)):
        return None
    shape, start, numbers = tuple(map(sizes.low, value.shape)), 0, list[Array]()
    for operand in value.operands:
        own = tuple(map(sizes.low, operand.shape))
        numbers.append(np.arange(start, start := start + math.prod(own)).reshape(own))
    match value.primitive:
        case primitives.Elementwise():
            return np.stack([np.broadcast_to(own, shape).ravel() for own in numbers], axis=1)
        case primitives.Reduce(_, axes) if start:
            return np.moveaxis(numbers[0], axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
        case primitives.Concat() | primitives.Reindex(conditions=()) if start:
            if isinstance(value.primitive, primitives.Reindex):
                positions = [operand.array for operand in value.operands[1:] if operand.array is not None]
                if len(positions) < len(value.operands) - 1:
                    return None
                numbers[1:] = positions
            return evaluate(dataclasses.replace(value, dtype=DType.INT64), numbers, {}).reshape(-1, 1)
    return None


def has_fixed_sizes(value: Value) -> bool:
    """Whether its shape and its index arithmetic have no symbols."""
    mentioned = list(value.shape)
    if isinstance(value.primitive, primitives.Iota):
        mentioned.append(value.primitive.index)
    if isinstance(value.primitive, primitives.Reindex | primitives.Scatter):
        mentioned += [*value.primitive.index, *value.primitive.conditions]
    if isinstance(value.primitive, primitives.Suppress):
        mentioned.append(value.primitive.rounds)
    return not sizes.symbols(*mentioned)


def _compute(value: Value, shape: tuple[int, ...], operands: Sequence[Array], known: Known) -> Any:
    match value.primitive:
        case primitives.Constant(array):
            return array
        case primitives.SizeTensor(elements, denominator):
            whole = np.array([evaluate_size(element, known) for element in elements], np.int64).reshape(shape)
            return whole if denominator == 1 else whole / denominator
        case primitives.Iota(index):
            return evaluate_size(index, {**known, **_grid(value, shape)})
        case primitives.Copy():
            return operands[0]
        case primitives.Unpack(encoding):
            return packed_weights.unpacked(encoding, packed_weights.Parts(*operands), shape)
        case primitives.Elementwise(Function.CAST):
            return cast(operands[0], value.dtype)
        case primitives.Elementwise(Function.BITCAST):
            return operands[0].view(value.dtype.numpy)
        case primitives.Elementwise(Function.QUANTISE):
            steps = operands[0] / operands[1]
            return cast(steps if value.dtype.is_float else np.rint(steps) + operands[2], value.dtype)
        case primitives.Elementwise(function):
            return FUNCTIONS[function](*map(_widened, operands))
        case primitives.Reindex() as reindex:
            return _reindex(reindex, {**known, **_grid(value, shape)}, shape, operands)
        case primitives.Concat(axis):
            return np.concatenate(operands, axis)
        case primitives.Reduce(function, axes):
            source, start = _widened(operands[0]), function.identity(value.dtype)
            # Along an outer axis NumPy adds one term after another, so a long sum in float32 would lose them.
            accumulator = np.float64 if value.dtype.is_float and function is Function.ADD else source.dtype
            return FUNCTIONS[function].reduce(source, axes, accumulator, keepdims=True, initial=start)
        case primitives.Scan(axis, function):
            accumulator = np.float64 if value.dtype.is_float else operands[0].dtype
            return FUNCTIONS[function].accumulate(operands[0], axis, accumulator)
        case primitives.Sort(axis):
            return np.sort(operands[0], axis).take(range(shape[axis]), axis)
        case primitives.Search():
            return _search(shape, *operands)
        case primitives.Scatter() as scatter:
            return _scatter(scatter, {**known, **_grid(value.operands[0], operands[0].shape)}, shape, operands)
        case primitives.Suppress(rounds):
            return _suppress(evaluate_size(rounds, known), *operands)
        case primitives.MatMul() | primitives.Scores():
            return np.matmul(*_in_accumulator_type(value, operands))
        case primitives.Attention() as attention:
            return _attend(attention, *map(_widened, operands))
        case primitives.Convolution() as convolution:
            return _convolve(convolution, shape, *_in_accumulator_type(value, operands))
    raise AssertionError(f"{value.primitive} has no evaluator")


def cast(array: Array, dtype: DType) -> Array:
    """Convert as kernels do: floats saturate in integers and float8, and as an integer NaN becomes zero."""
    source = _widened(array)
    with np.errstate(all="ignore"):
        if source.dtype.kind == "f" and dtype.is_integer:
            inside = np.where(np.isnan(source), 0, source).astype(dtype.numpy)
            least, most = (np.array(bound, dtype.numpy) for bound in (dtype.lowest, dtype.highest))
            return np.where(source >= float(most), most, np.where(source <= float(least), least, inside))
        if dtype is DType.FLOAT8:
            source = np.clip(source, -LARGEST_FLOAT8, LARGEST_FLOAT8)
        return source.astype(dtype.numpy, copy=False)


def _in_accumulator_type(gemm: Value, operands: Sequence[Array]) -> list[Array]:
    return [operand.astype(gemm.dtype.computed_as.numpy, copy=False) for operand in operands]


def _widened(array: Array) -> Array:
    return array.astype(DType.of(array.dtype).computed_as.numpy, copy=False)


def _grid(value: Value, shape: tuple[int, ...]) -> dict[Atom, Array]:
    positions = np.indices(shape, np.int64, sparse=True)
    return {axis: grid for axis, grid in zip(value.axes, positions, strict=True) if isinstance(axis, Atom)}


def _reindex(
    reindex: primitives.Reindex, known: dict[Atom, Any], shape: tuple[int, ...], operands: Sequence[Array]
) -> Any:
    source, *looked_up = operands
    fill = np.array(reindex.fill).astype(source.dtype)
    if source.size == 0 or 0 in shape:
        return np.full(shape, fill)
    _look_up(reindex.lookups, looked_up, known)
    as_view = _traced_view if node_of(source) else _strided_view
    if not reindex.conditions and not looked_up and (view := as_view(reindex, known, shape, source)) is not None:
        return view
    index = [
        np.clip(evaluate_size(position, known), 0, extent - 1)
        for position, extent in zip(reindex.index, source.shape, strict=True)
    ]
    result = source[tuple(index)]
    for condition in reindex.conditions:
        result = np.where(evaluate_size(condition, known) >= 0, result, fill)
    return result


def _look_up(lookups: Sequence[sizes.Axis], operands: Sequence[Array], known: dict[Atom, Any]) -> None:
    for axis, positions in zip(lookups, operands, strict=False):
        known[axis] = np.clip(positions.astype(np.int64), 0, evaluate_size(axis.extent, known) - 1)


def _scatter(
    scatter: primitives.Scatter, known: dict[Atom, Any], shape: tuple[int, ...], operands: Sequence[Array]
) -> Array:
    updates, *others = operands
    result = np.array(others[-1]) if len(others) > len(scatter.lookups) else np.zeros(shape, updates.dtype)
    _look_up(scatter.lookups, others, known)
    wanted = np.full(updates.shape, result.size > 0)
    for condition in scatter.conditions:
        wanted &= evaluate_size(condition, known) >= 0
    offsets = np.broadcast_to(evaluate_size(sizes.flatten_index(scatter.index, shape), known), updates.shape)[wanted]
    if scatter.function is None:
        result.put(offsets, updates[wanted])
        return result
    flat = result.ravel()
    FUNCTIONS[scatter.function].at(flat, offsets, updates[wanted])
    return flat.reshape(shape)


def _search(shape: tuple[int, ...], table: Array, keys: Array) -> Array:
    rows, keys = np.broadcast_to(table, (*shape, table.shape[-1])), np.broadcast_to(keys, shape)
    return np.array([np.searchsorted(rows[place], keys[place]) for place in np.ndindex(shape)]).reshape(shape)


def _suppress(rounds: int, clashes: Array, start: Array) -> Array:
    states, kind = np.array(start), primitives.Suppress
    for row, _ in itertools.product(range(len(states)), range(rounds)):
        waiting = states[row] == kind.WAITING
        if waiting.any():
            states[row, waiting & clashes[row, waiting.argmax()]] = kind.DROPPED
            states[row, waiting.argmax()] = kind.KEPT
    return states


def _attend(attention: primitives.Attention, scores: Array, values: Array, spans: Array | None = None) -> Any:
    if spans is not None:
        result = np.zeros_like(scores[..., :1] * values[..., :1, :])
        for rows, keys in ((slice(*own[:2]), slice(*own[2:])) for own in spans if own[2] < own[3]):
            result[..., rows, :] = _attend(attention, scores[..., rows, keys], values[..., keys, :])
        return result
    exponentials = np.exp(scores - scores.max(-1, keepdims=True))
    weights = exponentials / exponentials.sum(-1, keepdims=True)
    return (np.nan_to_num(weights) if attention.zeroes_undefined_rows else weights) @ values


def _strided_view(reindex: primitives.Reindex, known: Known, shape: tuple[int, ...], source: Array) -> Array | None:
    """The result without a copy where strides can express it, which keeps folding large weights cheap."""
    if not source.flags.c_contiguous and sizes.division_count(sizes.total(reindex.index)):
        source = np.ascontiguousarray(source)
    steps = zip(reindex.index, source.strides, strict=True)
    offset = sizes.recombine(sizes.total(position * stride for position, stride in steps))
    by_name = {axis.name: axis for axis in sizes.variables(offset) if isinstance(axis, sizes.Axis)}
    axes = [by_name.get(f"i{place}") for place in range(len(shape))]
    strides = [0 if axis is None else sizes.stride_along(offset, axis) for axis in axes]
    static = [stride for stride in strides if isinstance(stride, int)]
    if len(static) != len(shape):
        return None
    origin = {atom: 0 if isinstance(atom, sizes.Axis) else extent for atom, extent in known.items()}
    corner = tuple(slice(int(evaluate_size(position, origin)), None) for position in reindex.index)
    first = source[corner] if corner else source
    return np.lib.stride_tricks.as_strided(first.view(f"u{source.itemsize}"), shape, static, writeable=False).view(
        source.dtype
    )


def _traced_view(reindex: primitives.Reindex, known: Known, shape: tuple[int, ...], source: Array) -> Array | None:
    """As a reshape, or else as a slice that is transposed and broadcast. Those stay lazy, and can be undone."""
    axes = {axis.name: axis for axis in sizes.variables(sizes.total(reindex.index)) if isinstance(axis, sizes.Axis)}
    own = [axes.get(f"i{place}", 0) for place in range(len(shape))]
    offset = sizes.recombine(sizes.flatten_index(reindex.index, source.shape))
    if math.prod(shape) == source.size and offset == sizes.flatten_index(axes_of(shape), shape):
        return source.reshape(shape)
    slices, places = list[slice | int](), list[int]()
    for position in reindex.index:
        moving = [place for place, axis in enumerate(own) if axis in sizes.variables(position)]
        step = sizes.stride_along(position, axes[f"i{moving[0]}"]) if moving else 0
        if len(moving) > 1 or not isinstance(step, int) or not set(moving).isdisjoint(places):
            return None
        start = int(evaluate_size(position, {**known, **dict.fromkeys(axes.values(), 0)}))
        stop = start + step * shape[moving[0]] if moving else 0
        slices.append(slice(start, None if stop < 0 else stop, step) if moving else start)
        places += moving
    part = source[tuple(slices)]
    if part.shape != tuple(shape[place] for place in places):
        return None
    once = part.transpose(np.argsort(places).tolist()).reshape([n if at in places else 1 for at, n in enumerate(shape)])
    return np.broadcast_to(once, shape)


def _convolve(convolution: primitives.Convolution, shape: tuple[int, ...], data: Array, weights: Array) -> Array:
    batch, maps, *space = shape
    groups = convolution.groups
    data = data.reshape(batch, groups, weights.shape[1], *data.shape[2:])
    result = np.zeros((batch, groups, maps // groups, math.prod(space)), data.dtype)
    for tap in itertools.product(*map(range, weights.shape[2:])):
        steps = zip(tap, convolution.dilations, convolution.strides, space, strict=True)
        window = [slice(at * gap, at * gap + stride * count, stride) for at, gap, stride, count in steps]
        pixels = data[(slice(None),) * 3 + tuple(window)].reshape(*data.shape[:3], result.shape[-1])
        result += weights[(slice(None),) * 2 + tap].reshape(groups, maps // groups, -1) @ pixels
    return result.reshape(shape)


def _divide(left: Array, right: Array) -> Any:
    if left.dtype.kind == "f":
        return left / right
    floored = left // right
    return floored + ((floored * right != left) & ((left < 0) != (right < 0)) & (right != 0))


SIZE_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "div": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    **{operation: functools.partial(float_ordinals.compute, operation) for operation in float_ordinals.OPERATIONS},
}

FUNCTIONS: dict[Function, Any] = {
    Function.ADD: np.add,
    Function.SUBTRACT: np.subtract,
    Function.MULTIPLY: np.multiply,
    Function.DIVIDE: _divide,
    Function.REMAINDER: np.fmod,
    Function.MINIMUM: np.minimum,
    Function.MAXIMUM: np.maximum,
    Function.NEGATE: np.negative,
    Function.ABSOLUTE: np.abs,
    Function.FLOOR: np.floor,
    Function.CEIL: np.ceil,
    Function.ROUND: np.rint,
    Function.SQRT: np.sqrt,
    Function.EXP: np.exp,
    Function.LOG: np.log,
    Function.TANH: np.tanh,
    Function.ERF: np.vectorize(math.erf, otypes=[np.float64]),
    Function.SIN: np.sin,
    Function.COS: np.cos,
    Function.ATAN: np.arctan,
    Function.EQUAL: np.equal,
    Function.LESS: np.less,
    Function.LESS_EQUAL: np.less_equal,
    Function.AND: np.bitwise_and,
    Function.OR: np.bitwise_or,
    Function.XOR: np.bitwise_xor,
    Function.SHIFT_LEFT: np.left_shift,
    Function.SHIFT_RIGHT: np.right_shift,
    Function.WHERE: np.where,
    Function.CHECK_INDEX: lambda index, extent: index,
    Function.DEQUANTISE: lambda quantised, scale, zero: (quantised.astype(np.float32) - zero) * scale,
}
