"""Printing a kernel as LLVM IR.

A kernel is `void kernel(int64 *arguments, int64 begin, int64 end)`, and does the pieces of work from `begin`
up to `end`. Values that depend on the `lane` axis are vectors. Narrow floats are carried as integers.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.base import Invocation
from tensorkiln.backends.code import Source
from tensorkiln.backends.cpu.llvm import transcendental
from tensorkiln.backends.index_ranges import IndexRange
from tensorkiln.backends.printer import Operand, Printer, Scope, broadcast_shape
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import COMPARISONS, Function
from tensorkiln.ir.sizes import Axis, Size

# Windows promises no red zone, and needs large frames probed; so the same code serves every system.
ATTRIBUTES = 'nounwind noredzone "probe-stack"="inline-asm" "no-builtins" "min-legal-vector-width"="512"'

_FLOAT_INSTRUCTIONS = {
    Function.ADD: "fadd",
    Function.SUBTRACT: "fsub",
    Function.MULTIPLY: "fmul",
    Function.DIVIDE: "fdiv",
}
_INTEGER_INSTRUCTIONS = {
    Function.ADD: "add",
    Function.SUBTRACT: "sub",
    Function.MULTIPLY: "mul",
    Function.AND: "and",
    Function.OR: "or",
    Function.XOR: "xor",
    Function.SHIFT_LEFT: "shl",
}
_INTRINSICS = {
    Function.ABSOLUTE: "fabs",
    Function.FLOOR: "floor",
    Function.CEIL: "ceil",
    Function.ROUND: "roundeven",
    Function.SQRT: "sqrt",
}
_PREDICATES = {Function.EQUAL: "eq", Function.LESS: "lt", Function.LESS_EQUAL: "le"}


@dataclass
class Loop:
    """Inside the loop `values` are the carried values, to be replaced by the next; after it, the last."""

    values: list[Operand]


@functools.cache
def type_of(dtype: DType, shape: tuple[int, ...] = ()) -> str:
    element = {DType.FLOAT32: "float", DType.FLOAT64: "double", DType.BOOL: "i1"}.get(dtype, f"i{dtype.bits}")
    return f"<{shape[0]} x {element}>" if shape else element


def typed(operand: Operand) -> str:
    return f"{type_of(operand.dtype, operand.shape)} {operand}"


def as_words(pointer: Operand) -> Operand:
    """The same address, to read 32 bits at a time."""
    return dataclasses.replace(pointer, dtype=DType.INT32)


def _suffix(dtype: DType, shape: tuple[int, ...]) -> str:
    element = f"f{dtype.bits}" if dtype.is_float and not dtype.is_narrow_float else f"i{dtype.bits}"
    return f"v{shape[0]}{element}" if shape else element


def _in_memory(dtype: DType) -> DType:
    return DType.UINT8 if dtype is DType.BOOL else dtype


class LlvmPrinter(Printer):
    def __init__(self, lanes: int, *, has_bf16: bool = False) -> None:
        """With `has_bf16`, vectors are rounded to BF16 by one instruction, which flushes subnormals to zero."""
        super().__init__()
        self.lanes, self._has_bf16 = lanes, has_bf16
        self.lane: Size = Axis("lane", lanes) if lanes > 1 else 0
        self._declarations: dict[str, None] = {}
        self._locals: dict[int, Operand] = {}
        self._zero_bytes = 0
        if isinstance(self.lane, Axis):
            numbers = ", ".join(f"i32 {lane}" for lane in range(lanes))
            self.bind(self.lane, Operand(f"<{numbers}>", DType.INT32, (lanes,)))

    def finish(self, grid: Size) -> Invocation:
        body = "\n".join(line if line.endswith(":") else f"  {line}" for line in self.close_scope())
        zeros = f"@zeros = internal constant [{self._zero_bytes} x i8] zeroinitializer, align 64\n"
        text = (
            (zeros if self._zero_bytes else "")
            + "".join(f"{declaration}\n" for declaration in self._declarations)
            + f"define void @kernel(ptr %arguments, i64 %begin, i64 %end) {ATTRIBUTES} {{\n{body}\n  ret void\n}}\n"
        )
        return Invocation(Source(text), grid, self.launch_arguments)

    def emit(self, expression: str, dtype: DType, shape: tuple[int, ...], *operands: Operand) -> Operand:
        level = max((operand.level for operand in operands), default=0)
        return self.define(self.fresh_name("%v"), expression, dtype, shape, level)

    def _declare(self, number: int, dtype: DType, *, pointer: bool) -> Operand:
        place = self.emit(f"getelementptr i64, ptr %arguments, i64 {number}", dtype, ())
        return self.emit(f"load {'ptr' if pointer else 'i64'}, ptr {place}", dtype, ())

    def stack_buffer(self, dtype: DType, count: int) -> int:
        """A slot number for scratch memory in the function's frame."""
        slot, name = -1 - len(self._locals), self.fresh_name("%local")
        self._scopes[0].lines.insert(0, f"{name} = alloca [{count} x {type_of(dtype)}], align 64")
        self._locals[slot] = Operand(name, dtype)
        return slot

    def buffer(self, slot: int, dtype: DType) -> Operand:
        return self._locals.get(slot) or super().buffer(slot, dtype)

    # Control flow

    def pieces(self, piece: Axis) -> contextlib.AbstractContextManager[Loop]:
        """The loop over this call's share of the grid."""
        return self._loop(piece, Operand("%begin", DType.INT64), Operand("%end", DType.INT64), ())

    def loop(
        self, axis: Axis, carried: Sequence[Operand] = (), *, start: Size = 0, stop: Size | None = None
    ) -> contextlib.AbstractContextManager[Loop]:
        return self._loop(axis, self.size(start), self.size(axis.extent if stop is None else stop), carried)

    def unless_negative(self, margin: Size) -> contextlib.AbstractContextManager[object]:
        """A loop of one step or none."""
        if sizes.is_nonnegative(margin):
            return contextlib.nullcontext()
        return self.loop(Axis(self.fresh_name("once"), 1), stop=sizes.minimum(margin + 1, 1))

    @contextlib.contextmanager
    def _loop(self, axis: Axis, start: Operand, stop: Operand, carried: Sequence[Operand]) -> Iterator[Loop]:
        name = self.fresh_name("loop")
        self.open_scope()
        self.bind(axis, Operand(f"%{name}.i", DType.INT64, (), self.level))
        inside = [Operand(f"%{name}.{place}", item.dtype, item.shape, self.level) for place, item in enumerate(carried)]
        loop = Loop(list(inside))
        yield loop
        updated = [self.spread(value, first.shape) for value, first in zip(loop.values, carried, strict=True)]
        body = self.close_scope()
        after = [Operand(f"{item}.out", item.dtype, item.shape, self.level) for item in inside]

        def merged(results: Sequence[Operand]) -> list[str]:
            return [
                f"{result} = phi {type_of(first.dtype, first.shape)} [{first}, %{name}.start], [{last}, %{name}.next]"
                for result, first, last in zip(results, carried, updated, strict=True)
            ]

        self.write(
            f"br label %{name}.start",
            f"{name}.start:",
            f"%{name}.any = icmp slt i64 {start}, {stop}",
            f"br i1 %{name}.any, label %{name}.body, label %{name}.done",
            f"{name}.body:",
            f"%{name}.i = phi i64 [{start}, %{name}.start], [%{name}.following, %{name}.next]",
            *merged(inside),
            *body,
            f"br label %{name}.next",
            f"{name}.next:",
            f"%{name}.following = add nsw i64 %{name}.i, 1",
            f"%{name}.more = icmp slt i64 %{name}.following, {stop}",
            f"br i1 %{name}.more, label %{name}.body, label %{name}.done",
            f"{name}.done:",
            *merged(after),
        )
        loop.values = after

    def branch(
        self, condition: Operand, *, rarely: Callable[[], Sequence[Operand]], usually: Callable[[], Sequence[Operand]]
    ) -> list[Operand]:
        """The values that `rarely` prints if the condition holds, and else those that `usually` does.

        Each side keeps what it computes, apart from what can leave the innermost loop.
        """
        name, scope = self.fresh_name("branch"), self._scopes[-1]
        odds = '!prof !{!"branch_weights", i32 1, i32 100}'
        lines, results = [f"br {typed(condition)}, label %{name}.rare, label %{name}.usual, {odds}"], []
        for side, body in ((f"{name}.rare", rarely), (f"{name}.usual", usually)):
            self._scopes[-1] = Scope(known=dict(scope.known))
            results.append(body())
            lines += [f"{side}:", *self._scopes[-1].lines, f"br label %{side}.end", f"{side}.end:", f"br label %{name}"]
        self._scopes[-1] = scope
        self.write(*lines, f"{name}:")
        merged = []
        for place, (rare, usual) in enumerate(zip(*results, strict=True)):
            merged.append(Operand(f"%{name}.{place}", rare.dtype, rare.shape, self.level))
            sources = f"[{rare}, %{name}.rare.end], [{usual}, %{name}.usual.end]"
            self.write(f"{merged[-1]} = phi {type_of(rare.dtype, rare.shape)} {sources}")
        return merged

    @contextlib.contextmanager
    def hoisted_to(self, level: int) -> Iterator[None]:
        """Print ahead of the loops that are open below `level`, as for a branch on a loop-invariant condition."""
        inner = self._scopes[level + 1 :]
        del self._scopes[level + 1 :]
        yield
        self._scopes += inner

    # Arithmetic

    def literal(self, value: float, dtype: DType) -> Operand:
        if dtype.is_float:
            with np.errstate(over="ignore"):
                rounded = float(np.array(value, dtype.numpy))
            return Operand("0x" + struct.pack(">d", rounded).hex().upper(), dtype)
        return Operand(("true" if value else "false") if dtype is DType.BOOL else str(int(value)), dtype)

    def spread(self, operand: Operand, shape: tuple[int, ...]) -> Operand:
        if operand.shape or not shape:
            return operand
        if not operand.text.startswith("%"):
            return Operand(f"splat ({typed(operand)})", operand.dtype, shape)
        vector = type_of(operand.dtype, shape)
        first = self.emit(f"insertelement {vector} poison, {typed(operand)}, i32 0", operand.dtype, shape, operand)
        return self.emit(
            f"shufflevector {typed(first)}, {vector} poison, <{shape[0]} x i32> zeroinitializer",
            operand.dtype,
            shape,
            first,
        )

    def splat(self, value: float, dtype: DType) -> Operand:
        """A literal in every lane."""
        return self.spread(self.literal(value, dtype), (self.lanes,))

    def instruction(self, name: str, left: Operand, right: Operand, result: DType | None = None) -> Operand:
        shape = broadcast_shape(left, right)
        left, right = self.spread(left, shape), self.spread(right, shape)
        return self.emit(f"{name} {typed(left)}, {right}", result or left.dtype, shape, left, right)

    def intrinsic(self, name: str, *operands: Operand, result: DType | None = None) -> Operand:
        shape = broadcast_shape(*operands)
        spread = [self.spread(operand, shape) for operand in operands]
        dtype = result or spread[0].dtype
        overloads = [_suffix(dtype, shape)] + ([_suffix(spread[0].dtype, shape)] if result else [])
        call = self._call(".".join((name, *overloads)), type_of(dtype, shape), *map(typed, spread))
        return self.emit(call, dtype, shape, *spread)

    def multiply_add(self, left: Operand, right: Operand, accumulator: Operand) -> Operand:
        if accumulator.dtype.is_float:
            return self.intrinsic("fma", left, right, accumulator)
        return self.instruction("add", accumulator, self.instruction("mul", left, right))

    def multiply_add_pairs(self, left: Operand, right: Operand, accumulator: Operand) -> Operand:
        """By `vdpbf16ps`. Each word of the factors is two BF16 numbers."""
        shape, halves = accumulator.shape, f"<{2 * self.lanes} x bfloat>"
        words = [self.spread(own, shape) for own in (left, right)]
        factors = [self.emit(f"bitcast {typed(own)} to {halves}", own.dtype, shape, own) for own in words]
        name, arguments = f"x86.avx512bf16.dpbf16ps.{32 * self.lanes}", (f"{halves} {own}" for own in factors)
        call = self._call(name, type_of(accumulator.dtype, shape), typed(accumulator), *arguments)
        return self.emit(call, accumulator.dtype, shape, accumulator, *factors)

    def machine_intrinsic(self, name: str, dtype: DType, *operands: Operand) -> Operand:
        """One instruction of this processor's own, which gives a whole vector."""
        shape = (self.lanes * DType.FLOAT32.bits // dtype.bits,)
        return self.emit(self._call(name, type_of(dtype, shape), *map(typed, operands)), dtype, shape, *operands)

    def opaque(self, vector: Operand) -> Operand:
        """The same vector, hidden from LLVM, which would regroup a chain of integer additions until they spill."""
        call = f'call {type_of(vector.dtype, vector.shape)} asm "", "=v,0"({typed(vector)})'
        return self.emit(call, vector.dtype, vector.shape, vector)

    def _call(self, name: str, returns: str, *arguments: str) -> str:
        types = (
            argument[: argument.index(">") + 1] if argument[0] == "<" else argument.split()[0] for argument in arguments
        )
        self._declarations[f"declare {returns} @llvm.{name}({', '.join(types)})"] = None
        return f"call {returns} @llvm.{name}({', '.join(arguments)})"

    def convert(self, name: str, operand: Operand, dtype: DType) -> Operand:
        return self.emit(f"{name} {typed(operand)} to {type_of(dtype, operand.shape)}", dtype, operand.shape, operand)

    def apply(self, function: Function, *operands: Operand) -> Operand:
        first, dtype = operands[0], operands[-1].dtype
        if function is Function.WHERE:
            shape = broadcast_shape(*operands)
            chosen, otherwise = (self.spread(operand, shape) for operand in operands[1:])
            return self.emit(
                f"select {typed(first)}, {typed(chosen)}, {typed(otherwise)}", dtype, shape, first, chosen, otherwise
            )
        if function in COMPARISONS:
            kind = (
                "fcmp o"
                if dtype.is_float
                else "icmp " + ("" if function is Function.EQUAL else "s" if dtype.is_signed else "u")
            )
            return self.instruction(kind + _PREDICATES[function], first, operands[1], DType.BOOL)
        if function in transcendental.FUNCTIONS:
            return transcendental.apply(self, function, *operands)
        return self._apply_float(function, *operands) if dtype.is_float else self._apply_integer(function, *operands)

    def _apply_float(self, function: Function, first: Operand, second: Operand | None = None) -> Operand:
        if function is Function.NEGATE:
            return self.emit(f"fneg {typed(first)}", first.dtype, first.shape, first)
        if second is None:
            return self.intrinsic(_INTRINSICS[function], first)
        if function in _FLOAT_INSTRUCTIONS:
            return self.instruction(f"{_FLOAT_INSTRUCTIONS[function]} contract", first, second)
        # One compare and select is one instruction, and passes on NaN from `first`. A literal is no NaN.
        if not first.text.startswith("%"):
            first, second = second, first
        beats = self.apply(Function.LESS, *((first, second) if function is Function.MAXIMUM else (second, first)))
        result = self.apply(Function.WHERE, beats, second, first)
        if not second.text.startswith(("%", "0x7FF8", "0xFFF8")):
            return result
        return self.apply(Function.WHERE, self.apply(Function.EQUAL, second, second), result, second)

    def _apply_integer(self, function: Function, first: Operand, second: Operand | None = None) -> Operand:
        dtype = first.dtype
        zero, one = self.literal(0, dtype), self.literal(1, dtype)
        if second is None:
            negated = self.instruction("sub", zero, first)
            if function is Function.NEGATE:
                return negated
            return self.intrinsic("smax", first, negated) if dtype.is_signed else first
        if function in _INTEGER_INSTRUCTIONS:
            return self.instruction(_INTEGER_INSTRUCTIONS[function], first, second)
        if function is Function.SHIFT_RIGHT:
            return self.instruction("ashr" if dtype.is_signed else "lshr", first, second)
        sign = "s" if dtype.is_signed else "u"
        if function is not Function.DIVIDE:
            return self.intrinsic(sign + ("max" if function is Function.MAXIMUM else "min"), first, second)
        # Dividing by 0 traps, and so may dividing by -1. Multiplying by them gives the right results.
        special = self.apply(Function.EQUAL, second, zero)
        if dtype.is_signed:
            special = self.apply(Function.OR, special, self.apply(Function.EQUAL, second, self.literal(-1, dtype)))
        quotient = self.instruction(f"{sign}div", first, self.apply(Function.WHERE, special, one, second))
        return self.apply(Function.WHERE, special, self.instruction("mul", first, second), quotient)

    def cast(self, operand: Operand, dtype: DType) -> Operand:
        source = operand.dtype
        if source is dtype:
            return operand
        if source.is_half or dtype.is_half:
            return self._widen_half(operand) if source.is_half else self._narrow_to_half(operand, dtype)
        if dtype is DType.BOOL:
            return self.instruction(
                "fcmp une" if source.is_float else "icmp ne", operand, self.literal(0, source), dtype
            )
        if source.is_float and dtype.is_float:
            return self.convert("fpext" if dtype.bits > source.bits else "fptrunc", operand, dtype)
        if source.is_float:
            return self.intrinsic("fptosi.sat" if dtype.is_signed else "fptoui.sat", operand, result=dtype)
        if dtype.is_float:
            return self.convert("sitofp" if source.is_signed else "uitofp", operand, dtype)
        if source is DType.BOOL or dtype.bits > source.bits:
            return self.convert("sext" if source.is_signed else "zext", operand, dtype)
        if dtype.bits < source.bits:
            return self.convert("trunc", operand, dtype)
        return Operand(operand.text, dtype, operand.shape, operand.level)

    def bitcast(self, operand: Operand, dtype: DType) -> Operand:
        shape = tuple(count * operand.dtype.bits // dtype.bits for count in operand.shape)
        return self.emit(f"bitcast {typed(operand)} to {type_of(dtype, shape)}", dtype, shape, operand)

    def _widen_half(self, bits: Operand) -> Operand:
        if bits.dtype is DType.BFLOAT16:
            shifted = self.instruction("shl", self.convert("zext", bits, DType.UINT32), self.literal(16, DType.UINT32))
            return self.convert("bitcast", shifted, DType.FLOAT32)
        half = type_of(bits.dtype, bits.shape).replace("i16", "half")
        number = self.emit(f"bitcast {typed(bits)} to {half}", bits.dtype, bits.shape, bits)
        return self.emit(
            f"fpext {half} {number} to {type_of(DType.FLOAT32, bits.shape)}", DType.FLOAT32, bits.shape, number
        )

    def _narrow_to_half(self, number: Operand, dtype: DType) -> Operand:
        if dtype is DType.FLOAT16:
            half = type_of(dtype, number.shape).replace("i16", "half")
            rounded = self.emit(f"fptrunc {typed(number)} to {half}", dtype, number.shape, number)
            return self.emit(
                f"bitcast {half} {rounded} to {type_of(dtype, number.shape)}", dtype, number.shape, rounded
            )
        if self._has_bf16 and number.shape in ((8,), (16,)):
            halves, name = f"<{number.shape[0]} x bfloat>", f"x86.avx512bf16.cvtneps2bf16.{32 * number.shape[0]}"
            rounded = self.emit(self._call(name, halves, typed(number)), dtype, number.shape, number)
            return self.emit(
                f"bitcast {halves} {rounded} to {type_of(dtype, number.shape)}", dtype, number.shape, rounded
            )
        # Rounded to nearest even by hand, as LLVM would call a library.
        sixteen, one, almost_half, quiet_nan = (self.literal(value, DType.UINT32) for value in (16, 1, 0x7FFF, 0x7FC0))
        bits = self.convert("bitcast", number, DType.UINT32)
        odd = self.instruction("and", self.instruction("lshr", bits, sixteen), one)
        upper = self.instruction(
            "lshr", self.instruction("add", self.instruction("add", bits, almost_half), odd), sixteen
        )
        return self.convert(
            "trunc", self.apply(Function.WHERE, self.apply(Function.EQUAL, number, number), upper, quiet_nan), dtype
        )

    def lengthened(self, vector: Operand, length: int) -> Operand:
        """With zeros after it."""
        (count,) = vector.shape
        return vector if count == length else self.shuffled(vector, [min(lane, count) for lane in range(length)])

    def shuffled(self, vector: Operand, lanes: Sequence[int], following: Operand | None = None) -> Operand:
        """Those of its lanes. Past its end are those of the `following` vector, or zeros."""
        picks, length = ", ".join(f"i32 {lane}" for lane in lanes), len(lanes)
        following = following or Operand("zeroinitializer", vector.dtype, vector.shape)
        shuffle = f"shufflevector {typed(vector)}, {typed(following)}, <{length} x i32> <{picks}>"
        return self.emit(shuffle, vector.dtype, (length,), vector, following)

    def combine_lanes(self, function: Function, vector: Operand) -> Operand:
        """Reduce a vector to one number, by halves."""
        while vector.shape and vector.shape[0] > 1:
            half = vector.shape[0] // 2
            picks = [", ".join(f"i32 {lane}" for lane in range(start, start + half)) for start in (0, half)]
            shuffle = f"shufflevector {typed(vector)}, {type_of(vector.dtype, vector.shape)} poison, <{half} x i32>"
            vector = self.apply(
                function, *(self.emit(f"{shuffle} <{pick}>", vector.dtype, (half,), vector) for pick in picks)
            )
        return self.emit(f"extractelement {typed(vector)}, i32 0", vector.dtype, (), vector) if vector.shape else vector

    def lane_sums(self, vectors: Sequence[Operand]) -> Operand:
        """The sum of each vector's lanes, side by side. It takes as many vectors as they have lanes."""
        while len(vectors) > 1:
            vectors = [self.apply(Function.ADD, *own) for own in self._deinterleaved(vectors)]
        return vectors[0]

    def transposed(self, vectors: Sequence[Operand]) -> Sequence[Operand]:
        """It takes as many vectors as they have lanes."""
        for _ in range(self.lanes.bit_length() - 1):
            evens, odds = zip(*self._deinterleaved(vectors), strict=True)
            vectors = evens + odds
        return vectors

    def _deinterleaved(self, vectors: Sequence[Operand]) -> list[list[Operand]]:
        """Of each two vectors, the even lanes and the odd."""
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        return [[self.shuffled(one, range(odd, 2 * self.lanes, 2), other) for odd in (0, 1)] for one, other in pairs]

    def any_lane(self, mask: Operand) -> Operand:
        if not mask.shape:
            return mask
        call = self._call(f"vector.reduce.or.v{mask.shape[0]}i1", "i1", typed(mask))
        return self.emit(call, DType.BOOL, (), mask)

    # Indices

    def index_type(self, needed: IndexRange, shape: tuple[int, ...] = ()) -> DType:
        """A single one always has 64 bits, like the pointer that it is added to."""
        return super().index_type(needed) if shape else needed.required_to_fit(DType.INT64)

    def _index_instruction(self, operation: str, left: Operand, right: Operand) -> Operand:
        if operation in ("min", "max"):
            return self.intrinsic(f"s{operation}", left, right)
        return self.instruction({"div": "udiv", "mod": "urem"}.get(operation, operation), left, right)

    def _index_comparison(self, left: Operand, right: Operand, *, less: bool) -> Operand:
        return self.instruction("icmp slt" if less else "icmp sge", left, right, DType.BOOL)

    # Memory. A pointer is an operand of the type that it points to.

    def advanced(self, pointer: Operand, offset: Size) -> Operand:
        for addend in self.addends(offset) if offset != 0 else ():
            pointer = self.emit(
                f"getelementptr {type_of(_in_memory(pointer.dtype))}, ptr {pointer}, {typed(addend)}",
                pointer.dtype,
                (),
                pointer,
                addend,
            )
        return pointer

    def or_zeros(self, pointer: Operand, conditions: Sequence[Size], count: int) -> Operand:
        """`pointer` where the conditions hold, and else one to `count` zeros."""
        holds = self.all_hold(conditions)
        if holds is None:
            return pointer
        self._zero_bytes = max(self._zero_bytes, count * pointer.dtype.itemsize, 1)
        return self.emit(f"select {typed(holds)}, ptr {pointer}, ptr @zeros", pointer.dtype, (), holds, pointer)

    def read(self, pointer: Operand, shape: tuple[int, ...] = ()) -> Operand:
        stored = _in_memory(pointer.dtype)
        return self.emit(
            f"load {type_of(stored, shape)}, ptr {pointer}, align {stored.itemsize}", stored, shape, pointer
        )

    def put(self, pointer: Operand, value: Operand) -> None:
        self.write(f"store {typed(value)}, ptr {pointer}, align {value.dtype.itemsize}")

    def prefetch(self, pointer: Operand) -> None:
        """Start to bring a line into the second-level cache. Any address will do."""
        self.write(self._call("prefetch.p0", "void", f"ptr {pointer}", "i32 0", "i32 2", "i32 1"))

    def _lane_stride(self, access: scalars.Load) -> Size | None:
        if not isinstance(self.lane, Axis) or self.lane not in access.variables:
            return 0
        return sizes.stride_along(access.offset, self.lane) or None

    def _masked_access(self, access: scalars.Load) -> tuple[str, Operand, Operand]:
        """The pointer, or vector of pointers, of a vector access, with its type; and the mask."""
        base, shape = self.buffer(access.buffer, access.dtype), (self.lanes,)
        mask = self.spread(self.all_hold(access.conditions) or self.literal(True, DType.BOOL), shape)
        if self._lane_stride(access) == 1:
            return "ptr", self.advanced(base, access.offset - self.lane), mask
        offsets = self.spread(self.size(access.offset), shape)
        element = type_of(_in_memory(access.dtype))
        pointers = self.emit(
            f"getelementptr {element}, ptr {base}, {typed(offsets)}", access.dtype, shape, base, offsets
        )
        return f"<{self.lanes} x ptr>", pointers, mask

    def load(self, load: scalars.Load) -> Operand:
        stride, stored = self._lane_stride(load), _in_memory(load.dtype)
        shape = () if stride == 0 else (self.lanes,)
        if stride in (0, 1) and not any(self.lane in sizes.variables(condition) for condition in load.conditions):
            pointer = self.advanced(self.buffer(load.buffer, load.dtype), load.offset - self.lane * len(shape))
            return self.cast(self.read(self.or_zeros(pointer, load.conditions, self.lanes), shape), load.dtype)
        kind, pointer, mask = self._masked_access(load)
        name = (
            f"masked.load.{_suffix(stored, shape)}.p0"
            if stride == 1
            else f"masked.gather.{_suffix(stored, shape)}.v{self.lanes}p0"
        )
        vector = type_of(stored, shape)
        call = self._call(
            name, vector, f"{kind} {pointer}", f"i32 {stored.itemsize}", typed(mask), f"{vector} zeroinitializer"
        )
        return self.cast(self.emit(call, stored, shape, pointer, mask), load.dtype)

    def store(self, address: scalars.Load, value: Operand) -> None:
        stride, stored = self._lane_stride(address), _in_memory(address.dtype)
        shape = () if stride == 0 else (self.lanes,)
        value = self.spread(self.cast(value, stored), shape)
        if stride == 0 or (stride == 1 and not address.conditions):
            pointer = self.advanced(self.buffer(address.buffer, address.dtype), address.offset - self.lane * len(shape))
            line = f"store {typed(value)}, ptr {pointer}, align {stored.itemsize}"
            if holds := self.all_hold(address.conditions):
                name = self.fresh_name("store")
                self.write(
                    f"br {typed(holds)}, label %{name}, label %{name}.done",
                    f"{name}:",
                    line,
                    f"br label %{name}.done",
                    f"{name}.done:",
                )
            else:
                self.write(line)
            return
        kind, pointer, mask = self._masked_access(address)
        name = (
            f"masked.store.{_suffix(stored, shape)}.p0"
            if stride == 1
            else f"masked.scatter.{_suffix(stored, shape)}.v{self.lanes}p0"
        )
        self.write(self._call(name, "void", typed(value), f"{kind} {pointer}", f"i32 {stored.itemsize}", typed(mask)))

    def run(self, store: scalars.Store) -> None:
        self.store(store.address, self.scalar(store.value))
