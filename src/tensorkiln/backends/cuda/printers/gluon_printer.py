"""Printing a kernel in Gluon, the dialect of Triton with warp specialisation, shared memory and explicit layouts."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tensorkiln.backends.base import LATE, Implementation, Packing
from tensorkiln.backends.cuda.arch import SM_REGISTERS, VECTOR_BYTES, WARP_THREADS, Arch
from tensorkiln.backends.cuda.printers import tensor_maps
from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter, side_effect, signature_type, type_of
from tensorkiln.backends.cuda.toolchain.compiler import GLUON_OPTION
from tensorkiln.backends.printer import Operand, Scope
from tensorkiln.dtypes import DType
from tensorkiln.ir.kernels import Kernel
from tensorkiln.ir.scalars import Load, unproved
from tensorkiln.ir.sizes import Axis, Shape, Size, is_on_device, next_power_of_two, variables

WARPGROUP_WARPS, WARPGROUP_THREADS = 4, 128
SWIZZLE_ROWS = 8
"""Shared memory is swizzled in runs of this many rows, so an operand may start at any multiple."""
_MOST_REGISTERS, _PRODUCER_REGISTERS = 240, 24
_UNSWIZZLED = "gl.SwizzledSharedLayout(1, 1, 1, [1, 0])"


def launch_registers(consumers: int, ctas_per_sm: int) -> int:
    """The consumers' warpgroups and the producers' start on even shares, in eights."""
    return SM_REGISTERS // ctas_per_sm // WARPGROUP_THREADS // (consumers + 1) // 8 * 8


def consumer_registers(count: int, ctas_per_sm: int = 1) -> int:
    """For each thread of that many warpgroups."""
    whole = launch_registers(count, ctas_per_sm) * (count + 1)
    return min((whole - _PRODUCER_REGISTERS) // count // 8 * 8, _MOST_REGISTERS)


def _swizzled(dtype: DType, shape: Sequence[int]) -> str:
    """The layout in shared memory that TMA writes and wgmma reads."""
    return f"NVMMASharedLayout({tensor_maps.swizzle_bytes(dtype, shape)}, {dtype.bits}, {len(shape)})"


def _byte_staging(width: int) -> str:
    """For 64 rows of 8-bit results. A thread's four of a fragment, two in each of two rows, make one word."""
    columns = [[0, 1 << bit] for bit in range(width.bit_length() - 1)]
    rows = [[row, 8 * row % width] for row in (1, 2, 4)]
    return f"gl.SharedLinearLayout({[columns[0], [8, 0], *columns[1:], *rows, [16, 0], [32, 0]]})"


def _declared(shape: Sequence[int]) -> list[int]:
    """Triton knows only powers of two. TMA and wgmma are told to leave the rest alone."""
    return list(map(next_power_of_two, shape))


class RowLayout(Protocol):
    """A layout of tiles in which one element, such as a scale, may stand for a run along a row. It prints as Gluon."""

    @property
    def longest_span(self) -> int: ...

    def narrowed(self, span: int) -> RowLayout:
        """For a tile that has one element for each run of that many."""

    def folded(self, span: int) -> str:
        """For a tile that has those runs along a third axis."""


