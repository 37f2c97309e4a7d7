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


def decoding_instructions(kernel: GemvKernel, *, rounded: bool) -> float:
    """For each weight, to make a `WeightTile`'s operand or else its numbers."""
    if kernel.packed is None:
        return 0.2 + (not rounded and kernel.arithmetic.operands.is_half)
    return 1.8 if rounded and _stays_in_halves(kernel.packed, kernel) else 3.8


def _stays_in_halves(packed: PackedOperand, kernel: GemvKernel) -> bool:
    """Rounding the scale to float16 is then no worse than rounding the smallest weights, which equal it."""
    encoding, zeros = packed.encoding, packed.loads.zeros
    fills_words = encoding.block % encoding.code.per_word == 0 or encoding.block == kernel.k.extent
    is_half = kernel.arithmetic.operands is DType.FLOAT16 and not (zeros and zeros.dtype.is_float)
    return is_half and encoding.code.bits == 4 and fills_words


class WeightTile:
    """Making one starts its loads. It has a row for each unit from `first_unit` on, and zeros where it overhangs."""

    def __init__(
        self,
        printer: GluonPrinter,
        kernel: GemvKernel,
        place: int,
        first_unit: Size,
        first_k: int,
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
        """In float32."""
        printer, (first, *parameters) = self._printer, self._parts
        if self._packed is None:
            return printer.cast(first, DType.FLOAT32)
        numbers = printer.cast(self._in_order(self._codes()), DType.FLOAT32)
        scales, *zeros = (printer.cast(own, DType.FLOAT32) for own in parameters)
        for own in zeros:
            numbers = printer.apply(Function.SUBTRACT, numbers, self._repeated(self._beyond_usual(own)))
        return printer.apply(Function.MULTIPLY, numbers, self._repeated(scales))

    @property
    def operand(self) -> Operand:
        """In the type that tensor cores multiply."""
        printer, arithmetic = self._printer, self._kernel.arithmetic
        if self._packed is None:
            return self._parts[0]
        if not _stays_in_halves(self._packed, self._kernel):
            return mma.rounded(printer, arithmetic, self.numbers)
        halves, (_, scales, *zeros) = self._codes(), self._parts
        steps = [*(("sub", self._beyond_usual(printer.cast(own, DType.FLOAT32))) for own in zeros), ("mul", scales)]
        for instruction, parameter in steps:
            other = self._repeated(printer.cast(parameter, DType.FLOAT16))
            halves = printer.inline_ptx(f"{instruction}.f16x2 $0, $1, $2;", "=r,r,r", DType.FLOAT16, halves, other, pack=2)
        return self._in_order(halves)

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
        return self._printer.repeated(part, self._shape[1] // part.shape[1], self._layout)

    def _beyond_usual(self, zeros: Operand) -> Operand:
        assert self._packed is not None
        usual = self._printer.literal(self._packed.encoding.code.usual_zero, zeros.dtype)
        return self._printer.apply(Function.SUBTRACT, zeros, usual)

    def _codes(self) -> Operand:
        assert self._packed is not None
        code, words = self._packed.encoding.code, self._repeated(self._parts[0])
        return self._printer.inline_ptx(*code_conversions.to_halves(code), DType.FLOAT16, words, pack=code.per_word)

    def _in_order(self, halves: Operand) -> Operand:
        """This only renames registers."""
        rows, width = self._shape
        if self._kernel.weight_bits != 4:
            return halves
        ordered = f"gl.permute(gl.reshape({halves}, {(rows, width // 8, 4, 2)}), (0, 1, 3, 2))"
        self._printer.use_layout(self._layout)
        return self._printer.laid_out(self._printer.emit(f"gl.reshape({ordered}, {self._shape})", halves.dtype, halves))
