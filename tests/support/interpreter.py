"""Running generated kernels in Triton's interpreter, with its gaps mended and every access bounds-checked."""

import functools
import inspect
import itertools
import os
import re
import types
from unittest import mock

import ml_dtypes
import numpy as np

from tensorkiln.backends.cuda.toolchain.compiler import define_kernel
from tensorkiln.dtypes import LARGEST_FLOAT8
from tests.support import half_pairs

with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
    import triton.language as tl
    from triton.runtime import interpreter

    from tests.support.gluon_emulation import Partitions, gluon_names, passed_descriptor
    from tests.support.translating import translated

_KEPT_AS_BITS = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn}


def _as_float(handle):
    kind = _KEPT_AS_BITS.get(handle.dtype.name)
    return handle.data.view(kind).astype(np.float32) if kind else handle.data


def _cast(source, target):
    """The interpreter truncates to bfloat16 and FP8 instead of rounding. A card saturates FP8."""
    data, stored = _as_float(source), interpreter._get_np_dtype(target)
    data = np.clip(data, -LARGEST_FLOAT8, LARGEST_FLOAT8) if target.scalar == tl.float8e4nv else data
    return interpreter.TensorHandle(
        data.astype(_KEPT_AS_BITS.get(target.scalar.name, stored)).view(stored), target.scalar
    )


def _dot(left, right, total, precision, _):
    """The interpreter multiplies bfloat16's bits as integers, and knows nothing of TF32."""
    operands = [_as_float(handle).astype(total.data.dtype) for handle in (left, right)]
    if precision.name == "TF32" and left.data.dtype == np.float32:
        operands = [(operand.view(np.uint32) & 0xFFFFE000).view(np.float32) for operand in operands]
    return interpreter.TensorHandle(operands[0] @ operands[1] + total.data, total.dtype.scalar)


def _elementwise(function):
    def apply(*tiles):
        largest = max(tiles, key=lambda tile: tile.handle.data.size)
        data = function(*(tile.handle.data for tile in tiles))
        kind = tl.block_type(largest.dtype, list(data.shape)) if largest.type.is_block() else largest.type
        return tl.tensor(interpreter.TensorHandle(data, largest.handle.dtype), kind)

    return apply


def _reduce(tile, axis, combine, keep_dims):
    """By halves; the interpreter's own takes an element at a time."""
    assert keep_dims
    while tile.shape[axis] > 1:
        halves = np.split(tile.handle.data, 2, axis=axis)
        kind = tl.block_type(tile.dtype, list(halves[0].shape))
        tile = combine(*(tl.tensor(interpreter.TensorHandle(half, tile.dtype), kind) for half in halves))
    return tile


def _assembly(text, _constraints, tiles, dtype, _is_pure, pack):
    """Reads the few instructions that kernels have in PTX."""
    if "prefetch" in text or "griddepcontrol" in text:
        return None
    if (result := _partitions.assembly(text, tiles)) is not NotImplemented:
        return result
    if text.startswith("mov.b32 $0, $"):  # Pairs of halves go into words, and come out again.
        return tiles[0]
    if "shfl" in text:  # Four threads share a row, and a warp has eight rows.
        return _elementwise(lambda data: data[np.minimum(np.arange(len(data)) + 1, np.arange(len(data)) | 7)])(*tiles)
    if text.startswith("fma.rn.f32"):
        return tiles[0] * tiles[1] + tiles[2]
    if "rcp" in text:
        return _elementwise(np.reciprocal)(*tiles)
    if "tanh" in text:
        return _elementwise(np.tanh)(*tiles)
    if "f16x2" in text:
        halves = half_pairs.run(text, [tile.handle.data for tile in tiles], pack).view(interpreter._get_np_dtype(dtype))
        return tl.tensor(interpreter.TensorHandle(halves, dtype), tl.block_type(dtype, list(halves.shape)))
    if "16x2" in text:
        return tl.maximum(*tiles)
    (tile,), flips = tiles, "0x80808080" in text
    if packing := re.search(r"cvt\.pack\.sat\.(.)8", text):
        least = -128 * (packing[1] == "s")
        whole = np.clip(np.rint(np.nan_to_num(tile.handle.data)), least, least + 255).astype(np.int32)
        data = (whole ^ 0x80 * flips).astype(interpreter._get_np_dtype(dtype))
    else:
        (addend,) = set(re.findall(r"add\.f32 \$\d, t1, (\S+);", text))
        data = ((tile.handle.data.view(np.uint8) ^ np.uint8(0x80 * flips)) + 2.0**23 + float(addend)).astype(np.float32)
    kind = tl.block_type(dtype, list(data.shape)) if tile.type.is_block() else dtype
    return tl.tensor(interpreter.TensorHandle(data, dtype), kind)


