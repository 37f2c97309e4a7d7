"""Printing a warp-specialised kernel: its consumers, its producers and their TMA descriptors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from tensorkiln.backends.base import LATE, Implementation, Packing
from tensorkiln.backends.cuda.arch import SM_REGISTERS, VECTOR_BYTES, Arch
from tensorkiln.backends.cuda.printers import pdl, tensor_maps
from tensorkiln.backends.cuda.printers.gluon_printer import (
    SWIZZLE_ROWS,
    WARPGROUP_THREADS,
    WARPGROUP_WARPS,
    GluonPrinter,
    declared,
    swizzled,
)
from tensorkiln.backends.cuda.printers.triton_printer import side_effect, signature_type
from tensorkiln.backends.printer import Operand, Scope
from tensorkiln.dtypes import DType
from tensorkiln.ir.kernels import Kernel
from tensorkiln.ir.scalars import Load
from tensorkiln.ir.sizes import Shape, Size, is_on_device, next_power_of_two, variables

_MOST_REGISTERS, _PRODUCER_REGISTERS = 240, 24


def launch_registers(consumers: int, ctas_per_sm: int) -> int:
    """The consumers' warpgroups and the producers' start on even shares, in eights."""
    return SM_REGISTERS // ctas_per_sm // WARPGROUP_THREADS // (consumers + 1) // 8 * 8


def consumer_registers(count: int, ctas_per_sm: int = 1) -> int:
    """For each thread of that many warpgroups."""
    whole = launch_registers(count, ctas_per_sm) * (count + 1)
    return min((whole - _PRODUCER_REGISTERS) // count // 8 * 8, _MOST_REGISTERS)


def _byte_staging(width: int) -> str:
    """For 64 rows of 8-bit results. A thread's four of a fragment, two in each of two rows, make one word."""
    columns = [[0, 1 << bit] for bit in range(width.bit_length() - 1)]
    rows = [[row, 8 * row % width] for row in (1, 2, 4)]
    return f"gl.SharedLinearLayout({[columns[0], [8, 0], *columns[1:], *rows, [16, 0], [32, 0]]})"


