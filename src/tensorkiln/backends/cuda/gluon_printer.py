"""Printing a kernel in Gluon, the dialect of Triton in which warps have roles and tiles have explicit layouts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.backends.base import Invocation, Source
from tensorkiln.backends.cuda.gpus import Gpu
from tensorkiln.backends.cuda.triton_compiler import GLUON_OPTION, SCRATCH_OPTION
from tensorkiln.backends.cuda.triton_printer import TritonPrinter, type_of
from tensorkiln.backends.printer import Operand, Scope
from tensorkiln.dtypes import DType
from tensorkiln.ir.kernels import Kernel
from tensorkiln.ir.scalars import Load
from tensorkiln.ir.sizes import Axis, Size

GROUP_WARPS = 4
SLAB_ROWS = 64
"""How many rows a warp group multiplies in one instruction."""
GRAIN_ROWS = 8
"""Shared memory is swizzled in runs of this many rows, so an operand may start at any multiple."""
MAP_BYTES = 128


@dataclass(frozen=True)
class Role:
    """Some of a block's warps, and the function that they run."""

    function: str
    warps: int
    registers: int
    """For each thread."""
    number: int = 0
    """Tells apart the roles that run one function."""


def swizzled(dtype: DType, depth: int, rank: int = 2) -> str:
    """The layout in shared memory that tensor maps write and tensor cores read."""
    return f"gl.NVMMASharedLayout({depth * dtype.itemsize}, {dtype.bits}, {rank})"