class _Builder(interpreter.InterpreterBuilder):
    cast_impl = staticmethod(_cast)
    create_dot = staticmethod(_dot)

    def __init__(self):
        super().__init__()
        # Outside its debug mode, Triton works out whether integers overflow and then ignores the answer.
        self.options = interpreter.InterpreterOptions(sanitize_overflow=False)
        self.is_mapped = None

    def create_fp_to_fp(self, source, target, _):
        return _cast(source, target)

    def create_splat(self, kind, value):
        """The interpreter spreads a comparison's result in the type of its operands."""
        return interpreter.TensorHandle(np.full(kind.shape, value.data), value.dtype.scalar)

    def _check(self, pointers, mask):
        addresses, wanted = pointers.data, np.asarray(mask.data, bool)
        if not wanted.all():
            addresses = addresses[np.broadcast_to(wanted, addresses.shape)]
        assert not addresses.size or self.is_mapped(int(addresses.min()), int(addresses.max())), "illegal address"

    def create_masked_load(self, pointers, mask, *others, **options):
        self._check(pointers, mask)
        return super().create_masked_load(pointers, mask, *others, **options)

    def create_masked_store(self, pointers, value, mask, *others):
        self._check(pointers, mask)
        return super().create_masked_store(pointers, value, mask, *others)

    def create_atomic_rmw(self, operation, pointers, value, mask, *others):
        self._check(pointers, mask)
        return super().create_atomic_rmw(operation, pointers, value, mask, *others)


def _remembered(stored_type):
    """Triton makes its whole table of NumPy's types for each look-up."""
    known = {}

    def look_up(kind):
        if kind.name not in known:
            known[kind.name] = stored_type(kind)
        return known[kind.name]

    return look_up


def _take_over_the_language(builder):
    """For good, as this process can't compile anyway."""
    builtins = [
        (owner, name, builtin)
        for owner in (tl, tl.tensor)
        for name, builtin in inspect.getmembers(owner, tl.core.is_builtin)
        if name != "make_tensor_descriptor"
    ]
    interpreter.interpreter_builder = builder
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype)
    interpreter._patch_lang(_take_over_the_language)
    for owner, name, builtin in builtins:
        setattr(owner, name, translated(builtin, builder))
    tl.tensor.__index__ = lambda tensor: int(tensor.handle.data.item())
    tl.reduce = _reduce
    tl.sum = lambda tile, axis, keep_dims, dtype: _reduce(tile, axis, lambda a, b: a + b, keep_dims)
    tl.cumsum = lambda tile, axis, dtype: _elementwise(lambda data: data.cumsum(axis, data.dtype))(tile)
    tl.split = lambda tile: [_elementwise(lambda data, at=at: data[..., at])(tile) for at in range(2)]
    tl.cumprod = lambda tile, axis: _elementwise(lambda data: data.cumprod(axis, data.dtype))(tile)
    tl.inline_asm_elementwise = _assembly


_builder = _Builder()
_take_over_the_language(_builder)
_partitions = Partitions(lambda block: _builder.set_grid_idx(block, 0, 0))


def _argument(values, kind):
    if found := re.match(r"tensordesc<(\w+)\[.*?(\d+)],NVMMASharedLayout\((\d+),", kind):
        start = _argument(values, f"*{found[1]}")
        return passed_descriptor(start, list(itertools.islice(values, 15)), int(found[2]), int(found[3]))
    dtype, value = tl.str_to_ty(kind, None), next(values)
    data = np.array([value], np.uint64 if kind[0] == "*" else np.int64).astype(interpreter._get_np_dtype(dtype))
    assert kind[0] != "*" or value % 16 == 0, "misaligned buffer"
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


class Kernel:
    def __init__(self, text):
        libdevice = types.SimpleNamespace(
            tanh=_elementwise(np.tanh),
            rint=_elementwise(np.rint),
            atan=_elementwise(np.arctan),
            fmod=_elementwise(np.fmod),
        )
        names = {"jit": lambda function: function, "tl": tl, "libdevice": libdevice}
        names |= gluon_names(_partitions, _as_float)
        self._function = define_kernel(text, names | {"gdc_launch_dependents": lambda: None})
        self._cluster = int(found[1]) if (found := re.search(r"cluster_of (\d+)", text)) else 1
        self.names, self._kinds = map(list, zip(*self._function.__annotations__.items(), strict=True))
        self.types = [own for kind in self._kinds for own in (["i64"] * 16 if "tensordesc" in kind else [kind])]

    def launch(self, grid, values, is_mapped):
        assert len(values) == len(self.types)
        arguments = list(map(functools.partial(_argument, iter(values)), self._kinds))
        assert grid % self._cluster == 0, "a part of a cluster"
        _builder.is_mapped = is_mapped
        _builder.set_grid_dim(grid, 1, 1)
        with np.errstate(all="ignore"):
            for first in range(0, grid, self._cluster):
                _partitions.launch(range(first, first + self._cluster), lambda: self._function(*arguments))
