"""TMA descriptors for sm_90 as a launch's arguments. Making one on the device takes a CTA about a microsecond.

A descriptor is 16 words, each an address or an integer size. So a runtime binds and patches it like any other
arguments, and needs to know nothing of TMA. The fields are where sm_90's `tensormap.replace` instruction writes them:

| Bytes | Hold |
|---|---|
| 0 to 7 | The address |
| 8 to 11 | The rank less one from bit 4, the type from bit 7, the swizzle from bit 13, and rounding in bit 16 |
| 12 to 27 | Four strides, in units of 16 bytes |
| 32 to 51 | Five extents, less one |
| 55 to 59 | Five sides of the box, less one |

Axes count from the innermost. All else is zero.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorkiln.backends.base import Address, LaunchArgument, SizeArgument
from tensorkiln.backends.cuda.arch import VECTOR_BYTES
from tensorkiln.backends.cuda.toolchain.ptx_extensions import DESCRIPTOR_WORDS
from tensorkiln.backends.index_ranges import IndexRange
from tensorkiln.dtypes import DType
from tensorkiln.ir import sizes
from tensorkiln.ir.scalars import Load
from tensorkiln.ir.sizes import Shape, Size

MOST_DIMENSIONS = 5
_WIDEST_SWIZZLE_BYTES, _NO_SWIZZLE_BYTES = 128, 16
_AS_TF32 = 7 | 1 << 9
"""The type of floats that are rounded as they load. Tensor cores would truncate them."""


def swizzle_bytes(dtype: DType, box: Sequence[int]) -> int:
    """Triton copies a box with longer rows in strips of this width."""
    return min(box[-1] * dtype.itemsize, _WIDEST_SWIZZLE_BYTES)


def arguments_for(start: Load, extents: Shape, strides: Shape, box: Sequence[int]) -> tuple[LaunchArgument, ...]:
    """`start` has a fixed offset, and `strides` leaves out the last axis."""
    assert isinstance(start.offset, int)
    itemsize, row_bytes = start.dtype.itemsize, swizzle_bytes(start.dtype, box)
    kind = _AS_TF32 if start.dtype is DType.FLOAT32 else int(math.log2(itemsize))
    swizzle = int(math.log2(row_bytes // _NO_SWIZZLE_BYTES))
    first_side, *sides = _inside_out([side - 1 for side in (*box[:-1], row_bytes // itemsize)])
    fields = (
        (len(box) - 1) << 4 | kind << 7 | swizzle << 13,
        *_inside_out([stride * itemsize // VECTOR_BYTES for stride in strides]),
        *_inside_out([extent - 1 for extent in extents]),
        first_side * 2**24,
    )
    for field in fields:
        IndexRange.of(field).required_to_fit(DType.INT32)
    words = [low + high * 2**32 for low, high in zip(fields[::2], fields[1::2], strict=True)]
    words.append(sizes.total(side * 256**place for place, side in enumerate(sides)))
    filled = [SizeArgument(word, wide=True) for word in words]
    return (Address(start.buffer, start.offset * itemsize), *filled, *[None] * (DESCRIPTOR_WORDS - 1 - len(filled)))


def _inside_out(fields: Sequence[Size]) -> list[Size]:
    return [*reversed(fields), *[0] * (MOST_DIMENSIONS - len(fields))]
