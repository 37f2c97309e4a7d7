"""Tiles of a GEMV's weights in registers: loaded in vectors as they are stored, and decoded only when they are used."""

from __future__ import annotations

import functools
import math

from tensorkiln.backends.cuda.printers import code_conversions
from tensorkiln.backends.cuda.printers.gluon_printer import Blocked, GluonPrinter
from tensorkiln.backends.cuda.tile import mma, operands
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import GemvKernel, PackedOperand
from tensorkiln.ir.packed_weights import ROW_GRAIN
from tensorkiln.ir.scalars import Load
from tensorkiln.ir.sizes import Size

_WORD_NIBBLES = 8


def decoding_instructions(kernel: GemvKernel, *, rounded: bool) -> float:
    """For each weight, to make a `WeightTile`'s operand or else its numbers."""
    if kernel.packed is None:
        return 0.2 + (not rounded and kernel.arithmetic.operands.is_half)
    return 1.8 if rounded and _is_scaled_in_halves(kernel.packed, kernel) else 3.8


def in_code_order(printer: GluonPrinter, kernel: GemvKernel, tile: Operand, layout: Blocked, *, undoes: bool = False) -> Operand:
    """With k in the order that the kernel's weights are decoded in, or back from that. This only renames registers."""
    if kernel.weight_bits != 4:
        return tile
    split = tile.shape[0], tile.shape[1] // _WORD_NIBBLES, *((4, 2) if undoes else (2, 4))
    ordered = f"gl.reshape(gl.permute(gl.reshape({tile}, {split}), (0, 1, 3, 2)), {tile.shape})"
    printer.use_layout(layout)
    return printer.laid_out(printer.emit(ordered, tile.dtype, tile))


def _is_centred_in_halves(packed: PackedOperand, kernel: GemvKernel) -> bool:
    """Whether all the codes of a word have one scale and one whole zero point."""
    encoding, zeros = packed.encoding, packed.loads.zeros
    fills_words = encoding.block % encoding.code.per_word == 0 or encoding.block == kernel.k.extent
    return fills_words and not (zeros and (zeros.dtype.is_float or encoding.code.is_float))


def _is_scaled_in_halves(packed: PackedOperand, kernel: GemvKernel) -> bool:
    """With four bits, rounding a scale to float16 is no worse than rounding the smallest weights, which equal it."""
    is_exact_enough = packed.encoding.code.bits == 4 or packed.loads.scales.dtype is DType.FLOAT16
    return kernel.arithmetic.operands is DType.FLOAT16 and is_exact_enough and _is_centred_in_halves(packed, kernel)


class WeightTile:
    """Making one starts its loads. It has a row for each unit from `first_unit` on, and zeros where it overhangs."""

    def __init__(
        self,
        printer: GluonPrinter,
        kernel: GemvKernel,
        place: int,
        first_unit: Size,
        first_k: Size,
        shape: tuple[int, int],
        layout: Blocked,
    ) -> None:
        self._printer, self._kernel, self._place, self._shape, self._layout = printer, kernel, place, shape, layout
        self._first_unit, self._first_k, matrix = first_unit, first_k, kernel.matrices[place]
        self._packed = matrix.packed
        depth = sizes.high(kernel.k.extent)
        if matrix.packed is None:
            assert isinstance(matrix.value, Load)
            self._parts = [self._load(matrix.value, 1, depth)]
        else:
            encoding, (words, *parameters) = matrix.packed.encoding, matrix.packed.loads.present
            span = layout.vector[1] if encoding.block == depth else math.gcd(encoding.block, layout.vector[1])
            self._parts = [self._load(words, encoding.code.per_word, sizes.round_up(depth, ROW_GRAIN))]
            self._parts += (self._load(own, span, depth) for own in parameters)
        printer.use_layout(layout)

    @functools.cached_property
    def numbers(self) -> Operand:
        """In float32, and `in_code_order`."""
        printer, (first, *parameters) = self._printer, self._parts
        if self._packed is None:
            return printer.cast(first, DType.FLOAT32)
        numbers = printer.cast(self._codes(), DType.FLOAT32)
        scales, *zeros = (printer.cast(own, DType.FLOAT32) for own in parameters)
        if zeros and not _is_centred_in_halves(self._packed, self._kernel):
            usual = printer.literal(self._packed.encoding.code.usual_zero, DType.FLOAT32)
            excess = printer.apply(Function.SUBTRACT, zeros[0], usual)
            numbers = printer.apply(Function.SUBTRACT, numbers, self._repeated(excess))
        return printer.apply(Function.MULTIPLY, numbers, self._repeated(scales))

    @property
    def operand(self) -> Operand:
        """The same in the type that tensor cores multiply."""
        printer = self._printer
        if self._packed is None:
            return self._parts[0]
        if not _is_scaled_in_halves(self._packed, self._kernel):
            return mma.rounded(printer, self._kernel.arithmetic, self.numbers)
        scales = self._repeated(printer.cast(self._parts[1], DType.FLOAT16))
        return printer.inline_ptx("mul.f16x2 $0, $1, $2;", "=r,r,r", DType.FLOAT16, self._codes(), scales, pack=2)

    def _load(self, load: Load, span: int, depth: int) -> Operand:
        """Each of its elements serves `span` weights."""
        printer, kernel, (rows, width) = self._printer, self._kernel, self._shape
        printer.use_layout(self._layout.narrowed(span))
        unit, lanes = self._first_unit + printer.lanes(rows, down=True), printer.lanes(width // span, down=False)
        places = {kernel.n: kernel.columns_of(unit)[self._place], kernel.k: self._first_k + span * lanes}
        margins = kernel.units - 1 - unit, sizes.ceil_divide(depth - self._first_k, span) - 1 - lanes
        here = Load(load.dtype, load.buffer, operands.tile_at(places).size(load.offset), scalars.unproved(margins))
        return printer.spread(printer.load(here), (rows, width // span))

    def _repeated(self, part: Operand) -> Operand:
        span = self._shape[1] // part.shape[1]
        whole = self._printer.repeated(part, span, self._layout)
        return whole if span >= _WORD_NIBBLES else in_code_order(self._printer, self._kernel, whole, self._layout)

    def _codes(self) -> Operand:
        assert self._packed is not None
        code, (words, _, *zeros) = self._packed.encoding.code, self._parts
        zeros = [
            self._printer.cast(own, DType.FLOAT16) for own in zeros if _is_centred_in_halves(self._packed, self._kernel)
        ]
        conversion = code_conversions.to_halves(code, has_zeros=bool(zeros))
        given = map(self._repeated, (words, *zeros))
        return self._printer.inline_ptx(*conversion, DType.FLOAT16, *given, pack=code.per_word)
