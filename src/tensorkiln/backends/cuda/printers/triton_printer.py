"""Printing a kernel as Triton. Values are single numbers or two-dimensional tiles that broadcast."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Container, Iterator, Mapping, Sequence

from tensorkiln.backends.base import (
    BACKWARDS,
    WAITS,
    Address,
    Implementation,
    Invocation,
    LaunchArgument,
    Packing,
    SizeArgument,
)
from tensorkiln.backends.code import Source
from tensorkiln.backends.cuda.arch import Arch
from tensorkiln.backends.cuda.printers import pdl
from tensorkiln.backends.cuda.printers.byte_conversions import (
    FIRST_CAPABILITY,
    byte_conversion,
    byte_maximum,
    with_zero_added_first,
)
from tensorkiln.backends.cuda.printers.fast_math import approximated
from tensorkiln.backends.cuda.printers.pairs import PairMember, as_pair_member
from tensorkiln.backends.cuda.toolchain.compiler import ENTRY, SCRATCH_OPTION, WEIGHTS_OPTION
from tensorkiln.backends.index_ranges import IndexRange
from tensorkiln.backends.printer import Operand, Printer, broadcast_shape
from tensorkiln.dtypes import DType
from tensorkiln.ir import scalars, sizes
from tensorkiln.ir.functions import COMPARISONS, TRANSCENDENTAL, Function
from tensorkiln.ir.kernels import AttentionKernel, Contraction, Kernel, Slot
from tensorkiln.ir.scalars import Apply
from tensorkiln.ir.sizes import Axis, Shape, Size

_MOST_PREFETCHED_BYTES = (1 << 20) - 16
"""By one instruction. The assembler refuses more."""
_FORMATS = {
    Function.ADD: "{0} + {1}",
    Function.SUBTRACT: "{0} - {1}",
    Function.MULTIPLY: "{0} * {1}",
    Function.MINIMUM: "tl.minimum({0}, {1})",
    Function.MAXIMUM: "tl.maximum({0}, {1})",
    Function.NEGATE: "-{0}",
    Function.ABSOLUTE: "tl.abs({0})",
    Function.FLOOR: "tl.floor({0})",
    Function.CEIL: "tl.ceil({0})",
    Function.ROUND: "libdevice.rint({0})",
    Function.SQRT: "tl.sqrt({0})",
    Function.EXP: "tl.exp({0})",
    Function.LOG: "tl.log({0})",
    Function.TANH: "libdevice.tanh({0})",
    Function.ERF: "tl.erf({0})",
    Function.SIN: "tl.sin({0})",
    Function.COS: "tl.cos({0})",
    Function.ATAN: "libdevice.atan({0})",
    Function.REMAINDER: "libdevice.fmod({0}, {1})",
    Function.SHIFT_LEFT: "{0} << {1}",
    Function.SHIFT_RIGHT: "{0} >> {1}",
    Function.EQUAL: "{0} == {1}",
    Function.LESS: "{0} < {1}",
    Function.LESS_EQUAL: "{0} <= {1}",
    Function.AND: "{0} & {1}",
    Function.OR: "{0} | {1}",
    Function.XOR: "{0} ^ {1}",
    Function.WHERE: "tl.where({0}, {1}, {2})",
    Function.DIVIDE: "tl.where({1} == 0, 0, {0} // tl.where({1} == 0, 1, {1})).to({0}.dtype)",
}
_FLOAT_FORMATS = {
    Function.NEGATE: "{0} * -1.0",  # Triton's own negation subtracts from zero, which loses the sign of a zero.
    Function.DIVIDE: "{0} / {1}",
    Function.MINIMUM: "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    Function.MAXIMUM: "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
}
_CORRECTLY_ROUNDED_FORMATS = {Function.DIVIDE: "tl.div_rn({0}, {1})", Function.SQRT: "tl.sqrt_rn({0})"}
_INDEX_FORMATS = {
    "add": "{0} + {1}",
    "mul": "{0} * {1}",
    "div": "{0} // {1}",
    "mod": "{0} % {1}",
    "min": "tl.minimum({0}, {1})",
    "max": "tl.maximum({0}, {1})",
}
_STEPPED = COMPARISONS | {Function.FLOOR, Function.CEIL, Function.ROUND}
_DESCRIPTOR_BYTES = 128
_ACROSS = "across"
_FIRST_WITH_PAIRED_MAXIMA = 90


@functools.cache
def type_of(dtype: DType) -> str:
    return {DType.BOOL: "tl.int1", DType.FLOAT8: "tl.float8e4nv"}.get(dtype, f"tl.{dtype.value}")


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def side_effect(assembly: str, *numbers: object) -> str:
    """PTX that every thread runs. Its operands are int32s, and $0 is free."""
    constraints, listed = ",".join(("=&r", *"r" * len(numbers))), ", ".join(map(str, numbers))
    return f'tl.inline_asm_elementwise("{assembly}", "{constraints}", [{listed}], tl.int32, False, 1)'


def signature_type(dtype: DType) -> str:
    if dtype.is_float:
        return dtype.value.replace("bfloat", "bf").replace("float", "fp").replace("_e4m3fn", "e4nv")
    return f"{'i' if dtype.is_signed else 'u'}{dtype.bits}"


class TritonPrinter(Printer):
    _may_wait_late = False

    def __init__(self, kernel: Kernel, arch: Arch) -> None:
        super().__init__()
        self.arch, self._slots = arch, kernel.slots
        self.has_float8 = DType.FLOAT8 in arch.quantised_types
        self._parameters: list[str] = []
        self.loaded_rows = 1
        """A load of one row is repeated this often. Otherwise Triton spreads it later, through shared memory."""
        self.streamed: Container[int] = ()
        """The slots that are read just once, and so should be the first to leave the caches."""
        self._definitions: dict[str, str] = {}
        self._descriptors: set[str] = set()
        """Those that are made on the device."""
        self._passed_descriptors: dict[str, tuple[LaunchArgument, ...]] = {}
        """The parameter of each of the others, and its words."""
        self.round_as(kernel)
        self._size_loads: list[str] = []
        self._input_level = 0
        """The outermost that anything but constants may be read at."""

    def finish(self, grid: Size, warps: int, stages: int = 1, packings: Mapping[int, Packing] = {}) -> Implementation:
        if WAITS in self.arguments:
            self._wait_at_end(f"{self.cta_count(grid)} - 1")
        return self._implementation(grid, warps, stages, packings)

    def _implementation(self, grid: Size, warps: int, stages: int, packings: Mapping[int, Packing]) -> Implementation:
        """Triton passes two scratch pointers after a kernel's own parameters. It makes descriptors in the first."""
        body = self.close_scope()
        if sizes.is_on_device(grid):  # The CTAs that the host has launched in excess exit at once.
            self.open_scope()
            self.write(f"if tl.program_id(0) >= {self.cta_count(grid)}:", "    return")
            body, grid = [*self.close_scope(), *body], sizes.on_host(grid)
        parameters = ", ".join((*self._parameters, *self._passed_descriptors))
        self._define_function(ENTRY, parameters, [*self._size_loads, *body])
        scratch_bytes = len(self._descriptors) * _DESCRIPTOR_BYTES
        options = {"num_warps": warps, SCRATCH_OPTION: scratch_bytes} | self._dialect_options(stages)
        source = Source("\n".join(self._definitions.values()), tuple(options.items()))
        workspace = (Slot(DType.UINT8, (sizes.high(grid), scratch_bytes)),) if scratch_bytes else ()
        words = (word for own in self._passed_descriptors.values() for word in own)
        arguments = (*self.launch_arguments, *words, Address(len(self._slots)) if workspace else None, None)
        return Implementation((Invocation(source, grid, arguments, self._may_wait_late),), packings, workspace)

    def _dialect_options(self, stages: int) -> dict[str, int]:
        constants = [at for at, own in enumerate(self.arguments) if isinstance(own, int) and self._slots[own].constant]
        hoisting = {WEIGHTS_OPTION: sum(1 << at for at in constants)} if WAITS in self.arguments else {}
        return {"num_stages": stages} | hoisting

    def _define_function(self, name: str, parameters: str, body: Sequence[str]) -> None:
        self._definitions[name] = "\n".join(("@jit", f"def {name}({parameters}):", *indented(body), ""))

    def emit(self, expression: str, dtype: DType, *operands: Operand, shape: tuple[int, ...] | None = None) -> Operand:
        level = max([0] + [operand.level for operand in operands])
        shape = broadcast_shape(*operands) if shape is None else shape
        return self.define(self.fresh_name(), expression, dtype, shape, level)

    def _declare(self, number: int, dtype: DType, *, pointer: bool) -> Operand:
        name = f"{'buffer' if pointer else 'size'}{number}"
        declared = DType.UINT8 if dtype is DType.FLOAT8 and not self.has_float8 else dtype
        self._parameters.append(f'{name}: "{"*" * pointer}{signature_type(declared)}"')
        return Operand(name, dtype)

    def _size_argument(self, size: Size) -> Operand:
        """What follows from a size on the device is computed here, from a load at the kernel's start."""
        if not sizes.is_on_device(size):
            return super()._size_argument(size)
        needed = IndexRange.of(size)
        if isinstance(size, sizes.BinaryAtom):
            return self._as_index(self._print_atom(size).known_within(needed))
        if not isinstance(size, sizes.DeviceSize):
            terms = (
                self._term(sizes.product(atom for atom in own if not sizes.is_on_device(atom)), factor, moving)
                if (moving := tuple(filter(sizes.is_on_device, own)))
                else self.size(sizes.from_terms({own: factor}))
                for own, factor in sizes.terms(size).items()
            )
            return self._as_index(functools.reduce(functools.partial(self.index_operation, "add"), terms))
        dtype = self.index_type(needed)
        if (key := SizeArgument(size, dtype is DType.INT64)) not in self.arguments:
            pointer = self._declare(len(self.arguments), DType.INT64, pointer=True)
            self.arguments[key] = Operand(self.fresh_name("count"), dtype)
            self._size_loads.append(f"{self.arguments[key]} = tl.load({pointer}).to({type_of(dtype)})")
        return self.arguments[key].known_within(needed)

    def _print_atom(self, atom: sizes.Atom) -> Operand:
        return self._size_argument(atom) if isinstance(atom, sizes.DeviceSize) else super()._print_atom(atom)

    def buffer(self, slot: int, dtype: DType) -> Operand:
        pointer = super().buffer(slot, dtype)
        assert pointer.dtype is dtype, "a pointer has one type"
        return pointer

    # The shape of a kernel

    def cta_count(self, grid: Size) -> object:
        return self.size32(grid) if sizes.is_on_device(grid) else "tl.num_programs(0)"

    def in_launch_order(self, number: object, count: object) -> str:
        """The number of a tile, counted from the end if the launch goes backwards."""
        if BACKWARDS not in self.arguments:
            self.arguments[BACKWARDS] = self._declare(len(self.arguments), DType.INT32, pointer=False)
        return f"tl.where({self.arguments[BACKWARDS]} == 0, {number}, {count} - 1 - {number})"

    def lanes(self, count: int, *, down: bool) -> Size:
        """The positions in a tile, down its rows or across its columns."""
        if count == 1:
            return 0
        axis = Axis("down" if down else _ACROSS, count)
        spread, shape = ("[:, None]", (count, 1)) if down else ("[None, :]", (1, count))
        self.bind(axis, self.emit(f"tl.arange(0, {count}){spread}", DType.INT32, shape=shape))
        return axis

    def index(self, value: object, extent: Size, name: str = "index", dtype: DType = DType.INT32) -> Size:
        """An axis for a value that is computed here, and is known to lie below `extent`."""
        if extent == 1:
            return 0
        axis = Axis(self.fresh_name(name), extent)
        self.bind(axis, self.define(axis.name, str(value), dtype, (), self.level))
        return axis

    def wait_for_inputs(self) -> None:
        """The PDL wait: from here on the kernels that this one needs have finished, and the next may start."""
        if self.arch.has_pdl and WAITS not in self.arguments:
            self._wait_at_start("waits")
            self.write("gdc_launch_dependents()")

    def _wait_at_start(self, number: str) -> None:
        self.arguments[WAITS] = Operand("waits", DType.INT32)
        self._parameters.append('waits: "i32"')
        self.instruction(pdl.START, number, "waits")

    def _wait_at_end(self, cta: object) -> None:
        """The next launch waits only for this one, which must not end before the last."""
        self.instruction(pdl.WAIT, f"(tl.program_id(0) == {cta}).to(tl.int32)")

    def instruction(self, assembly: str, *numbers: object) -> None:
        self.write(side_effect(assembly, *numbers))

    def prefetch(self, start: scalars.Load, size_bytes: int) -> None:
        """Have one thread start to bring a run of memory, or its start, into L2. Needs sm_90."""
        pointer, _ = self._access(start)
        assembly = (
            "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0; "
            f"@first cp.async.bulk.prefetch.L2.global [$1], {min(size_bytes, _MOST_PREFETCHED_BYTES)}; }}"
        )
        self.write(f'tl.inline_asm_elementwise("{assembly}", "=&r,l", [{pointer}], tl.int32, False, 1)')

    def prefetch_tile(self, load: scalars.Load) -> None:
        """Start to bring its elements into L2. Any address will do, so it needs no mask."""
        arguments = f'"prefetch.global.L2 [$1];", "=r,l", [{self._access(load)[0]}], tl.int32'
        self.write(f"tl.inline_asm_elementwise({arguments}, False, 1)")

    @contextlib.contextmanager
    def loop(self, count: Size, stages: int | None = None) -> Iterator[Size]:
        """With `stages`, all of its loads run that many steps less one ahead, and not only those of MMA operands."""
        if count == 1:
            yield 0
            return
        stop = self.size(count)
        steps = f"range({stop})" if stages is None else f"tl.range(0, {stop}, num_stages={stages})"
        with self.for_loop(steps, count, "step", stop.dtype) as step:
            yield step

    @contextlib.contextmanager
    def while_loop(self, condition: str) -> Iterator[None]:
        """On a condition of variables, which is the same for the whole CTA."""
        self.open_scope()
        yield
        body = self.close_scope()
        self.write(f"while {condition}:", *indented(body))

    @contextlib.contextmanager
    def for_loop(self, steps: str, extent: Size, name: str, dtype: DType = DType.INT32) -> Iterator[Size]:
        counter = self.fresh_name(name)
        self.open_scope()
        yield self.index(f"tl.cast({counter}, {type_of(dtype)})", extent, name, dtype)
        body = self.close_scope()
        self.write(f"for {counter} in {steps}:", *indented(body))

    @contextlib.contextmanager
    def if_negative(self, margin: Size) -> Iterator[None]:
        """A branch that the whole CTA, or warp role, takes together."""
        condition = None if sizes.high(margin) < 0 else self.size(margin)
        self.open_scope()
        yield
        body = self.close_scope()
        self.write(*(body if condition is None else (f"if {condition} < 0:", *indented(body))))

    def tma_descriptor(
        self, start: scalars.Load, extents: Shape, strides: Shape, box: Sequence[int], *, may_overrun: bool = False
    ) -> str:
        """Made after the PDL wait, as the kernel before may still be using the workspace that holds it."""
        listed = "".join(f"{self.size32(stride)}, " for stride in strides)
        pointer, _ = self._access(start)
        text = self._made_descriptor(f"{pointer}, {self.sizes32(extents)}, [{listed}1]", start.dtype, box)
        level = max(self._input_level, *(own.level for own in (pointer, *map(self.size, (*extents, *strides)))))
        self._descriptors.add(name := self.define(self.fresh_name("descriptor"), text, start.dtype, (), level).text)
        return name

    def _made_descriptor(self, geometry: str, dtype: DType, box: Sequence[int]) -> str:
        return f"tl.make_tensor_descriptor({geometry}, {list(box)})"

    def variable(self, value: float, dtype: DType, shape: tuple[int, ...]) -> Operand:
        """A tile that statements may assign to. Compute with it only once it has its last value."""
        name = self.fresh_name("acc")
        self.write(f"{name} = {self._filled(shape, _number(value, dtype), dtype)}")
        return Operand(name, dtype, shape, self.level)

    def _filled(self, shape: tuple[int, ...], number: str, dtype: DType) -> str:
        return f"tl.full({shape}, {number}, {type_of(dtype)})"

    def current(self, variable: Operand) -> Operand:
        """A variable's value at this place, to compute with before it changes."""
        name = self.fresh_name("now")
        self.write(f"{name} = {variable}")
        return Operand(name, variable.dtype, variable.shape, self.level)

    def accumulate(self, function: Function, total: Operand, term: Operand) -> None:
        expression = self._format(function, total.dtype).format(total, term)
        is_in_words = total.dtype in (DType.INT8, DType.UINT8) and total.shape[-1] % 4 == 0
        if function is Function.MAXIMUM and is_in_words and self.arch.capability >= _FIRST_WITH_PAIRED_MAXIMA:
            arguments = f'"{byte_maximum(total.dtype)}", "=r,r,r", [{total}, {term}], {type_of(total.dtype)}'
            expression = f"tl.inline_asm_elementwise({arguments}, True, 4)"
        self.write(f"{total} = {expression}")

    def reduce_rows(self, function: Function, tile: Operand) -> Operand:
        return self.reduce(function, tile, 1)

    def reduce(self, function: Function, tile: Operand, axis: int) -> Operand:
        if function is Function.ADD:
            expression = f"tl.sum({tile}, {axis}, keep_dims=True, dtype={type_of(tile.dtype)})"
        else:
            name = f"{function.name.lower()}_{tile.dtype}"
            self._define_function(name, "a, b", [f"return {self._format(function, tile.dtype).format('a', 'b')}"])
            expression = f"tl.reduce({tile}, {axis}, {name}, keep_dims=True)"
        return self.emit(expression, tile.dtype, tile, shape=(tile.shape[0], 1) if axis else (1, tile.shape[1]))

    def reduce_groups(self, function: Function, tile: Operand, size: int) -> Operand:
        """Like `reduce_rows`, but each row gets the result of its whole group, which is a run of `size` rows."""
        rows, dtype, totals = tile.shape[0], tile.dtype, self.reduce_rows(function, tile)
        if size == sizes.next_power_of_two(size):
            # Triton 3.6 shuffles the wrong lanes when it reduces a reshaped tile.
            while totals.shape[0] * size > rows:
                totals = self.apply(function, *self.unzipped(totals, (totals.shape[0] // 2, 1)))
            spread = self.spread(totals, (rows // size, size))
            return self.emit(f"tl.reshape({spread}, {(rows, 1)})", dtype, spread, shape=(rows, 1))
        down, across = (self.size(self.lanes(rows, down=side) // size) for side in (True, False))
        others = self.emit(f"tl.trans({totals})", dtype, tile, shape=(1, rows))
        is_member, identity = self.apply(Function.EQUAL, down, across), self.literal(function.identity(dtype), dtype)
        return self.reduce_rows(function, self.apply(Function.WHERE, is_member, others, identity))

    def unzipped(self, tile: Operand, shape: tuple[int, ...]) -> list[Operand]:
        """Its even elements and its odd ones, as tiles of that shape."""
        pairs = self.emit(f"tl.split(tl.reshape({tile}, {(*shape, 2)}))", tile.dtype, tile)
        return [self.emit(f"{pairs}[{place}]", tile.dtype, pairs, shape=shape) for place in range(2)]

    def as_number(self, tile: Operand) -> Operand:
        """The one element of a tile, which then has no layout."""
        return self.emit(f"tl.reshape({tile}, ())", tile.dtype, tile, shape=())

    def spread(self, operand: Operand, shape: tuple[int, ...]) -> Operand:
        if operand.shape == shape:
            return operand
        return self.emit(f"tl.broadcast_to({operand}, {shape})", operand.dtype, operand, shape=shape)

    # Arithmetic

    def round_as(self, kernel: Kernel) -> None:
        """From here on, approximate only what that member of a chain would by itself."""
        self._may_approximate = _may_approximate(kernel)
        functions = {node.function for node in kernel.nodes if isinstance(node, Apply)}
        is_inexact = isinstance(kernel, AttentionKernel) or not TRANSCENDENTAL.isdisjoint(functions)
        self._has_no_ties = self._may_approximate and is_inexact
        self._stored_bits = max(store.value.dtype.bits for store in kernel.stores)

    def literal(self, value: float, dtype: DType) -> Operand:
        if repr(value) == "-0.0":
            return self.apply(Function.NEGATE, self.literal(0.0, dtype))
        return self.emit(self._filled((), _number(value, dtype), dtype), dtype)

    def _format(self, function: Function, dtype: DType) -> str:
        if dtype is DType.FLOAT32 and not self._may_approximate and function in _CORRECTLY_ROUNDED_FORMATS:
            return _CORRECTLY_ROUNDED_FORMATS[function]
        return _FLOAT_FORMATS[function] if dtype.is_float and function in _FLOAT_FORMATS else _FORMATS[function]

    def _print_scalar(self, node: scalars.Scalar) -> Operand:
        if isinstance(node, scalars.RunSum):
            return self._run_sums(self.scalar(node.term))
        if isinstance(node, scalars.Reduction):
            return self.reduce_rows(Function.ADD, self.short_sums_terms(node))
        may_approximate = self._may_approximate and node.dtype is DType.FLOAT32
        if may_approximate and (result := approximated(self, node, self._stored_bits)) is not None:
            return result
        node = with_zero_added_first(node) if self._has_no_ties else node
        if self.arch.capability >= FIRST_CAPABILITY and (found := byte_conversion(node)):
            conversion, source = found[0], self.scalar(found[1])
            # Triton pads a single number to four, but refuses a tile of fewer.
            if not source.shape or math.prod(source.shape) % 4 == 0:
                return self.inline_ptx(conversion.text, conversion.constraints, node.dtype, source, pack=4)
        return super()._print_scalar(node)

    def _run_sums(self, tile: Operand) -> Operand:
        """Which run a register is in is known as it compiles, so the selections cost nothing."""
        if tile.shape[1] == scalars.RUN:
            return self.reduce_rows(Function.ADD, tile)
        run, sums = self.lanes(tile.shape[1], down=False) // scalars.RUN, tile
        for number in range(tile.shape[1] // scalars.RUN):
            is_own = self.scalar(scalars.Within(DType.BOOL, scalars.unproved([run - number, number - run])))
            own = self.reduce_rows(
                Function.ADD, self.apply(Function.WHERE, is_own, tile, self.literal(-0.0, tile.dtype))
            )
            sums = self.apply(Function.WHERE, is_own, own, sums)
        return sums

    def short_sums_terms(self, node: scalars.Reduction) -> Operand:
        """Of a reduction in a GEMM's epilogue, which sums a few loads for each row."""
        (axis,), length = node.axes, sizes.high(node.length)
        assert node.function is Function.ADD
        assert isinstance(node.body, scalars.Load), "the tactic must compute any other reduction before it is used"
        terms = self.lanes(max(sizes.next_power_of_two(length), 2), down=False)
        return self.scalar(scalars.Substitution({axis: terms}, {axis: length - 1 - terms}).load(node.body))

    def apply(self, function: Function, *operands: Operand) -> Operand:
        types = [operand.dtype for operand in operands]
        return self.emit(self._format(function, types[-1]).format(*operands), function.result_type(types), *operands)

    def cast(self, operand: Operand, dtype: DType) -> Operand:
        if operand.dtype is dtype:
            return operand
        if dtype is DType.BOOL:
            return self.emit(f"{operand} != 0", dtype, operand)
        converted = self.emit(f"{operand}.to({type_of(dtype)})", dtype, operand)
        if operand.dtype.is_float and dtype.is_integer:
            is_number = self.apply(Function.EQUAL, operand, operand)
            converted = self.apply(Function.WHERE, is_number, converted, self.literal(0, dtype))
            for bound in (dtype.lowest, dtype.highest):
                limit = self.literal(bound, operand.dtype)
                beyond = self.apply(Function.LESS_EQUAL, *((limit, operand) if bound > 0 else (operand, limit)))
                converted = self.apply(Function.WHERE, beyond, self.literal(bound, dtype), converted)
        return converted

    def bitcast(self, operand: Operand, dtype: DType) -> Operand:
        return self.emit(f"{operand}.to({type_of(dtype)}, bitcast=True)", dtype, operand)

    def inline_ptx(self, text: str, constraints: str, dtype: DType, *operands: Operand, pack: int = 1) -> Operand:
        """A pure instruction, on `pack` elements at a time."""
        arguments = f'"{text}", "{constraints}", [{", ".join(map(str, operands))}], {type_of(dtype)}, True, {pack}'
        return self.emit(f"tl.inline_asm_elementwise({arguments})", dtype, *operands)

    def sizes32(self, indices: Sequence[Size]) -> str:
        return f"[{', '.join(str(self.size32(index)) for index in indices)}]"

    def size32(self, size: Size, headroom: int = 0) -> Operand:
        """For what takes only an int32, as TMA's coordinates do. A loop needs `headroom` for its last increment."""
        operand = self.size(size)
        low, high = operand.proved_range
        IndexRange(low, high + headroom).required_to_fit(DType.INT32)
        return operand

    def _index_instruction(self, operation: str, left: Operand, right: Operand) -> Operand:
        return self.emit(_INDEX_FORMATS[operation].format(left, right), left.dtype, left, right)

    def _index_comparison(self, left: Operand, right: Operand, *, less: bool) -> Operand:
        return self.emit(f"{left} {'<' if less else '>='} {right}", DType.BOOL, left, right)

    # Memory

    def _access(self, access: scalars.Load, *shaping: Operand) -> tuple[Operand, Operand | None]:
        """The pointers, with the shape that the mask and `shaping` need, and the mask."""
        pointer = self.buffer(access.buffer, access.dtype)
        for addend in self.addends(access.offset):
            pointer = self.emit(f"{pointer} + {addend}", access.dtype, pointer, addend)
        mask = self.all_hold(access.conditions)
        return self.spread(pointer, broadcast_shape(pointer, mask or pointer, *shaping)), mask

    def load(self, load: scalars.Load) -> Operand:
        lanes = (own for own in load.variables if isinstance(own, Axis) and own.name == _ACROSS)
        if (across := next(lanes, None)) and (found := as_pair_member(load, self._slots[load.buffer], across)):
            return self._pair_member(found)
        pointer, mask = self._access(load)
        if not self._slots[load.buffer].constant:
            pointer = dataclasses.replace(pointer, level=max(pointer.level, self._input_level))
        if pointer.shape[:1] == (1,) and pointer.shape[1] > 1:
            pointer = self.spread(pointer, (self.loaded_rows, pointer.shape[1]))
        zero = 0.0 if load.dtype is DType.FLOAT8 else 0  # Triton can't convert an integer to that type.
        options = "" if mask is None else f", {mask}, other={zero}"
        options += ', eviction_policy="evict_first"' * (load.buffer in self.streamed and self.arch.capability >= 80)
        expression = f"tl.load({pointer}{options})"
        stored = DType.UINT8 if load.dtype is DType.BOOL else load.dtype
        return self.cast(self.emit(expression, stored, pointer, mask or pointer), load.dtype)

    def _pair_member(self, found: PairMember) -> Operand:
        pairs = self.scalar(found.pairs)
        member = self.unzipped(pairs, (pairs.shape[0], pairs.shape[1] // 2))[found.member]
        both = self.emit(f"tl.reshape(tl.join({member}, {member}), {pairs.shape})", pairs.dtype, pairs)
        return self.scalar(scalars.choose(found.conditions, self.held(both), scalars.literal(0, both.dtype)))

    def run_atomically(self, function: Function, store: scalars.Store) -> Operand:
        """Combine the store's value with what is there, in no fixed order. Gives what was there."""
        value = self.scalar(store.value)
        pointer, mask = self._access(store.address, value)
        before = Operand(self.fresh_name(), value.dtype, pointer.shape, self.level)
        self.write(f'{before} = tl.atomic_{function.name[:3].lower()}({pointer}, {value}, {mask}, sem="relaxed")')
        return before

    def run(self, store: scalars.Store) -> None:
        value = self.scalar(store.value)
        if value.dtype is DType.BOOL:
            value = self.cast(value, DType.UINT8)
        pointer, mask = self._access(store.address, value)
        self.write(f"tl.store({pointer}, {value})" if mask is None else f"tl.store({pointer}, {value}, {mask})")


def _number(value: float, dtype: DType) -> str:
    if not dtype.is_float:
        return str(int(value))
    return repr(float(value)) if math.isfinite(value) else f'float("{value}")'


def _is_coarse(result: scalars.Scalar) -> bool:
    if isinstance(result, Apply) and (result.function is Function.QUANTISE or result.dtype is DType.FLOAT8):
        return not (isinstance(steps := result.arguments[0], Apply) and steps.function is Function.DIVIDE)
    return result.dtype.is_half


def _may_approximate(kernel: Kernel) -> bool:
    """Whether fast division, square roots, erf and SiLU, which may be off in their last few places, can go unseen.

    They can when the result is rounded to half precision or quantised, or comes from TF32, and they feed no step,
    such as a floor. A model's own division by a scale is never approximated, as its ties are exact.
    """
    results = [store.value for store in (*kernel.extra_stores, kernel.store)]
    has_tf32 = isinstance(kernel, Contraction) and kernel.arithmetic.tf32
    if not all(_is_coarse(own) or (has_tf32 and own.dtype is DType.FLOAT32) for own in results):
        return False
    applied = (node for node in kernel.nodes if isinstance(node, Apply) and node not in results)
    stepped = [node for node in applied if node.function in _STEPPED or node.dtype.bits == 8 or not node.dtype.is_float]
    feeding = (node.function for node in scalars.walk(*stepped) if isinstance(node, Apply))
    return {*_CORRECTLY_ROUNDED_FORMATS, Function.ERF}.isdisjoint(feeding)
