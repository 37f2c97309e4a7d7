"""onnxruntime's weights in quantised blocks: MatMulNBits and GatherBlockQuantized."""
# ruff: noqa: N803

from __future__ import annotations

import numpy as np

from tensorkiln.constants.tracing import as_array
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ModelError
from tensorkiln.frontends.onnx.contrib.fused import plus
from tensorkiln.frontends.onnx.ops_indexing import lower_gather
from tensorkiln.frontends.onnx.registry import MICROSOFT, lowers
from tensorkiln.ir import sizes
from tensorkiln.ir.fold import sketching
from tensorkiln.ir.graph import Value
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, linear, packing, quantising, views
from tensorkiln.ir.packed_weights import Code, Encoding, PackedMatrix

_INT8_ACCURACY = 4


@lowers("MatMulNBits", domain=MICROSOFT)
def lower_matmul_nbits(
    data: Value,
    weights: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """With `groups`, as GPTQ's act-order writes them, the data's channels are put in the order of their blocks."""
    if weight_prepacked:
        raise ModelError("its weights are prepacked for one of onnxruntime's GPU kernels. Export it without that")
    if min(K, N, block_size) < 1:
        raise ModelError("K, N and block_size must be positive")
    if sketching.get():  # Only shapes are known.
        return linear.matmul(data, views.expand(core.constant(0, data.dtype), (K, N)))
    packed = _rows(weights, N, sizes.round_up(K, block_size) * _checked(bits) // 8, "the weights")
    if groups is not None:
        block_of = np.array(core.known_integers(groups, "g_idx"))
        order = np.argsort(block_of, kind="stable")
        if not np.array_equal(block_of[order], np.arange(K) // block_size):
            raise ModelError(f"g_idx must give each block {block_size} of the {K} channels")
        if not np.array_equal(order, np.arange(K)):
            core.require_equal(data.shape[-1], K, "inner sizes {left} and {right} don't match")
            data = views.take(data, core.constant(order), data.rank - 1)
            packed = _joined(_split(packed, bits)[:, order], bits)
    matrix = _matrix(packed, scales, zeros, K, block_size, bits, allows_int8_data=accuracy_level == _INT8_ACCURACY)
    return plus(linear.matmul(data, packing.as_weights(matrix, data.dtype)), bias)


@lowers("GatherBlockQuantized", domain=MICROSOFT)
def lower_gather_block_quantized(
    data: Value,
    positions: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Positions that are out of range give zeros."""
    axis, gather_axis = (core.normalise_axis(own, data.rank) for own in (quantize_axis, gather_axis))
    *outer, last = core.static(data.shape, "the table's shape")
    if data.dtype is not DType.UINT8:
        block = block_size or sizes.high(data.shape[axis])
        table = quantising.dequantise_along(data, scales, zeros, axis, block, scales.dtype)
    elif sketching.get():
        table = views.expand(core.constant(0, scales.dtype), (*outer, last * 8 // _checked(bits)))
    elif axis == data.rank - 1 and block_size > 0:
        depth, packed = last * 8 // _checked(bits), _rows(data, int(np.prod(outer)), last, "the table")
        matrix = _matrix(packed, scales, zeros, depth, block_size, bits, allows_int8_data=False)
        table = views.reshape(packing.unpack(matrix, scales.dtype), (*outer, depth))
    else:
        raise ModelError("a table of uint8 must be quantised in blocks along its last axis")
    extent = sizes.high(table.shape[gather_axis])
    inside = op.clip(positions, -extent, extent - 1)
    rows = lower_gather(table, inside, axis=gather_axis)
    is_inside = views.reshape(op.equal(inside, positions), (*positions.shape, *[1] * (table.rank - 1 - gather_axis)))
    return op.where(is_inside, rows, 0)


def _checked(bits: int) -> int:
    if bits not in (2, 4, 8):
        raise ModelError(f"bits must be 2, 4 or 8, not {bits}")
    return bits


def _rows(value: Value, rows: int, length: int, role: str) -> Array:
    array = core.known_array(value, role)
    if array.size != rows * length or not array.size:
        raise ModelError(f"{role} must have {rows} rows of {length} elements, but the shape is {list(array.shape)}")
    return array.reshape(rows, length)


def _matrix(
    packed: Array, scales: Value, zeros: Value | None, depth: int, block: int, bits: int, *, allows_int8_data: bool
) -> PackedMatrix:
    """Codes of 2 bits are stored in 4."""
    if packed.dtype != np.uint8 or scales.dtype.computed_as is not DType.FLOAT32:
        raise ModelError(f"it takes uint8 weights and float scales, not {packed.dtype} and {scales.dtype}")
    rows, blocks = len(packed), sizes.ceil_divide(depth, block)
    if zeros is None:
        points = np.array(1 << (bits - 1), np.uint8)
    elif zeros.dtype is DType.UINT8:
        points = _split(_rows(zeros, rows, sizes.ceil_divide(blocks * bits, 8), "the zero points"), bits)[:, :blocks]
    else:
        points = _rows(op.cast(zeros, scales.dtype), rows, blocks, "the zero points")
    encoding = Encoding(Code.INT8 if bits == 8 else Code.INT4, block, allows_int8_data)
    packed = _joined(_split(packed, bits), 4) if bits == 2 else packed
    return PackedMatrix.of_bytes(encoding, depth, packed, _rows(scales, rows, blocks, "the scales"), points)


def _split(packed: Array, bits: int) -> Array:
    """A byte for each code, from the low bits up."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return as_array(packed[..., None] >> shifts & np.uint8((1 << bits) - 1)).reshape(len(packed), -1)


def _joined(codes: Array, bits: int) -> Array:
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    whole = np.pad(codes, ((0, 0), (0, -codes.shape[1] % len(shifts))))
    return as_array((whole.reshape(len(codes), -1, len(shifts)) << shifts).sum(-1, np.uint8))
