"""Online softmax, a block of keys at a time, after FlashAttention-2 (Dao, 2023)."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorkiln.backends.cuda.printers.gelu import split_scale
from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter
from tensorkiln.backends.cuda.tile import mma, operands
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import AttentionKernel
from tensorkiln.ir.scalars import Apply, Dot, Load, Scalar, Substitution, Within
from tensorkiln.ir.sizes import Axis, Shape, Size

_FLOAT = DType.FLOAT32
_MASKED = scalars.literal(-math.inf, _FLOAT)
_BIAS_VECTOR = 8
_THREAD_COLUMN_BITS = 0b110
_HUGE_EXPONENT = 2.0**24
"""From here on, rounding a score changes its weight by a factor of two or more."""


def head_sizes(kernel: AttentionKernel) -> tuple[int, int]:
    """Of keys and of values, padded to tiles."""
    return mma.padded(kernel.depth.extent), mma.padded(kernel.n.extent)


def score_loads(kernel: AttentionKernel) -> list[Load]:
    """Those of biases and masks, which each block of keys needs anew."""
    return [load for load in scalars.loads(kernel.score) if kernel.key in load.variables]


def readable_keys(kernel: AttentionKernel) -> Size:
    """Where the rows of biases are padded, they are read to the end of a vector. Scores beyond the keys are masked."""
    keys = _BIAS_VECTOR * sizes.ceil_divide(kernel.key.extent, _BIAS_VECTOR)

    def is_padded(load: Load) -> bool:
        rest, length = load.offset - kernel.key, sizes.product(kernel.slots[load.buffer].shape)
        is_even = all(kernel.key not in sizes.variables(own) for own in (rest, *load.conditions))
        return is_even and math.gcd(sizes.divisor(rest), sizes.divisor(length)) % _BIAS_VECTOR == 0

    return keys if all(map(is_padded, score_loads(kernel))) else kernel.key.extent


class Run(NamedTuple):
    """Consecutive queries or keys, one for each of a tile's rows or columns."""

    first: Size
    length: int
    lanes: Size

    @classmethod
    def of(cls, printer: TritonPrinter, first: Size, length: int, *, down: bool) -> Run:
        return cls(first, length, printer.lanes(length, down=down))

    @property
    def places(self) -> Size:
        return self.first + self.lanes


Tiles = Sequence[tuple[Operand, Run]]
"""Of dot products, each with its keys."""


