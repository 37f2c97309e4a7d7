"""Printing a kernel in Gluon, the dialect of Triton with shared memory and explicit layouts."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tensorkiln.backends.base import Implementation, Packing
from tensorkiln.backends.cuda.arch import VECTOR_BYTES, WARP_THREADS, Arch
from tensorkiln.backends.cuda.printers import tensor_maps
from tensorkiln.backends.cuda.printers.triton_printer import TritonPrinter, type_of
from tensorkiln.backends.cuda.toolchain.compiler import GLUON_OPTION
from tensorkiln.backends.printer import Operand
from tensorkiln.dtypes import DType
from tensorkiln.ir.kernels import Kernel
from tensorkiln.ir.scalars import Load, unproved
from tensorkiln.ir.sizes import Axis, Size, next_power_of_two

WARPGROUP_WARPS, WARPGROUP_THREADS = 4, 128
SWIZZLE_ROWS = 8
"""Shared memory is swizzled in runs of this many rows, so an operand may start at any multiple."""
_UNSWIZZLED = "gl.SwizzledSharedLayout(1, 1, 1, [1, 0])"


def swizzled(dtype: DType, shape: Sequence[int]) -> str:
    """The layout in shared memory that TMA writes and wgmma reads."""
    return f"NVMMASharedLayout({tensor_maps.swizzle_bytes(dtype, shape)}, {dtype.bits}, {len(shape)})"


def declared(shape: Sequence[int]) -> list[int]:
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
    """A CTA is one warpgroup. `RolePrinter` has more."""

    def __init__(self, kernel: Kernel, arch: Arch) -> None:
        super().__init__(kernel, arch)
        self._shared: dict[str, DType] = {}
        self._setup = self._scopes[0]
        self._layout = ""
        self.most_registers = 0
        """Of a thread, if that is limited."""
        self._tables: dict[int, tuple[str, int]] = {}

    def finish(
        self, grid: Size, warps: int = WARPGROUP_WARPS, stages: int = 1, packings: Mapping[int, Packing] = {}
    ) -> Implementation:
        return super().finish(grid, warps, stages, packings)

    def _dialect_options(self, stages: int) -> dict[str, int]:
        return {GLUON_OPTION: 1} | ({"maxnreg": self.most_registers} if self.most_registers else {})

    # Shared memory

    def allocate_operand(self, name: str, dtype: DType, rows: int, block_k: int) -> None:
        self._allocate(name, dtype, f"smem.allocate_rows({type_of(dtype)}, {rows}, {block_k})")

    def shared_tile(self, name: str, row: Size, shape: Sequence[int]) -> str:
        """Rows of an `allocate_operand` buffer, as a tile or a TMA box."""
        layout = swizzled(self._shared[name], shape)
        return f"smem.rows({name}, {self.size32(row // SWIZZLE_ROWS)}, {declared(shape)}, gl.{layout})"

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
        return self.emit(f"gl.convert_layout({tile}, {self._layout}, {not moves})", tile.dtype, tile)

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
