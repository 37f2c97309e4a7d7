"""Random numbers: a hash of the seed, the run, the loop counters and the element's position."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence

from tensorkiln.dtypes import DType
from tensorkiln.ir import primitives, sizes
from tensorkiln.ir.graph import Value, axes_of
from tensorkiln.ir.ops import arithmetic as op
from tensorkiln.ir.ops import core, views
from tensorkiln.ir.sizes import Size

_WORD = DType.UINT64
_GOLDEN_STEP = 0x9E3779B97F4A7C15
_PRECISION_BITS = {DType.BFLOAT16: 8, DType.FLOAT16: 11, DType.FLOAT32: 24, DType.FLOAT64: 53}


def _mixed(word: Value) -> Value:
    """The finaliser of SplitMix64 (Steele, Lea and Flood, 2014; with Stafford's constants)."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        word = op.multiply(op.differ(word, op.shift_right(word, shift)), factor)
    return op.differ(word, op.shift_right(word, 31))


def _words(shape: Sequence[Size], seed: float | None) -> Value:
    core.keep_precision()
    state = core.make(primitives.State(), [], _WORD, (2,))
    name, draws = core.layer_name(), core.scope().draws
    draws[name] += 1
    source = repr((name if seed is None else seed, draws[name])).encode()
    key = core.constant(int.from_bytes(hashlib.sha256(source).digest()[:8], "little"), _WORD)
    parts = [views.select(state, 0, place) for place in range(2 if seed is None else 1)]
    for part in (*parts, *(core.size_scalar(counter, _WORD) for counter in core.scope().counters)):
        key = _mixed(op.add(key, op.multiply(part, _GOLDEN_STEP)))
    position = op.cast(core.iota(sizes.flatten_index(axes_of(shape), shape), tuple(shape)), _WORD)
    return _mixed(op.add(key, op.multiply(position, _GOLDEN_STEP)))


def _unit(words: Value, bits: int, dtype: DType) -> Value:
    """From 0 up to but not including 1, by the top bits."""
    whole = op.cast(op.shift_right(words, 64 - bits), DType.INT32 if bits < 32 else DType.INT64)
    return op.multiply(op.cast(whole, dtype.computed_as), 2.0**-bits)


def uniform(shape: Sequence[Size], dtype: DType, seed: float | None, low: float = 0, high: float = 1) -> Value:
    unit = _unit(_words(shape, seed), _PRECISION_BITS[dtype], dtype)
    return op.cast(op.add(op.multiply(unit, high - low), low), dtype)


def keyed_uniform(*keys: Value) -> Value:
    """A float32 from 0 up to 1 that depends only on these integers, which broadcast."""
    word = core.constant(0, _WORD)
    for key in keys:
        word = _mixed(op.add(word, op.multiply(op.add(op.cast(key, _WORD), 1), _GOLDEN_STEP)))
    return _unit(word, _PRECISION_BITS[DType.FLOAT32], DType.FLOAT32)


def normal(shape: Sequence[Size], dtype: DType, seed: float | None, mean: float, deviation: float) -> Value:
    """By Box and Muller's transform."""
    words, bits = _words(shape, seed), _PRECISION_BITS[dtype.computed_as]
    radius = op.sqrt(op.multiply(op.log(op.subtract(1, _unit(words, bits, dtype))), -2))
    angle = op.multiply(_unit(_mixed(words), bits, dtype), 2 * math.pi)
    return op.cast(op.add(op.multiply(op.multiply(radius, op.cos(angle)), deviation), mean), dtype)
