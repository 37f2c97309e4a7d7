"""Flash attention: keys are taken a block at a time, with an online softmax that rescales the accumulators.

Vectors run across queries, so the softmax needs nothing across lanes, and keys and values may have any strides.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.backends import varlen
from tensorkiln.backends.base import Choices, Implementation, Invocation, Tactic
from tensorkiln.backends.cpu.gemm.bf16 import DOT_LATENCY, PAIR, multiplies_pairs, paired
from tensorkiln.backends.cpu.gemm.tiled import CYCLES_PER_US, FMA_LATENCY
from tensorkiln.backends.cpu.isa import InstructionSet
from tensorkiln.backends.cpu.llvm.printer import LlvmPrinter
from tensorkiln.backends.cpu.split_keys import split_key_tactics
from tensorkiln.backends.cpu.vector_loops import Step, sweep
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import AttentionKernel
from tensorkiln.ir.scalars import Load, Scalar, Substitution
from tensorkiln.ir.sizes import Atom, Axis, Size

_FLOAT = DType.FLOAT32
_KEYS_PER_BLOCK = 96
_Factor = Callable[[Size, Size], Operand]
"""What a row of accumulators multiplies a table's row by, from the numbers of the two."""


def attention_tactics(kernel: AttentionKernel, isa: InstructionSet) -> Choices:
    tiles = [
        QueryTile(kernel, isa.lanes, vectors, held, multiplies_pairs(kernel, isa))
        for vectors in (1, 2, 3, 4)
        for held in (4, 6, 8)
        if vectors * (held + 1) < isa.registers and (vectors - 1) * isa.lanes < sizes.high(kernel.m.extent)
    ]
    return Choices(QueryTile(kernel, isa.lanes, vectors=1, held=2), [*tiles, *split_key_tactics(kernel, isa)])


@dataclass(frozen=True)
class QueryTile(Tactic):
    """A piece of work is `vectors` vectors of queries. Registers hold accumulators for `held` keys or columns."""

    family = "attention"
    kernel: AttentionKernel
    lanes: int
    vectors: int
    held: int
    in_pairs: bool = False
    """Whether it multiplies in BF16, two terms at a time."""

    @property
    def settings(self) -> str:
        return f"{self.vectors * self.lanes}x{self.held}" + "-pairs" * self.in_pairs

    def estimate_us(self) -> float:
        batch, _, keys, depth, n = self.kernel.typical_extents
        terms, latency = (PAIR, DOT_LATENCY) if self.in_pairs else (1, FMA_LATENCY)
        step = (max(self.vectors * self.held / 2, latency) + (self.vectors + self.held) / 8) / terms
        multiplying = (sizes.ceil_divide(keys, self.held) * depth + sizes.ceil_divide(n, self.held) * keys) * step
        others = self.vectors * (20 * keys + 2 * self.lanes * (depth + n))
        others += self.in_pairs * keys * (depth + n) // self.lanes
        return (
            batch
            * varlen.typical_tiles(self.kernel, self.vectors * self.lanes)
            * (multiplying + others)
            / CYCLES_PER_US
        )

    def implement(self) -> Implementation:
        return Implementation(((_PairWriter if self.in_pairs else _Writer)(self).finish(),))


class _Span(NamedTuple):
    axis: Axis
    first: Size
    length: Size

    @classmethod
    def whole(cls, axis: Axis) -> _Span:
        return cls(axis, 0, axis.extent)


