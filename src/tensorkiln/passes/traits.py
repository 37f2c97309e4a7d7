"""What the passes need to know about a back end and the precision asked of it."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.dtypes import DType


@dataclass(frozen=True)
class Traits:
    float_type: DType = DType.FLOAT32
    """The type that float32 activations and weights are narrowed to."""
    tf32: bool = False
    half_types: frozenset[DType] = frozenset()
    """The half-precision types that anchors can multiply as they are."""
    load_bytes: int = 1
    """The alignment that an anchor's loads need in order to be fast."""
    needs_contiguous_columns: bool = False
    """Whether an anchor's right operand must be contiguous along n; otherwise k will do too."""