class OnlineSoftmax:
    """For each query: the `largest` score so far, and the `total` weight and the `accumulator` relative to that."""

    def __init__(
        self, printer: TritonPrinter, kernel: AttentionKernel, batch: Size, queries: Run, columns: int
    ) -> None:
        self._printer, self._kernel, self._batch, self._queries = printer, kernel, batch, queries
        self.largest, self.total = (printer.variable(start, _FLOAT, (queries.length, 1)) for start in (-math.inf, 0))
        self.accumulator = printer.variable(0, _FLOAT, (queries.length, columns))
        self._score, self._edges = _without_edges(kernel)
        self.scale = 1.0
        """What the scores still have to be multiplied by. That is left to the exponential."""
        if kernel.arithmetic.operands.is_half and (scale := _scale_of(self._score)):
            self._score, self.scale = Dot(_FLOAT), scale

    def start_loads(self, keys: Run) -> None:
        """Of a bias or a mask, so that they arrive while the dot products are made."""
        for load in scalars.loads(self._score_of(keys, Dot(_FLOAT))):
            self._printer.scalar(load)

    def weigh(self, tiles: Tiles) -> tuple[list[Operand], Operand]:
        """Takes dot products with their keys. Gives their weights, and the factor by which earlier ones decay."""
        scores = self._scores(tiles)
        shift, decay = self._raise_largest(scores)
        weights = [self._exponential(own, shift) for own in scores]
        added = " + ".join(str(self._printer.reduce_rows(Function.ADD, tile)) for tile in weights)
        self._printer.write(f"{self.total} = {self.total} * {decay} + {added}")
        return weights, decay

    def _scores(self, tiles: Tiles) -> list[Operand]:
        printer = self._printer
        return [self._masked(printer.scalar(self._score_of(keys, printer.held(dots))), keys) for dots, keys in tiles]

    def _raise_largest(self, scores: Sequence[Operand]) -> tuple[Operand, Operand]:
        """Gives what to take off the scores, and the decay."""
        printer, apply = self._printer, self._printer.apply
        before, peaks = printer.current(self.largest), [printer.reduce_rows(Function.MAXIMUM, own) for own in scores]
        after = functools.reduce(functools.partial(apply, Function.MAXIMUM), peaks, before)
        shift = apply(Function.WHERE, apply(Function.EQUAL, after, printer.scalar(_MASKED)), self._number(0), after)
        decay = printer.emit(f"tl.exp2(({before} - {shift}) * {self._factor})", _FLOAT, before, shift)
        printer.write(f"{self.largest} = {after}")
        return shift, decay

    @property
    def _factor(self) -> float:
        return math.log2(math.e) * self.scale

    def decayed(self, decay: Operand) -> Operand:
        return self._printer.apply(Function.MULTIPLY, self._printer.current(self.accumulator), decay)

    def normalised(self) -> Operand:
        printer = self._printer
        sums, total = (printer.held(printer.current(own)) for own in (self.accumulator, self.total))
        return printer.scalar(normalised(self._kernel, sums, total))

    def _number(self, value: float) -> Operand:
        return self._printer.literal(value, _FLOAT)

    def _score_of(self, keys: Run, dots: Scalar) -> Scalar:
        kernel = self._kernel
        lanes = {kernel.m: self._queries.places, kernel.key: keys.places}
        margins = {kernel.key: readable_keys(kernel) - 1 - keys.places}
        here = operands.tile_at(lanes, {kernel.batch: self._batch}, margins, scalars.replacing(Dot, dots))
        return here.scalar(self._score)

    def _masked(self, scores: Operand, keys: Run) -> Operand:
        """Only the tiles that an edge crosses pay for masking. A tile's worst corner tells which those are."""
        printer, kernel = self._printer, self._kernel
        runs = {kernel.m: self._queries, kernel.key: keys}

        def at_worst(edge: Size) -> Size:
            falls = {axis: sizes.low(_slope(kernel, edge, axis) or 0) < 0 for axis in runs}
            query, key = (run.first + (run.length - 1) * falls[axis] for axis, run in runs.items())
            return at(query, key).size(edge)

        def at(query: Size, key: Size) -> Substitution:
            return Substitution({kernel.batch: self._batch, kernel.m: query, kernel.key: key})

        if not (crossing := [edge for edge in self._edges if not sizes.is_nonnegative(at_worst(edge))]):
            return scores
        masked = printer.current(printer.spread(scores, (self._queries.length, keys.length)))
        # In packed sequences each edge is loaded, and few tiles are crossed by both.
        for edges in [[edge] for edge in crossing] if kernel.sequences else [crossing]:
            with printer.if_negative(operands.joint_margin(*map(at_worst, edges))):
                start = printer.size(keys.first)
                row = at(self._queries.places, printer.index(start, sizes.high(keys.first) + 1, "first", start.dtype))
                for edge in edges:
                    # A column's part against a row's, so that no tile of indices is ever made. With a thread's own
                    # bits of the column on the row's side, the rest is a constant that takes no register.
                    stride, lanes = sizes.stride_along(edge, kernel.key) or 0, printer.size(keys.lanes)
                    own = f"{stride} * ({lanes} & {_THREAD_COLUMN_BITS})"
                    is_seen = (
                        f"{-stride} * ({lanes} & {~_THREAD_COLUMN_BITS}) <= {printer.size(row.size(edge))} + {own}"
                    )
                    printer.write(f"{masked} = tl.where({is_seen}, {masked}, {printer.scalar(_MASKED)})")
        return masked

    def _exponential(self, scores: Operand, shift: Operand) -> Operand:
        if not self._kernel.arithmetic.operands.is_half:
            return self._printer.emit(f"tl.exp2(({scores} - {shift}) * {self._factor})", _FLOAT, scores, shift)
        return self._power(scores, *self._line(shift))

    def _line(self, shift: Operand) -> tuple[Operand, Operand]:
        """For half precision, the exponent is one FMA. Huge scores would not cancel in it, but for a power of two."""
        printer, factor = self._printer, self._factor
        is_usual = printer.apply(
            Function.LESS, printer.apply(Function.ABSOLUTE, shift), self._number(_HUGE_EXPONENT / factor)
        )
        exact = min(2.0 ** round(math.log2(factor)), 1)
        slope = printer.apply(Function.WHERE, is_usual, self._number(factor), self._number(exact))
        return slope, printer.apply(Function.NEGATE, printer.apply(Function.MULTIPLY, shift, slope))

    def _power(self, scores: Operand, slope: Operand, offset: Operand) -> Operand:
        return self._printer.emit(f"tl.exp2({scores} * {slope} + {offset})", _FLOAT, scores, offset)


def normalised(kernel: AttentionKernel, sums: Scalar, total: Scalar) -> Scalar:
    zero, one = (scalars.literal(value, _FLOAT) for value in (0, 1))
    means = scalars.apply(Function.MULTIPLY, sums, scalars.apply(Function.DIVIDE, one, total))
    if kernel.zeroes_undefined_rows:
        return scalars.apply(Function.WHERE, scalars.apply(Function.LESS, zero, total), means, zero)
    return means


def _slope(kernel: AttentionKernel, edge: Size, axis: Axis) -> Size | None:
    """An edge of packed sequences moves along the queries in jumps, but always one way, as a causal mask's does."""
    if kernel.sequences and axis == kernel.m:
        return -(sizes.stride_along(edge, kernel.key) or 0)
    return sizes.stride_along(edge, axis)


def _without_edges(kernel: AttentionKernel) -> tuple[Scalar, Shape]:
    """The score, and the linear conditions outside which it is masked: a causal mask's, a window's, the keys' end."""
    score, edges = kernel.score, [] if kernel.sequences else [kernel.key.extent - 1 - kernel.key]
    while isinstance(score, Apply) and score.function is Function.WHERE and score.arguments[2] == _MASKED:
        mask, inner, _ = score.arguments
        if not isinstance(mask, Within):
            break
        strides = (_slope(kernel, own, axis) for own in mask.conditions for axis in (kernel.m, kernel.key))
        if not all(isinstance(stride, int) for stride in strides):
            break
        score, edges = inner, [*edges, *mask.conditions]
    return score, tuple(edges)


def _scale_of(score: Scalar) -> float | None:
    """The positive number that the score is the dot product times, if there is one."""
    inner, scale = split_scale(score)
    if inner is score:
        return 1.0 if isinstance(score, Dot) else None
    return (rest := _scale_of(inner)) and rest * scale