class _Writer:
    """Its three scratch tables have a row for each depth, key or column, with a number for each query."""

    _terms_per_step = 1

    def __init__(self, tactic: QueryTile) -> None:
        kernel = tactic.kernel
        self._held, self._width = tactic.held, tactic.vectors * tactic.lanes
        printer = self._printer = LlvmPrinter(tactic.lanes, has_bf16=tactic.in_pairs)
        self._lanes = [vector * tactic.lanes + printer.lane for vector in range(tactic.vectors)]
        shares = varlen.expected_tiles(kernel, self._width)
        counts = (kernel.batch.extent, varlen.sequence_count(kernel), shares)
        self._piece = Axis("piece", sizes.product(counts))
        self._batch, sequence, share = sizes.split_index(self._piece, counts)
        self._kernel = varlen.one_sequence(kernel, sequence).kernel
        self._turn = Axis("turn", varlen.turns(self._kernel, self._width, share, shares))
        self._first = (share + self._turn * shares * bool(kernel.sequences)) * self._width
        self._columns = sizes.round_up(sizes.high(kernel.n.extent), self._held)
        self._queries, self._weights, self._accumulators = (
            printer.stack_buffer(_FLOAT, rows * self._width)
            for rows in (sizes.high(kernel.depth.extent), _KEYS_PER_BLOCK, self._columns)
        )

    def finish(self) -> Invocation:
        printer, kernel = self._printer, self._kernel
        block = Axis("block", sizes.ceil_divide(kernel.key.extent, _KEYS_PER_BLOCK))
        start, stop = kernel.keys_for(self._batch, self._first, self._width)
        with printer.pieces(self._piece), printer.loop(self._turn):
            self._put_queries()
            with printer.loop(column := Axis("cleared", self._columns)):
                self._put(self._accumulators, column, self._filled(0))
            blocks = sizes.ceil_divide(stop - start, _KEYS_PER_BLOCK)
            with printer.loop(block, self._filled(-math.inf) + self._filled(0), stop=blocks) as loop:
                loop.values = self._take_block(start + block * _KEYS_PER_BLOCK, stop, loop.values)
            self._normalise(loop.values[len(self._lanes) :])
            self._epilogue()
        return printer.finish(self._piece.extent)

    def _filled(self, number: float) -> list[Operand]:
        return [self._printer.splat(number, _FLOAT)] * len(self._lanes)

    def _cells(self, table: int, row: Size) -> list[Load]:
        return [Load(_FLOAT, table, row * self._width + lane) for lane in self._lanes]

    def _get(self, table: int, row: Size) -> list[Operand]:
        """`row` must depend on the innermost loop, which keeps the loads there."""
        return [self._printer.scalar(cell) for cell in self._cells(table, row)]

    def _put(self, table: int, row: Size, vectors: Sequence[Operand]) -> None:
        for cell, vector in zip(self._cells(table, row), vectors, strict=True):
            self._printer.store(cell, vector)

    def _each(self, function: Function, *lists: Sequence[Operand]) -> list[Operand]:
        return [self._printer.apply(function, *operands) for operands in zip(*lists, strict=True)]

    def _for_each_query(self, node: Scalar, values: dict[Atom, Size], dots: Sequence[Load] = ()) -> list[Operand]:
        kernel, results = self._kernel, []
        for lane, dot in itertools.zip_longest(self._lanes, dots):
            m = self._first + lane
            here = values | {kernel.batch: self._batch, kernel.m: m}
            rewriter = Substitution(here, {kernel.m: kernel.m.extent - 1 - m}, scalars.replacing(scalars.Dot, dot))
            results.append(self._printer.scalar(rewriter.scalar(node)))
        return results

    def _put_queries(self) -> None:
        kernel, queries = self._kernel, scalars.cast(self._kernel.queries, _FLOAT)
        with self._printer.loop(depth := Axis("own_depth", kernel.depth.extent)):
            self._put(self._queries, depth, self._for_each_query(queries, {kernel.depth: depth}))

    def _factor(self, load: Load, rows: _Span, terms: _Span) -> _Factor:
        """A row past the end is the last again."""

        def factor(row: Size, term: Size) -> Operand:
            last = rows.axis.extent - 1
            place: dict[Atom, Size] = {rows.axis: sizes.minimum(rows.first + row, last), terms.axis: terms.first + term}
            own = Substitution({self._kernel.batch: self._batch, **place}).load(load)
            return self._printer.scalar(scalars.cast(own, _FLOAT))

        return factor

    def _multiply_add(self, number: Operand, vector: Operand, accumulator: Operand) -> Operand:
        return self._printer.multiply_add(number, vector, accumulator)

    def _multiply(
        self, accumulators: list[Operand], table: int, terms: Size, factor: _Factor, group: Size
    ) -> list[list[Operand]]:
        """To each of a group's rows of accumulators, add the table's rows times their factors."""
        printer, count = self._printer, len(self._lanes)
        term = Axis(printer.fresh_name("term"), sizes.ceil_divide(terms, self._terms_per_step))
        with printer.loop(term, accumulators) as loop:
            vectors = self._get(table, term)
            for row in range(self._held):
                number = factor(group * self._held + row, term)
                for at, vector in enumerate(vectors, row * count):
                    loop.values[at] = self._multiply_add(number, vector, loop.values[at])
        return [loop.values[row * count : (row + 1) * count] for row in range(self._held)]

    def _take_block(self, start: Size, stop: Size, carried: list[Operand]) -> list[Operand]:
        printer, kernel, held = self._printer, self._kernel, self._held
        largest, denominators = carried[: len(self._lanes)], carried[len(self._lanes) :]
        count = sizes.minimum(stop - start, _KEYS_PER_BLOCK)
        group, block = Axis("keys", _KEYS_PER_BLOCK // held), _Span(kernel.key, start, count)
        keys = self._factor(kernel.keys, block, _Span.whole(kernel.depth))
        with printer.loop(group, stop=sizes.ceil_divide(count, held)):
            dots = self._multiply(self._filled(0) * held, self._queries, kernel.depth.extent, keys, group)
            for row, vectors in enumerate(dots):
                self._put(self._weights, group * held + row, vectors)
        with printer.loop(key := Axis("own_key", _KEYS_PER_BLOCK), largest, stop=count) as growing:
            scores = self._for_each_query(kernel.score, {kernel.key: start + key}, self._cells(self._weights, key))
            self._put(self._weights, key, scores)
            growing.values = self._each(Function.MAXIMUM, growing.values, scores)
        all_masked = self._each(Function.EQUAL, growing.values, self._filled(-math.inf))
        shifts = self._each(Function.WHERE, all_masked, self._filled(0), growing.values)
        decay = self._each(Function.EXP, self._each(Function.SUBTRACT, largest, shifts))
        with printer.loop(key, self._each(Function.MULTIPLY, denominators, decay), stop=count) as summing:
            weights = self._each(Function.EXP, self._each(Function.SUBTRACT, self._get(self._weights, key), shifts))
            self._put(self._weights, key, weights)
            summing.values = self._each(Function.ADD, summing.values, weights)
        self._add_values(block, decay)
        return growing.values + summing.values

    def _add_values(self, block: _Span, decay: Sequence[Operand]) -> None:
        kernel, held = self._kernel, self._held
        group = Axis("columns", self._columns // held)
        values = self._factor(kernel.values, _Span.whole(kernel.n), block)
        with self._printer.loop(group):
            rows = (
                self._each(Function.MULTIPLY, self._get(self._accumulators, group * held + row), decay)
                for row in range(held)
            )
            accumulators = self._multiply(
                [vector for row in rows for vector in row], self._weights, block.length, values, group
            )
            for row, vectors in enumerate(accumulators):
                self._put(self._accumulators, group * held + row, vectors)

    def _normalise(self, denominators: Sequence[Operand]) -> None:
        factors = self._each(Function.DIVIDE, self._filled(1), denominators)
        with self._printer.loop(column := Axis("scaled", self._kernel.n.extent)):
            means = self._each(Function.MULTIPLY, self._get(self._accumulators, column), factors)
            if self._kernel.zeroes_undefined_rows:
                means = self._each(
                    Function.WHERE, self._each(Function.LESS, self._filled(0), denominators), means, self._filled(0)
                )
            self._put(self._accumulators, column, means)

    def _epilogue(self) -> None:
        printer, kernel, row = self._printer, self._kernel, Axis("row", self._width)

        def finish(step: Step, _: list[Operand]) -> list[Operand]:
            mean = Load(
                _FLOAT,
                self._accumulators,
                step.values[kernel.n] * self._width + row,
                scalars.unproved(step.limits.values()),
            )
            rewriter = Substitution(step.values, step.limits, scalars.replacing(scalars.Accumulator, mean))
            printer.run(rewriter.store(kernel.store))
            return []

        with printer.loop(row, stop=sizes.minimum(kernel.m.extent - self._first, self._width)):
            sweep(printer, kernel.n, Step({kernel.batch: self._batch, kernel.m: self._first + row}, {}), [], finish)


class _PairWriter(_Writer):
    """Queries and weights have a row for each pair of terms. Each block's keys and values are paired on the stack."""

    _terms_per_step = PAIR

    def _multiply_add(self, number: Operand, vector: Operand, accumulator: Operand) -> Operand:
        return self._printer.multiply_add_pairs(number, vector, accumulator)

    def _put_queries(self) -> None:
        kernel = self._kernel
        word = self._factor(kernel.queries, _Span(kernel.m, self._first, self._width), _Span.whole(kernel.depth))
        with self._printer.loop(pair := Axis("own_depth", sizes.ceil_divide(kernel.depth.extent, PAIR))):
            self._put_words(self._queries, pair, [word(lane, pair) for lane in self._lanes])

    def _add_values(self, block: _Span, decay: Sequence[Operand]) -> None:
        printer, pair = self._printer, Axis("pair", _KEYS_PER_BLOCK // PAIR)
        pairs = sizes.ceil_divide(block.length, PAIR)
        with printer.loop(spare := Axis("spare", _KEYS_PER_BLOCK), start=block.length, stop=PAIR * pairs):
            self._put(self._weights, spare, self._filled(0))
        with printer.loop(pair, stop=pairs):
            both = zip(*(self._get(self._weights, pair * PAIR + place) for place in range(PAIR)), strict=True)
            rounded = ([printer.cast(weights, DType.BFLOAT16) for weights in own] for own in both)
            self._put_words(self._weights, pair, [paired(printer, own) for own in rounded])
        super()._add_values(block, decay)

    def _put_words(self, table: int, row: Size, words: Sequence[Operand]) -> None:
        self._put(table, row, [self._printer.bitcast(own, _FLOAT) for own in words])

    def _factor(self, load: Load, rows: _Span, terms: _Span) -> _Factor:
        """Stages the pairs, by vectors along whichever axis lies in order. Past the end of the terms are zeros."""
        printer, lanes = self._printer, self._printer.lanes
        pairs = sizes.ceil_divide(terms.length, PAIR)
        height, depth = (sizes.round_up(sizes.high(own), lanes) for own in (rows.length + self._held, pairs))
        stage = printer.stack_buffer(DType.INT32, height * depth)
        is_along_terms = sizes.stride_along(load.offset, terms.axis) == 1

        def cell(row: Size, pair: Size) -> Load:
            return Load(DType.INT32, stage, row * depth + pair if is_along_terms else pair * height + row)

        def halves(row: Size, term: Size) -> Operand:
            place: dict[Atom, Size] = {rows.axis: rows.first + row, terms.axis: terms.first + term}
            own = Substitution(place | {self._kernel.batch: self._batch}).load(load)
            inside = scalars.unproved([rows.axis.extent - 1 - place[rows.axis], terms.length - 1 - term])
            return printer.load(dataclasses.replace(own, conditions=(*own.conditions, *inside)))

        lines, along = (rows.length, terms.length) if is_along_terms else (pairs, rows.length)
        line = Axis(printer.fresh_name("line"), lines)
        vector = Axis(printer.fresh_name("part"), sizes.ceil_divide(along, lanes))
        with printer.loop(line), printer.loop(vector):
            position = vector * lanes + printer.lane
            if is_along_terms:
                pointer = printer.advanced(
                    printer.buffer(stage, DType.INT32), cell(line, vector * (lanes // PAIR)).offset
                )
                printer.put(pointer, halves(line, position))
            else:
                printer.store(
                    cell(position, line), paired(printer, [halves(position, line * PAIR + at) for at in range(PAIR)])
                )
        return lambda row, pair: printer.load(cell(row, pair))
