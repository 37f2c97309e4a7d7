"""Every form of kernel as scalar stores, with GEMMs and attention written as reductions."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.kernels import (
    AttentionKernel,
    CellKernel,
    Contraction,
    FusedKernel,
    GemvKernel,
    Kernel,
    LoopKernel,
    ScanKernel,
    SortKernel,
)
from tensorkiln.ir.primitives import Arithmetic
from tensorkiln.ir.scalars import Accumulator, Apply, Dot, Literal, Reduction, Scalar, Store, Substitution, apply
from tensorkiln.ir.sizes import Axis

_OPERAND_ERRORS = {DType.FLOAT16: 2.0**-10, DType.BFLOAT16: 2.0**-7}
_SMALLEST_FLOAT16 = 2.0**-24
_FLOAT8_TERM_ERROR = 2.0**-12
"""Tensor cores add FP8 products with fewer bits than FP32 has."""
_FAST_ERF_ERROR = 1e-3
_FAST_SIGMOID_ERROR = 2.0**-11


@dataclass(frozen=True, eq=False)
class Inexact(Scalar):
    """A value that tactics may round or approximate, each in its own way."""

    value: Scalar
    relative: float
    absolute: float = 0

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return (self.value,)

    def _identity(self) -> str:
        return f"{self.relative},{self.absolute}"


@dataclass(frozen=True, eq=False)
class Ranked(Reduction):
    """The term that has this rank, in ascending order."""

    rank: Axis

    @functools.cached_property
    def variables(self) -> frozenset[sizes.Variable]:
        return frozenset(own for own in self.body.variables if own.variables.isdisjoint(self.axes)) | {self.rank}


@dataclass(frozen=True)
class StoreFormula:
    store: Store
    axes: tuple[Axis, ...]
    """The store happens once for each of their values."""


def formulas_of(kernel: Kernel) -> dict[int, StoreFormula]:
    """By the slot that each stores to, hidden ones included."""
    members = kernel.members if isinstance(kernel, FusedKernel) else (kernel,)
    return {store.buffer: _formula(own, store) for own in members for store in own.stores}


def _formula(kernel: Kernel, store: Store) -> StoreFormula:
    if isinstance(kernel, LoopKernel):
        return StoreFormula(store, kernel.axes + kernel.row)
    if isinstance(kernel, ScanKernel):
        return _formula(loops := kernel.as_loops(), loops.store)
    if isinstance(kernel, SortKernel):
        ranked = Ranked(kernel.term.dtype, Function.MINIMUM, (kernel.along,), kernel.term, kernel.place)
        return StoreFormula(kernel.store_of(ranked, kernel.place), (*kernel.axes, kernel.place))
    if isinstance(kernel, CellKernel):
        gates = {
            scalars.Gate(kernel.arithmetic.accumulator, at): _gate(kernel, at)
            for at in range(sizes.high(kernel.tap.extent))
        }
        store = Substitution({}, replace=scalars.swapping(gates)).store(store)
        return StoreFormula(store, (kernel.batch, kernel.m, kernel.n))
    if isinstance(kernel, GemvKernel):
        side = _gemm(kernel, Substitution({kernel.n: kernel.partner}).scalar(kernel.matrices[-1].value))
        store = Substitution({}, replace=scalars.replacing(scalars.SideAccumulator, side)).store(store)
    assert isinstance(kernel, Contraction | AttentionKernel)
    total = _gemm(kernel, kernel.operands[1]) if isinstance(kernel, Contraction) else _attention(kernel)
    store = Substitution({}, replace=scalars.replacing(Accumulator, total)).store(store)
    if isinstance(store.value, scalars.RunSum):
        column = Axis("column", scalars.RUN)
        term = Substitution({kernel.n: kernel.n // scalars.RUN * scalars.RUN + column}).scalar(store.value.term)
        store = dataclasses.replace(store, value=Reduction(term.dtype, Function.ADD, (column,), term))
    return StoreFormula(store, (kernel.batch, kernel.m, kernel.n))


def _sum_of_products(arithmetic: Arithmetic, axes: tuple[Axis, ...], *factors: Scalar) -> Scalar:
    term = apply(Function.MULTIPLY, *(scalars.cast(factor, arithmetic.accumulator) for factor in factors))
    if arithmetic.operands is DType.FLOAT8:
        term = Inexact(term.dtype, term, _FLOAT8_TERM_ERROR)
    return Reduction(term.dtype, Function.ADD, axes, term)


def _as_operand(value: Scalar, arithmetic: Arithmetic) -> Scalar:
    """As it is rounded for tensor cores."""
    relative = _OPERAND_ERRORS.get(DType.FLOAT16 if arithmetic.tf32 else arithmetic.operands)
    return Inexact(value.dtype, value, relative, _SMALLEST_FLOAT16) if relative else value


def _gemm(kernel: Contraction, right: Scalar) -> Scalar:
    rounds = kernel.has_prologue and kernel.arithmetic.tf32
    operands = (_as_operand(own, kernel.arithmetic) if rounds else own for own in (kernel.operands[0], right))
    return _sum_of_products(kernel.arithmetic, (kernel.tap, kernel.k), *operands)


def _gate(kernel: CellKernel, number: int) -> Scalar:
    operands = map(Substitution({kernel.tap: number}).scalar, kernel.operands)
    return _sum_of_products(kernel.arithmetic, (kernel.k,), *operands)


def _attention(kernel: AttentionKernel) -> Scalar:
    if kernel.sequences and kernel.key_range:  # Only the keys that a query may see are gone through.
        key = Axis("seen", kernel.sequences.most_keys)
        moved = Substitution({kernel.key: kernel.key_range[0] + key})
        left, right = moved.load(kernel.keys), moved.load(kernel.values)
        kernel = dataclasses.replace(kernel, key=key, keys=left, values=right, score=moved.scalar(kernel.score))
    arithmetic, keys = kernel.arithmetic, (kernel.key,)
    dot = _sum_of_products(arithmetic, (kernel.depth,), kernel.queries, kernel.keys)
    score = Substitution({}, replace=scalars.replacing(Dot, dot)).scalar(kernel.score)
    weight = apply(Function.EXP, apply(Function.SUBTRACT, score, Reduction(score.dtype, Function.MAXIMUM, keys, score)))
    total, zero = Reduction(score.dtype, Function.ADD, keys, weight), scalars.literal(0, score.dtype)
    mean = apply(
        Function.DIVIDE, _sum_of_products(arithmetic, keys, _as_operand(weight, arithmetic), kernel.values), total
    )
    return (
        apply(Function.WHERE, apply(Function.LESS, zero, total), mean, zero) if kernel.zeroes_undefined_rows else mean
    )


def approximation_error(node: Scalar, stored: DType) -> float:
    """Where the result has few bits, a GPU may compute a sigmoid or an erf from its fast tanh."""
    match node:
        case Apply(
            function=Function.DIVIDE,
            arguments=(Literal(value=1), Apply(function=Function.ADD, arguments=(Apply(function=Function.EXP), _))),
        ) if stored.bits <= 16:
            return _FAST_SIGMOID_ERROR
        case Apply(function=Function.ERF) if stored.bits == 8:
            return _FAST_ERF_ERROR
    return 0