class RolePrinter(GluonPrinter):
    """After setting up shared memory, a CTA forks into roles, which see all that it set up. Each waits for itself."""

    _may_wait_late = True

    def __init__(self, kernel: Kernel, arch: Arch) -> None:
        super().__init__(kernel, arch)
        self.multicast: Operand | None = None
        """A bit for each CTA of the cluster that TMA loads now write to."""
        self._roles: dict[str, list[str]] = {}
        self._consumer: tuple[Size, int] | None = None
        """Inside that role, if several warpgroups run its code: the number of one, and how many they are."""
        self._staging: dict[tuple[DType, tuple[int, ...]], str] = {}
        self._descriptor_names: dict[object, str] = {}
        self._has_read_inputs = False
        """In the role that is open, other than by TMA."""

    def finish(
        self, grid: Size, warps: int = WARPGROUP_WARPS, stages: int = 1, packings: Mapping[int, Packing] = {}
    ) -> Implementation:
        """Roles exit where Triton would have them meet again, so the warps that have none get an empty one."""
        idle = range(len(self._roles) - 1, WARPGROUP_WARPS)
        roles = self._roles | {f"idle{warp}": list[str]() for warp in idle}
        names = ", ".join((*map(str, self.arguments.values()), *self._descriptor_names.values(), *self._shared))
        for name, lines in roles.items():
            self._define_function(name, names, [*lines, side_effect("exit;")])
        calls = ", ".join(f"({name}, ({names}))" for name in roles)
        self.write(f"gl.warp_specialize([{calls}], {[1] * WARPGROUP_WARPS}, {[_PRODUCER_REGISTERS] * WARPGROUP_WARPS})")
        return self._implementation(grid, warps, stages, packings)

    @contextlib.contextmanager
    def consumers(self, count: int, ctas_per_sm: int = 1) -> Iterator[Size]:
        """What each of that many warpgroups does. Gives its number. It must come before the producers."""
        self._wait_at_start(f"waits % {LATE}")
        if count == 1:
            self.most_registers = launch_registers(count, ctas_per_sm) * (ctas_per_sm > 1)
        else:
            self.instruction(f"consumers {count}, {launch_registers(count, ctas_per_sm)};")
        with self._role("consume"):
            self._wait_late()
            self.write("gdc_launch_dependents()")
            number: Size = 0
            if count > 1:
                start = self._at_start("consumer", f"start_consumer $0, {consumer_registers(count, ctas_per_sm)};")
                self._consumer = (number := self.index(start, count, "number")), count
            yield number
            self._wait_at_end(0)
        self._consumer = None

    @contextlib.contextmanager
    def producer(self, name: str) -> Iterator[None]:
        """What a single warp does, with few registers. If TMA is all that reads inputs, it waits as late as it can."""
        with self._role(f"load_{name}"):
            yield
            if self._has_read_inputs:
                body, self._scopes[1].lines = self._scopes[1].lines, []
                self._wait_late()
                self.write(*body)

    @contextlib.contextmanager
    def _role(self, name: str) -> Iterator[None]:
        """What is hoisted to its outer scope reads no inputs, and comes before any wait."""
        outer, self._scopes, self._input_level, self._has_read_inputs = self._scopes, [Scope(), Scope()], 1, False
        yield
        after = self.close_scope()
        self._roles[name], self._scopes, self._input_level = [*self.close_scope(), *after], outer, 0

    def _at_start(self, name: str, assembly: str) -> Operand:
        """What it gives, as the role starts."""
        if name not in (outermost := self._scopes[0]).known:
            outermost.known[name] = Operand(name, DType.INT32)
            outermost.lines.append(f"{name} = {side_effect(assembly)}")
        return outermost.known[name]

    def start_cycles(self) -> Operand:
        """The SM's clock as the role starts."""
        return self._at_start("started", "mov.u32 $0, %clock;")

    def _wait_late(self) -> None:
        self.instruction(pdl.WAIT, f"waits // {LATE}")

    def wait_to_read(self, slot: int) -> None:
        """Before each of a producer's TMA loads. By the first, it has worked out its coordinates."""
        if not self._slots[slot].constant:
            self._wait_late()

    def load(self, load: Load) -> Operand:
        self._has_read_inputs |= not self._slots[load.buffer].constant
        return super().load(load)

    def tma_descriptor(
        self, start: Load, extents: Shape, strides: Shape, box: Sequence[int], *, may_overrun: bool = False
    ) -> str:
        """A parameter, if the host knows it. The outermost side that is longer than 1 need not be a power of two.

        It `may_overrun` if rows beyond an extent that only the device knows need not be zeros. Floats load as TF32.
        """
        exact = strides if may_overrun else (*extents, *strides)
        is_known = not any(map(variables, (*extents, *strides))) and not any(map(is_on_device, exact))
        if not (is_known and isinstance(start.offset, int) and start.offset >= 0):
            return super().tma_descriptor(start, extents, strides, box)
        kind = f"tensordesc<{signature_type(start.dtype)}{declared(box)},{swizzled(start.dtype, box)}>"
        words = tensor_maps.arguments_for(start, extents, strides, box)
        if (key := (kind, words)) not in self._descriptor_names:
            self._descriptor_names[key] = name = f"descriptor_{len(self._descriptor_names)}"
            self._passed_descriptors[f'{name}: "{kind}"'] = words
        return self._descriptor_names[key]

    def _made_descriptor(self, geometry: str, dtype: DType, box: Sequence[int]) -> str:
        self._has_read_inputs = True  # Or at least, it writes to the workspace.
        made = f"tma.make_tensor_descriptor({geometry}, {declared(box)}, gl.{swizzled(dtype, box)})"
        uneven = ((axis, side) for axis, side in enumerate(reversed(box)) if side != next_power_of_two(side))
        changes = "".join(f"box_side {axis}, {side};" for axis, side in uneven) + "as_tf32;" * (dtype is DType.FLOAT32)
        return f"({side_effect(changes)}, {made})[1]" if changes else made

    def laid_out(self, tile: Operand, *, moves: bool = False) -> Operand:
        """Consumers share their code, so they would all move values through Triton's scratch memory at once."""
        if not (moves and self._consumer):
            return super().laid_out(tile, moves=moves)
        (number, count), (rows, columns) = self._consumer, tile.shape
        if (key := (tile.dtype, tile.shape)) not in self._staging:
            vectors = min(max(columns * tile.dtype.itemsize // VECTOR_BYTES, 1), SWIZZLE_ROWS)
            swizzle = VECTOR_BYTES // tile.dtype.itemsize, SWIZZLE_ROWS // vectors, vectors, [1, 0]
            layout = _byte_staging(columns) if tile.dtype.bits == 8 else f"gl.SwizzledSharedLayout{swizzle}"
            self._staging[key] = self.fresh_name("staging")
            self.allocate(self._staging[key], tile.dtype, (count, rows, columns), layout)
        self.write(f"{self.at(self._staging[key], number)}.store({tile})")
        return self.load_shared(self.at(self._staging[key], number), tile.dtype, (rows, columns))

    def _index_instruction(self, operation: str, left: Operand, right: Operand) -> Operand:
        """LLVM can't tell that a position in a pipeline is never negative, and would correct for its sign."""
        if operation not in ("div", "mod") or left.shape or right.shape or left.dtype is not DType.INT32:
            return super()._index_instruction(operation, left, right)
        unsigned = (self.bitcast(own, DType.UINT32) for own in (left, right))
        return self.bitcast(super()._index_instruction(operation, *unsigned), left.dtype)
