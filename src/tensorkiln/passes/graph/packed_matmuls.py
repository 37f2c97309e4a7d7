"""Weight-only quantisation: a matmul of floats keeps its quantised weights packed, and its kernel decodes them."""

from __future__ import annotations

from tensorkiln.dtypes import DType
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.fold import fixed_contents, is_dequantised, is_fixed
from tensorkiln.ir.functions import Function
from tensorkiln.ir.graph import AnyGraph, Value, ordered
from tensorkiln.ir.ops import core, packing
from tensorkiln.ir.packed_weights import Code, PackedMatrix, in_panels
from tensorkiln.ir.sizes import Shape, Size
from tensorkiln.passes.graph.rewriting import RewriteContext, rewrite
from tensorkiln.passes.graph.weights import reads_quantised
from tensorkiln.passes.target_info import TargetInfo

_CAST, _MULTIPLY = (primitives.Elementwise(function) for function in (Function.CAST, Function.MULTIPLY))


def pack_weights(graph: AnyGraph, target_info: TargetInfo) -> AnyGraph:
    if not any(isinstance(value.primitive, primitives.Unpack) or is_dequantised(value) for value in graph.values()):
        return graph
    packer = _Packer()
    return rewrite(rewrite(graph, (packer.pack_matmul,), target_info), (packer.pack_embedding,), target_info)


def interleave_panels(graph: AnyGraph, target_info: TargetInfo) -> AnyGraph:
    """Put packed rows side by side, as many as the target's kernels take in one vector. Exact."""

    def change(value: Value, _: Value) -> Value:
        if not isinstance(value.primitive, primitives.Unpack):
            return value
        parts = packing.matrix_of(value).parts.present
        return value.with_operands([core.constant(in_panels(part, target_info.panel_rows)) for part in parts])

    return graph.transform(change)


class _Packer:
    def __init__(self) -> None:
        self._packed: dict[tuple[Value, int], PackedMatrix | None] = {}

    def pack_matmul(self, value: Value, _: RewriteContext) -> Value | None:
        """Casts, slices, concatenations and scales of the weights move into the packed matrix. Changes rounding.

        Packed weights that a GEMM can't decode, as those of a convolution, are expanded now and not in every run.
        """
        if not isinstance(value.primitive, primitives.MatMul | primitives.Convolution):
            return None
        data, weights = value.operands
        if weights.array is not None or not is_fixed(weights):
            return None
        is_packed = any(isinstance(own.primitive, primitives.Unpack) for own in ordered([weights]))
        can_decode = isinstance(value.primitive, primitives.MatMul) and value.dtype.computed_as is DType.FLOAT32
        if can_decode and packing.packed_source(weights):
            return None
        if can_decode and sizes.product(weights.shape[:-2]) == 1 and (is_packed or not reads_quantised(value)):
            *_outer, k, row = weights.axes
            if matrix := self._matrix(weights, weights.axes, row, k):
                return value.with_operands([data, packing.as_weights(matrix, weights.dtype, weights.shape[:-2])])
        return value.with_operands([data, core.constant(fixed_contents(weights))]) if is_packed else None

    def pack_embedding(self, value: Value, _: RewriteContext) -> Value | None:
        """A table that is tied to a packed matmul, or that takes half the bytes packed. Changes rounding."""
        if not isinstance(gather := value.primitive, primitives.Reindex) or gather.index[:1] != gather.lookups:
            return None
        table, *positions = value.operands
        if table.rank != 2 or table.array is not None or not table.dtype.is_float or not is_fixed(table):
            return None
        is_tied = any(source in ordered([table]) for source, _ in self._packed)
        matrix = self._matrix(table, table.axes, *table.axes)
        if matrix is None or not (is_tied or matrix.encoding.code is Code.INT4):
            return None
        return value.with_operands([packing.unpack(matrix, table.dtype), *positions])

    def _matrix(self, value: Value, index: Shape, row: Size, k: Size) -> PackedMatrix | None:
        """The matrix whose element at the axes `row` and `k` is `value[index]`."""
        value, index = packing.under_views(value, index)
        if not isinstance(row, sizes.Axis) or not isinstance(k, sizes.Axis) or k not in index:
            return None
        along = index.index(k)
        across = next((at for at, position in enumerate(index) if sizes.stride_along(position, row) == 1), None)
        if across is None or value.shape[along] != k.extent or not isinstance(start := index[across] - row, int):
            return None
        if sizes.product(value.shape) != value.shape[across] * k.extent:
            return None
        whole = self._whole(value, across, along)
        return whole and whole.sliced(start, sizes.high(row.extent))

    def _whole(self, value: Value, across: int, along: int) -> PackedMatrix | None:
        """Of a value whose other dimensions have size 1."""

        def of(operand: Value) -> PackedMatrix | None:
            is_matrix = operand.dtype.is_float and operand.shape[along] == value.shape[along]
            return self._matrix(operand, operand.axes, operand.axes[across], operand.axes[along]) if is_matrix else None

        if isinstance(value.primitive, primitives.Unpack):
            return packing.matrix_of(value) if along == 1 else None
        if is_dequantised(value):
            if (value, along) not in self._packed:
                self._packed[value, along] = _from_dequantised(value, across, along)
            return self._packed[value, along]
        if value.primitive == _CAST and value.dtype.is_float:
            return of(value.operands[0])
        if value.primitive == _MULTIPLY:
            for source, factor in (value.operands, value.operands[::-1]):
                if factor.array is not None and factor.shape[along] == 1 and (matrix := of(source)):
                    return matrix.scaled(factor.array)
        if value.primitive == primitives.Concat(across):
            parts = list(filter(None, map(of, value.operands)))
            if len(parts) == len(value.operands) and len({part.kind for part in parts}) == 1:
                return PackedMatrix.stacked(parts)
        return None


def _from_dequantised(value: Value, across: int, along: int) -> PackedMatrix | None:
    """With a scale for each row, or for all."""
    if value.operands[0].shape != value.shape or any(own.shape[along] != 1 for own in value.operands[1:]):
        return None
    order = [across, along, *(axis for axis in range(value.rank) if axis not in (across, along))]
    quantised, scales, zeros = (
        fixed_contents(own).transpose(order).reshape(sizes.high(own.shape[across]), -1) for own in value.operands
    )
    return packing.from_quantised(quantised, scales, zeros, quantised.shape[1]) if packing.can_pack(quantised) else None
