"""Winograd convolution, F(2x2, 3x3) and F(4x4, 3x3) (Lavin and Gray, arXiv:1509.09308).

A square of results is A (G g G' * B d B') A', where g is a window's weights and d the data under the square. Summed
over channels, the elementwise product is a GEMM for each of its places.

The transforms mix all of d, so an infinity, a NaN or an outlier would spoil results whose windows don't hold it. The
input transform flags such squares, and the output transform convolves those directly.

The transformed data take several times the room of the tensors, so a large image goes through in bands of squares.

In BF16, only F(2x2, 3x3) multiplies in that type, as its results mix only their own windows' data and its factors are
small. F(4x4, 3x3) would magnify the rounding a hundredfold, so it works in FP32 between its loads and stores.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.base import Implementation, Invocation, Packing, SizeArgument, Tactic
from tensorkiln.backends.cpu.gemm.bf16 import float_tiles, multiplies_pairs
from tensorkiln.backends.cpu.gemm.tiled import CYCLES_PER_US, LINE_BYTES, RegisterTile
from tensorkiln.backends.cpu.isa import InstructionSet
from tensorkiln.backends.cpu.llvm.printer import LlvmPrinter, as_words
from tensorkiln.backends.cpu.vector_loops import Step, sweep
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import Array, DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import Contraction, Slot
from tensorkiln.ir.primitives import Arithmetic
from tensorkiln.ir.scalars import Accumulator, Load, Store, Substitution
from tensorkiln.ir.sizes import Axis, Shape, Size, Symbol

Matrix = tuple[tuple[int, ...], ...]

_FLOAT = DType.FLOAT32
_WINDOW = 3
_FEWEST_CHANNELS = 32
_FEWEST_SQUARES = 12
"""With fewer, reading the larger weights takes longer than the multiplications that they save."""
_MEMORY_BYTES_PER_CYCLE = 8
_BAND_BYTES = 4 << 20
"""Of workspace. A band that stays in the cache is also faster: by a quarter in a U-Net at 1024x1024."""
_SHORTEST_BAND = 512
"""In squares. Each band reads all the weights, and must have work for many threads."""
_MOST_BANDS = 128
"""Each has its own launches."""
_WIDEST_RANGE = 64
"""Of a square's largest magnitude over that of any window in it. Rounding errors grow in proportion."""
_LARGEST_DATA = 2.0**64
"""Well short of where the transforms could overflow."""


@dataclass(frozen=True)
class _Scheme:
    """B, G and A. G is scaled up to whole numbers, so that small whole data give exact sums."""

    data: Matrix
    weights: Matrix
    results: Matrix
    scale: int


_SCHEMES = {
    2: _Scheme(
        ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
        ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)),
        ((1, 1, 1, 0), (0, 1, -1, -1)),
        2,
    ),
    4: _Scheme(
        (
            (4, 0, -5, 0, 1, 0),
            (0, -4, -4, 1, 1, 0),
            (0, 4, -4, -1, 1, 0),
            (0, -2, -1, 2, 1, 0),
            (0, 2, -1, -2, 1, 0),
            (0, 4, 0, -5, 0, 1),
        ),
        ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24)),
        ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)),
        24,
    ),
}
"""By the side of the square."""


def winograd_tactics(kernel: Contraction, isa: InstructionSet) -> list[Tactic]:
    if kernel.plane is None or not kernel.has_weights or sizes.stride_along(kernel.left.offset, kernel.k) != 1:
        return []
    if kernel.arithmetic.operands is not _FLOAT and not multiplies_pairs(kernel, isa):
        return []
    tactics: list[Tactic] = []
    for side in _SCHEMES:
        squares = _Squares(kernel, side, isa.lanes, kernel.arithmetic.operands if side == 2 else _FLOAT)
        _, count, maps, _, channels = squares.gemm.typical_extents
        if count >= _FEWEST_SQUARES and min(channels, maps) >= _FEWEST_CHANNELS and channels % isa.lanes == 0:
            tactics += [Winograd(squares, tile) for tile in float_tiles(squares.gemm, isa)]
    return tactics


