"""The base class of code printers: scalar expressions and index arithmetic, in any target language.

Each value is computed once, in the outermost loop where its operands exist. So tactics can ask for whole
expressions in their innermost loop, and need no optimiser afterwards to move the invariant parts out.

Every index carries its range, and each operation on indices is printed in a type that holds its operands and its
result. So nothing overflows, and 64 bits are spent only on the terms that need them.
"""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from tensorkiln.backends import quantise_emulation
from tensorkiln.backends.base import Address, LaunchArgument, SizeArgument
from tensorkiln.backends.index_ranges import IndexRange, hull, result_range
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import Function
from tensorkiln.ir.scalars import Scalar
from tensorkiln.ir.sizes import Size


@dataclass(frozen=True)
class Operand:
    """A name or literal in the generated code."""

    text: str
    dtype: DType
    shape: tuple[int, ...] = ()
    """Of the vector or tile; empty for a single number."""
    level: int = 0
    """How many loops deep it is defined."""
    range: IndexRange | None = field(default=None, compare=False)
    """Of an index. Without one, it may be anything of its type."""

    def __str__(self) -> str:
        return self.text

    @property
    def proved_range(self) -> IndexRange:
        return self.range or IndexRange(int(self.dtype.lowest), int(self.dtype.highest))

    def known_within(self, known: IndexRange) -> Operand:
        narrower = self.proved_range.within(known)
        return self if narrower is self.range else Operand(self.text, self.dtype, self.shape, self.level, narrower)


@dataclass
class Scope:
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, Operand] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class _Held(scalars.Scalar):
    name: str

    def _identity(self) -> str:
        return self.name


def broadcast_shape(*operands: Operand) -> tuple[int, ...]:
    return _broadcast(*[operand.shape for operand in operands])


@functools.cache
def _broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(max, zip(*filter(None, shapes), strict=True)))