@dataclass(frozen=True)
class Blocked:
    """A layout of tiles: how many neighbouring elements a thread has, and lanes and warps, each down and across."""

    vector: tuple[int, int]
    lanes: tuple[int, int]
    warps: tuple[int, int]

    @staticmethod
    def coalesced(rows: int, width: int, vector: int, warps: int, *, warps_across: bool = False) -> Blocked:
        """Lanes lie along the rows. Warps take rows of their own while there are any, unless `warps_across`."""
        lanes = min(max(width // vector, 1), WARP_THREADS)
        most = max(width // (vector * lanes), 1) if warps_across else max(warps * WARP_THREADS // lanes // rows, 1)
        across = min(most, warps)
        return Blocked((1, vector), (WARP_THREADS // lanes, lanes), (warps // across, across))

    @property
    def longest_span(self) -> int:
        return self.vector[1]

    def narrowed(self, span: int) -> Blocked:
        return dataclasses.replace(self, vector=(self.vector[0], self.vector[1] // span))

    def folded(self, span: int) -> str:
        """A run may be longer than a thread's vector, and then lies across lanes and warps."""
        parts = []
        for down, across in (self.vector, self.lanes, self.warps):
            parts.append([down, across // (deep := min(span, across)), deep])
            span //= deep
        return f"gl.BlockedLayout({parts[0]}, {parts[1]}, {parts[2]}, [2, 1, 0])"

    def __str__(self) -> str:
        return f"gl.BlockedLayout({list(self.vector)}, {list(self.lanes)}, {list(self.warps)}, [1, 0])"


class GluonPrinter(TritonPrinter):
    """A CTA is one warpgroup. After setting up shared memory it may fork into roles, which see all that it set up."""

    def __init__(self, kernel: Kernel, arch: Arch) -> None:
        super().__init__(kernel, arch)
        self._shared: dict[str, DType] = {}
        self._functions: dict[str, list[str]] = {}
        self._setup = self._scopes[0]
        self._consumer: tuple[Size, int] | None = None
        """Inside that role, if several warpgroups run its code: the number of one, and how many they are."""
        self._staging: dict[tuple[DType, tuple[int, ...]], str] = {}
        self._layout = ""
        self.most_registers = 0
        """Of a thread, if that is limited."""
        self.multicast: Operand | None = None
        """A bit for each CTA of the cluster that TMA loads now write to."""
        self._tables: dict[int, tuple[str, int]] = {}
        self._descriptor_names: dict[object, str] = {}

    def finish(
        self, grid: Size, warps: int = WARPGROUP_WARPS, stages: int = 1, packings: Mapping[int, Packing] = {}
    ) -> Implementation:
        names = ", ".join((*map(str, self.arguments.values()), *self._descriptor_names.values(), *self._shared))
        for name, lines in self._functions.items():
            self._define_function(name, names, lines)
        if self._functions:  # The first role gets the registers that the others leave.
            calls, producers = ", ".join(f"({name}, ({names}))" for name in self._functions), len(self._functions) - 1
            self.write(f"gl.warp_specialize([{calls}], {[1] * producers}, {[_PRODUCER_REGISTERS] * producers})")
        return super().finish(grid, warps, stages, packings)

    def _dialect_options(self, stages: int) -> dict[str, int]:
        return {GLUON_OPTION: 1} | ({"maxnreg": self.most_registers} if self.most_registers else {})

    @contextlib.contextmanager
    def consumers(self, count: int, ctas_per_sm: int = 1) -> Iterator[Size]:
        """What each of that many warpgroups does. Gives its number. It must come before the producers.

        Each role does the PDL wait itself, once it has read what constants it can.
        """
        self._may_wait_late = True
        self._wait_unless_late()
        if count == 1:
            self.most_registers = launch_registers(count, ctas_per_sm) * (ctas_per_sm > 1)
        else:
            self.instruction(f"consumers {count}, {launch_registers(count, ctas_per_sm)};")
        with self._role("consume"):
            self._wait_late()
            self.write("gdc_launch_dependents()")
            number: Size = 0
            if count > 1:
                start = side_effect(f"start_consumer $0, {consumer_registers(count, ctas_per_sm)};")
                self._scopes[0].lines.append(f"consumer = {start}")
                self._consumer = (number := self.index("consumer", count, "number")), count
            yield number
        self._consumer = None

    @contextlib.contextmanager
    def producer(self, name: str) -> Iterator[None]:
        """What a single warp does, with few registers. If TMA is all that reads inputs, it waits as late as it can."""
        with self._role(f"load_{name}"):
            self._has_read_inputs = False
            yield
            if self._has_read_inputs:
                body, self._scopes[1].lines = self._scopes[1].lines, []
                self._wait_late()
                self.write(*body)

    @contextlib.contextmanager
    def _role(self, name: str) -> Iterator[None]:
        """What is hoisted to its outer scope reads no inputs, and comes before any wait."""
        outer, self._scopes, self._input_level = self._scopes, [Scope(), Scope()], 1
        yield
        after = self.close_scope()
        self._functions[name], self._scopes, self._input_level = [*self.close_scope(), *after], outer, 0

    def _wait_late(self) -> None:
        self._wait_if(f"waits // {LATE}")

    def wait_to_read(self, slot: int) -> None:
        """Before each of a producer's TMA loads. By the first, it has worked out its coordinates."""
        if not self._slots[slot].constant:
            self._wait_late()

    def clock(self) -> Operand:
        """The SM's cycles as the role starts."""
        if "clock" not in (outermost := self._scopes[0]).known:
            outermost.known["clock"] = Operand(self.fresh_name("clock"), DType.INT32)
            outermost.lines.append(f"{outermost.known['clock']} = {side_effect('mov.u32 $0, %clock;')}")
        return outermost.known["clock"]

    def _index_instruction(self, operation: str, left: Operand, right: Operand) -> Operand:
        """LLVM can't tell that a position in a pipeline is never negative, and would correct for its sign."""
        if operation not in ("div", "mod") or left.shape or right.shape or left.dtype is not DType.INT32:
            return super()._index_instruction(operation, left, right)
        unsigned = (self.bitcast(own, DType.UINT32) for own in (left, right))
        return self.bitcast(super()._index_instruction(operation, *unsigned), left.dtype)

    # Shared memory

    def allocate_operand(self, name: str, dtype: DType, rows: int, block_k: int) -> None:
        self._allocate(name, dtype, f"smem.allocate_rows({type_of(dtype)}, {rows}, {block_k})")

    def shared_tile(self, name: str, row: Size, shape: Sequence[int]) -> str:
        """Rows of an `allocate_operand` buffer, as a tile or a TMA box."""
        layout = _swizzled(self._shared[name], shape)
        return f"smem.rows({name}, {self.size32(row // SWIZZLE_ROWS)}, {_declared(shape)}, gl.{layout})"

    def allocate(self, name: str, dtype: DType, shape: Sequence[int], layout: str = _UNSWIZZLED) -> None:
        """`at` indexes its first axis."""
        self._allocate(name, dtype, f"gl.allocate_shared_memory({type_of(dtype)}, {list(shape)}, {layout})")

    def _allocate(self, name: str, dtype: DType, expression: str) -> None:
        self._shared[name] = dtype
        self._setup.lines.append(f"{name} = {expression}")

    def at(self, name: str, index: Size) -> str:
        return f"{name}.index({self.size32(index)})"

    def load_shared(self, source: str, dtype: DType, shape: tuple[int, int]) -> Operand:
        return self.current(Operand(f"{source}.load({self._layout})", dtype, shape))

    def stage_row(self, name: str, row: Operand, width: int) -> None:
        """Put it in shared memory, for `staged_part` to read in parts of that width."""
        self.allocate(name, row.dtype, (row.shape[1] // width, 1, width))
        self.write(f"smem.reinterpret({name}, {list(row.shape)}, {_UNSWIZZLED}).store({row})")

    def staged_part(self, name: str, part: int, width: int) -> Operand:
        return self.load_shared(self.at(name, part), self._shared[name], (1, width))

    def keep_table(self, slot: int, dtype: DType, length: int, shape: tuple[int, int]) -> None:
        """Serve a constant vector from shared memory, in rows of `shape`, with zeros after its end.

        That keeps its loads off the path to global memory, where they could wait behind the asynchronous copies.
        """
        self.allocate(name := f"table{slot}", dtype, shape, "gl.SwizzledSharedLayout(1, 1, 1, [0])")
        self.use_coalesced_layout(dtype, shape[1])
        place = self.lanes(shape[0], down=True) * shape[1] + self.lanes(shape[1], down=False)
        whole = self.load(Load(dtype, slot, place, unproved([length - 1 - place])))
        self.write(f"smem.reinterpret({name}, {list(shape)}, {_UNSWIZZLED}).store({whole})")
        self._tables[slot] = name, shape[1]

    def load(self, load: Load) -> Operand:
        if load.buffer not in self._tables:
            return super().load(load)
        name, width = self._tables[load.buffer]
        row = f"{self.at(name, load.offset // width)}.load(gl.SliceLayout(0, {self._layout}))[None, :]"
        return self.current(Operand(row, load.dtype, (1, width)))

    def tma_descriptor(
        self, start: Load, extents: Shape, strides: Shape, box: Sequence[int], *, may_overrun: bool = False
    ) -> str:
        """A parameter, if the host knows it. The outermost side that is longer than 1 need not be a power of two.

        It `may_overrun` if rows beyond an extent that only the device knows need not be zeros.
        """
        exact = strides if may_overrun else (*extents, *strides)
        is_known = not any(map(variables, (*extents, *strides))) and not any(map(is_on_device, exact))
        if not (is_known and isinstance(start.offset, int) and start.offset >= 0):
            return super().tma_descriptor(start, extents, strides, box)
        kind = f"tensordesc<{signature_type(start.dtype)}{_declared(box)},{_swizzled(start.dtype, box)}>"
        words = tensor_maps.arguments_for(start, extents, strides, box)
        if (key := (kind, words)) not in self._descriptor_names:
            self._descriptor_names[key] = name = f"descriptor_{len(self._descriptor_names)}"
            self._passed_descriptors[f'{name}: "{kind}"'] = words
        return self._descriptor_names[key]

    def _made_descriptor(self, geometry: str, dtype: DType, box: Sequence[int]) -> str:
        made = f"tma.make_tensor_descriptor({geometry}, {_declared(box)}, gl.{_swizzled(dtype, box)})"
        for axis, side in enumerate(reversed(box)):
            if side != next_power_of_two(side):
                return f"({side_effect(f'box_side {axis}, {side};')}, {made})[1]"
        return made

    def cp_async(self, load: Load, target: str, shape: tuple[int, int]) -> None:
        pointer, mask = self._access(load)
        self.write(f"async_copy.async_load({target}, {self.spread(pointer, shape)}, {mask})")

    def cp_async_commit(self) -> None:
        self.write("async_copy.commit_group()")

    def cp_async_wait(self, pending_groups: int) -> None:
        self.write(f"async_copy.wait_group({pending_groups})")

    def synchronise(self) -> None:
        """The threads of one role."""
        self.write("gl.barrier()")

    # Tiles in registers

    def layout(self, layout: str | RowLayout) -> str:
        """A name for it."""
        outermost, layout = self._scopes[0], str(layout)
        if layout not in outermost.known:
            outermost.known[layout] = Operand(self.fresh_name("layout"), DType.INT32)
            outermost.lines.append(f"{outermost.known[layout]}: gl.constexpr = {layout}")
        return outermost.known[layout].text

    def use_layout(self, layout: str | RowLayout) -> str:
        """For the tiles that are made from here on."""
        self._layout = self.layout(layout)
        return self._layout

    def use_coalesced_layout(self, dtype: DType, width: int) -> None:
        across = width // (vector := VECTOR_BYTES // dtype.itemsize)
        threads = [WARP_THREADS // across, across]
        self.use_layout(f"gl.BlockedLayout({[1, vector]}, {threads}, {[WARPGROUP_WARPS, 1]}, [1, 0])")

    def laid_out(self, tile: Operand, *, moves: bool = False) -> Operand:
        """The tile in the layout in use. Unless it `moves` values, that must leave each where it is."""
        if moves and self._consumer:
            return self._staged(tile, *self._consumer)
        return self.emit(f"gl.convert_layout({tile}, {self._layout}, {not moves})", tile.dtype, tile)

    def _staged(self, tile: Operand, consumer: Size, count: int) -> Operand:
        """Consumers share their code, so they would all use Triton's scratch memory at once."""
        if (key := (tile.dtype, tile.shape)) not in self._staging:
            vectors = min(max(tile.shape[1] * tile.dtype.itemsize // VECTOR_BYTES, 1), SWIZZLE_ROWS)
            swizzle = VECTOR_BYTES // tile.dtype.itemsize, SWIZZLE_ROWS // vectors, vectors, [1, 0]
            layout = _byte_staging(tile.shape[1]) if tile.dtype.bits == 8 else f"gl.SwizzledSharedLayout{swizzle}"
            self._staging[key] = self.fresh_name("staging")
            self.allocate(self._staging[key], tile.dtype, (count, *tile.shape), layout)
        self.write(f"{self.at(self._staging[key], consumer)}.store({tile})")
        return self.load_shared(self.at(self._staging[key], consumer), tile.dtype, (tile.shape[0], tile.shape[1]))

    def lanes(self, count: int, *, down: bool) -> Axis:
        """What is computed from these stays in the loop that is open now, as registers are scarce."""
        axis = Axis(self.fresh_name("down" if down else "across"), count)
        spread, shape = ("[:, None]", (count, 1)) if down else ("[None, :]", (1, count))
        expression = f"gl.arange(0, {count}, gl.SliceLayout({int(down)}, {self._layout})){spread}"
        self.bind(axis, self.define(axis.name, expression, DType.INT32, shape, self.level))
        return axis

    def _filled(self, shape: tuple[int, ...], number: str, dtype: DType) -> str:
        return f"gl.full({shape}, {number}, {type_of(dtype)}{f', {self._layout}' * bool(shape)})"

    def spread(self, operand: Operand, shape: tuple[int, ...]) -> Operand:
        if operand.shape or not shape:
            return super().spread(operand, shape)
        expression = f"gl.broadcast({operand}, {self._filled(shape, '0', DType.INT32)})[0]"
        return self.emit(expression, operand.dtype, operand, shape=shape)

    def repeated(self, tile: Operand, count: int, layout: RowLayout) -> Operand:
        """Each element that many times along its row, in `layout`. The tile's own is that one, narrowed."""
        if count == 1:
            return tile
        (rows, width), deep = tile.shape, self.layout(layout.folded(count))
        column = f"gl.convert_layout({tile}, gl.SliceLayout(2, {deep}), True)[:, :, None]"
        whole = f"gl.reshape(tl.broadcast_to({column}, {(rows, width, count)}), {(rows, width * count)})"
        return self.emit(
            f"gl.convert_layout({whole}, {self.layout(layout)}, True)", tile.dtype, tile, shape=(rows, width * count)
        )

    def paired(self, halves: Operand) -> Operand:
        """Half-precision neighbours as words, for a loop to carry. LLVM would take them apart in every turn."""
        return self.inline_ptx("mov.b32 $0, $2; mov.b32 $1, $2;", "=r,=r,r", DType.INT32, halves, pack=2)

    def unpaired(self, words: Operand, dtype: DType) -> Operand:
        return self.inline_ptx("mov.b32 $0, $1;", "=r,r,r", dtype, words, pack=2)

    def unzip(self, pairs: str, dtype: DType, shape: tuple[int, int]) -> list[Operand]:
        """Two tiles from one whose last axis is 2."""
        names = self.fresh_name(), self.fresh_name()
        self.write(f"{', '.join(names)} = gl.split({pairs})")
        return [Operand(name, dtype, shape, self.level) for name in names]

    def split_columns(self, tile: Operand, count: int) -> list[Operand]:
        """A tile cut into that many, side by side. Each thread must hold the same part of every one."""
        if count == 1:
            return [tile]
        rows, width = tile.shape[0], tile.shape[1] // 2
        halves = self.unzip(f"gl.permute(gl.reshape({tile}, {(rows, 2, width)}), (0, 2, 1))", tile.dtype, (rows, width))
        return [part for half in halves for part in self.split_columns(half, count // 2)]