@dataclass(frozen=True)
class _Transformed(Packing):
    """G g G' at each place, followed by g at each tap for the direct convolution."""

    side: int = 0
    widens: bool = False
    """Whether BF16 weights become FP32."""

    @property
    def length(self) -> int:
        return super().length * (2 if self.widens else 1)

    def apply(self, array: Array) -> Array:
        matrix, maps = np.array(_SCHEMES[self.side].weights, np.float64), array.shape[1]
        factors = np.concatenate([np.kron(matrix, matrix), np.eye(_WINDOW**2)])
        with np.errstate(all="ignore"):
            places = np.tensordot(factors, array.reshape(maps, _WINDOW**2, -1).astype(np.float64), (1, 1))
            return super().apply(places[:, :, None].astype(np.float32 if self.widens else array.dtype))


@dataclass(frozen=True)
class _Squares:
    """A convolution's output in squares. One band's GEMM has its ends in workspace, by [square, place, channel]."""

    kernel: Contraction
    side: int
    lanes: int
    dtype: DType
    """That the GEMM multiplies in."""

    @property
    def plane(self) -> tuple[Size, Size, Size]:
        assert self.kernel.plane is not None
        return self.kernel.plane

    @property
    def counts(self) -> tuple[Size, ...]:
        images, *extents = self.plane
        return images, *(sizes.ceil_divide(extent, self.side) for extent in extents)

    @property
    def places(self) -> int:
        return (self.side + _WINDOW - 1) ** 2

    @property
    def widths(self) -> tuple[int, int]:
        """Of the data and of the accumulators at one place."""
        _, _, maps, taps, depth = self.kernel.typical_extents
        return taps * depth // _WINDOW**2, sizes.round_up(maps, self.lanes)

    @functools.cached_property
    def bands(self) -> list[tuple[Size, Size]]:
        """The first square and the length of each. Those that a run does not reach have none."""
        total = sizes.product(self.counts)
        most, square_bytes = sizes.high(total), self.places * sum(self.widths) * _FLOAT.itemsize
        count = min(most // max(_BAND_BYTES // square_bytes, _SHORTEST_BAND), _MOST_BANDS)
        if count < 2:
            return [(0, total)]
        length = sizes.ceil_divide(most, count)
        return [(first, sizes.clamp(total - first, 0, length)) for first in range(0, most, length)]

    @functools.cached_property
    def _band(self) -> tuple[Size, Size]:
        """The same for the band that a launch is given. They are symbols, so that all bands share their code."""
        if len(self.bands) == 1:
            return self.bands[0]
        (_, length), (last, _) = self.bands[0], self.bands[-1]
        most = sizes.high(length)
        return Symbol(-3, "first square", 0, 0, sizes.high(last)), Symbol(-4, "squares", 0, sizes.typical(length), most)

    def in_bands(self, launches: Sequence[Invocation]) -> tuple[Invocation, ...]:
        if len(self.bands) == 1:
            return tuple(launches)
        symbols = [own for own in self._band if isinstance(own, Symbol)]
        bindings = [dict(zip(symbols, band, strict=True)) for band in self.bands]
        return tuple(_with_symbols(launch, values) for values in bindings for launch in launches)

    def _position(self, square: Size) -> Shape:
        """The image, row and column of one of the band's squares."""
        return sizes.split_index(self._band[0] + square, self.counts)

    @property
    def workspace(self) -> tuple[Slot, ...]:
        """There is a line between squares, so that a tile's rows don't share a set of the cache."""
        return tuple(
            Slot(dtype, (self.bands[0][1], self.places * width + LINE_BYTES // dtype.itemsize))
            for dtype, width in zip((self.dtype, _FLOAT), self.widths, strict=True)
        )

    def element(self, which: int, square: Size, place: Size, channel: Size) -> Load:
        offset = square * self.workspace[which].shape[1] + place * self.widths[which] + channel
        return Load(self.workspace[which].dtype, len(self.kernel.slots) + which, offset)

    @property
    def _flag(self) -> Load:
        """Whether a square needs the direct convolution. It is in the gap after the square's data."""
        return self.element(0, self.gemm.m, self.places, 0)

    @functools.cached_property
    def gemm(self) -> Contraction:
        kernel = self.kernel
        place, square = Axis("place", self.places), Axis("square", self._band[1])
        channel, accumulator = Axis("channel", self.widths[0]), self.element(1, square, place, kernel.n)
        return dataclasses.replace(
            kernel,
            slots=kernel.slots + self.workspace,
            store=Store(accumulator.buffer, accumulator.offset, Accumulator(_FLOAT)),
            batch=place,
            m=square,
            tap=Axis("tap", 1),
            k=channel,
            left=self.element(0, square, place, channel),
            right=dataclasses.replace(kernel.right, dtype=self.dtype),
            arithmetic=Arithmetic(self.dtype),
            plane=None,
        )

    def _printer(self) -> LlvmPrinter:
        return LlvmPrinter(self.lanes, has_bf16=self.kernel.arithmetic.operands is DType.BFLOAT16)

    def transform_data(self) -> Invocation:
        printer, square = self._printer(), self.gemm.m
        vector, span = Axis("vector", self.widths[0] // self.lanes), range(self.side + _WINDOW - 1)
        # Every window of the square holds the centre of one of the middle windows.
        middle = itertools.product(sorted({1, self.side - 2} - {0}), repeat=2)
        centres = [self._tap(self._result(square, *own), _WINDOW**2 // 2) for own in middle]
        zero = printer.splat(0, DType.INT32)
        with printer.pieces(square):
            starts = [[self._pixel(square, down, across) for across in span] for down in span]
            with printer.loop(vector, [zero] * (1 + len(centres))) as peaks:
                tile = [[self._read(printer, start, vector * self.lanes) for start in row] for row in starts]
                for place, value in enumerate(_sandwich(printer, _SCHEMES[self.side].data, tile)):
                    printer.store(self.element(0, square, place, vector * self.lanes + printer.lane), value)
                groups = [itertools.chain(*tile), *([self._read(printer, own, vector * self.lanes)] for own in centres)]
                peaks.values = [_raised(printer, *pair) for pair in zip(peaks.values, groups, strict=True)]
            printer.store(self._flag, printer.cast(_is_too_wide(printer, *peaks.values), _FLOAT))
        return printer.finish(square.extent)

    def transform_results(self, packing: Packing) -> Invocation:
        printer, kernel, square = self._printer(), self.kernel, self.gemm.m
        image, *corner = self._position(square)
        down, across = Axis("down", self.side), Axis("across", self.side)
        spilled = printer.stack_buffer(_FLOAT, self.side**2 * self.lanes)

        def spill(first: Size, results: Sequence[Operand]) -> None:
            for place, value in enumerate(results):
                printer.store(Load(_FLOAT, spilled, (first + place) * self.lanes + printer.lane), value)

        def finish(step: Step, _carried: list[Operand]) -> list[Operand]:
            def transformed() -> list[Operand]:
                spill(0, self._transformed_square(printer, step.values[kernel.n]))
                return []

            def direct() -> list[Operand]:
                with printer.loop(down):
                    spill(down * self.side, self._direct_row(printer, packing, down, step.values[kernel.n]))
                return []

            is_flagged = printer.cast(printer.cast(printer.load(self._flag), _FLOAT), DType.BOOL)
            printer.branch(is_flagged, rarely=direct, usually=transformed)
            top, first = (own * self.side for own in corner)
            _, height, width = self.plane
            result = Load(_FLOAT, spilled, (down * self.side + across) * self.lanes + printer.lane)
            here = step.at(kernel.m, sizes.flatten_index((image, top + down, first + across), self.plane))
            with (
                printer.loop(down, stop=sizes.minimum(height - top, self.side)),
                printer.loop(across, stop=sizes.minimum(width - first, self.side)),
            ):
                printer.run(
                    Substitution(here.values, here.limits, scalars.replacing(Accumulator, result)).store(kernel.store)
                )
            return []

        with printer.pieces(square):
            sweep(printer, kernel.n, Step({kernel.batch: 0}, {}), [], finish)
        return printer.finish(square.extent)

    def _transformed_square(self, printer: LlvmPrinter, n: Size) -> list[Operand]:
        scheme, square = _SCHEMES[self.side], self.gemm.m
        span, scale = range(len(scheme.data)), printer.literal(scheme.scale**-2, _FLOAT)
        tile = [[printer.load(self.element(1, square, row * len(span) + at, n)) for at in span] for row in span]
        return [printer.apply(Function.MULTIPLY, value, scale) for value in _sandwich(printer, scheme.results, tile)]

    def _direct_row(self, printer: LlvmPrinter, packing: Packing, down: Size, n: Size) -> list[Operand]:
        """One row of a square's results, from the data and weights as they were before any transform."""
        terms = _FLOAT.itemsize // self.dtype.itemsize
        tap, word = Axis("direct_tap", _WINDOW**2), Axis("direct_word", self.widths[0] // terms)
        panel, column = sizes.split_index(n - printer.lane, packing.split[1:3])
        shape = [packing.split[axis] for axis in packing.order[:5]]
        offset = sizes.flatten_index((self.places + tap, panel, 0, word, column), shape) + printer.lane
        starts = [self._tap(self._result(self.gemm.m, down, across), tap) for across in range(self.side)]
        zero = printer.splat(0, _FLOAT)

        def added(start: Load, accumulator: Operand) -> Operand:
            weights = printer.load(Load(_FLOAT, self.kernel.right.buffer, offset))
            data = self._pointer(printer, start, word * terms)
            if self.dtype is _FLOAT:
                return printer.multiply_add(printer.cast(printer.read(data), _FLOAT), weights, accumulator)
            return printer.multiply_add_pairs(printer.read(as_words(data)), weights, accumulator)

        with printer.loop(tap, [zero] * self.side) as over_taps:
            with printer.loop(word, over_taps.values) as over_words:
                over_words.values = list(map(added, starts, over_words.values))
            over_taps.values = over_words.values
        return over_taps.values

    def _result(self, square: Size, *offsets: Size) -> Shape:
        """The image, line and column of a square's result, or of the nearest where the square overhangs."""
        image, *corner = self._position(square)
        sides = zip(corner, offsets, self.plane[1:], strict=True)
        return image, *(sizes.minimum(first * self.side + offset, extent - 1) for first, offset, extent in sides)

    def _tap(self, result: Shape, number: Size) -> Load:
        """The first channel at one of the nine taps of a result's window."""
        kernel = self.kernel
        tap, within = sizes.split_index(number, (kernel.tap.extent, _WINDOW**2 // sizes.high(kernel.tap.extent)))
        row = sizes.flatten_index(result, self.plane)
        return Substitution({kernel.batch: 0, kernel.m: row, kernel.tap: tap, kernel.k: within * self.widths[0]}).load(
            kernel.left
        )

    def _pixel(self, square: Size, *offsets: int) -> Load:
        """Its first channel, as a tap of the nearest result. Past the last window it is the last pixel again."""
        _, *corner = self._position(square)
        result = self._result(square, *(min(offset, self.side - 1) for offset in offsets))
        sides = zip(corner, offsets, result[1:], strict=True)
        down, across = (sizes.minimum(first * self.side + offset - own, _WINDOW - 1) for first, offset, own in sides)
        return self._tap(result, down * _WINDOW + across)

    def _pointer(self, printer: LlvmPrinter, start: Load, channel: Size) -> Operand:
        pointer = printer.advanced(printer.buffer(start.buffer, start.dtype), start.offset)
        return printer.advanced(printer.or_zeros(pointer, start.conditions, self.widths[0]), channel)

    def _read(self, printer: LlvmPrinter, start: Load, channel: Size) -> Operand:
        return printer.cast(printer.read(self._pointer(printer, start, channel), (self.lanes,)), _FLOAT)


def _with_symbols(launch: Invocation, values: Mapping[Symbol, Size]) -> Invocation:
    arguments = (
        dataclasses.replace(own, size=sizes.with_symbols(own.size, values)) if isinstance(own, SizeArgument) else own
        for own in launch.arguments
    )
    return dataclasses.replace(launch, grid=sizes.with_symbols(launch.grid, values), arguments=tuple(arguments))


def _raised(printer: LlvmPrinter, peak: Operand, values: Iterable[Operand]) -> Operand:
    """The largest of `peak` and the values' magnitudes, as bits, by which a NaN is larger than any number."""
    no_sign = printer.literal(DType.INT32.highest, DType.INT32)
    for value in values:
        magnitude = printer.apply(Function.AND, printer.bitcast(value, DType.INT32), no_sign)
        peak = printer.apply(Function.MAXIMUM, peak, magnitude)
    return peak


def _is_too_wide(printer: LlvmPrinter, *peaks: Operand) -> Operand:
    """From the peaks of a whole square, and of pixels of which each of its windows holds one."""
    largest, *floors = (printer.bitcast(printer.combine_lanes(Function.MAXIMUM, peak), _FLOAT) for peak in peaks)
    limit = printer.literal(_LARGEST_DATA, _FLOAT)
    for floor in floors:
        own = printer.apply(Function.MULTIPLY, floor, printer.literal(_WIDEST_RANGE, _FLOAT))
        limit = printer.apply(Function.MINIMUM, own, limit)
    return printer.instruction("fcmp ugt", largest, limit, DType.BOOL)


def _sandwich(printer: LlvmPrinter, matrix: Matrix, tile: Sequence[Sequence[Operand]]) -> list[Operand]:
    """The matrix times the tile times the matrix's transpose, row by row."""

    def combined(factors: Sequence[int], values: Sequence[Operand]) -> Operand:
        terms = [(factor, value) for factor, value in zip(factors, values, strict=True) if factor]
        # Every row has a 1 to start from.
        _, result = terms.pop([factor for factor, _ in terms].index(1))
        for factor, value in terms:
            if abs(factor) == 1:
                result = printer.apply(Function.ADD if factor > 0 else Function.SUBTRACT, result, value)
            else:
                result = printer.multiply_add(printer.literal(factor, _FLOAT), value, result)
        return result

    columns = zip(*([combined(factors, row) for factors in matrix] for row in tile), strict=True)
    finished = [[combined(factors, column) for factors in matrix] for column in columns]
    return list(itertools.chain.from_iterable(zip(*finished, strict=True)))


@dataclass(frozen=True)
class Winograd(Tactic):
    """Three launches for each band: B on the data, the GEMMs in register tiles, and A with the epilogue."""

    family = "winograd"
    squares: _Squares
    tile: RegisterTile

    @property
    def settings(self) -> str:
        return f"{self.squares.side}-{self.tile.settings}"

    def estimate_us(self) -> float:
        places, count, maps, _, channels = self.tile.kernel.typical_extents
        moving = 10 * places * count * (channels + maps) / self.squares.lanes
        reading = places * maps * channels * self.squares.dtype.itemsize / _MEMORY_BYTES_PER_CYCLE
        bands = sizes.typical(sizes.product(self.squares.counts)) / count
        return bands * (self.tile.estimate_us() + (moving + reading) / CYCLES_PER_US)

    @property
    def packings(self) -> dict[int, Packing]:
        ((slot, plain),) = self.tile.packings.items()
        padded, split = ((shape[0] + _WINDOW**2, *shape[1:]) for shape in (plain.padded, plain.split))
        widens = self.squares.dtype is not self.squares.kernel.arithmetic.operands
        return {slot: _Transformed(padded, split, plain.order, side=self.squares.side, widens=widens)}

    def implement(self) -> Implementation:
        squares, (packing,) = self.squares, self.packings.values()
        launches = (squares.transform_data(), *self.tile.implement().invocations, squares.transform_results(packing))
        return Implementation(squares.in_bands(launches), self.packings, squares.workspace)