class GluonPrinter(TritonPrinter):
    """The kernel sets up shared memory and forks into roles, which all see its arguments and what it set up."""

    def __init__(self, kernel: Kernel, gpu: Gpu) -> None:
        super().__init__(kernel, gpu)
        self._shared: list[str] = []
        self._functions: dict[str, list[str]] = {}
        self._layout = ""
        self._rows: dict[str, DType] = {}
        self.scratch_bytes = 0
        """For each block."""

    def fork(self, grid: Size, roles: Sequence[Role], scratch: int) -> Invocation:
        """The first role is a warp group, and gets the registers that the others leave."""
        names = ", ".join((*map(str, self.arguments.values()), *self._shared))
        calls = ", ".join(f"({role.function}, ({names}, {role.number}))" for role in roles)
        warps, registers = [role.warps for role in roles[1:]], [role.registers for role in roles[1:]]
        self.write(f"gl.warp_specialize([{calls}], {warps}, {registers})")
        for name, lines in self._functions.items():
            body = "".join(f"    {line}\n" for line in lines)
            self._helpers[name] = f"@jit\ndef {name}({names}, number: gl.constexpr):\n{body}\n"
        plain = self.finish(grid, warps=GROUP_WARPS, scratch=scratch)
        options = (("num_warps", GROUP_WARPS), (SCRATCH_OPTION, self.scratch_bytes), (GLUON_OPTION, 1))
        return Invocation(Source(plain.source.text, options), grid, plain.arguments)

    @contextlib.contextmanager
    def function(self, name: str, count: int = 1) -> Iterator[Size]:
        """The body of a function for `count` roles. Gives the number of the role that runs it."""
        outer, self._scopes = self._scopes, [Scope()]
        yield self.named("number", "tl.cast(number, tl.int32)", count)
        self._functions[name], self._scopes = self.close_scope(), outer

    def named(self, name: str, expression: str, extent: Size) -> Size:
        """An index below `extent`, computed here."""
        if extent == 1:
            return 0
        axis = Axis(self.fresh_name(name), extent)
        self.bind(axis, self.define(axis.name, expression, self.index_type, (), self.level))
        return axis

    @contextlib.contextmanager
    def strided_loop(self, start: Size, stop: Size, stride: int) -> Iterator[Size]:
        name, ends = self.fresh_name("turn"), f"{self.size(start)}, {self.size(stop)}"
        self.open_scope()
        yield self.named("turn", name, stop + 1)
        body = self.close_scope()
        self.write(f"for {name} in range({ends}, {stride}):", *(f"    {line}" for line in body))

    # Shared memory

    def allocate_rows(self, name: str, dtype: DType, count: int, depth: int) -> None:
        self._rows[name] = dtype
        self._allocate(name, f"{type_of(dtype)}, {[count // GRAIN_ROWS, GRAIN_ROWS, depth]}, {swizzled(dtype, depth)}")

    def rows(self, name: str, first: Size, shape: Sequence[int]) -> str:
        """Some of the rows of that name, as a tile or a box."""
        layout = swizzled(dtype := self._rows[name], shape[-1], len(shape))
        return f"{self.at(name, first // GRAIN_ROWS)}._reinterpret({type_of(dtype)}, {list(shape)}, {layout})"

    def barriers(self, name: str, count: int, arrivals: int) -> None:
        self._allocate(name, f"tl.int64, {[count, 1]}, mbarrier.MBarrierLayout()")
        self.write(f"for place in gl.static_range({count}):", f"    mbarrier.init({name}.index(place), {arrivals})")

    def _allocate(self, name: str, arguments: str) -> None:
        self._shared.append(name)
        self.write(f"{name} = gl.allocate_shared_memory({arguments})")

    def at(self, name: str, index: Size) -> str:
        """One of the barriers of that name."""
        return f"{name}.index({self.size(index)})"

    def box_map(self, start: Load, shape: Sequence[Size], strides: Sequence[Size], box: Sequence[int]) -> str:
        """A descriptor that boxes of a tensor are copied through. Beyond the tensor they hold zeros."""
        (pointer, _), layout = self._access(start), swizzled(start.dtype, box[-1], len(box))
        geometry = f"{self.listed(shape)}, {self.listed(strides).removesuffix(']')}, 1], {list(box)}"
        name = self.fresh_name("map")
        made = self.define(name, f"tma.make_tensor_descriptor({pointer}, {geometry}, {layout})", start.dtype, (), 0)
        self.scratch_bytes += MAP_BYTES * (made.text == name)
        return made.text

    def copy(self, box_map: str, corner: Sequence[Size], target: str, barrier: str) -> None:
        self.write(f"tma.async_copy_global_to_shared({box_map}, {self.listed(corner)}, {barrier}, {target})")

    def listed(self, indices: Sequence[Size]) -> str:
        return f"[{', '.join(str(self.size(index)) for index in indices)}]"

    # Tiles in registers

    def use_layout(self, layout: str) -> str:
        """For the tiles that are made from here on."""
        self._layout = self.fresh_name("layout")
        self._scopes[0].lines.append(f"{self._layout}: gl.constexpr = {layout}")
        return self._layout

    def lanes(self, count: int, *, down: bool) -> Size:
        """What is computed from these stays in the loop that is open now, as registers are scarce."""
        axis = Axis(self.fresh_name("down" if down else "across"), count)
        spread, shape = ("[:, None]", (count, 1)) if down else ("[None, :]", (1, count))
        expression = f"gl.arange(0, {count}, gl.SliceLayout({int(down)}, {self._layout})){spread}"
        self.bind(axis, self.define(axis.name, expression, DType.INT32, shape, self.level))
        return axis

    def spread(self, operand: Operand, shape: tuple[int, ...]) -> Operand:
        if operand.shape or not shape:
            return super().spread(operand, shape)
        expression = f"gl.broadcast({operand}, gl.full({shape}, 0, tl.int32, {self._layout}))[0]"
        return self.emit(expression, operand.dtype, operand, shape=shape)

    def emit(self, expression: str, dtype: DType, *operands: Operand, shape: tuple[int, ...] | None = None) -> Operand:
        return super().emit(expression.replace("tl.full(", "gl.full("), dtype, *operands, shape=shape)

    def column_chunks(self, tile: Operand, count: int) -> list[Operand]:
        """A tile cut into that many, side by side. Each thread must hold the same part of every one."""
        if count == 1:
            return [tile]
        rows, width = tile.shape[0], tile.shape[1] // 2
        names = self.fresh_name(), self.fresh_name()
        self.write(f"{', '.join(names)} = gl.split(gl.permute(gl.reshape({tile}, {(rows, 2, width)}), (0, 2, 1)))")
        halves = (Operand(name, tile.dtype, (rows, width), self.level) for name in names)
        return [chunk for half in halves for chunk in self.column_chunks(half, count // 2)]


@dataclass(frozen=True)
class Ring:
    """Stages of shared memory that are filled and emptied in turn. A position counts them through all laps."""

    name: str
    stages: int

    def allocate(self, printer: GluonPrinter, writers: int, readers: int) -> None:
        printer.barriers(f"{self.name}_filled", self.stages, writers)
        printer.barriers(f"{self.name}_emptied", self.stages, readers)

    def claim(self, printer: GluonPrinter, position: Size) -> str:
        """Wait until a stage may be written. Gives the barrier for the copies.

        The first lap waits for the phase before a new barrier's first, which counts as over.
        """
        self._wait(printer, "emptied", position, 1 - position // self.stages % 2)
        return printer.at(f"{self.name}_filled", position % self.stages)

    def receive(self, printer: GluonPrinter, position: Size) -> None:
        self._wait(printer, "filled", position, position // self.stages % 2)

    def release(self, printer: GluonPrinter, position: Size, condition: str = "True") -> None:
        barrier = printer.at(f"{self.name}_emptied", position % self.stages)
        printer.write(f"mbarrier.arrive({barrier}, pred={condition})")

    def _wait(self, printer: GluonPrinter, event: str, position: Size, parity: Size) -> None:
        barrier = printer.at(f"{self.name}_{event}", position % self.stages)
        printer.write(f"mbarrier.wait({barrier}, {printer.size(parity)})")