class Printer(abc.ABC):
    has_float8 = False
    """Whether `cast` knows that type. Otherwise its numbers are carried as their bits."""

    def __init__(self) -> None:
        self.arguments: dict[int | SizeArgument, Operand] = {}
        """What the function needs passed, in order: slots and sizes."""
        self._scopes = [Scope()]
        self._numbers = itertools.count()
        self._changing: dict[int, int] = {}

    @abc.abstractmethod
    def literal(self, value: float, dtype: DType) -> Operand: ...

    @abc.abstractmethod
    def apply(self, function: Function, *operands: Operand) -> Operand: ...

    @abc.abstractmethod
    def cast(self, operand: Operand, dtype: DType) -> Operand: ...

    @abc.abstractmethod
    def bitcast(self, operand: Operand, dtype: DType) -> Operand: ...

    @abc.abstractmethod
    def load(self, load: scalars.Load) -> Operand: ...

    @abc.abstractmethod
    def run(self, store: scalars.Store) -> None: ...

    @abc.abstractmethod
    def _index_instruction(self, operation: str, left: Operand, right: Operand) -> Operand:
        """On operands of one type, which holds the result too."""

    @abc.abstractmethod
    def _index_comparison(self, left: Operand, right: Operand, *, less: bool) -> Operand:
        """left < right, or else left >= right, on operands of one type."""

    @abc.abstractmethod
    def _declare(self, number: int, dtype: DType, *, pointer: bool) -> Operand:
        """The function's argument of that number."""

    @property
    def level(self) -> int:
        return len(self._scopes) - 1

    def fresh_name(self, prefix: str = "v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def write(self, *lines: str) -> None:
        """Add statements at the current place."""
        self._scopes[-1].lines.extend(lines)

    def define(self, name: str, expression: str, dtype: DType, shape: tuple[int, ...], level: int) -> Operand:
        """The value of a pure expression, computed at `level` unless it already is."""
        if (known := self._recall(expression)) is None:
            known = Operand(name, dtype, shape, level)
            self._scopes[level].lines.append(f"{name} = {expression}")
            self._scopes[level].known[expression] = known
        return known

    def open_scope(self) -> None:
        self._scopes.append(Scope())

    def close_scope(self) -> list[str]:
        return self._scopes.pop().lines

    def bind(self, meaning: sizes.Axis | Scalar, operand: Operand) -> None:
        """Say what an axis, a reduction or the accumulator is, for as long as `operand` exists."""
        self._scopes[operand.level].known[meaning] = operand

    def held(self, tile: Operand) -> scalars.Scalar:
        """An expression that stands for a tile or a vector in registers."""
        self.bind(node := _Held(tile.dtype, tile.text), tile)
        return node

    def _recall(self, key: Hashable) -> Operand | None:
        for scope in reversed(self._scopes):
            if (known := scope.known.get(key)) is not None:
                return known
        return None

    @property
    def launch_arguments(self) -> tuple[LaunchArgument, ...]:
        return tuple(Address(item) if isinstance(item, int) else item for item in self.arguments)

    def buffer(self, slot: int, dtype: DType) -> Operand:
        if slot not in self.arguments:
            self.arguments[slot] = self._declare(len(self.arguments), dtype, pointer=True)
        return dataclasses.replace(self.arguments[slot], level=self._changing.get(slot, 0))

    @contextlib.contextmanager
    def changing(self, slot: int) -> Iterator[None]:
        """Keep the loads from a buffer inside the loop that is open now, as it stores there too."""
        self._changing[slot] = self.level
        yield
        del self._changing[slot]

    def scalar(self, node: Scalar) -> Operand:
        if (known := self._recall(node)) is None:
            known = self._print_scalar(node)
            self.bind(node, known)
        return known

    def _print_scalar(self, node: Scalar) -> Operand:
        match node:
            case scalars.Literal():
                return self.literal(node.value, node.dtype)
            case scalars.Index() if isinstance(node.size, int):
                return self.literal(node.size, node.dtype)
            case scalars.Index():
                return self.cast(self.size(node.size), node.dtype)
            case scalars.Within():
                return self.all_hold(node.conditions) or self.literal(True, DType.BOOL)
            case scalars.Load():
                return self.load(node)
            case scalars.Checked(report=report):
                self.run(
                    scalars.Store(report.buffer, report.offset, scalars.literal(1, report.dtype), report.conditions)
                )
                return self.scalar(node.value)
            case scalars.AlsoStoring():
                self.run(node.store)
                return self.scalar(node.value)
            case scalars.Apply(function=Function.CAST, arguments=(source,)) if (
                DType.FLOAT8 in (source.dtype, node.dtype) and not self.has_float8
            ):
                return self._convert_float8(source, node.dtype)
            case scalars.Apply(function=Function.CAST):
                return self.cast(self.scalar(node.arguments[0]), node.dtype)
            case scalars.Apply(function=Function.BITCAST):
                return self.bitcast(self.scalar(node.arguments[0]), node.dtype)
            case scalars.Apply(function=Function.QUANTISE, arguments=(steps, zero)):
                return self.scalar(quantise_emulation.rounded(steps, zero, node.dtype))
            case scalars.Apply():
                return self.apply(node.function, *map(self.scalar, node.arguments))
        raise AssertionError(f"the tactic must compute {type(node).__name__} before it is used")

    def _convert_float8(self, source: Scalar, dtype: DType) -> Operand:
        if dtype is DType.FLOAT8:
            return dataclasses.replace(self.scalar(quantise_emulation.float8_bits(source)), dtype=dtype)
        bits = scalars.Apply(DType.UINT8, Function.BITCAST, (source,))
        self.bind(bits, dataclasses.replace(self.scalar(source), dtype=bits.dtype))
        return self.scalar(quantise_emulation.from_float8_bits(bits))

    def all_hold(self, conditions: Sequence[Size]) -> Operand | None:
        """Whether no condition is negative; None if there are none."""
        tests = sorted(map(self._holds, conditions), key=_invariant_first)
        return functools.reduce(functools.partial(self.apply, Function.AND), tests) if tests else None

    def _holds(self, condition: Size) -> Operand:
        left, right, less = _as_comparison(condition)
        return self._index_comparison(*self._in_one_type(self.size(left), self.size(right)), less=less)

    def index_type(self, needed: IndexRange, shape: tuple[int, ...] = ()) -> DType:
        return DType.INT32 if needed.fits(DType.INT32) else needed.required_to_fit(DType.INT64)

    def index_operation(self, operation: str, left: Operand, right: Operand) -> Operand:
        """One of add, mul, div, mod, min and max; div and mod only take operands that are not negative."""
        result = result_range(operation, left.proved_range, right.proved_range)
        return self._index_instruction(operation, *self._in_one_type(left, right, result)).known_within(result)

    def _in_one_type(self, left: Operand, right: Operand, *results: IndexRange) -> tuple[Operand, Operand]:
        dtype = self.index_type(hull(left.proved_range, right.proved_range, *results), broadcast_shape(left, right))
        return self.cast(left, dtype), self.cast(right, dtype)

    def _as_index(self, operand: Operand) -> Operand:
        needed = operand.proved_range
        return self.cast(operand, self.index_type(needed, operand.shape)).known_within(needed)

    def _index_literal(self, value: int) -> Operand:
        needed = IndexRange(value, value)
        return self.literal(value, self.index_type(needed)).known_within(needed)

    def size(self, size: Size) -> Operand:
        total = functools.reduce(functools.partial(self.index_operation, "add"), self.addends(size))
        return self._as_index(total)

    def addends(self, size: Size) -> list[Operand]:
        """Operands that add up to `size`: those that change least first, and a constant last."""
        constant = sizes.terms(size).get((), 0)
        parts = sorted(itertools.starmap(self._term, _factorised(size - constant)), key=_invariant_first)
        return [*parts, self._index_literal(constant)] if constant or not parts else parts

    def _term(self, passed: Size, factor: int, moving: sizes.Monomial) -> Operand:
        factors = [] if passed == 1 else [self._size_argument(passed)]
        if factor != 1:
            factors.append(self._index_literal(factor))
        return functools.reduce(functools.partial(self.index_operation, "mul"), [*factors, *map(self._atom, moving)])

    def _size_argument(self, size: Size) -> Operand:
        needed = IndexRange.of(size)
        dtype = self.index_type(needed)
        key = SizeArgument(size, dtype is DType.INT64)
        if key not in self.arguments:
            self.arguments[key] = self._declare(len(self.arguments), dtype, pointer=False)
        return self.arguments[key].known_within(needed)

    def _atom(self, atom: sizes.Atom) -> Operand:
        if (known := self._recall(atom)) is None:
            known = self._print_atom(atom)
            self._scopes[known.level].known[atom] = known
        return self._as_index(known.known_within(IndexRange.of(atom)))

    def _print_atom(self, atom: sizes.Atom) -> Operand:
        if isinstance(atom, scalars.Lookup):
            is_narrow = max(atom.position.dtype.highest, atom.high) <= DType.INT32.highest
            dtype = DType.INT32 if is_narrow else DType.INT64
            position, last = self.cast(self.scalar(atom.position), dtype), self.cast(self.size(atom.extent - 1), dtype)
            inside = self.apply(Function.MINIMUM, position, last)
            return self.apply(Function.MAXIMUM, inside, self.literal(0, dtype))
        assert isinstance(atom, sizes.BinaryAtom), f"the tactic has not bound {atom}"
        if isinstance(atom, sizes.Minimum | sizes.Maximum):
            return self.index_operation(atom.operation, self.size(atom.left), self.size(atom.right))
        # Whole periods are added to a numerator that may be negative, which makes truncation round down.
        periods = -(min(sizes.low(atom.left), 0) // max(sizes.low(atom.right), 1))
        denominator = self.size(sizes.maximum(atom.right, 1))
        result = self.index_operation(atom.operation, self.size(atom.left + periods * atom.right), denominator)
        if periods and isinstance(atom, sizes.Quotient):
            return self.index_operation("add", result, self._index_literal(-periods))
        return result


@sizes.memoised
def _as_comparison(condition: Size) -> tuple[Size, Size, bool]:
    """Its two sides, and whether it holds when the left is less, or else when it is not.

    With the variables on one side and positive, Triton can tell that whole vectors share a mask.
    """
    fixed = sizes.from_terms({part: factor for part, factor in sizes.terms(condition).items() if not _moves(part)})
    moving = condition - fixed
    is_less = all(factor < 0 for factor in sizes.terms(moving).values())
    return (-moving, fixed + 1, True) if is_less else (moving, -fixed, False)


@sizes.memoised
def _factorised(size: Size) -> list[tuple[Size, int, sizes.Monomial]]:
    """Each term as what the host computes, a number from which alignment is inferred, and variables."""
    found = []
    for moving, fixed in sizes.by_variables(size).items():
        factor = math.gcd(*fixed.values()) * (1 if next(iter(fixed.values())) > 0 else -1)
        found.append((sizes.from_terms({own: whole // factor for own, whole in fixed.items()}), factor, moving))
    return found


def _moves(monomial: sizes.Monomial) -> bool:
    return any(atom.variables for atom in monomial)


def _invariant_first(operand: Operand) -> tuple[int, int, tuple[int, ...]]:
    return operand.level, len(operand.shape) - operand.shape.count(1), operand.shape[::-1]
