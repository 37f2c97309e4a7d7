"""What the passes need to know about a back end and the precision asked of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorkiln.dtypes import DType


@dataclass(frozen=True)
class Rates:
    """Roughly what a target gets done in a microsecond, to tell where 8-bit GEMMs pay."""

    float_macs: float = 4.0e4
    quantised_macs: float = 6.0e4
    memory_bytes: float = 2.0e4
    conversions: float = 6.0e3
    """Of one element, by quantising or dequantising."""
    launches: float = 5.0
    depth_bytes: int = 4
    """A GEMM's K is padded to whole steps of this many bytes of data."""


@dataclass(frozen=True)
class TargetInfo:
    float_type: DType = DType.FLOAT32
    """The type that float32 activations and weights are narrowed to."""
    tf32: bool = False
    half_types: frozenset[DType] = frozenset()
    """The half-precision types that anchors can multiply as they are."""
    quantised_types: frozenset[DType] = frozenset({DType.INT8})
    """The 8-bit types that they can."""
    load_bytes: int = 1
    """The alignment that an anchor's loads need in order to be fast."""
    least_tile: int = 1
    """A GEMM with fewer columns or a smaller K does the work of this many."""
    needs_contiguous_columns: bool = False
    """Whether an anchor's right operand must be contiguous along n; otherwise k will do too."""
    has_prologues: bool = False
    """Whether a GEMM can do elementwise work on its data as it loads them."""
    has_winograd: bool = False
    """Whether a plain 3x3 convolution may take as little as a quarter of its multiplications."""
    transposes_apart: bool = False
    """Whether an epilogue that stores in another order than its own is slower than a second kernel that transposes."""
    fuses_cells: bool = False
    """Whether it has tactics for a whole step of a recurrent layer."""
    decodes_to_halves: bool = True
    """Whether a GEMM of packed weights can multiply in half precision."""
    panel_rows: int = 1
    """How many rows of packed weights lie side by side in memory."""
    fuses_gemvs: bool = False
    """Whether it has tactics for a `GemvKernel`."""
    has_device_sizes: bool = False
    """Whether its kernels can load a size for themselves, so that the host need not wait to read it."""
    rates: Rates = Rates()
    layer_types: Mapping[str, DType] = field(default_factory=dict)
    """What takes the place of `float_type` in some layers. With float32, it also rules out TF32."""

    def chosen_type(self, layers: tuple[str, ...]) -> DType | None:
        """The widest that any of the layers is given."""
        chosen = (self.layer_types[layer] for layer in layers if layer in self.layer_types)
        return max(chosen, key=lambda dtype: dtype.bits, default=None)
